"""NVIDIA ModelOpt's exports."""

from __future__ import annotations

from fastconv.quant.fp8 import E4M3_ERROR, read_fp8
from fastconv.quant.module import Module, Reading, Settings, Values
from fastconv.quant.nvfp4 import E2M1_ERROR, read_nvfp4
from fastconv.quant.scheme import Scheme


def _names(settings: Settings, algorithm: str) -> bool:
    return settings.get("quant_method") in ("modelopt", "modelopt_fp4") and settings.get("quant_algo") == algorithm


class ModelOptFp8(Scheme):
    name = "fp8"
    error = E4M3_ERROR
    suffixes = ("", "_scale")
    mark = "_scale"

    def is_announced(self, settings: Settings) -> bool:
        return _names(settings, "FP8")

    def read(self, module: Module) -> Reading:
        return read_fp8(module, "_scale")


class ModelOptNvfp4(Scheme):
    """Its global scale multiplies."""

    name = "nvfp4"
    error = E2M1_ERROR
    suffixes = ("", "_scale", "_scale_2")
    mark = "_scale"

    def is_announced(self, settings: Settings) -> bool:
        return _names(settings, "NVFP4")

    def read(self, module: Module) -> Reading:
        return read_nvfp4(module, Values("", "e2m1-one-zero", 2), "_scale_2", divides=False)
