"""The numbers by which the native module knows elements and faults."""

from __future__ import annotations

from fastconv import _native
from fastconv.io.dtypes import CASTABLE, DTYPES, DType

# Without a cast only the width matters.
_ELEMENTS = {dtype.name: _native.elements[dtype.name if dtype in CASTABLE else f"raw{dtype.size}"] for dtype in DTYPES}


def element(dtype: DType) -> int:
    return _ELEMENTS[dtype.name]


def fault_message(subject: str, faults: int, dtype: DType) -> str:
    if faults & _native.overflowed:
        return f"{subject} holds a finite value that is too large for {dtype}. Choose a wider --dtype."
    return f"{subject} holds a NaN or an infinity, which cannot be quantized. Repair it, or leave it out with --skip."
