"""compressed-tensors' integers. They are written symmetric, and read with zero points and group indices too."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

from fastconv.io.dtypes import FP8, INT8, INT32, INT64
from fastconv.io.view import Shape
from fastconv.planning.plan import EXACT, Decoding, ErrorBound, Output, filled, transposed
from fastconv.quant.compressed_tensors import CompressedTensors, declared_block, declared_weights
from fastconv.quant.module import Codes, Grid, Module, Reading, Unsupported, blocks_in, decoded
from fastconv.quant.scheme import Scheme, constant

INT8_ERROR = ErrorBound(half_step=0.5, largest=128, share=0.02)
INT4_ERROR = ErrorBound(half_step=0.5, largest=8, share=0.085)
_ONE = filled((1, 1), 1)


class Int8(CompressedTensors):
    name = "int8"
    error = INT8_ERROR
    codes = Codes("", "int8", INT8)
    extras = ("_zero_point",)
    preset, layout = "W8A8", "int-quantized"
    numbers = {"num_bits": 8, "type": "int", "strategy": "channel"}
    activations = {"strategy": "token", "dynamic": True}

    def read(self, module: Module) -> Reading:
        _check_zero_points_are_stored(module)
        # Narrower integers may be stored a byte each.
        error = INT8_ERROR if _declared_bits(module) <= {8} else INT4_ERROR
        block = declared_block(module.settings, "int")
        return with_zero_points(module, module.scaled(self.name, error, self.codes, "_scale", block))


class Int4(CompressedTensors):
    """A word holds 8 values, each plus 8. A source's may hold 4 values of 8 bits, each plus 128."""

    name = "int4"
    error = INT4_ERROR
    codes = Codes("_packed", "uint4", INT32, 8)
    extras = ("_zero_point", "_g_idx", "_shape")
    preset, layout = "W4A16", "pack-quantized"
    numbers = {"num_bits": 4, "type": "int", "strategy": "group"}

    def __init__(self, group: int = 128) -> None:
        self.columns = group

    @property
    def kernel(self) -> str:
        return self.name if self.columns == 128 else f"{self.name}-{self.columns}"

    def variants(self) -> list[Scheme]:
        return [Int4(group) for group in (128, 64, 32)]

    def outputs(self, weights: Output, keep: range | None = None, measured: float = 0.0) -> list[Output]:
        return [*super().outputs(weights), _shape_record(weights.key, weights.shape)]

    def read(self, module: Module) -> Reading:
        _check_zero_points_are_stored(module)
        bits = _packed_bits(module)
        codes = Codes("_packed", f"uint{bits}", INT32, 32 // bits)
        error = INT4_ERROR if bits == 4 else INT8_ERROR
        reading = module.scaled(f"int{bits}", error, codes, "_scale", declared_block(module.settings, "int"))
        decoding = reading.decoding._replace(zero=2 ** (bits - 1))
        reading = reading._replace(decoding=decoding, typical=len(_declared_bits(module)) == 1)
        if module.dtype("_zero_point") == INT32:
            reading = _with_packed_zero_points(module, reading, bits)
        else:
            reading = with_zero_points(module, reading)
        return _by_group_indices(module, reading, bits) if "_g_idx" in module.views else reading

    def rejoined(self, key: str, shape: Shape, grids: Mapping[str, Output], sources: Sequence[Module]) -> list[Output]:
        return [*grids.values(), *([_shape_record(key, shape)] if "_shape" in sources[0].views else [])]


def _shape_record(key: str, shape: Shape) -> Output:
    return constant(f"{key}_shape", INT64, struct.pack("<2q", *shape[-2:]))


def _declared_bits(module: Module) -> set[int]:
    widths = (weights.get("num_bits") for weights in declared_weights(module.settings, "int"))
    return {bits for bits in widths if isinstance(bits, int)}


def _packed_bits(module: Module) -> int:
    """The config names the width. Where it names several, the stored shape tells them apart."""
    candidates = _declared_bits(module)
    if not candidates or not candidates <= {4, 8}:
        raise Unsupported(f"packed integers of {' and '.join(map(str, sorted(candidates))) or 'unstated'} bits")
    if len(candidates) == 1 and "_shape" not in module.views:
        return candidates.pop()
    words = module.matrix("_packed").shape[-1]
    rows = module.views["_packed"].shape[-2]
    record = module.record("_shape")
    for bits in candidates:
        if record == struct.pack("<2q" if module.dtype("_shape") == INT64 else "<2i", rows, words * 32 // bits):
            return bits
    raise module.damaged("_shape is not what the packed values imply")


def _check_zero_points_are_stored(module: Module) -> None:
    declared = declared_weights(module.settings, "int")
    if declared and not any(weights.get("symmetric", True) for weights in declared):
        module.view("_zero_point")


def with_zero_points(module: Module, reading: Reading) -> Reading:
    """Adds any that are stored a byte each, in the shape of the scales."""
    if "_zero_point" not in module.views:
        return reading
    decoding = reading.decoding
    assert decoding.scales is not None
    dtype = module.view("_zero_point", [INT8, FP8], module.views["_scale"].shape).dtype
    shape = decoding.scales.shape
    stored = module.dense("_zero_point", dtype, *shape)
    # They must carry the offset that the codes carry.
    zeros = Decoding("int8" if dtype == INT8 else "e4m3", module.output(stored), EXACT, _ONE, (shape[0], shape[1]))
    decoding = decoding._replace(zeros=module.output(decoded(shape, zeros._replace(offset=decoding.zero))))
    decoding = decoding._replace(error=_widened(decoding.error))
    grids = reading.grids and {**reading.grids, "_zero_point": reading.grids["_scale"]._replace(view=stored)}
    return reading._replace(decoding=decoding, grids=grids)


def _with_packed_zero_points(module: Module, reading: Reading, bits: int) -> Reading:
    """A word holds those of several rows."""
    decoding, per_word = reading.decoding, 32 // bits
    assert decoding.scales is not None
    rows, groups = decoding.scales.shape
    stored = module.view("_zero_point", shape=(blocks_in(rows, per_word), groups))
    padded = decoded((stored.shape[0] * per_word, groups), Decoding(f"uint{bits}-down", module.output(stored), EXACT))
    grids = reading.grids
    if grids:
        scales = grids["_scale"]
        grids = {**grids, "_zero_point": Grid(stored, scales.rows * per_word, scales.columns)}
    decoding = decoding._replace(zeros=module.output(padded.narrow(0, 0, rows)), error=_widened(decoding.error))
    return reading._replace(decoding=decoding, grids=grids)


def _widened(error: ErrorBound) -> ErrorBound:
    """The zero point is added to the quotient in the dtype of the weights, which is one more rounding."""
    return error._replace(half_step=error.half_step + error.largest / 128, share=error.share and error.share + 0.02)


def _by_group_indices(module: Module, reading: Reading, bits: int) -> Reading:
    """A decoding has group indices for rows alone, so it decodes the transpose."""
    decoding = reading.decoding
    down, size = decoding.block
    if reading.stack or down != 1:
        raise Unsupported("group indices for stacked experts or for blocks")
    rows, columns = reading.shape
    decoding = decoding._replace(
        code=f"uint{bits}-down",
        codes=module.output(transposed(module.views["_packed"])),
        scales=_transposed(decoding.scales),
        zeros=_transposed(decoding.zeros),
        block=(size, 1),
        groups=module.group_indices("_g_idx", columns, size),
    )
    return reading._replace(shape=(columns, rows), decoding=decoding, transposed=True, grids=None)


def _transposed(matrix: Output | None) -> Output | None:
    return matrix and Output.of(matrix.key, transposed(matrix.view()))
