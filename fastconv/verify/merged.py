"""Adapted matrices in plain torch: their values, and how far another correct merge may lie from those."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from fastconv.planning.plan import Merged, Normalized
from fastconv.run.to_tensors.tensors import torch_dtype
from fastconv.verify.quantized import ReadBox

_BAND_ELEMENTS = 1 << 21
_NORM_ERROR = 2.0**-12  # Of a few thousand squares, summed in fp32.


def values(matrix: Merged, rows: range, columns: range, read: ReadBox) -> Tensor:
    """A box of the matrix, in fp32."""
    return _sum(matrix, rows, columns, read) * _gain(matrix, rows, columns, read)


def tolerance(matrix: Merged, rows: range, columns: range, read: ReadBox) -> Tensor:
    """The order of the sum is free, and so the final rounding may fall the other way."""
    b, a = _factors(matrix, rows, columns, read)
    terms = a.shape[0] + 2
    from_order = (b.abs() @ a.abs()) * abs(matrix.scale) * terms * 2.0**-22
    result_type = torch.finfo(torch_dtype(matrix.dtype))
    share = result_type.eps * 1.01 + (_NORM_ERROR if isinstance(matrix, Normalized) else 0)
    from_rounding = (values(matrix, rows, columns, read).abs() + result_type.tiny) * share
    return from_order * _gain(matrix, rows, columns, read).abs() + from_rounding


def _sum(matrix: Merged, rows: range, columns: range, read: ReadBox) -> Tensor:
    b, a = _factors(matrix, rows, columns, read)
    return read(matrix.base, rows, columns).float() + (b @ a) * matrix.scale


def _gain(matrix: Merged, rows: range, columns: range, read: ReadBox) -> Tensor:
    """What DoRA multiplies a box by."""
    if not isinstance(matrix, Normalized):
        return torch.ones(())
    gains = _gains(matrix, read)
    return gains[rows.start : rows.stop, None] if matrix.axis == 0 else gains[columns.start : columns.stop]


@lru_cache(maxsize=4)
def _gains(matrix: Normalized, read: ReadBox) -> Tensor:
    height, width = matrix.shape
    squares = torch.zeros(matrix.shape[matrix.axis], dtype=torch.float64)
    step = max(_BAND_ELEMENTS // width, 1)
    for top in range(0, height, step):
        band = _sum(matrix, range(height)[top : top + step], range(width), read).double().square()
        if matrix.axis == 0:
            squares[top : top + step] = band.sum(1)
        else:
            squares += band.sum(0)
    magnitudes = read(matrix.magnitudes, range(1), range(len(squares)))[0]
    return (magnitudes / squares.sqrt()).float()


def _factors(matrix: Merged, rows: range, columns: range, read: ReadBox) -> tuple[Tensor, Tensor]:
    rank = range(matrix.b.shape[1])
    return read(matrix.b, rows, rank).float(), read(matrix.a, rank, columns).float()
