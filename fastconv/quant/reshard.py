"""Moves quantized weights as they are: values and scales are cut and joined together, and never recomputed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from fastconv._native import acyclic
from fastconv.io.view import Computed, Shape
from fastconv.planning.plan import Axes, Copy, Output
from fastconv.quant.module import Grid, Unsplittable, blocks_in
from fastconv.quant.packed import Packed, PackedLayout


class _Cells(NamedTuple):
    """The part of a grid that goes with a box of weights, as a copy from the start of its stored tensor.

    repeats: They are scales of whole rows, which the rows' first columns bring too.
    """

    source: int
    target: int
    axes: Axes
    repeats: bool


class _Span(NamedTuple):
    """A box of weights along one axis: where it lies in the source and in the target, and how long those are."""

    size: int
    source: int
    target: int
    source_size: int
    target_size: int

    def keeps_whole(self, cell: int) -> bool:
        """Whether it moves whole cells of this size. The last may be ragged, if it stays the last."""
        at_both_ends = self.source + self.size == self.source_size and self.target + self.size == self.target_size
        return self.source % cell == self.target % cell == 0 and (self.size % cell == 0 or at_both_ends)


class _Refusal(Exception):
    """What a tensor would do, for a message that names it."""


def is_packed(output: Output) -> bool:
    return any(isinstance(copy.storage, Packed) for copy in output.copies)


def repacked(output: Output) -> list[Output]:
    """The stored tensors for an output whose copies read packed weights."""
    try:
        return _repacked(output)
    except _Refusal as refusal:
        raise Unsplittable(
            f"{output.key} would {refusal}. Choose another layout, or dequantize with --dtype."
        ) from None


def _repacked(output: Output) -> list[Output]:
    sources = [copy.storage for copy in output.copies if isinstance(copy.storage, Packed)]
    if len(sources) < len(output.copies):
        raise _Refusal("mix quantized and other weights")
    first = sources[0]
    if _is_whole(output, first):
        return [Output.of(output.key + suffix, view) for suffix, view in first.views.items()]
    grids = first.form.first.grids
    if not grids or len({_kind(form) for form in {source.form for source in sources}}) > 1 or len(output.shape) < 2:
        raise _Refusal("cut or join weights whose scales allow neither")

    *stack, rows, columns = output.shape
    places = [divmod(copy.target, rows * columns) for copy in output.copies]
    moves = [
        _moved(source.form, copy.source, copy.axes, target, (rows, columns))
        for source, copy, (_, target) in zip(sources, output.copies, places, strict=True)
    ]
    outputs = {}
    for suffix, grid in grids.items():
        shape, dtype = grid.shape_for(rows, columns), grid.view.dtype
        size = prod(shape)
        copies: list[Copy] = []
        repeated: list[Copy] = []
        for source, (matrix, _), moved in zip(sources, places, moves, strict=True):
            view, cells = source.views[suffix], moved[suffix]
            target = matrix * size + cells.target
            copy = acyclic(Copy, view.storage, view.offset + cells.source, dtype, target, cells.axes)
            (repeated if cells.repeats else copies).append(copy)
        outputs[suffix] = Output(output.key + suffix, dtype, (*stack, *shape), tuple(copies))
        if repeated:
            _check_repeats(copies, repeated)
    if first.views.keys() == grids.keys():
        return list(outputs.values())
    return first.form.scheme.rejoined(output.key, output.shape, outputs, [source.module for source in sources])


def _check_repeats(copies: Sequence[Copy], repeated: Sequence[Copy]) -> None:
    """Tensor-parallel ranks each hold the scales of whole rows, which are small."""

    def contents(copy: Copy) -> bytes:
        return copy.storage.read(copy.source, copy.view().span)

    kept = {copy.target: contents(copy) for copy in copies}
    if any(kept.get(copy.target) != contents(copy) for copy in repeated):
        raise _Refusal("join parts of rows that have different scales")


def _is_whole(output: Output, source: Packed) -> bool:
    """A tensor that interleaves several parts has a copy for each."""
    has_its_shape = output.shape == source.form.shape
    return has_its_shape and all(copy.storage is source and _stays(copy, source) for copy in output.copies)


def _stays(copy: Copy, source: Packed) -> bool:
    """Whether each weight keeps its row and column."""

    def index(offset: int) -> int:
        row, across = divmod(offset, Computed.PITCH)
        return row * source.form.shape[-1] + across // source.form.dtype.size

    moves = [(copy.source, copy.target), *((step, to) for count, step, to in copy.axes if count > 1)]
    return all(index(offset) == target for offset, target in moves)


def _kind(form: PackedLayout) -> object:
    """Weights can be joined if this is the same."""
    grids = (form.first.grids or {}).items()
    return form.scheme, tuple((suffix, grid.view.dtype, grid.rows, grid.columns) for suffix, grid in grids)


@lru_cache(maxsize=4096)  # Every layer and expert moves the same way.
def _moved(form: PackedLayout, source: int, axes: Axes, target: int, shape: Shape) -> dict[str, _Cells]:
    """What a copy of weights, into a matrix of `shape`, means for each grid."""
    width = form.dtype.size
    rows = columns = 1
    for count, source_step, target_step in axes:
        down, across = divmod(source_step, Computed.PITCH)
        if count > 1 and target_step != down * shape[1] + across // width:
            raise _Refusal("reorder quantized weights")
        rows += (count - 1) * down
        columns += (count - 1) * across // width
    top, left = divmod(source, Computed.PITCH)
    matrix, top = divmod(top, form.shape[-2])
    row_span = _Span(rows, top, target // shape[1], form.shape[-2], shape[0])
    column_span = _Span(columns, left // width, target % shape[1], form.shape[-1], shape[1])
    if rows * columns != prod(axis[0] for axis in axes) or top + rows > form.shape[-2]:
        raise _Refusal("reorder quantized weights")
    return {suffix: _cells(grid, matrix, row_span, column_span) for suffix, grid in (form.first.grids or {}).items()}


def _cells(grid: Grid, matrix: int, rows: _Span, columns: _Span) -> _Cells:
    if not (rows.keeps_whole(grid.rows) and columns.keeps_whole(grid.columns or 1)):
        raise _Refusal(f"cut through {grid.rows} x {grid.columns or 'all'} weights that share a scale")
    down, across = grid.view.strides
    pitch = grid.shape_for(rows.target_size, columns.target_size)[1]
    top = matrix * blocks_in(rows.source_size, grid.rows) + rows.source // grid.rows
    source, target = top * down, rows.target // grid.rows * pitch
    if grid.columns:
        source += columns.source // grid.columns * across
        target += columns.target // grid.columns
    height, width = grid.shape_for(rows.size, columns.size)
    repeats = not grid.columns and columns.target > 0
    return _Cells(source, target, ((height, down, pitch), (width, across, 1)), repeats)
