"""Quantized weights as vLLM's parameters hold them before its kernels repack them, which is when it loads its files."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastconv.consumers.server import RankFiles
from fastconv.errors import FastconvError
from fastconv.formats.vllm.table import ROUTED
from fastconv.io.dtypes import BF16, FP16, FP32, DType
from fastconv.io.view import Constant, Shape, dense_view
from fastconv.planning.binding import Stored
from fastconv.planning.plan import Copy, Output, Quantization
from fastconv.quant.compressed_tensors import METHOD, config_groups
from fastconv.quant.module import Settings

_ADVICE = "Write it with --to hf, which vLLM splits as it loads."
_KERNEL_MARK = "._q_scale"  # Of the module that keeps the scales of the KV cache.


class _Kind(NamedTuple):
    """What a config says of its quantized layers."""

    layout: str
    bits: object
    strategy: object
    quantized_inputs: bool


_BLOCK_FP8 = _Kind("fp8", 8, "block", True)
# These have their scales in fp32, and only these can hold experts.
_PLAIN_KINDS = {
    _BLOCK_FP8,
    _Kind("float-quantized", 8, "channel", True),
    _Kind("float-quantized", 8, "block", True),
    _Kind("int-quantized", 8, "channel", True),
}
# Under these, each kernel for experts has parameters of its own.
_GROUPED_KINDS = {
    _Kind("pack-quantized", 4, "group", False),
    _Kind("nvfp4-pack-quantized", 4, "tensor_group", False),
    _Kind("mxfp4-pack-quantized", 4, "group", False),
    _Kind("mxfp8-quantized", 8, "group", True),
}


def as_parameters(
    outputs: Sequence[Output], settings: Settings, dtype: DType, files: RankFiles, whole_gate_up: bool
) -> list[Output]:
    """One rank's tensors, as the `sharded_state` loader takes them. It insists on every parameter."""
    if not files.quantized:
        raise FastconvError(f"only vLLM 0.32 and later load quantized rank files. {_ADVICE}")
    kinds = set(_kinds(settings))
    is_plain, is_grouped = kinds <= _PLAIN_KINDS, kinds <= _GROUPED_KINDS
    if not kinds or not (is_plain or is_grouped) or settings.get("kv_cache_scheme"):
        name = settings.get("format") or settings.get("quant_method")
        raise FastconvError(f"vLLM's sharded_state files cannot hold this kind of {name} weights. {_ADVICE}")
    widened: dict[Quantization, Quantization] = {}
    keys = {output.key for output in outputs}
    parameters = []
    for output in outputs:
        if ROUTED in output.key and output.key.endswith("_scale") and is_grouped:
            raise FastconvError(f"{output.key}: vLLM's files cannot hold experts under this scheme. {_ADVICE}")
        if output.key.endswith("weight_global_scale"):
            output = _for_each_module(output, whole_gate_up)
        elif is_plain:
            output = _with_fp32_scales(output, keys, widened)
        parameters.append(output)
        if output.key.endswith(_KERNEL_MARK):
            parameters += _unset_scales(output.key.removesuffix(_KERNEL_MARK), settings, dtype, files)
    return parameters


def from_parameters(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Takes away what `as_parameters` adds."""
    kept = {}
    for key, stored in tensors.items():
        module, _, name = key.rpartition(".")
        if module + _KERNEL_MARK in tensors and not name.startswith("_") and name.endswith(("_scale", "_zero_point")):
            continue
        if name == "weight_global_scale" and len(stored.shape) == 1:
            stored = Stored.whole(stored.origin, stored.first.narrow(0, 0, 1))
        kept[key] = stored
    return kept


def _kinds(settings: Settings) -> list[_Kind]:
    if settings.get("quant_method") == "fp8":
        return [_BLOCK_FP8] if settings.get("weight_block_size") else []
    kinds = []
    for group in config_groups(settings) if settings.get("quant_method") == METHOD else ():
        weights, inputs = group.get("weights"), group.get("input_activations")
        if not isinstance(weights, dict) or not weights.get("symmetric", True):
            return []
        layout = str(group.get("format") or settings.get("format"))
        kinds.append(_Kind(layout, weights.get("num_bits"), weights.get("strategy"), bool(inputs)))
    return kinds


def _with_fp32_scales(output: Output, keys: set[str], widened: dict[Quantization, Quantization]) -> Output:
    """The loader would widen them itself, but with a warning for each."""
    if output.quantized_from is not None:
        quantization, index = output.quantized_from
        wide = widened.setdefault(quantization, replace(quantization, kernel=f"{quantization.kernel}/fp32"))
        output = output._replace(quantized_from=(wide, index))
    weight, _, suffix = output.key.rpartition("_scale")
    is_scale = suffix in ("", "_inv") and weight in keys
    return output._replace(dtype=FP32) if is_scale and output.dtype in (BF16, FP16) else output


def _for_each_module(scale: Output, whole_gate_up: bool) -> Output:
    """A fused layer has a global scale for each module in it. A scalar fills any number of them, with a warning."""
    counts = {"qkv_proj": 3, "gate_up_proj": 1 if whole_gate_up else 2, "o_proj": 1, "down_proj": 1}
    count = counts.get(scale.key.split(".")[-2])
    (copy,) = scale.copies
    repeated = Copy(copy.storage, copy.source, copy.dtype, 0, ((count or 1, 0, 1),))
    return Output(scale.key, scale.dtype, (count,) if count else (), (repeated,))


def _unset_scales(module: str, settings: Settings, dtype: DType, files: RankFiles) -> list[Output]:
    """Parameters for the scales of a quantized KV cache, with the values that say that there are none."""

    def constant(name: str, value: float, shape: Shape, dtype: DType = FP32) -> Output:
        view = dense_view(Constant(struct.pack("<f", value)), 0, FP32, shape)
        return Output.of(f"{module}.{name}", view)._replace(dtype=dtype)

    is_latent, is_newer = module.endswith(".mla_attn"), files.newer_scales
    if settings.get("quant_method") != METHOD:
        return [] if is_latent else [constant(f"{name}_scale", -1, (), dtype) for name in ("q", "k", "v", "prob")]
    if is_latent and not is_newer:
        return []
    scales = {"q": -1 if is_newer else 1, "k": 1, "v": 1}
    return [
        *(constant(f"{name}_scale", value, (1,)) for name, value in scales.items()),
        *(constant(f"{name}_zero_point", 0, (1,), dtype) for name in scales),
    ]
