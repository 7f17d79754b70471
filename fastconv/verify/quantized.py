"""Quantized matrices in plain torch: their values, and how far those may lie from the weights that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastconv.io.dtypes import FP32
from fastconv.planning.plan import Dequantized, Output
from fastconv.run.to_tensors.tensors import torch_dtype

ReadBox = Callable[[Output, range, range], Tensor]  # Some rows and columns of a matrix.

_BAND_ELEMENTS = 1 << 21
_ROUNDINGS = 0.011  # Of the weight, the scale and their quotient, to bf16 at worst.
_NEGLIGIBLE = 2.0**-118  # In a block of weights below this, a quantizer's reciprocal overflows.
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()  # Looking up is faster than casting.


class Code(NamedTuple):
    """One kind of code. Its numbers are in units of the scale.

    unpack: From bytes [rows, n] to codes [rows, n * per_byte].
    decode: From codes to their values. None if the matrix brings a table of them.
    half_step: Half the distance from a value to its neighbours.
    largest: The magnitude of the largest value.
    worst_share: A quantizer that chose a fitting scale errs by at most this share of a block's largest value.
    """

    per_byte: int
    unpack: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor] | None
    half_step: Callable[[Tensor], Tensor | float]
    largest: float
    worst_share: float


def _whole_bytes(packed: Tensor) -> Tensor:
    return packed


def _low_half_first(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten(1)


def _high_half_first(packed: Tensor) -> Tensor:
    return torch.stack((packed >> 4, packed & 15), -1).flatten(1)


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


CODES = {
    "e4m3": Code(
        per_byte=1,
        unpack=_whole_bytes,
        decode=lambda codes: _look_up(_E4M3, codes),
        half_step=lambda decoded: (decoded.abs() / 16).clamp(min=2.0**-10),
        largest=448,
        worst_share=0.075,
    ),
    "int8": Code(1, _whole_bytes, lambda codes: codes.view(torch.int8).float(), lambda _: 0.5, 128, 0.02),
    "int4": Code(2, _low_half_first, lambda codes: codes.float() - 8, lambda _: 0.5, 8, 0.085),
    "table4": Code(2, _high_half_first, None, lambda _: 0.152, 1, 0.18),
    "table8": Code(1, _whole_bytes, None, lambda _: 0.0071, 1, 0.02),
}


def values(matrix: Dequantized, rows: range, columns: range, read: ReadBox) -> Tensor:
    """A box of the matrix, in fp32."""
    scaled = _decoded(matrix, rows, columns, read) * _scales(matrix, rows, columns, read)
    return scaled + matrix.offset if matrix.code == "table8" else scaled  # Adding zero would lose the sign of -0.


def tolerance(matrix: Dequantized, rows: range, columns: range, read: ReadBox, read_tolerance: ReadBox) -> Tensor:
    """How far each value of a box may lie from the weight that it was made from."""
    code = CODES[matrix.code]
    decoded = _decoded(matrix, rows, columns, read)
    half_step = code.half_step(decoded)
    rounding = half_step + (decoded.abs() + half_step) * _ROUNDINGS
    # A scale that is too large makes every step large, but it also leaves its block without any large code.
    fitting = code.worst_share * _largest_in_block(matrix, rows, columns, read)
    from_code = torch.minimum(rounding, fitting) * _scales(matrix, rows, columns, read).abs()

    scale_type = torch.finfo(torch_dtype(matrix.scales.dtype))
    from_underflow = code.largest * scale_type.tiny * scale_type.eps + _NEGLIGIBLE
    from_quantized_scale = 1.2 * _scales(matrix, rows, columns, read_tolerance)
    return from_code + from_quantized_scale + from_underflow


def _blocks(span: range, size: int) -> range:
    """The blocks of `size` that a span touches."""
    return range(span.start // size, (span.stop - 1) // size + 1)


def _decoded(matrix: Dequantized, rows: range, columns: range, read: ReadBox) -> Tensor:
    code = CODES[matrix.code]
    packed = read(matrix.codes, rows, _blocks(columns, code.per_byte))
    skipped = columns.start % code.per_byte
    codes = code.unpack(packed)[:, skipped : skipped + len(columns)]
    if code.decode is not None:
        return code.decode(codes)
    assert matrix.table is not None
    table = read(matrix.table, range(1), range(matrix.table.shape[1]))
    return _look_up(table.float().flatten(), codes)


def _scales(matrix: Dequantized, rows: range, columns: range, read: ReadBox) -> Tensor:
    """The scale of each weight in a box, or what broadcasts to that."""
    scales = matrix.scales._replace(dtype=FP32)
    down, across = matrix.block
    if down:
        per_block = read(scales, _blocks(rows, down), _blocks(columns, across))
        return _per_weight(per_block, rows, columns, down, across)
    # Blocks run on from row to row, and their scales are one list.
    positions = _indices(rows)[:, None] * matrix.shape[1] + _indices(columns)
    blocks = positions // across
    first, last = int(blocks[0, 0]), int(blocks[-1, -1])
    return read(scales, range(1), range(first, last + 1))[0][blocks - first]


def _indices(span: range) -> Tensor:
    return torch.arange(span.start, span.stop)


def _per_weight(per_block: Tensor, rows: range, columns: range, down: int, across: int) -> Tensor:
    """Spreads a number for each block that a box touches over the box."""
    per_row = per_block[_indices(rows) // down - rows.start // down]
    if per_row.shape[1] == 1:
        return per_row
    return per_row[:, _indices(columns) // across - columns.start // across]


def _largest_in_block(matrix: Dequantized, rows: range, columns: range, read: ReadBox) -> Tensor:
    """For each weight in a box, the largest decoded magnitude in its block, which may reach beyond the box."""
    down, across = matrix.block
    if not down:
        within_rows = matrix.shape[0] == 1 or matrix.shape[1] % across == 0
        down, across = (1, across) if within_rows else matrix.shape
    per_block = _block_maxima(matrix, _blocks(rows, down), _blocks(columns, across), down, across, read)
    return _per_weight(per_block, rows, columns, down, across)


@lru_cache(maxsize=4)  # Neighbouring boxes share the blocks that are whole rows, or the whole matrix.
def _block_maxima(
    matrix: Dequantized, block_rows: range, block_columns: range, down: int, across: int, read: ReadBox
) -> Tensor:
    height, width = matrix.shape
    rows = range(height)[block_rows.start * down : block_rows.stop * down]
    columns = range(width)[block_columns.start * across : block_columns.stop * across]
    step = max(_BAND_ELEMENTS // len(columns), 1)
    bands = (rows[top : top + step] for top in range(0, len(rows), step))
    per_row = torch.cat([_maxima(_decoded(matrix, band, columns, read).abs(), across) for band in bands])
    return _maxima(per_row.T, down).T


def _maxima(magnitudes: Tensor, size: int) -> Tensor:
    """The largest of every `size` columns. The last group may be shorter."""
    size = min(size, magnitudes.shape[1])
    padded = pad(magnitudes, (0, -magnitudes.shape[1] % size))
    return padded.reshape(len(padded), -1, size).amax(2)
