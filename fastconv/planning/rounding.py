"""Changes the dtype of an output after it has been planned."""

from __future__ import annotations

from copy import copy as shallow_copy
from dataclasses import replace

from fastconv.io.dtypes import CASTABLE, DType
from fastconv.io.view import Computed
from fastconv.planning.plan import Copy, Dequantized, Gathered, Merged, Output


def in_dtype(output: Output, dtype: DType) -> Output:
    """As if it had been planned in `dtype`: a dequantized or merged weight is rounded to that, and to no other."""
    return output._replace(dtype=dtype, copies=tuple(_computed_in(copy, dtype) for copy in output.copies))


def _is_computed(output: Output) -> bool:
    return any(isinstance(copy.storage, Computed) for copy in output.copies)


def _matrix_in(matrix: Computed, dtype: DType) -> Computed:
    if isinstance(matrix, Gathered):
        return replace(matrix, dtype=dtype, source=in_dtype(matrix.source, dtype))
    if isinstance(matrix, Merged):
        base = in_dtype(matrix.base, dtype) if _is_computed(matrix.base) else matrix.base
        return replace(matrix, dtype=dtype, base=base)
    assert isinstance(matrix, Dequantized)
    changed = shallow_copy(matrix)
    changed.dtype = dtype
    return changed


def _computed_in(copy: Copy, dtype: DType) -> Copy:
    is_cast = copy.dtype != dtype and copy.dtype in CASTABLE and dtype in CASTABLE
    if not is_cast or not isinstance(copy.storage, Computed):
        return copy

    def rescaled(offset: int) -> int:
        row, within = divmod(offset, Computed.PITCH)
        return row * Computed.PITCH + within // copy.dtype.size * dtype.size

    axes = tuple((count, rescaled(source), target) for count, source, target in copy.axes)
    return Copy(_matrix_in(copy.storage, dtype), rescaled(copy.source), dtype, copy.target, axes)
