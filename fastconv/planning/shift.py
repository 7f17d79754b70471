"""Weights that a format stores plus a constant: frameworks disagree on whether a norm's weight includes its 1."""

from __future__ import annotations

import struct
from dataclasses import replace
from math import prod

from fastconv.errors import FastconvError
from fastconv.io.dtypes import CASTABLE, FP32
from fastconv.io.view import View, dense_view
from fastconv.planning.plan import Copy, Merged, Output

_ONE = struct.pack("<f", 1.0)
_NOTHING = -0.0  # Adding 0.0 would change the sign of a negative zero.


class Shifted(Merged):
    """A single row, plus a constant. That is the merge of an adapter whose factors are all ones."""


def shifted(output: Output, amount: float) -> View:
    """output + amount, in fp32. Undoing an earlier shift gives back the very bits."""
    if output.dtype not in CASTABLE:
        raise FastconvError(f"{output.key} is {output.dtype}, but should be bf16, fp16 or fp32.")
    earlier = [c.storage for c in output.copies if isinstance(c.storage, Shifted) and c.storage.scale == -amount]
    if len(earlier) == len(output.copies):
        pairs = zip(output.copies, earlier, strict=True)
        copies = tuple(copy._replace(storage=replace(matrix, scale=_NOTHING)) for copy, matrix in pairs)
        output, amount = output._replace(copies=copies), _NOTHING
    count = prod(output.shape)
    row = output._replace(dtype=FP32, shape=(1, count))
    return dense_view(Shifted(FP32, row.shape, row, _ones(1), _ones(count), amount), 0, FP32, output.shape)


def may_round(output: Output) -> bool:
    """Whether it narrows the result of a shift."""
    return output.dtype != FP32 and bool(output.copies) and isinstance(output.copies[0].storage, Shifted)


def _ones(count: int) -> Output:
    return Output("ones", FP32, (1, count), (Copy(_ONE, 0, FP32, 0, ((count, 0, 1),)),))
