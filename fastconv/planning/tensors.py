"""Where each logical tensor's elements lie.

An expert model has a hundred thousand tensors that differ only in their place in a file. Their geometry is held once,
and a `Tensor` is made only for those that are asked for.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from fastconv._native import acyclic
from fastconv.io.dtypes import DType
from fastconv.io.view import Shape, Storage, View
from fastconv.planning.model import TensorId
from fastconv.planning.placement import Box, Placement, Position, offset_within, overlap
from fastconv.planning.plan import Axes, Copy, Output


class Piece(NamedTuple):
    """A box of a logical tensor, and where its elements lie."""

    box: Box
    storage: Storage
    offset: int
    strides: Shape
    dtype: DType
    origin: str
    key: str

    @property
    def view(self) -> View:
        shape = tuple(end - begin for begin, end in self.box)
        return View(self.storage, self.offset, self.dtype, shape, self.strides)

    def output(self) -> Output:
        return Output.of(f"{self.origin}: {self.key}", self.view)


@dataclass(slots=True)
class Tensor:
    """Pieces that cover a logical tensor exactly once. They may be stored wider than its `dtype`."""

    dtype: DType
    pieces: dict[Box, Piece] = field(default_factory=dict)


class Series(NamedTuple):
    """The same piece of many tensors. `placed` says where it lies within each of `views`."""

    placed: Placement
    views: Sequence[View]
    origins: Sequence[str]
    keys: Sequence[str]

    def piece(self, number: int) -> Piece:
        placed, view = self.placed, self.views[number]
        offset = view.offset + placed.offset
        return Piece(
            placed.box, view.storage, offset, placed.strides, view.dtype, self.origins[number], self.keys[number]
        )


@dataclass(frozen=True, eq=False)
class UniformTensors:
    """Tensors of one part that have the same dtype and the same pieces. `numbers` finds each in the series."""

    dtype: DType
    numbers: Mapping[Position, int]
    series: Sequence[Series]

    def tensor(self, position: Position) -> Tensor:
        pieces = (series.piece(self.numbers[position]) for series in self.series)
        return Tensor(self.dtype, {piece.box: piece for piece in pieces})

    def copies(self, placed: Placement, positions: Sequence[Position], offsets: Sequence[int]) -> list[Copy]:
        numbers = list(map(self.numbers.__getitem__, positions))
        copies: list[Copy] = []
        for series in self.series:
            common = _intersect(series.placed.box, series.placed.strides, placed.box, placed.strides)
            if common is None:
                continue
            source, target, axes = series.placed.offset + common.source, common.target, common.axes
            views = map(series.views.__getitem__, numbers)
            copies += [
                acyclic(Copy, view.storage, view.offset + source, view.dtype, offset + target, axes)
                for view, offset in zip(views, offsets, strict=True)
            ]
        return copies


class Tensors(MutableMapping[TensorId, Tensor]):
    """A model's tensors. Visiting every value makes every `Tensor`, which the other methods avoid."""

    def __init__(self) -> None:
        self._parts: dict[str, dict[Position, Tensor | UniformTensors]] = defaultdict(dict)

    def __getitem__(self, id: TensorId) -> Tensor:
        found = self._parts[id.part][id.position]
        if isinstance(found, UniformTensors):
            found = self[id] = found.tensor(id.position)  # Kept, because the caller may change it.
        return found

    def __setitem__(self, id: TensorId, tensor: Tensor) -> None:
        self._parts[id.part][id.position] = tensor

    def __delitem__(self, id: TensorId) -> None:
        del self._parts[id.part][id.position]

    def __iter__(self) -> Iterator[TensorId]:
        return (TensorId(part, position) for part, held in list(self._parts.items()) for position in held)

    def __len__(self) -> int:
        return sum(map(len, self._parts.values()))

    def add_uniform(self, part: str, uniform: UniformTensors) -> None:
        self._parts[part].update(dict.fromkeys(uniform.numbers, uniform))

    def of_part(self, part: str) -> Mapping[Position, Tensor | UniformTensors]:
        return self._parts[part]

    def dtype_counts(self) -> Counter[DType]:
        return Counter([found.dtype for held in self._parts.values() for found in held.values()])

    def with_dtype(self, dtype: DType) -> list[TensorId]:
        return [
            TensorId(part, position)
            for part, held in self._parts.items()
            for position, found in held.items()
            if found.dtype == dtype
        ]

    def copies(
        self, part: str, placed: Placement, positions: Sequence[Position], offsets: Sequence[int]
    ) -> tuple[list[Copy], set[DType]]:
        """Puts the box `placed` of each of a part's tensors at its own offset. Also returns the tensors' dtypes."""
        held = self._parts[part]
        sources = list(map(held.__getitem__, positions))
        first = sources[0]
        if isinstance(first, UniformTensors) and sources.count(first) == len(sources):
            return first.copies(placed, positions, offsets), {first.dtype}
        copies: list[Copy] = []
        for source, position, offset in zip(sources, positions, offsets, strict=True):
            if isinstance(source, UniformTensors):
                copies += source.copies(placed, [position], [offset])
            else:
                copies += copies_into(placed, source.pieces.values(), offset)
        return copies, {source.dtype for source in sources}


def copies_into(placed: Placement, pieces: Iterable[Piece], offset: int | None = None) -> Iterator[Copy]:
    """Those that put the box `placed` at its own offset, or at the one that is given."""
    offset = placed.offset if offset is None else offset
    for piece in pieces:
        if common := _intersect(piece.box, piece.strides, placed.box, placed.strides):
            yield Copy(piece.storage, piece.offset + common.source, piece.dtype, offset + common.target, common.axes)


class _Common(NamedTuple):
    """What two boxes share: where it starts in each, and the axes of the copy."""

    source: int
    target: int
    axes: Axes


@lru_cache(maxsize=8192)  # Every layer asks the same questions.
def _intersect(source: Box, source_strides: Shape, target: Box, target_strides: Shape) -> _Common | None:
    common = overlap(source, target)
    if common is None:
        return None
    steps = zip(common, source_strides, target_strides, strict=True)
    axes = tuple((end - begin, src, dst) for (begin, end), src, dst in steps if end - begin > 1)
    return _Common(offset_within(common, source, source_strides), offset_within(common, target, target_strides), axes)
