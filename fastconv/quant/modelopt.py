"""NVIDIA ModelOpt's exports."""

from __future__ import annotations

from collections.abc import Mapping

from fastconv.io.dtypes import E8M0, FP8, UINT8
from fastconv.quant.fp8 import read_fp8
from fastconv.quant.module import Codes, Module, Reading, Settings
from fastconv.quant.mx import read_mxfp8
from fastconv.quant.nvfp4 import read_nvfp4
from fastconv.quant.scheme import Scheme

_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4", "W4A16_NVFP4")
_MIXED = "MIXED_PRECISION"  # Each layer has one of those.


def _algorithm(settings: object) -> str:
    return str(settings.get("quant_algo") if isinstance(settings, Mapping) else settings).upper()


class ModelOpt(Scheme):
    """A weight's tensors show which algorithm it has."""

    name = "modelopt"
    suffixes = ("", "_scale", "_scale_2")
    mark = "_scale"

    def is_announced(self, settings: Settings) -> bool:
        is_own = str(settings.get("quant_method")).startswith(self.name)
        return is_own and _algorithm(settings) in (*_ALGORITHMS, _MIXED)

    def unsupported(self, settings: Settings) -> str | None:
        layers = settings.get("quantized_layers")
        algorithms = map(_algorithm, layers.values() if isinstance(layers, dict) else ())
        return next((f"layers in {name}" for name in algorithms if name not in _ALGORITHMS), None)

    def holds(self, module: Module) -> bool:
        return module.dtype("") != FP8 or "_scale_2" not in module.views

    def read(self, module: Module) -> Reading:
        if module.dtype("") == UINT8:  # Its global scale multiplies.
            return read_nvfp4(module, Codes("", "e2m1-one-zero", UINT8, 2), "_scale_2", divides=False)
        scales = module.view("_scale")
        if scales.dtype in (UINT8, E8M0):
            return read_mxfp8(module, "_scale")
        if scales.shape[1::2] == (1, 1) and len(scales.shape) == 4:  # Blocks, with an axis for the inside of each.
            grid = scales._replace(shape=scales.shape[::2], strides=scales.strides[::2])
            module = module._replace(views={**module.views, "_scale": grid})
        return read_fp8(module, "_scale")
