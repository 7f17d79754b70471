"""Quantized matrices in plain torch: their values, and how far those may lie from the weights that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastconv.io.dtypes import FP32
from fastconv.planning.plan import EXACT, Dequantized, Output
from fastconv.planning.slicing import Area
from fastconv.run.to_tensors.tensors import torch_dtype
from fastconv.verify.codes import CODES

ReadBox = Callable[[Output, Area], Tensor]  # Some rows and columns of a matrix.

_BAND_ELEMENTS = 1 << 21
_ROUNDINGS = 0.011  # Of the weight, the scale and their quotient, to bf16 at worst.
_LEAST_FP16 = 2.0**-24
_NEGLIGIBLE = 2.0**-118  # In a block of weights below this, a quantizer's reciprocal overflows.


def bands(area: Area) -> list[Area]:
    """Its rows, as many at a time as are worth holding in memory."""
    step = max(_BAND_ELEMENTS // len(area.columns), 1)
    return [Area(area.rows[top : top + step], area.columns) for top in range(0, len(area.rows), step)]


class DequantizedBox:
    def __init__(self, matrix: Dequantized, area: Area, read: ReadBox) -> None:
        self._matrix, self._decoding, self._area, self._read = matrix, matrix.decoding, area, read

    def values(self) -> Tensor:
        """In fp32."""
        decoding, decoded = self._decoding, self.decoded()
        if decoding.scales is None:
            return decoded
        scales = self._spread(decoding.scales, self._read)
        return (decoded / scales if decoding.divides else decoded * scales) * decoding.factor + decoding.offset

    def tolerance(self, read_tolerance: ReadBox) -> Tensor:
        """How far each value may lie from the weight that it was made from."""
        decoding, error = self._decoding, self._decoding.error
        if error == EXACT:
            return torch.zeros(self._area.shape)
        sizes = self.decoded().abs()
        half_step = (sizes * error.relative).clamp(min=error.half_step)
        bound = half_step + (sizes + half_step) * (_ROUNDINGS if error.largest else 0)
        if error.share is not None and decoding.groups is None:
            # A scale that is too large makes every step large, but it also leaves its block without any large code.
            fitting = error.share * self._largest_in_block()
            bound = torch.minimum(bound, fitting) if error.half_step else fitting
        if decoding.scales is None:  # They lie inside the blocks, in fp16.
            return (bound + error.largest * _LEAST_FP16 + _NEGLIGIBLE).expand_as(sizes)
        scales = self._spread(decoding.scales, self._read).abs()
        from_code = (bound / scales if decoding.divides else bound * scales) * decoding.factor

        scale_type = torch.finfo(torch_dtype(decoding.scales.dtype))
        from_underflow = error.largest * scale_type.tiny * scale_type.eps + error.underflow + _NEGLIGIBLE
        from_quantized_scale = 1.2 * error.largest * self._spread(decoding.scales, read_tolerance)
        return from_code + from_quantized_scale + from_underflow

    def decoded(self) -> Tensor:
        """The values of the codes, less their zero points."""
        decoding, (rows, columns) = self._decoding, self._area
        code = CODES[decoding.code]
        cells, words = self._area.in_blocks(code.rows, code.columns), code.size // decoding.codes.dtype.size
        stored = self._read(decoding.codes, cells.scaled(1, words, decoding.codes.shape))
        table = None
        if decoding.table is not None:
            table = self._read(decoding.table, Area.whole(decoding.table.shape)).float().flatten()
        top, left = rows.start % code.rows, columns.start % code.columns
        decoded = code.decode(stored.contiguous().view(torch.uint8), table)
        decoded = decoded[top : top + len(rows), left : left + len(columns)]
        return decoded - (decoding.zero if decoding.zeros is None else self._spread(decoding.zeros, self._read))

    def _spread(self, grid: Output, read_grid: ReadBox) -> Tensor:
        """The scale or zero point of each weight, or what broadcasts to that."""
        grid, (rows, columns) = grid._replace(dtype=FP32), self._area
        down, across = self._decoding.block
        if self._decoding.groups is not None:
            groups = self._read(self._decoding.groups, Area(rows, range(1))).flatten().long()
            of_every_group = read_grid(grid, Area(range(grid.shape[0]), columns).in_blocks(1, across))
            return self._per_weight(of_every_group[groups], 1, across)
        if down:
            return self._per_weight(read_grid(grid, self._area.in_blocks(down, across)), down, across)
        # Blocks run on from row to row, and their scales are one list.
        blocks = (_indices(rows)[:, None] * self._matrix.shape[1] + _indices(columns)) // across
        first, last = int(blocks[0, 0]), int(blocks[-1, -1])
        return read_grid(grid, Area(range(1), range(first, last + 1)))[0][blocks - first]

    def _per_weight(self, per_block: Tensor, down: int, across: int) -> Tensor:
        """Spreads a number for each block that the box touches over the box."""
        rows, columns = self._area
        per_row = per_block[_indices(rows) // down - rows.start // down]
        if per_row.shape[1] == 1:
            return per_row
        return per_row[:, _indices(columns) // across - columns.start // across]

    def _largest_in_block(self) -> Tensor:
        """For each weight, the largest decoded magnitude in its block, which may reach beyond the box."""
        shape, (down, across) = self._matrix.shape, self._decoding.block
        if not down:
            within_rows = shape[0] == 1 or shape[1] % across == 0
            down, across = (1, across) if within_rows else shape
        whole_blocks = self._area.in_blocks(down, across).scaled(down, across, shape)
        return self._per_weight(_block_maxima(self._matrix, whole_blocks, down, across, self._read), down, across)


def _indices(span: range) -> Tensor:
    return torch.arange(span.start, span.stop)


@lru_cache(maxsize=4)  # Neighbouring boxes share the blocks that are whole rows, or the whole matrix.
def _block_maxima(matrix: Dequantized, area: Area, down: int, across: int, read: ReadBox) -> Tensor:
    per_row = [_maxima(DequantizedBox(matrix, band, read).decoded().abs(), across) for band in bands(area)]
    return _maxima(torch.cat(per_row).T, down).T


def _maxima(magnitudes: Tensor, size: int) -> Tensor:
    """The largest of every `size` columns. The last group may be shorter."""
    size = min(size, magnitudes.shape[1])
    padded = pad(magnitudes, (0, -magnitudes.shape[1] % size))
    return padded.reshape(len(padded), -1, size).amax(2)
