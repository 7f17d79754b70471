"""Views of outputs: the copies that make a strided selection of an output's elements, and nothing else.

A copy fills a box of its output, and a window selects another. Their axes need not agree: the window may see rows
where the copy sees heads. So the window is cut into boxes along whose axes the copy's indices advance evenly.
An output that is quantized has no copies: see quantized_slices.py.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from fastconv.io.dtypes import DType
from fastconv.io.view import Computed, Shape, View, dense_strides
from fastconv.planning.plan import Axes, Copy, Output

_MOST_AXES = 8  # Of a copy, in the engine.
_MOST_BOXES = 2048  # Beyond this, reading the whole output is quicker than cutting on.


class Window(NamedTuple):
    """A strided selection from a flat array, in elements."""

    offset: int
    shape: Shape
    strides: Shape

    @staticmethod
    @lru_cache(maxsize=1024)
    def dense(shape: Shape) -> Window:
        return Window(0, shape, dense_strides(shape))

    @property
    def end(self) -> int:
        """Just past its last element."""
        return self.offset + _extent(self.shape, self.strides)

    @property
    def is_nested(self) -> bool:
        """Whether each axis steps over all the smaller ones, so that no element is selected twice."""
        return _is_nested(self.shape, self.strides)


@lru_cache(maxsize=1024)
def _extent(shape: Shape, strides: Shape) -> int:
    return 0 if 0 in shape else 1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))


@lru_cache(maxsize=1024)
def _is_nested(shape: Shape, strides: Shape) -> bool:
    extent = 1
    for stride, count in sorted(zip(strides, shape, strict=True)):
        if count > 1 and stride < extent:
            return False
        extent += (count - 1) * stride
    return True


class Area(NamedTuple):
    """A box of a matrix."""

    rows: range
    columns: range

    @staticmethod
    def whole(shape: Shape) -> Area:
        return Area(range(shape[0]), range(shape[1]))

    @staticmethod
    def of(view: View) -> Area:
        """What a view of a computed matrix touches."""
        top, left = divmod(view.offset, Computed.PITCH)
        bottom, right = divmod(view.offset + view.span, Computed.PITCH)
        return Area(range(top, bottom + 1), range(left // view.dtype.size, right // view.dtype.size))

    def window(self, pitch: int) -> Window:
        """Where it lies in a dense matrix with rows of that length."""
        return Window(self.rows.start * pitch + self.columns.start, self.shape, (pitch, 1))

    def in_blocks(self, rows: int, columns: int) -> Area:
        """The blocks of this size that it touches."""
        return Area(_touched(self.rows, rows), _touched(self.columns, columns))

    def scaled(self, rows: int, columns: int, shape: Shape) -> Area:
        """What these blocks cover of a matrix with that shape. The last may be ragged."""
        return Area(_covered(self.rows, rows, shape[0]), _covered(self.columns, columns, shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)


def _touched(span: range, size: int) -> range:
    return range(span.start // size, -(-span.stop // size))


def _covered(blocks: range, size: int, limit: int) -> range:
    return range(blocks.start * size, min(blocks.stop * size, limit))


def selected(output: Output, window: Window, places: Window) -> list[Copy] | None:
    """Copies that put the window's elements at `places`, which has the same shape. None if there are no such few."""
    if 0 in window.shape:
        return []
    copies = []
    for copy in output.copies:
        pieces = _pieces(copy.axes, window.offset - copy.target, window.shape, window.strides, places.strides)
        if pieces is None:
            return None
        for source, target, axes in pieces:
            if len(axes) > _MOST_AXES or (copy.storage.is_computed and _is_diagonal(axes)):
                return None
            copies.append(Copy(copy.storage, copy.source + source, copy.dtype, places.offset + target, axes))
    return copies


def part_of(output: Output, window: Window) -> Output | None:
    """The window's elements as an output of their own. None if that would take too many copies."""
    copies = selected(output, window, Window.dense(window.shape))
    return None if copies is None else Output(output.key, output.dtype, window.shape, tuple(copies))


def _is_diagonal(axes: Axes) -> bool:
    """The engine steps through a computed matrix along its rows or its columns, but not both at once."""
    return any(source > Computed.PITCH and source % Computed.PITCH for _, source, _ in axes)


def may_overlap(nested: Window, other: Window) -> bool:
    """Whether two windows on one array share an element, or are too intricate to tell."""
    if nested.end <= other.offset or other.end <= nested.offset:
        return False
    axes = tuple((count, 0, stride) for count, stride in zip(nested.shape, nested.strides, strict=True))
    return _pieces(axes, other.offset - nested.offset, other.shape, other.strides, other.strides) != ()


def reinterpreted(output: Output, dtype: DType) -> Output | None:
    """The same bytes as a flat output of another dtype. None unless they are stored as they are, in whole elements."""
    old, new, copies = output.dtype.size, dtype.size, []
    for copy in output.copies:
        if copy.dtype != output.dtype or copy.storage.is_computed:
            return None
        in_bytes = [(count, source, target * old) for count, source, target in _outermost_first(copy.axes)]
        *outer, (run, _, _) = _merged([*in_bytes, (old, 1, 1)])
        if any(size % new for size in (run, copy.target * old, *(target for _, _, target in outer))):
            return None
        axes = (*((count, source, target // new) for count, source, target in outer), (run // new, new, 1))
        copies.append(Copy(copy.storage, copy.source, dtype, copy.target * old // new, axes))
    return Output(output.key, dtype, (prod(output.shape) * old // new,), tuple(copies))


def _outermost_first(axes: Iterable[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    moving = [(count, source, target) for count, source, target in axes if count > 1]
    return sorted(moving, key=lambda axis: axis[2], reverse=True)


def _merged(axes: Iterable[tuple[int, int, int]]) -> Axes:
    """Joins neighbours of which the outer one only continues the inner one."""
    merged: list[tuple[int, int, int]] = []
    for count, source, target in axes:
        if merged:
            outer_count, outer_source, outer_target = merged[-1]
            if (outer_source, outer_target) == (count * source, count * target):
                merged.pop()
                count *= outer_count
        merged.append((count, source, target))
    return tuple(merged)


class _Point(NamedTuple):
    """An element, or a step from one element to another."""

    position: int  # In the output, less what the axes of the copy that have been dealt with account for.
    source: int  # What those axes add to the source's address.
    target: int

    def plus(self, times: int, step: _Point) -> _Point:
        return _Point(*(mine + times * theirs for mine, theirs in zip(self, step, strict=True)))

    def past_axis(self, source: int, stride: int) -> _Point:
        steps, rest = divmod(self.position, stride)
        return _Point(rest, self.source + steps * source, self.target)


class _Box(NamedTuple):
    """Part of a window."""

    first: _Point
    axes: tuple[tuple[int, _Point], ...]  # Count and step.

    def with_axis(self, axis: int, *axes: tuple[int, _Point]) -> _Box:
        replaced = (*self.axes[:axis], *axes, *self.axes[axis + 1 :])
        return _Box(self.first, tuple((count, step) for count, step in replaced if count > 1))

    def cut(self, axis: int, at: int) -> list[_Box]:
        count, step = self.axes[axis]
        rest = _Box(self.first.plus(at, step), self.axes)
        return [rest.with_axis(axis, (count - at, step)), self.with_axis(axis, (at, step))]

    def reach(self, moves: list[int]) -> int:
        """How far a number grows over the box, if each axis's step adds its move."""
        return sum((count - 1) * move for (count, _), move in zip(self.axes, moves, strict=True))

    def cut_at(self, moves: list[int], room: int) -> list[_Box]:
        """Cuts off the leading steps, of the axis that moves most, over which the number grows by less than `room`."""
        axis = moves.index(max(moves))
        others = self.reach(moves) - (self.axes[axis][0] - 1) * moves[axis]
        return self.cut(axis, max(1, -((others - room) // moves[axis])))


@lru_cache(maxsize=8192)  # Every layer and every expert asks the same questions.
def _pieces(
    copy: Axes, start: int, shape: Shape, strides: Shape, targets: Shape
) -> tuple[tuple[int, int, Axes], ...] | None:
    """Where a window meets a copy: source offset, target offset and axes. `start` counts from the copy's target."""
    steps = zip(shape, strides, targets, strict=True)
    axes = tuple((count, _Point(stride, 0, target)) for count, stride, target in steps if count > 1)
    boxes, tried = [_Box(_Point(start, 0, 0), axes)], 0
    # The last axis holds a single element, which rules out those in the gaps of a copy.
    for count, source, stride in (*_merged(_outermost_first(copy)), (1, 0, 1)):
        waiting, boxes = boxes, []
        while waiting:
            tried += 1
            if tried > _MOST_BOXES:
                return None
            box = waiting.pop()
            last = box.first.position + box.reach([step.position for _, step in box.axes])
            if last < 0 or box.first.position >= count * stride:
                continue
            if parts := _cut_at_carry(box, stride) or _cut_at_edge(box, count, stride):
                waiting += parts
            else:
                axes = tuple((size, step.past_axis(source, stride)) for size, step in box.axes)
                boxes.append(_Box(box.first.past_axis(source, stride), axes))
    return tuple(map(_piece, boxes))


def _piece(box: _Box) -> tuple[int, int, Axes]:
    axes = _outermost_first((count, step.source, step.target) for count, step in box.axes)
    return box.first.source, box.first.target, _merged(axes)


def _cut_at_carry(box: _Box, stride: int) -> list[_Box]:
    """Cuts a box whose remainders add up to a further step of the copy's axis, as a flat run does between rows."""
    moves = [step.position % stride for _, step in box.axes]
    room = stride - box.first.position % stride
    if box.reach(moves) < room:
        return []
    for axis, ((count, step), move) in enumerate(zip(box.axes, moves, strict=True)):
        period = stride // gcd(move, stride)  # After this many steps, the remainder is the same again.
        if move and count > period:
            if count % period:
                return box.cut(axis, count - count % period)
            return [box.with_axis(axis, (count // period, step.plus(period - 1, step)), (period, step))]
    return box.cut_at(moves, room)


def _cut_at_edge(box: _Box, count: int, stride: int) -> list[_Box]:
    """Cuts a box that lies partly before the first step of the copy's axis, or partly after the last."""
    moves = [step.position // stride for _, step in box.axes]
    first = box.first.position // stride
    if first < 0:
        return box.cut_at(moves, -first)
    if first + box.reach(moves) >= count:
        return box.cut_at(moves, count - first)
    return []
