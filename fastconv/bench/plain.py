"""The same work in plain torch: the answers that results are checked against, and what the torch peers run."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastconv import _native

Tensors = dict[str, Tensor]

NF4, NESTED = (torch.frombuffer(bytearray(b), dtype=torch.float32) for b in (_native.nf4_values, _native.nested_values))
E2M1 = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    width = torch.int64 if a.nbytes % 8 == 0 and a.data_ptr() % 8 == b.data_ptr() % 8 == 0 else torch.uint8
    return torch.equal(*(t.reshape(-1).view(torch.uint8).view(width) for t in (a, b.to(a.device))))


def same_tensors(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> bool:
    return a.keys() == b.keys() and all(same_bits(a[key], b[key]) for key in a)


def interleaved_pairs(weight: Tensor, heads: int) -> Tensor:
    """A view [head, frequency, pair, in] of a weight in transformers' rotary order."""
    return weight.view(heads, 2, -1, weight.shape[1]).transpose(1, 2)


def _scaled(units: Tensor, divisor: float, low: int, high: int) -> tuple[Tensor, Tensor]:
    """torch rounds each result to the weights' own dtype, which is part of the format."""
    scale = units.abs().amax(-1, keepdim=True) / divisor
    scale = scale.masked_fill(scale == 0, torch.finfo(units.dtype).eps)
    return (units / scale).clamp(low, high), scale


def _nf4(w: Tensor, double: bool) -> Tensors:
    blocks = w.float().reshape(-1, 64)
    absmax = blocks.abs().amax(1)
    codes = torch.bucketize(blocks * (1 / absmax.clamp(min=1e-38))[:, None], (NF4[1:] + NF4[:-1]) / 2).view(-1, 2)
    state: dict[str, Any] = {"quant_type": "nf4", "blocksize": 64, "dtype": str(w.dtype)[6:], "shape": list(w.shape)}
    stored = {"weight": (codes[:, :1] << 4 | codes[:, 1:]).byte(), "weight.absmax": absmax, "weight.quant_map": NF4}
    if double:
        offset = absmax.double().sum().float() / len(absmax)
        largest = torch.stack([group.abs().max() for group in torch.split(absmax - offset, 256)])
        spread = largest.repeat_interleave(256)[: len(absmax)]
        grid = ((((absmax - offset) * (1 / spread)).clamp(-1, 1) + 1) * 0.5 * 65535 + 0.5).trunc()
        nested = torch.bucketize(-1 + 2 * grid / 65535, 0.5 * (NESTED[1:] + NESTED[:-1])).masked_fill(spread == 0, 0)
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset.item()}
        stored |= {"weight.absmax": nested.byte(), "weight.nested_absmax": largest, "weight.nested_quant_map": NESTED}
    return stored | {"weight.quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(state).encode())).byte()}


def _e2m1(values: Tensor) -> Tensor:
    """Packed two to a byte. A tie takes the even code."""
    size = values.float().abs()
    up, down = (0.75, 1.75, 3.5), (0.25, 1.25, 2.5, 5)
    codes = sum([*(size >= tie for tie in up), *(size > tie for tie in down)], (values < 0).byte() * 8)
    pairs = codes.view(len(values), -1, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def _nvfp4_searched(w: Tensor, largest: Tensor) -> Tensors:
    whole = (256 * 6 / largest.double()).float().nan_to_num(posinf=1)
    groups = w.float().reshape(len(w), -1, 16)
    sizes = groups.abs() * whole
    usual = (sizes.amax(2) / 6).clamp(2**-9, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    steps = torch.tensor([0, -2, -1, 1, 2, 3, 4, 5, 6])[:, None, None]
    tried = (usual + steps).clamp(1, 126).byte().view(torch.float8_e4m3fn).float()
    exact = sizes * (1 / tried)[..., None]
    step = 2 ** exact.clamp(1, 4).log2().floor() / 2
    differences = (exact.clamp(max=6) / step).round() * step - exact
    errors = sum((differences * differences).unbind(3)) * (tried * tried)  # In the kernels' order.
    clips_too_much = (sizes.amax(2) > tried * 7.5) & (steps != 0)
    scales = tried.gather(0, errors.masked_fill(clips_too_much, torch.inf).argmin(0)[None])[0]
    packed = _e2m1(groups / (scales / whole)[..., None])
    return {"weight_packed": packed, "weight_scale": scales.to(torch.float8_e4m3fn), "weight_global_scale": whole[None]}


def _nvfp4(w: Tensor, largest: Tensor) -> Tensors:
    whole = ((1 / largest) * (448 * 6)).float()
    if whole.isinf() and w.dtype == torch.float16:
        whole = (1 / largest.float()) * (448 * 6)
    whole = whole.nan_to_num(posinf=1)
    groups = w.reshape(len(w), -1, 16)
    scales = (whole * (groups.abs().amax(2) / 6).float()).clamp(max=448).to(torch.float8_e4m3fn).float()
    scales = scales.masked_fill(scales == 0, 0.125)
    packed = _e2m1(groups.float() / (scales / whole)[..., None])
    return {"weight_packed": packed, "weight_scale": scales.to(torch.float8_e4m3fn), "weight_global_scale": whole[None]}


def _microscaled(w: Tensor, bits: int) -> Tensors:
    groups = w.reshape(len(w), -1, 32)
    largest = groups.abs().amax(2).float().view(torch.int32)
    exponents = ((largest + 0x200000 >> 23) - (2 if bits == 4 else 8)).clamp(min=0)
    values = (groups.float() * (2.0 ** (127 - exponents[..., None].double())).float()).to(w.dtype)
    if bits == 4:
        return {"weight_packed": _e2m1(values), "weight_scale": exponents.byte()}
    return {"weight": values.clamp(-448, 448).to(torch.float8_e4m3fn).view(w.shape), "weight_scale": exponents.byte()}


def _fp8_block(w: Tensor) -> Tensors:
    rows, columns = w.shape
    padded = torch.nn.functional.pad(w.float(), (0, -columns % 128, 0, -rows % 128))
    blocks = padded.view(len(padded) // 128, 128, -1, 128)
    largest = blocks.abs().amax((1, 3), keepdim=True)
    factor = torch.where(largest == 0, 1, 1 / largest * 448)
    values = (blocks * factor).clamp(-448, 448).view(padded.shape)[:rows, :columns].contiguous()
    return {"weight": values.to(torch.float8_e4m3fn), "weight_scale_inv": 1 / factor[:, 0, :, 0]}


def quantize(w: Tensor, scheme: str, fused_with: Sequence[Tensor] = ()) -> Tensors:
    """Each scheme as its own library computes it on a CPU."""
    rows = len(w)
    if scheme == "fp8":
        values, scale = _scaled(w, 448, -448, 448)
        return {"weight": values.to(torch.float8_e4m3fn), "weight_scale": scale}
    if scheme == "int8":
        values, scale = _scaled(w, 127.5, -128, 127)
        return {"weight": values.round().to(torch.int8), "weight_scale": scale}
    if scheme == "int4":
        values, scale = _scaled(w.reshape(rows, -1, 128), 7.5, -8, 7)
        words = ((values.round().int() + 8).view(rows, -1, 8) << 4 * torch.arange(8, dtype=torch.int32)).sum(-1)
        return {"weight_packed": words.int(), "weight_scale": scale[..., 0], "weight_shape": torch.tensor(w.shape)}
    if scheme == "fp8-block":
        return _fp8_block(w)
    if scheme in ("nvfp4", "nvfp4-search"):
        largest = torch.stack([weight.abs().max() for weight in (w, *fused_with)]).max()
        return _nvfp4(w, largest) if scheme == "nvfp4" else _nvfp4_searched(w, largest)
    if scheme in ("mxfp4", "mxfp8"):
        return _microscaled(w, int(scheme[-1]))
    return _nf4(w, scheme == "nf4-double")


def _nibbles(packed: Tensor) -> Tensor:
    """The low half of each byte first."""
    packed = packed.view(torch.uint8)
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def dequantize(stored: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    """`stored` is as `quantize` returns it."""
    if "weight.absmax" in stored:
        state = json.loads(bytes(stored["weight.quant_state.bitsandbytes__nf4"].tolist()))
        absmax, packed = stored["weight.absmax"], stored["weight"].long()
        if "nested_offset" in state:
            spread = stored["weight.nested_absmax"].repeat_interleave(256)[: len(absmax)]
            absmax = NESTED[absmax.long()] * spread + state["nested_offset"]
        values = NF4[torch.cat([packed >> 4, packed & 15], 1)].flatten()
        return (values * absmax.repeat_interleave(state["blocksize"])[: len(values)]).view(state["shape"]).to(dtype)
    if "weight_packed" not in stored:
        values = stored["weight"].float()
    elif stored["weight_packed"].dtype == torch.int32:
        values = _nibbles(stored["weight_packed"]).float() - 8
    else:
        codes = _nibbles(stored["weight_packed"])
        values = E2M1.index_select(0, codes.flatten().int()).view(codes.shape)
    if "weight_scale_inv" in stored:
        scales = stored["weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (values * scales[: values.shape[0], : values.shape[1]]).to(dtype)
    scales = stored["weight_scale"]
    scales = (2.0 ** (scales.double() - 127)).float() if scales.dtype == torch.uint8 else scales.float()
    if "weight_global_scale" in stored:
        scales = scales / stored["weight_global_scale"]
    return (values.reshape(*scales.shape, -1) * scales[..., None]).flatten(-2).to(dtype)


def llama_layers(tensors: Mapping[str, Tensor]) -> Iterator[tuple[int, Callable[[str], Tensor]]]:
    """Each layer's number, and a way to its weights by the last word of their modules' names."""
    layers: dict[int, Tensors] = {}
    for key, tensor in tensors.items():
        if key.startswith("model.layers.") and key.endswith(".weight"):
            layers.setdefault(int(key.split(".")[2]), {})[key.split(".")[-2].removesuffix("_proj")] = tensor
    return ((number, layers[number].__getitem__) for number in sorted(layers))


def to_vllm(tensors: Mapping[str, Tensor], own: Callable[[Tensor], Tensor]) -> Tensors:
    """`own` is applied to the tensors that fusing does not copy."""
    fused = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
    result = {key: own(tensor) for key, tensor in tensors.items() if key.split(".")[-2] not in fused}
    for n, weight in llama_layers(tensors):
        result[f"model.layers.{n}.self_attn.qkv_proj.weight"] = torch.cat([weight("q"), weight("k"), weight("v")])
        result[f"model.layers.{n}.mlp.gate_up_proj.weight"] = torch.cat([weight("gate"), weight("up")])
    return result
