"""The kernels, on torch tensors. Each makes one pass, for any strides and alignment.

Common keywords: `dtype` casts among bf16, fp16 and fp32; `out` receives the result; `threads` defaults to
torch's count. CUDA tensors are handled on their device's current stream. Nothing waits for it, except
`quantize` and a cast that can overflow, which have to look at their result. Results carry no autograd history.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from fastconv import _native
from fastconv.errors import FastconvError
from fastconv.planning.plan import Output, Statistic
from fastconv.quant.schemes import check_fits, scheme_named
from fastconv.run.native import first_pass, measured
from fastconv.run.to_tensors.kernels import copy_boxes, quantize_into
from fastconv.run.to_tensors.tensors import Elements, check_device, dtype_of, mark_changed, region, torch_dtype

__all__ = ["qkv_interleave", "qkv_split", "quantize", "rotary_permute", "transpose"]

FusedOrder = Literal["grouped", "stacked"]


def _result(name: str, out: Tensor | None, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None) -> Tensor:
    if out is None:
        return torch.empty(tuple(shape), dtype=dtype or like.dtype, device=like.device)
    if tuple(out.shape) != tuple(shape) or dtype not in (None, out.dtype):
        wanted = f"{list(shape)} of {dtype or out.dtype}"
        raise FastconvError(f"{name}: out is {list(out.shape)} of {out.dtype}, but the result is {wanted}.")
    mark_changed(out)
    return out


def _oriented(
    name: str, out: Tensor | None, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None, transposed: bool
) -> tuple[Tensor, Elements]:
    """The result, and a box of it that has `shape` whether or not it is stored transposed."""
    if transposed and len(shape) != 2:
        raise FastconvError(f"{name}: only a matrix can be transposed, not a tensor of shape {list(shape)}.")
    result = _result(name, out, shape[::-1] if transposed else shape, like, dtype)
    box = Elements.of(result, name)
    return result, box.swapped(0) if transposed else box


def _head_dim(name: str, tensor: Tensor, heads: int) -> int:
    if tensor.dim() == 0 or heads < 1 or tensor.shape[0] % heads:
        raise FastconvError(f"{name}: the first axis of shape {list(tensor.shape)} does not divide into {heads} heads.")
    return tensor.shape[0] // heads


def _check_heads(name: str, heads: int, kv_heads: int) -> None:
    if kv_heads < 1 or heads < 1 or heads % kv_heads:
        raise FastconvError(f"{name}: {heads} heads cannot share {kv_heads} key-value heads.")


def transpose(
    x: Tensor, *, dtype: torch.dtype | None = None, out: Tensor | None = None, threads: int | None = None
) -> Tensor:
    """Swaps the last two axes."""
    if x.dim() < 2:
        raise FastconvError(f"transpose: a tensor of shape {list(x.shape)} has no two axes to swap.")
    source = Elements.of(x, "transpose").swapped(x.dim() - 2)
    result = _result("transpose", out, source.shape, x, dtype)
    copy_boxes("transpose", [(source, Elements.of(result, "transpose"))], threads)
    return result


def rotary_permute(
    x: Tensor,
    heads: int,
    *,
    inverse: bool = False,
    transposed: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    threads: int | None = None,
) -> Tensor:
    """Reorders each head's rows from transformers' half-split order to interleaved pairs, or back if `inverse`.

    `x` is a q or k weight [heads * head_dim, ...] or its bias. With `transposed`, the result is also transposed.
    """
    name = "rotary_permute"
    half, odd = divmod(_head_dim(name, x, heads), 2)
    if odd:
        raise FastconvError(f"{name}: a head of {2 * half + 1} rows cannot be made of rotary pairs.")
    result, target = _oriented(name, out, x.shape, x, dtype, transposed)
    # Both go through a head's frequencies, and for each through the members of its pair.
    split = ((heads, 2 * half), (half, 1), (2, half))
    interleaved = ((heads, 2 * half), (half, 2), (2, 1))
    old, new = (interleaved, split) if inverse else (split, interleaved)
    copy_boxes(name, [(Elements.of(x, name).rows(0, *old), target.rows(0, *new))], threads)
    return result


def _pairs(
    name: str, fused: Elements, parts: Sequence[Elements], kv_heads: int, order: FusedOrder
) -> list[tuple[Elements, Elements]]:
    """Each of q, k and v, after the box of the fused tensor that holds it."""
    if order not in ("grouped", "stacked"):
        raise FastconvError(f"{name}: order must be 'grouped' or 'stacked', not {order!r}.")
    groups = kv_heads if order == "grouped" else 1
    pairs, start = [], 0
    for part in parts:
        share = part.shape[0] // groups
        within = fused.rows(start, (groups, fused.shape[0] // groups), (share, 1))
        pairs.append((within, part.rows(0, (groups, share), (share, 1))))
        start += share
    return pairs


def qkv_split(
    qkv: Tensor,
    heads: int,
    kv_heads: int | None = None,
    *,
    order: FusedOrder = "grouped",
    transposed: bool = False,
    dtype: torch.dtype | None = None,
    out: Sequence[Tensor] | None = None,
    threads: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits a fused weight or bias into q, k and v. With `transposed`, each result is also transposed.

    In `grouped` order (Megatron, BLOOM) each KV head follows its query heads. `stacked` (Phi-3) is [q; k; v].
    """
    name, kv_heads = "qkv_split", heads if kv_heads is None else kv_heads
    _check_heads(name, heads, kv_heads)
    head_dim = _head_dim(name, qkv, heads + 2 * kv_heads)
    if out is not None and len(out) != 3:
        raise FastconvError(f"{name}: out must be three tensors, not {len(out)}.")
    made = [
        _oriented(name, given, (count * head_dim, *qkv.shape[1:]), qkv, dtype, transposed)
        for given, count in zip((None,) * 3 if out is None else out, (heads, kv_heads, kv_heads), strict=True)
    ]
    copy_boxes(name, _pairs(name, Elements.of(qkv, name), [box for _, box in made], kv_heads, order), threads)
    q, k, v = (result for result, _ in made)
    return q, k, v


def qkv_interleave(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    kv_heads: int | None = None,
    *,
    order: FusedOrder = "grouped",
    transposed: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    threads: int | None = None,
) -> Tensor:
    """The inverse of `qkv_split`. `kv_heads` follows from the shapes if it is left out."""
    name = "qkv_interleave"
    head_dim = _head_dim(name, q, heads)
    if kv_heads is None:
        kv_heads = k.shape[0] // head_dim if head_dim and k.dim() else heads
    _check_heads(name, heads, kv_heads)
    if not k.shape == v.shape == (kv_heads * head_dim, *q.shape[1:]):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (q, k, v))
        raise FastconvError(f"{name}: the shapes {shapes} do not fit {heads} heads and {kv_heads} key-value heads.")
    if dtype is None and out is None and not q.dtype == k.dtype == v.dtype:
        raise FastconvError(f"{name}: q, k and v differ in dtype. Pass the dtype of the result.")
    result, target = _oriented(name, out, (q.shape[0] + 2 * k.shape[0], *q.shape[1:]), q, dtype, transposed)
    pairs = _pairs(name, target, [Elements.of(part, name) for part in (q, k, v)], kv_heads, order)
    copy_boxes(name, [(part, within) for within, part in pairs], threads)
    return result


def _measure(statistic: Statistic, source: Output, weight: Tensor, threads: int | None) -> float:
    units = len(weight) if statistic == "largest" else weight.numel() // 64
    sizes = weight.new_empty(units, dtype=torch.float32)
    quantize_into(first_pass(statistic, source), weight, [sizes], threads)
    sizes = sizes.cpu()
    return measured(statistic, _native.ScaleSummary(region(sizes)))


def quantize(
    weight: Tensor, scheme: str, *, out: Mapping[str, Tensor] | None = None, threads: int | None = None
) -> dict[str, Tensor]:
    """Quantizes a matrix [out, in]. Returns what a checkpoint stores for it: `weight`, `weight_scale` and so on.

    `scheme` is one that `--quant` takes. `out` is an earlier result, whose tensors are reused.
    """
    name, chosen = "quantize", scheme_named(scheme)
    if weight.dim() != 2:
        raise FastconvError(f"{name}: expected a matrix, not a tensor of shape {list(weight.shape)}.")
    check_device(weight.device, name)
    source = Output("weight", dtype_of(weight, name), tuple(weight.shape), ())
    check_fits(chosen, source, "Choose another scheme.")
    if not weight.is_contiguous() or weight.data_ptr() % 16:
        dense = weight.new_empty(weight.shape)
        copy_boxes(name, [(Elements.of(weight, name), Elements.of(dense, name))], threads)
        weight = dense
    number = _measure(chosen.statistic, source, weight, threads) if chosen.statistic else 0.0
    results, products = {}, {}
    for output in chosen.outputs(source, measured=number):
        dtype = torch_dtype(output.dtype)
        if output.quantized_from is None:
            constant = output.copies[0].storage.read(0, output.size)
            results[output.key] = torch.frombuffer(bytearray(constant), dtype=dtype).to(weight.device)
            continue
        result = _result(name, out.get(output.key) if out else None, output.shape, weight, dtype)
        if not result.is_contiguous() or result.data_ptr() % 16 or result.device != weight.device:
            raise FastconvError(f"{name}: out must be an earlier result on the same device.")
        quantization, index = output.quantized_from
        results[output.key] = products[index] = result
    quantize_into(quantization, weight, [products[index] for index in sorted(products)], threads)
    return results
