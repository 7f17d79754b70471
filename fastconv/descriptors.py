"""What the native module is given, with a name for each field. Offsets and strides are in bytes, unless noted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

Axis = tuple[int, int, int]  # Count, source stride, target stride. There are too many of these to name their fields.


class AddressRange(NamedTuple):
    address: int
    size: int


class Side(NamedTuple):
    """The source or the target of a copy in memory. No access may leave the region."""

    region: AddressRange
    offset: int
    element: int


class MemoryCopy(NamedTuple):
    source: Side
    target: Side
    axes: Sequence[Axis]


class Read(NamedTuple):
    """A copy from one of a job's buffers into a tensor. `target` and the target strides count elements."""

    buffer: int
    offset: int
    element: int
    target: int
    axes: Sequence[Axis]


class Strided(NamedTuple):
    """How a tensor that is not dense lies in memory. The axes go from a dense one to it."""

    element: int
    axes: Sequence[Axis]


class Place(NamedTuple):
    """Where in one of a job's buffers a tensor goes."""

    buffer: int
    offset: int
    strided: Strided | None = None


class Lender(Protocol):
    """Hands the engines pinned and GPU memory. Any thread may call it."""

    def lend(self, key: int, size: int, pinned: bool, /) -> int:
        """Returns an address. Takes back whatever was lent under the same key before."""

    def take_back_all(self) -> None: ...
