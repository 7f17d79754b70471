"""Evaluates a table for one rank: which tensors it stores, and which logical boxes lie where in each."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, product
from math import prod
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.view import Shape, View, dense_strides
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Model, Part, TensorId
from fastconv.planning.pattern import (
    ZEROS,
    Extent,
    Segment,
    Stretch,
    crossed,
    extents,
    plain_axes,
    scaled,
    shard_blocks,
)
from fastconv.planning.table import Row, Table

Box = tuple[tuple[int, int], ...]  # Begin and end along each axis.
Position = tuple[int, ...]  # Along a part's index axes: the layer, the expert.


class Placement(NamedTuple):
    """A box of a part within a stored tensor."""

    part: str
    stacked: Mapping[str, int]  # Index axes that are stored axes, counted from the rank's first.
    box: Box
    offset: int
    strides: Shape


class Stack(NamedTuple):
    """The same box of several tensors of one part, such as a layer's experts, within one stored tensor."""

    placed: Placement  # The first of them.
    offsets: Sequence[int]
    indices: Mapping[str, Sequence[int]]  # Each one's place along the index axes that are stored axes.


class Slot(NamedTuple):
    """One stored tensor of one rank."""

    row: Row
    key: str
    position: Mapping[str, int]


class RankMap:
    """A table as it applies to one rank. Layers share their geometry, so it is worked out once per row."""

    def __init__(self, model: Model, table: Table, layout: Layout, rank: Rank) -> None:
        self.model, self.table, self.layout, self.rank = model, table, layout, rank
        self.spans = layout.spans(rank, model.counts)
        self.sizes = {**model.sizes, **table.sizes, **{axis: len(span) for axis, span in self.spans.items()}}
        self.rows = [row for row in table.rows if self._holds(row)]
        self._extents: dict[str, tuple[tuple[Extent, ...], Shape]] = {}
        self._segments: dict[tuple[str, Shape, Shape, Shape], list[Segment]] = {}
        self._stacks: dict[Row, list[Stack]] = {}
        self._stackings: dict[Row, dict[int, str]] = {}
        self._placements: dict[tuple[Row, Shape, Shape, Shape], list[Placement]] = {}

    def _holds(self, row: Row) -> bool:
        chunk, last = self.layout.chunk(self.rank), self.layout.pp * self.layout.vpp - 1
        if row.stage and chunk != (0 if row.stage == "first" else last):
            return False
        return row.values is not None or all(part in self.model.parts for part in row.parts)

    def slots(self) -> Iterator[Slot]:
        """Neighbouring rows with the same fields come layer by layer, as frameworks order them."""
        for fields, group in groupby(self.rows, key=lambda row: row.fields):
            if not fields:  # A model without a family has such a row for each of its tensors.
                yield from (Slot(row, row.key, {}) for row in group)
                continue
            rows = [(row, dict(zip(*self.named(row), strict=True))) for row in group]
            for values in product(*(self.spans[axis] for axis in fields)):
                position = dict(zip(fields, values, strict=True))
                yield from [Slot(row, keys[values], position) for row, keys in rows if values in keys]

    def named(self, row: Row) -> tuple[list[Position], list[str]]:
        """The position and the key of each tensor that the rank stores for a row."""
        held = [self._layers(row) if axis == "layer" else self.spans[axis] for axis in row.fields]
        keys = [row.key]
        # Filling in one field at a time is much faster than formatting each key.
        for axis, values in zip(row.fields, held, strict=True):
            field, local = f"{{{axis}}}", f"{{local_{axis}}}"
            first = self.spans[axis].start
            texts = [(str(row.number(axis, at)), str(row.number(axis, at - first))) for at in values]
            if local in row.key:
                keys = [key.replace(field, text).replace(local, own) for key in keys for text, own in texts]
            else:
                keys = [text.join(pieces) for pieces in [key.split(field) for key in keys] for text, _ in texts]
        return list(product(*held)), keys

    def _layers(self, row: Row) -> Sequence[int]:
        """The rank's layers that have the row and all its parts."""
        layers = row.within("layer", self.spans["layer"])
        for name in row.parts if row.values is None else ():
            layers = self.model.parts[name].row.within("layer", layers)
        return layers

    def stacks(self, row: Row) -> list[Stack]:
        """Its dense placements, with those that differ only in their tensor taken together."""
        if row not in self._stacks:
            alike = defaultdict(list)
            for placed in self.dense_placements(row):
                alike[placed.part, placed.box, placed.strides].append(placed)
            self._stacks[row] = [self._stack(group) for group in alike.values()]
        return self._stacks[row]

    def _stack(self, group: Sequence[Placement]) -> Stack:
        axes = [axis for axis in group[0].stacked if axis in self.spans]
        indices = {axis: [self.spans[axis][placed.stacked[axis]] for placed in group] for axis in axes}
        return Stack(group[0], [placed.offset for placed in group], indices)

    def stacked_positions(self, slot: Slot, stack: Stack) -> list[Position]:
        """Which of its part's tensors a stack holds."""
        count = len(stack.offsets)
        fields = self.model.parts[stack.placed.part].row.fields
        columns = [[slot.position[axis]] * count if axis in slot.position else stack.indices[axis] for axis in fields]
        return list(zip(*columns, strict=True)) if fields else [()] * count

    def shape(self, row: Row) -> Shape:
        if row.pattern not in self._extents:
            axes = extents(row.pattern, self.sizes, self.layout.tp, self.rank.tp)
            self._extents[row.pattern] = axes, tuple(axis.size for axis in axes)
        return self._extents[row.pattern][1]

    def blocks(self, row: Row) -> list[Stretch]:
        """Where the rank's tensor lies in the unsharded one, for formats that record this."""
        self.shape(row)
        return shard_blocks(self._extents[row.pattern][0], self.layout.tp, self.rank.tp)

    def describe_sizes(self, row: Row) -> str:
        axes = dict.fromkeys(word for word in re.findall(r"[\w.]+:?", row.pattern) if word in self.sizes)
        return ", ".join(f"{axis}={extents(axis, self.sizes)[0].size}" for axis in axes)

    def placements(self, row: Row, start: Shape, shape: Shape, strides: Shape) -> list[Placement]:
        """What lies in the box of the row's tensor that has this start and shape, and is stored with these strides."""
        # A stacked tensor may come in a chunk for each layer and expert. These differ only in their indices.
        stacking = self._stacking(row) if any(start) else {}
        indices = {axis: start[index] for index, axis in stacking.items() if start[index]}
        if indices:
            first = tuple(0 if index in stacking else at for index, at in enumerate(start))
            return [
                Placement(part, {axis: at + indices.get(axis, 0) for axis, at in stacked.items()}, box, offset, steps)
                for part, stacked, box, offset, steps in self.placements(row, first, shape, strides)
            ]
        key = (row, start, shape, strides)
        if key not in self._placements:
            segments = self._segments_of(row, start, shape, strides)
            self._placements[key] = [placed for segment in segments for placed in self._place(row, segment)]
        return self._placements[key]

    def dense_placements(self, row: Row) -> list[Placement]:
        """What lies in the whole of the row's tensor, when that is dense."""
        shape = self.shape(row)
        return self.placements(row, (0,) * len(shape), shape, dense_strides(shape))

    def _segments_of(self, row: Row, start: Shape, shape: Shape, strides: Shape) -> list[Segment]:
        """Kept by pattern, since a model without a family has a row for each of its tensors."""
        key = (row.pattern, start, shape, strides)
        if key not in self._segments:
            self.shape(row)
            segments = [Segment(None, 0, ())]
            for axis, begin, size, stride in zip(self._extents[row.pattern][0], start, shape, strides, strict=True):
                segments = crossed(segments, scaled(axis.segments(begin, begin + size), stride, -begin * stride))
            self._segments[key] = segments
        return self._segments[key]

    def _stacking(self, row: Row) -> dict[int, str]:
        """The stored axes that are index axes of all the row's parts."""
        if row not in self._stackings:
            fields = [self.part(row, name).row.fields for name in row.parts]
            axes = plain_axes(row.pattern).items()
            self._stackings[row] = {index: axis for index, axis in axes if all(axis in own for own in fields)}
        return self._stackings[row]

    def part(self, row: Row, name: str) -> Part:
        if row.values is None:
            return self.model.parts[name]
        runs = [run for axis in extents(row.pattern, self.sizes) for run in axis.segments(0, axis.size)[0].runs]
        return Part(tuple(run.axis for run in runs), tuple(run.length for run in runs), row)

    def tensor(self, slot: Slot, placement: Placement) -> TensorId:
        position = tuple(
            slot.position[axis] if axis in slot.position else self.spans[axis][placement.stacked[axis]]
            for axis in self.model.parts[placement.part].row.fields
        )
        return TensorId(placement.part, position)

    def _place(self, row: Row, segment: Segment) -> Iterator[Placement]:
        if segment.part == ZEROS:
            box, strides = tuple((0, run.length) for run in segment.runs), tuple(run.stride for run in segment.runs)
            yield Placement(ZEROS, {}, box, segment.offset, strides)
            return
        name = row.part_for(segment.part)
        part, runs = self.part(row, name), {run.axis: run for run in segment.runs}
        others = [run for run in segment.runs if run.axis not in part.axes]
        foreign = [r.axis for r in others if r.axis not in (*part.row.fields, *self.table.sizes) and r.length > 1]
        missing = [axis for axis in (*part.axes, *part.row.fields) if axis not in runs and axis not in row.fields]
        if foreign or missing:
            raise FastconvError(f"the pattern {row.pattern!r} of {row.key} must use the axes of {name}: {part.axes}.")
        box = tuple((runs[axis].start, runs[axis].start + runs[axis].length) for axis in part.axes)
        strides = tuple(runs[axis].stride for axis in part.axes)
        for steps in product(*(range(run.length) for run in others)):
            stacked = {run.axis: run.start + step for run, step in zip(others, steps, strict=True)}
            offset = segment.offset + sum(run.stride * step for run, step in zip(others, steps, strict=True))
            yield Placement(name, stacked, box, offset, strides)


def volume(box: Box) -> int:
    return prod(end - begin for begin, end in box)


def overlap(a: Box, b: Box) -> Box | None:
    common = tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True))
    return common if all(begin < end for begin, end in common) else None


def narrowed(view: View, box: Box, inner: Box) -> View:
    """The part of a view of `box` that holds `inner`."""
    shape = tuple(end - begin for begin, end in inner)
    return view._replace(offset=view.offset + offset_within(inner, box, view.strides), shape=shape)


def offset_within(inner: Box, outer: Box, strides: Sequence[int]) -> int:
    return sum((a[0] - b[0]) * stride for a, b, stride in zip(inner, outer, strides, strict=True))
