"""Limits that hold for a file as a whole. Many parts, each within a limit, would otherwise multiply it."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.limits import ALWAYS_INFLATED, MAX_INFLATION, MAX_PICKLE_STEPS, MAX_TENSORS, STORED_BYTES_PER_INDEX_STEP


class Limit(NamedTuple):
    always: int
    per_byte: float  # Of the file's size, in addition.
    fault: str


INFLATED_BYTES = Limit(
    ALWAYS_INFLATED, MAX_INFLATION, f"it would inflate to more than the limit of {MAX_INFLATION} times its size."
)
TENSOR_BYTES = Limit(
    ALWAYS_INFLATED,
    MAX_INFLATION,
    f"it repeats its data more than the limit of {MAX_INFLATION} times. Save its tensors contiguous.",
)
STEPS = Limit(
    MAX_PICKLE_STEPS,
    1 / STORED_BYTES_PER_INDEX_STEP,
    "reading it takes more than the limit of steps for a file of its size.",
)
RECORDS = Limit(MAX_TENSORS, 1 / 64, "its archives list more than the limit of records for a file of its size.")


class Allowance:
    """What reading one file has cost so far."""

    def __init__(self, subject: object, size: int) -> None:
        self._subject, self._size = subject, size
        self._spent: Counter[Limit] = Counter()

    def spend(self, limit: Limit, amount: int) -> None:
        self._spent[limit] += amount
        if self._spent[limit] > limit.always + limit.per_byte * self._size:
            raise FastconvError(f"{self._subject}: {limit.fault}")
