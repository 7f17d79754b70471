"""The microscaling formats: E2M1 or E4M3 values, and a power of two for every 32."""

from __future__ import annotations

from math import prod

from fastconv.io.dtypes import E8M0, FP8, INT8, UINT8
from fastconv.planning.plan import Decoding, ErrorBound
from fastconv.quant.compressed_tensors import CompressedTensors, declared_block
from fastconv.quant.fp8 import E4M3, E4M3_ERROR
from fastconv.quant.module import Codes, Module, Reading
from fastconv.quant.nvfp4 import E2M1_ERROR, PACKED_E2M1
from fastconv.quant.scheme import Scheme

_GROUP = 32


def _read(module: Module, scheme: str, error: ErrorBound, codes: Codes, scale_suffix: str) -> Reading:
    reading = module.scaled(scheme, error, codes, scale_suffix, (1, _GROUP))
    if reading.decoding.block != (1, _GROUP):
        raise module.misfit(scale_suffix)
    return reading


def read_mxfp8(module: Module, scale_suffix: str) -> Reading:
    return _read(module, "mxfp8", E4M3_ERROR, E4M3, scale_suffix)


class _Microscaled(CompressedTensors):
    columns = _GROUP
    scale_dtype = UINT8

    def holds(self, module: Module) -> bool:
        return super().holds(module) and module.dtype("_scale") in (UINT8, E8M0)

    def read(self, module: Module) -> Reading:
        return _read(module, self.name, self.error, self.codes, "_scale")


class Mxfp4(_Microscaled):
    name = "mxfp4"
    error = E2M1_ERROR
    codes = PACKED_E2M1
    preset, layout = "MXFP4A16", "mxfp4-pack-quantized"
    numbers = {"num_bits": 4, "type": "float", "strategy": "group", "scale_dtype": "torch.uint8"}


class Mxfp8(_Microscaled):
    name = "mxfp8"
    error = E4M3_ERROR
    codes = E4M3
    preset, layout = "MXFP8", "mxfp8-quantized"
    numbers = {"num_bits": 8, "type": "float", "strategy": "group", "scale_dtype": "torch.uint8"}
    activations = {"dynamic": True}


class NamedMxfp8(Scheme):
    """`quant_method` mxfp8, as in MiniMax's releases. `mark` is the suffix of the scales, of which there are two."""

    name = "mxfp8"
    methods = ("mxfp8",)

    def __init__(self, mark: str) -> None:
        self.mark, self.suffixes = mark, ("", mark)

    def holds(self, module: Module) -> bool:
        return module.dtype("") == FP8

    def read(self, module: Module) -> Reading:
        return read_mxfp8(module, self.mark)


class DeepseekV4(Scheme):
    """Blocks of FP8, or MXFP4 in signed bytes. Either has a `scale` beside the `weight`."""

    name = "fp8"
    methods = ("fp8", "deepseek_v4_fp8")
    suffixes = (".weight", ".scale")
    mark, weight_suffix = ".scale", ".weight"

    def holds(self, module: Module) -> bool:
        return module.dtype(".weight") in (FP8, INT8, UINT8)

    def read(self, module: Module) -> Reading:
        if (dtype := module.view(".weight").dtype) != FP8:
            return _read(module, "mxfp4", E2M1_ERROR, Codes(".weight", "e2m1", dtype, 2), self.mark)
        block = declared_block(module.settings, "float")
        return module.scaled("fp8-block", E4M3_ERROR, Codes(".weight", "e4m3", FP8), self.mark, block)


class GptOssMxfp4(Scheme):
    """Stacked experts, whose plain tensors are transposed."""

    name = "mxfp4"
    error = E2M1_ERROR
    methods = ("mxfp4",)
    suffixes = ("_blocks", "_scales")
    mark = "_blocks"

    def read(self, module: Module) -> Reading:
        shape = module.view("_blocks", [UINT8]).shape
        if len(shape) != 4 or shape[-1] != _GROUP // 2:
            raise module.misfit("_blocks")
        module.view("_scales", [UINT8, E8M0], shape[:-1])
        rows, columns = prod(shape[:2]), shape[2] * _GROUP
        codes = module.output(module.dense("_blocks", UINT8, rows, columns // 2))
        scales = module.floats("_scales", module.matrix("_scales"))
        decoding = Decoding("e2m1", codes, self.error, scales, (1, _GROUP))
        return Reading(self.name, (rows, columns), decoding, stack=shape[:1], transposed=True)
