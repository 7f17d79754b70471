"""Which bytes of which files an output is made from.

A guess that is too small is never a fault: whatever a job reads beyond its needs, it fetches for itself.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

from fastconv.io.view import File
from fastconv.planning.plan import Axes, Copy, Dequantized, Gathered, Merged, Output
from fastconv.planning.slicing import Area, part_of
from fastconv.planning.transformed import Transformed

GAP_BYTES = 256 << 10  # A wider gap between the rows of a copy is not read through.
_WIDEST_CELL = 256  # Codes are decoded in whole cells, of at most this many columns.


class Need(NamedTuple):
    """`rows` runs of `length` bytes, which begin `pitch` apart. Every rank knows the file by the same number."""

    file: int
    offset: int
    length: int
    rows: int = 1
    pitch: int = 0

    @property
    def size(self) -> int:
        return self.rows * self.length

    @property
    def end(self) -> int:
        return self.offset + (self.rows - 1) * self.pitch + self.length

    @property
    def span(self) -> Need:
        """With the gaps between its rows."""
        return Need(self.file, self.offset, self.end - self.offset)


def joined(needs: Iterable[Need], gap: int = 0, longest: float = float("inf")) -> list[Need]:
    """Sorted spans that cover the needs. Those that overlap are one, and so are neighbours, up to `longest`."""
    spans: list[Need] = []
    for need in sorted(needs):
        if spans and spans[-1].file == need.file:
            last = spans[-1]
            length = max(last.end, need.end) - last.offset
            if need.offset < last.end or (need.offset <= last.end + gap and length <= longest):
                spans[-1] = Need(last.file, last.offset, length)
                continue
        spans.append(need.span)
    return spans


class PackedRows(NamedTuple):
    """A copy's source as rows, and the axes that read them once they lie side by side."""

    length: int
    rows: int
    pitch: int
    axes: Axes


@lru_cache(maxsize=1024)
def _packing(axes: Axes, width: int) -> PackedRows:
    moving = [at for at, (count, step, _) in enumerate(axes) if count > 1 and step > 0]
    inner = sorted(moving, key=lambda at: axes[at][1], reverse=True)
    outer: list[int] = []  # Together, these step evenly from row to row.
    pitch = 0
    while inner and (not outer or axes[inner[0]][0] * axes[inner[0]][1] == pitch):
        outer.append(inner.pop(0))
        pitch = axes[outer[-1]][1]
    rows = prod(axes[at][0] for at in outer)
    length = width + sum((axes[at][0] - 1) * axes[at][1] for at in inner)
    if length >= pitch:
        return PackedRows((rows - 1) * pitch + length, 1, 0, axes)
    packed = list(axes)
    for at in outer:
        count, step, target = axes[at]
        packed[at] = count, step // pitch * length, target
    return PackedRows(length, rows, pitch, tuple(packed))


class Catalog:
    """Numbers the files. Ranks that see different files under one name give them different numbers."""

    def __init__(self) -> None:
        self.files: dict[int, File] = {}
        self._numbers: dict[File, int] = {}

    def number_of(self, file: File) -> int:
        if file not in self._numbers:
            identity = ascii((str(file.absolute), file.size, file.modified, file.changed))
            number = int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8], "little")
            self._numbers[file], self.files[number] = number, file
        return self._numbers[file]

    def packed(self, copy: Copy) -> tuple[Need, Axes] | None:
        """Just the bytes of the copy, and its axes among those. None if it must be read where it lies."""
        file = copy.storage
        if not isinstance(file, File) or file.checksums:  # A checksum is summed from the gaps too.
            return None
        length, rows, pitch, axes = _packing(copy.axes, copy.dtype.size)
        if pitch - length >= GAP_BYTES:
            return None
        return Need(self.number_of(file), copy.source, length, rows, pitch), axes

    def needs(self, outputs: Iterable[Output]) -> list[Need]:
        packed: list[Need] = []
        runs: list[Need] = []
        for output in outputs:
            for copy in output.copies:
                if found := self.packed(copy):
                    packed.append(found[0])
                else:
                    runs.extend(self._runs(copy))
        return list(dict.fromkeys(packed + joined(runs)))

    def _runs(self, copy: Copy) -> Iterator[Need]:
        """What the engine reads for a copy, with the narrow gaps."""
        if not isinstance(copy.storage, File):
            for behind in _copies_behind(copy):
                yield from self._runs(behind)
            return
        length, rows, pitch, _ = _packing(copy.axes, copy.dtype.size)
        need = Need(self.number_of(copy.storage), copy.source, length, rows, pitch)
        if pitch - length < GAP_BYTES:
            yield need.span
        else:
            yield from (Need(need.file, need.offset + row * pitch, length) for row in range(rows))


def _copies_behind(copy: Copy) -> Iterable[Copy]:
    """Those that supply the inputs of a copy from a computed storage."""
    match matrix := copy.storage:
        case Transformed():
            return matrix.source.copies
        case Gathered():
            return _within(matrix.source, Area.of(copy.view()))
        case Merged():
            area, rank = Area.of(copy.view()), range(matrix.b.shape[1])
            factors = _within(matrix.b, Area(area.rows, rank)) + _within(matrix.a, Area(rank, area.columns))
            return _within(matrix.base, area) + factors
        case Dequantized():
            return _encoded_copies(matrix, Area.of(copy.view()))
    return ()


def _encoded_copies(matrix: Dequantized, area: Area) -> Iterator[Copy]:
    decoding, (rows, columns) = matrix.decoding, matrix.shape
    area = area.in_blocks(1, _WIDEST_CELL).scaled(1, _WIDEST_CELL, matrix.shape)
    height, width = decoding.codes.shape
    yield from _within(decoding.codes, Area(_share(area.rows, rows, height), _share(area.columns, columns, width)))
    down, across = decoding.block
    for part in filter(None, (decoding.scales, decoding.zeros)):
        if decoding.groups is not None:
            yield from part.copies
        elif down == 0:  # The blocks run on from row to row.
            weights = range(area.rows.start * columns, area.rows.stop * columns)
            yield from _within(part, Area(range(1), weights).in_blocks(1, across))
        else:
            yield from _within(part, area.in_blocks(down, across))
    for part in filter(None, (decoding.groups, decoding.table)):
        yield from part.copies


def _share(part: range, whole: int, other: int) -> range:
    """The same share of another length, rounded outwards."""
    return range(part.start * other // whole, -(-part.stop * other // whole))


def _within(matrix: Output, area: Area) -> tuple[Copy, ...]:
    return (part_of(matrix, area.window(matrix.shape[1])) or matrix).copies
