"""NVFP4: E2M1 values, an E4M3 scale for every 16, and a global scale that fused weights share."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence

from fastconv.io.dtypes import BF16, FP8, FP16, FP32, UINT8, DType
from fastconv.io.view import Shape
from fastconv.planning.plan import Decoding, ErrorBound, Output
from fastconv.quant.compressed_tensors import CompressedTensors
from fastconv.quant.module import Codes, Grid, Module, Reading, Unsplittable, blocks_in, decoded
from fastconv.quant.scheme import constant

E2M1_ERROR = ErrorBound(half_step=0.25, relative=0.25, largest=6, share=0.27)
PACKED_E2M1 = Codes("_packed", "e2m1", UINT8, 2)
_GROUP = 16
_RANGE = 448 * 6  # The largest scale times the largest value.
_SEARCHED_RANGE = 256 * 6  # This leaves room for the larger scales that a search tries.
# The values are rounded under the rounded scale. That is too small for them only where it is subnormal.
_SCALE_ERROR = ErrorBound(half_step=2.0**-10, largest=0)


class Nvfp4(CompressedTensors):
    name = "nvfp4"
    error = E2M1_ERROR
    codes = PACKED_E2M1
    extras = ("_global_scale",)
    columns = _GROUP
    scale_dtype = FP8
    statistic = "largest"
    preset, layout = "NVFP4A16", "nvfp4-pack-quantized"
    numbers = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}

    def outputs(self, weights: Output, keep: range | None = None, measured: float = 0.0) -> list[Output]:
        scale = self.global_scale(measured, weights.dtype)
        record = constant(f"{weights.key}_global_scale", FP32, struct.pack("<f", scale))
        return [*super().outputs(weights, measured=scale), record]

    def global_scale(self, largest: float, dtype: DType) -> float:
        """As compressed-tensors works it out, in the dtype of the weights."""
        largest = _rounded(largest, dtype)  # It may have been measured before a cast.
        inverse = _rounded(1 / largest, dtype) if largest else math.inf
        scale = _rounded(inverse * _RANGE, dtype)
        if math.isinf(scale) and dtype == FP16:  # There it falls back on 1, which would turn small weights into zeros.
            return self.global_scale(largest, FP32)
        return 1.0 if math.isinf(scale) else scale

    def holds(self, module: Module) -> bool:
        return super().holds(module) and module.dtype("_scale") == FP8

    def read(self, module: Module) -> Reading:
        return read_nvfp4(module, self.codes, "_global_scale", divides=True)

    def rejoined(self, key: str, shape: Shape, grids: Mapping[str, Output], sources: Sequence[Module]) -> list[Output]:
        if len(shape) > 2 or len({source.record("_global_scale") for source in sources}) > 1:
            raise Unsplittable(f"{key} would join weights whose global scales differ. Dequantize them with --dtype.")
        return [*grids.values(), Output.of(f"{key}_global_scale", sources[0].views["_global_scale"])]


class Nvfp4Search(Nvfp4):
    """Stored alike, but each group gets the scale with the least error."""

    name = "nvfp4-search"

    def global_scale(self, largest: float, dtype: DType) -> float:
        largest = _rounded(largest, dtype)
        scale = _rounded(_SEARCHED_RANGE / largest, FP32) if largest else math.inf
        return 1.0 if math.isinf(scale) else scale


def read_nvfp4(module: Module, codes: Codes, global_suffix: str, divides: bool) -> Reading:
    pairs = module.matrix(codes.suffix, [codes.dtype])
    *rows, columns = module.views[codes.suffix].shape
    module.view("_scale", [FP8], (*rows, blocks_in(2 * columns, _GROUP)))
    if math.prod(module.view(global_suffix).shape) != math.prod(rows[:-1]):
        raise module.misfit(global_suffix)
    stored = module.scaled("e4m3", _SCALE_ERROR, Codes("_scale", "e4m3", FP8), global_suffix)
    scales = module.output(decoded(stored.shape, stored.decoding._replace(divides=divides)))
    decoding = Decoding(codes.code, module.output(pairs), E2M1_ERROR, scales, (1, _GROUP))
    grids = {codes.suffix: Grid(pairs, 1, 2), "_scale": Grid(module.matrix("_scale"), 1, _GROUP)}
    return Reading("nvfp4", (pairs.shape[0], 2 * columns), decoding, stored.stack, grids=grids)


def _rounded(value: float, dtype: DType) -> float:
    """First to fp32, in which torch computes."""
    try:
        packed = struct.pack("<f", value)
        if dtype == FP16:
            return float(struct.unpack("<e", struct.pack("<e", *struct.unpack("<f", packed)))[0])
    except OverflowError:
        return math.inf
    if dtype == BF16:
        bits = int.from_bytes(packed, "little")
        packed = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).to_bytes(4, "little")
    return float(struct.unpack("<f", packed)[0])
