"""Adapted matrices in plain torch: their values, and how far another correct merge may lie from those."""

from __future__ import annotations

import torch
from torch import Tensor

from fastconv.planning.plan import Merged
from fastconv.run.to_tensors.tensors import torch_dtype
from fastconv.verify.quantized import ReadBox


def values(matrix: Merged, rows: range, columns: range, read: ReadBox) -> Tensor:
    """A box of the matrix, in fp32."""
    b, a = _factors(matrix, rows, columns, read)
    return read(matrix.base, rows, columns).float() + (b @ a) * matrix.scale


def tolerance(matrix: Merged, rows: range, columns: range, read: ReadBox) -> Tensor:
    """The order of the sum is free, and so the final rounding may fall the other way."""
    b, a = _factors(matrix, rows, columns, read)
    terms = a.shape[0] + 2
    from_order = (b.abs() @ a.abs()) * abs(matrix.scale) * terms * 2.0**-22
    result_type = torch.finfo(torch_dtype(matrix.dtype))
    one_rounding = (values(matrix, rows, columns, read).abs() + result_type.tiny) * result_type.eps * 1.01
    return from_order + one_rounding


def _factors(matrix: Merged, rows: range, columns: range, read: ReadBox) -> tuple[Tensor, Tensor]:
    rank = range(matrix.b.shape[1])
    return read(matrix.b, rows, rank).float(), read(matrix.a, rank, columns).float()
