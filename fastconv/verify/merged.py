"""Adapted matrices in plain torch: their values, and how far another correct merge may lie from those."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from fastconv.planning.plan import Merged, Normalized
from fastconv.planning.slicing import Area
from fastconv.run.to_tensors.tensors import torch_dtype
from fastconv.verify.quantized import ReadBox, bands

_NORM_ERROR = 2.0**-12  # Of a few thousand squares, summed in fp32.


class MergedBox:
    def __init__(self, matrix: Merged, area: Area, read: ReadBox) -> None:
        self._matrix, self._area, self._read = matrix, area, read
        rank = range(matrix.b.shape[1])
        self._b = read(matrix.b, Area(area.rows, rank)).float()
        self._a = read(matrix.a, Area(rank, area.columns)).float()

    def values(self) -> Tensor:
        """In fp32."""
        return self.unscaled() * self._gain()

    def tolerance(self) -> Tensor:
        """The order of the sum is free, and so the final rounding may fall the other way."""
        matrix, terms = self._matrix, len(self._a) + 2
        from_order = (self._b.abs() @ self._a.abs()) * abs(matrix.scale) * terms * 2.0**-22
        result_type = torch.finfo(torch_dtype(matrix.dtype))
        share = result_type.eps * 1.01 + (_NORM_ERROR if isinstance(matrix, Normalized) else 0)
        from_rounding = (self.values().abs() + result_type.tiny) * share
        return from_order * self._gain().abs() + from_rounding

    def unscaled(self) -> Tensor:
        return self._read(self._matrix.base, self._area).float() + (self._b @ self._a) * self._matrix.scale

    def _gain(self) -> Tensor:
        """What DoRA multiplies the box by."""
        if not isinstance(self._matrix, Normalized):
            return torch.ones(())
        gains, (rows, columns) = _gains(self._matrix, self._read), self._area
        return gains[rows.start : rows.stop, None] if self._matrix.axis == 0 else gains[columns.start : columns.stop]


@lru_cache(maxsize=4)
def _gains(matrix: Normalized, read: ReadBox) -> Tensor:
    squares = torch.zeros(matrix.shape[matrix.axis], dtype=torch.float64)
    for area in bands(Area.whole(matrix.shape)):
        band = MergedBox(matrix, area, read).unscaled().double().square()
        if matrix.axis == 0:
            squares[area.rows.start : area.rows.stop] = band.sum(1)
        else:
            squares += band.sum(0)
    magnitudes = read(matrix.magnitudes, Area(range(1), range(len(squares))))[0]
    return (magnitudes / squares.sqrt()).float()
