"""Quantized matrices in plain torch: their values, and how far those may lie from the weights that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastconv.io.dtypes import FP32
from fastconv.planning.plan import EXACT, Dequantized, Output
from fastconv.run.to_tensors.tensors import torch_dtype
from fastconv.verify.codes import CODES

ReadBox = Callable[[Output, range, range], Tensor]  # Some rows and columns of a matrix.

_BAND_ELEMENTS = 1 << 21
_ROUNDINGS = 0.011  # Of the weight, the scale and their quotient, to bf16 at worst.
_LEAST_FP16 = 2.0**-24
_NEGLIGIBLE = 2.0**-118  # In a block of weights below this, a quantizer's reciprocal overflows.


def values(matrix: Dequantized, rows: range, columns: range, read: ReadBox) -> Tensor:
    """A box of the matrix, in fp32."""
    decoding = matrix.decoding
    decoded = _decoded(matrix, rows, columns, read)
    if decoding.scales is None:
        return decoded
    scales = _spread(matrix, decoding.scales, rows, columns, read, read)
    return (decoded / scales if decoding.divides else decoded * scales) * decoding.factor + decoding.offset


def tolerance(matrix: Dequantized, rows: range, columns: range, read: ReadBox, read_tolerance: ReadBox) -> Tensor:
    """How far each value of a box may lie from the weight that it was made from."""
    decoding, error = matrix.decoding, matrix.decoding.error
    if error == EXACT:
        return torch.zeros(len(rows), len(columns))
    sizes = _decoded(matrix, rows, columns, read).abs()
    half_step = (sizes * error.relative).clamp(min=error.half_step)
    bound = half_step + (sizes + half_step) * (_ROUNDINGS if error.largest else 0)
    if error.share is not None and decoding.groups is None:
        # A scale that is too large makes every step large, but it also leaves its block without any large code.
        fitting = error.share * _largest_in_block(matrix, rows, columns, read)
        bound = torch.minimum(bound, fitting) if error.half_step else fitting
    if decoding.scales is None:  # They lie inside the blocks, in fp16.
        return (bound + error.largest * _LEAST_FP16 + _NEGLIGIBLE).expand_as(sizes)
    scales = _spread(matrix, decoding.scales, rows, columns, read, read).abs()
    from_code = (bound / scales if decoding.divides else bound * scales) * decoding.factor

    scale_type = torch.finfo(torch_dtype(decoding.scales.dtype))
    from_underflow = error.largest * scale_type.tiny * scale_type.eps + error.underflow + _NEGLIGIBLE
    from_quantized_scale = 1.2 * error.largest * _spread(matrix, decoding.scales, rows, columns, read, read_tolerance)
    return from_code + from_quantized_scale + from_underflow


def _blocks(span: range, size: int) -> range:
    """The blocks of `size` that a span touches."""
    return range(span.start // size, (span.stop - 1) // size + 1)


def _decoded(matrix: Dequantized, rows: range, columns: range, read: ReadBox) -> Tensor:
    """The values of the codes, less their zero points."""
    decoding = matrix.decoding
    code = CODES[decoding.code]
    cells, words = _blocks(columns, code.columns), code.size // decoding.codes.dtype.size
    stored = read(decoding.codes, _blocks(rows, code.rows), range(cells.start * words, cells.stop * words))
    table = None
    if decoding.table is not None:
        table = read(decoding.table, range(1), range(decoding.table.shape[1])).float().flatten()
    top, left = rows.start % code.rows, columns.start % code.columns
    decoded = code.decode(stored.contiguous().view(torch.uint8), table)
    decoded = decoded[top : top + len(rows), left : left + len(columns)]
    if decoding.zeros is None:
        return decoded - decoding.zero
    return decoded - _spread(matrix, decoding.zeros, rows, columns, read, read)


def _spread(
    matrix: Dequantized, grid: Output, rows: range, columns: range, read: ReadBox, read_grid: ReadBox
) -> Tensor:
    """The scale or zero point of each weight in a box, or what broadcasts to that."""
    grid = grid._replace(dtype=FP32)
    down, across = matrix.decoding.block
    if matrix.decoding.groups is not None:
        groups = read(matrix.decoding.groups, rows, range(1)).flatten().long()
        per_row = read_grid(grid, range(grid.shape[0]), _blocks(columns, across))[groups]
        return _per_weight(per_row, rows, columns, 1, across)
    if down:
        per_block = read_grid(grid, _blocks(rows, down), _blocks(columns, across))
        return _per_weight(per_block, rows, columns, down, across)
    # Blocks run on from row to row, and their scales are one list.
    positions = _indices(rows)[:, None] * matrix.shape[1] + _indices(columns)
    blocks = positions // across
    first, last = int(blocks[0, 0]), int(blocks[-1, -1])
    return read_grid(grid, range(1), range(first, last + 1))[0][blocks - first]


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
    down, across = matrix.decoding.block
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
