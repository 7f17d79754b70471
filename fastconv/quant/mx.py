"""The microscaling formats: E2M1 or E4M3 values, and a power of two for every 32."""

from __future__ import annotations

from math import prod

from fastconv.io.dtypes import E8M0, FP8, UINT8
from fastconv.planning.plan import Decoding, Output, Quantization
from fastconv.quant.compressed_tensors import CompressedTensors
from fastconv.quant.fp8 import E4M3_ERROR
from fastconv.quant.module import Module, Reading, Settings, Values
from fastconv.quant.nvfp4 import E2M1_ERROR
from fastconv.quant.scheme import Scheme, product

_GROUP = 32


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
        reading = module.scaled(self.name, self.error, self.values, "_scale", (1, _GROUP))
        if reading.decoding.block != (1, _GROUP):
            raise module.misfit("_scale")
        return reading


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
