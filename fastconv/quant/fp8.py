"""FP8: E4M3 values, with a scale for each row or for each square. Sources may also have one for the whole matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastconv.io.dtypes import FP8, FP32, UINT8, DType
from fastconv.io.view import Shape
from fastconv.planning.plan import ErrorBound
from fastconv.quant.compressed_tensors import METHOD, CompressedTensors, declared_block
from fastconv.quant.integer import with_zero_points
from fastconv.quant.module import Codes, Module, Reading
from fastconv.quant.scheme import Scheme

E4M3_ERROR = ErrorBound(half_step=2.0**-10, relative=1 / 16, largest=448, share=0.075)
E4M3 = Codes("", "e4m3", FP8)


def read_fp8(module: Module, scale_suffix: str) -> Reading:
    block = declared_block(module.settings, "float")
    reading = module.scaled("fp8", E4M3_ERROR, E4M3, scale_suffix, block)
    down, across = reading.decoding.block
    per_matrix = (down, across) == module.views[""].shape[-2:] != (128, 128)
    return reading if down == 1 or per_matrix else reading._replace(scheme="fp8-block")


class Fp8(CompressedTensors):
    name = "fp8"
    error = E4M3_ERROR
    codes = E4M3
    methods = (METHOD, "fp8")
    extras = ("_zero_point",)
    preset, layout = "FP8_DYNAMIC", "float-quantized"
    numbers = {"num_bits": 8, "type": "float", "strategy": "channel"}
    activations = {"strategy": "token", "dynamic": True}

    def holds(self, module: Module) -> bool:
        return super().holds(module) and module.dtype("_scale") != UINT8

    def read(self, module: Module) -> Reading:
        return with_zero_points(module, read_fp8(module, "_scale"))


class Fp8Block(Scheme):
    """transformers' and DeepSeek's. Despite its name, `_scale_inv` multiplies."""

    name = "fp8-block"
    error = E4M3_ERROR
    codes = E4M3
    methods: Sequence[str] = ("fp8",)
    rows = columns = 128
    scale_dtype = FP32
    tolerated = 0.5  # Ragged blocks fail in transformers, and in vLLM above TP 1.

    suffixes: Sequence[str] = ("", "_scale_inv")
    mark = "_scale_inv"
    movable = True

    def __init__(self, ragged: bool = True) -> None:
        self.ragged = ragged

    def variants(self) -> list[Scheme]:
        return [type(self)(ragged=False), self]

    def fits(self, shape: Shape) -> bool:
        """The last blocks may be ragged, unless the next matrix of a stack follows."""
        if not self.ragged:
            return super().fits(shape)
        return 0 not in shape and (len(shape) == 2 or shape[-2] % self.rows == 0)

    def caveat(self, shape: Shape) -> str | None:
        if all(size <= self.rows or size % self.rows == 0 for size in shape[-2:]):
            return None
        return (
            "has ragged last blocks. vLLM reads those at TP 1, but where transformers dequantizes, as on a CPU, it "
            "guesses the blocks from the shapes and fails or misreads them. --quant fp8 works there"
        )

    def config(self, dtype: DType, left_alone: Sequence[str]) -> dict[str, Any]:
        return {
            "quant_method": self.method,
            "activation_scheme": "dynamic",
            "weight_block_size": [self.rows, self.columns],
            "modules_to_not_convert": list(left_alone),
        }

    def holds(self, module: Module) -> bool:
        return module.dtype("") == FP8

    def read(self, module: Module) -> Reading:
        return read_fp8(module, "_scale_inv")


class CompressedFp8Block(CompressedTensors, Fp8Block):
    """The same codes and scales, under compressed-tensors' names. `Fp8` reads them."""

    preset, layout = "FP8_BLOCK", "float-quantized"
    numbers = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128], "group_size": None}
    activations = {"strategy": "group", "group_size": 128, "block_structure": None, "dynamic": True}
