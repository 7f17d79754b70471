"""Limits that hold for a file as a whole. Many parts, each within a limit, would otherwise multiply it."""

from __future__ import annotations

from typing import NamedTuple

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
