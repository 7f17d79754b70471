"""Weights that a format stores plus a constant: frameworks disagree on whether a norm's weight includes its 1."""

from __future__ import annotations

import struct
from math import prod

from fastconv.errors import FastconvError
from fastconv.io.dtypes import CASTABLE, FP32
from fastconv.io.view import View, dense_view
from fastconv.planning.plan import Copy, Merged, Output

_ONE = struct.pack("<f", 1.0)


class Shifted(Merged):
    """A single row, plus a constant. That is the merge of an adapter whose factors are all ones."""


def shifted(output: Output, amount: float) -> View:
    """output + amount, computed in fp32 and rounded once to the output's dtype."""
    if output.dtype not in CASTABLE:
        raise FastconvError(f"{output.key} is {output.dtype}, but should be bf16, fp16 or fp32.")
    count = prod(output.shape)
    row = output._replace(dtype=FP32, shape=(1, count))
    matrix = Shifted(output.dtype, row.shape, row, _ones(1), _ones(count), amount)
    return dense_view(matrix, 0, output.dtype, output.shape)


def _ones(count: int) -> Output:
    return Output("ones", FP32, (1, count), (Copy(_ONE, 0, FP32, 0, ((count, 0, 1),)),))
