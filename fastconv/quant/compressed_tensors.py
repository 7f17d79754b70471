"""What the schemes of compressed-tensors share: the config that announces them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fastconv.io.dtypes import DType
from fastconv.io.view import is_shape
from fastconv.quant.module import Block, Module, Settings
from fastconv.quant.scheme import Scheme

METHOD = "compressed-tensors"
_FORMATS = (
    None, "dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip


class CompressedTensors(Scheme):
    methods: Sequence[str] = (METHOD,)
    preset: str
    layout: str  # Its `format`.
    numbers: Mapping[str, Any]  # What its config says of the weights.
    activations: Mapping[str, Any] | None = None  # What differs from that for the inputs, if they are quantized too.

    suffixes: Sequence[str] = ("", "_packed", "_scale", "_global_scale", "_zero_point", "_g_idx", "_shape")
    mark = "_scale"
    extras: Sequence[str] = ()  # Those of the suffixes that it may have besides its codes and scales.
    movable = True

    def config(self, dtype: DType, left_alone: Sequence[str]) -> dict[str, Any]:
        weights = {"group_size": self.columns or None, **self.numbers, "symmetric": True, "dynamic": False}
        group = {
            "targets": ["Linear"],
            "format": self.layout,
            "weights": weights,
            "input_activations": self.activations and {**weights, **self.activations},
            "output_activations": None,
        }
        return {
            "quant_method": METHOD,
            "quantization_status": "compressed",
            "format": self.layout,
            "config_groups": {self.preset: group},
            "ignore": list(left_alone),
            "kv_cache_scheme": None,
            "global_compression_ratio": None,
        }

    def holds(self, module: Module) -> bool:
        is_plain = module.views.keys() <= {self.codes.suffix, self.mark, *self.extras}
        return is_plain and module.dtype(self.codes.suffix) == self.codes.dtype

    def unsupported(self, settings: Settings) -> str | None:
        if settings.get("transform_config"):
            return "transforms"
        sparsity = settings.get("sparsity_config")
        parts = [settings, *config_groups(settings), *([sparsity] if isinstance(sparsity, dict) else [])]
        unknown = [part["format"] for part in parts if part.get("format") not in _FORMATS]
        return f"the format {unknown[0]}" if unknown else None


def config_groups(settings: Settings) -> list[Settings]:
    groups = settings.get("config_groups")
    return [group for group in groups.values() if isinstance(group, dict)] if isinstance(groups, dict) else []


def declared_weights(settings: Settings, kind: str) -> list[Settings]:
    """What the config says of each group of `int` or `float` weights."""
    declared = (group.get("weights") for group in config_groups(settings))
    return [weights for weights in declared if isinstance(weights, dict) and weights.get("type", "int") == kind]


def declared_block(settings: Settings, kind: str) -> Block | None:
    """The size of blocks or groups, if the config names just one."""
    sizes = [settings.get("weight_block_size")]
    for weights in declared_weights(settings, kind):
        is_fp4 = kind == "float" and weights.get("num_bits") == 4
        if not is_fp4:
            sizes.append(weights.get("block_structure") or [1, weights.get("group_size")])
    found = {(size[0], size[1]) for size in sizes if size and is_shape(size) and len(size) == 2 and min(size) > 0}
    return found.pop() if len(found) == 1 else None
