"""The microscaling formats: E2M1 or E4M3 values, and a power of two for every 32."""

from __future__ import annotations

from math import prod

from fastconv.io.dtypes import E8M0, FP8, INT8, UINT8
from fastconv.planning.plan import Decoding, ErrorBound, Output, Quantization
from fastconv.quant.compressed_tensors import CompressedTensors, declared_block
from fastconv.quant.fp8 import E4M3_ERROR
from fastconv.quant.module import Module, Reading, Settings, Values
from fastconv.quant.nvfp4 import E2M1_ERROR
from fastconv.quant.scheme import Scheme, product

_GROUP = 32


def _read(module: Module, scheme: str, error: ErrorBound, values: Values, scale_suffix: str) -> Reading:
    reading = module.scaled(scheme, error, values, scale_suffix, (1, _GROUP))
    if reading.decoding.block != (1, _GROUP):
        raise module.misfit(scale_suffix)
    return reading


def read_mxfp8(module: Module, scale_suffix: str) -> Reading:
    module.view("", [FP8])
    return _read(module, "mxfp8", E4M3_ERROR, Values("", "e4m3"), scale_suffix)


class _Microscaled(CompressedTensors):
    columns = _GROUP
    values: Values
    value_dtype = UINT8

    def outputs(self, weights: Output, keep: range | None = None, measured: float = 0.0) -> list[Output]:
        *rows, columns = weights.shape
        quantization = Quantization(self.name, weights, range(columns))
        return [
            product(quantization, 0, self.values.suffix, self.value_dtype, *rows, columns // self.values.per_element),
            product(quantization, 1, "_scale", UINT8, *rows, columns // _GROUP),
        ]

    def holds(self, module: Module) -> bool:
        suffix = self.values.suffix
        has_exponents = module.dtype("_scale") in (UINT8, E8M0)
        return module.views.keys() == {suffix, "_scale"} and module.dtype(suffix) == self.value_dtype and has_exponents

    def read(self, module: Module) -> Reading:
        return _read(module, self.name, self.error, self.values, "_scale")


class Mxfp4(_Microscaled):
    name = "mxfp4"
    error = E2M1_ERROR
    values = Values("_packed", "e2m1", 2)
    preset, layout = "MXFP4A16", "mxfp4-pack-quantized"
    numbers = {"num_bits": 4, "type": "float", "strategy": "group", "scale_dtype": "torch.uint8"}


class Mxfp8(_Microscaled):
    name = "mxfp8"
    error = E4M3_ERROR
    values, value_dtype = Values("", "e4m3"), FP8
    preset, layout = "MXFP8", "mxfp8-quantized"
    numbers = {"num_bits": 8, "type": "float", "strategy": "group", "scale_dtype": "torch.uint8"}
    activations = {"dynamic": True}


class NamedMxfp8(Scheme):
    """`quant_method` mxfp8, as in MiniMax's releases. `mark` is the suffix of the scales, of which there are two."""

    name = "mxfp8"

    def __init__(self, mark: str) -> None:
        self.mark, self.suffixes = mark, ("", mark)

    def is_announced(self, settings: Settings) -> bool:
        return settings.get("quant_method") == self.name

    def holds(self, module: Module) -> bool:
        return module.dtype("") == FP8

    def read(self, module: Module) -> Reading:
        return read_mxfp8(module, self.mark)


class DeepseekV4(Scheme):
    """Blocks of FP8, or MXFP4 in signed bytes. Either has a `scale` beside the `weight`."""

    name = "fp8"
    suffixes = (".weight", ".scale")
    mark, weight_suffix = ".scale", ".weight"

    def is_announced(self, settings: Settings) -> bool:
        return settings.get("quant_method") in ("fp8", "deepseek_v4_fp8")

    def holds(self, module: Module) -> bool:
        return module.dtype(".weight") in (FP8, INT8, UINT8)

    def read(self, module: Module) -> Reading:
        if module.dtype(".weight") != FP8:
            return _read(module, "mxfp4", E2M1_ERROR, Values(".weight", "e2m1", 2), self.mark)
        block = declared_block(module.settings, "float")
        return module.scaled("fp8-block", E4M3_ERROR, Values(".weight", "e4m3"), self.mark, block)


class GptOssMxfp4(Scheme):
    """Stacked experts, whose plain tensors are transposed."""

    name = "mxfp4"
    error = E2M1_ERROR
    suffixes = ("_blocks", "_scales")
    mark = "_blocks"

    def is_announced(self, settings: Settings) -> bool:
        return settings.get("quant_method") == "mxfp4"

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
