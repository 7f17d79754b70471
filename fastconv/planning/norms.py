"""DoRA as merges. A first pass sums the squares of each row or column; then the matrix is scaled as it is read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fastconv.io.dtypes import FP32
from fastconv.io.view import Constant, dense_view
from fastconv.planning.plan import Merged, Normalized, Output, computed_view, filled, transposed

# The terms of one sum, for rows and for columns. So a box that fits the engine's buffers has long runs either way.
_TERMS = (4096, 256)
_LINES = 512  # In one output, which is one thread's work.


class PartialSums(NamedTuple):
    """Some of the squares of the rows or columns from `first` on, summed in fp32."""

    first: int
    sums: Output


def partial_sums(matrix: Normalized) -> Iterator[PartialSums]:
    key = matrix.base.key
    squares = computed_view(Merged(FP32, matrix.shape, matrix.base, matrix.b, matrix.a, matrix.scale, "square"))
    by_term = transposed(squares) if matrix.axis == 0 else squares
    terms, lines = by_term.shape
    for start in range(0, terms, _TERMS[matrix.axis]):
        count = min(_TERMS[matrix.axis], terms - start)
        summands = Output.of(key, by_term.narrow(0, start, count))
        sums = computed_view(Merged(FP32, (1, lines), filled((1, lines), 0), filled((1, count), 1), summands, 1.0))
        for first in range(0, lines, _LINES):
            yield PartialSums(first, Output.of(key, sums.narrow(1, first, min(_LINES, lines - first))))


def scaled(matrix: Normalized, factors: Constant) -> Merged:
    """`factors` are each magnitude over its norm, in fp32."""
    key, (rows, columns) = matrix.base.key, matrix.shape
    unscaled = Merged(FP32, matrix.shape, matrix.base, matrix.b, matrix.a, matrix.scale)
    if matrix.axis == 0:
        b, a = Output.of(key, dense_view(factors, 0, FP32, (rows, 1))), filled((1, columns), 1)
    else:
        b, a = filled((rows, 1), 1), Output.of(key, dense_view(factors, 0, FP32, (1, columns)))
    return Merged(matrix.dtype, matrix.shape, Output.of(key, computed_view(unscaled)), b, a, 1.0, "multiply")
