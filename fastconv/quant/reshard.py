"""Moves quantized weights as they are: values and scales are cut and joined together, and never recomputed."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import NamedTuple

from fastconv.io.view import Computed, Shape
from fastconv.planning.plan import Axes, Copy, Output
from fastconv.quant.module import Grid, Unsplittable, blocks_in
from fastconv.quant.packed import Form, Packed


class _Cells(NamedTuple):
    """The part of a grid that goes with a box of weights, as a copy from the start of its stored tensor."""

    source: int
    target: int
    axes: Axes


class _Span(NamedTuple):
    """A box of weights along one axis: where it lies in the source and in the target, and how long those are."""

    size: int
    source: int
    target: int
    source_size: int
    target_size: int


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
    forms = {source.form for source in sources}
    if not grids or len({_kind(form, output.shape[-1]) for form in forms}) > 1 or len(output.shape) < 2:
        raise _Refusal("cut or join weights whose scales allow neither")

    *stack, rows, columns = output.shape
    shapes = [(blocks_in(rows, grid.rows), blocks_in(columns, grid.columns)) for grid in grids.values()]
    copies: list[list[Copy]] = [[] for _ in grids]
    parts = list(zip(grids, [grid.view.dtype for grid in grids.values()], map(prod, shapes), copies, strict=True))
    for copy, source in zip(output.copies, sources, strict=True):
        matrix, target = divmod(copy.target, rows * columns)
        moved = _moved(source.form, copy.source, copy.axes, target, (rows, columns))
        for (suffix, dtype, size, made), cells in zip(parts, moved, strict=True):
            view = source.views[suffix]
            made.append(Copy(view.storage, view.offset + cells.source, dtype, matrix * size + cells.target, cells.axes))
    outputs = {
        suffix: Output(output.key + suffix, dtype, (*stack, *shape), tuple(made))
        for (suffix, dtype, _, made), shape in zip(parts, shapes, strict=True)
    }
    modules = [source.module for source in sources] if len(first.views) > len(grids) else []
    return first.form.scheme.rejoined(output.key, output.shape, outputs, modules) if modules else [*outputs.values()]


def _is_whole(output: Output, source: Packed) -> bool:
    if len(output.copies) > 1 or output.shape != source.form.shape:
        return False
    whole = Output.of(output.key, source.view()).copies[0]
    return _steps(whole.axes) == _steps(output.copies[0].axes)


def _steps(axes: Axes) -> list[tuple[int, int, int]]:
    """Axes in a form that is the same however a pattern has divided them."""
    merged: list[tuple[int, int, int]] = []
    for count, source, target in sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: axis[2]):
        if merged and (source, target) == (merged[-1][0] * merged[-1][1], merged[-1][0] * merged[-1][2]):
            inner, source, target = merged.pop()
            count *= inner
        merged.append((count, source, target))
    return merged


def _kind(form: Form, columns: int) -> object:
    """Weights can be joined if this is the same. A scale that serves a whole row does so at any length."""
    grids = (form.first.grids or {}).items()
    cells = tuple((suffix, grid.view.dtype, grid.rows, min(grid.columns, columns)) for suffix, grid in grids)
    return form.scheme, cells


@lru_cache(maxsize=4096)  # Every layer and expert moves the same way.
def _moved(form: Form, source: int, axes: Axes, target: int, shape: Shape) -> list[_Cells]:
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
    runs_on = form.first.decoding.block[0] == 0
    return [_cells(grid, matrix, row_span, column_span, runs_on) for grid in (form.first.grids or {}).values()]


def _cells(grid: Grid, matrix: int, rows: _Span, columns: _Span, runs_on: bool) -> _Cells:
    """runs_on: Blocks run on from row to row, so part of a row cannot keep the row's scale."""
    for span, cell in ((rows, grid.rows), (columns, grid.columns)):
        shares_one = cell == span.source_size and span.size == span.target_size and not runs_on
        at_both_ends = span.source + span.size == span.source_size and span.target + span.size == span.target_size
        in_step = span.source % cell == span.target % cell == 0 and (span.size % cell == 0 or at_both_ends)
        if not (shares_one or in_step):
            raise _Refusal(f"cut through {grid.rows} x {grid.columns} weights that share a scale")
    down, across = grid.view.strides
    top = matrix * blocks_in(rows.source_size, grid.rows) + rows.source // grid.rows
    pitch = blocks_in(columns.target_size, grid.columns)
    return _Cells(
        top * down + columns.source // grid.columns * across,
        rows.target // grid.rows * pitch + columns.target // grid.columns,
        ((blocks_in(rows.size, grid.rows), down, pitch), (blocks_in(columns.size, grid.columns), across, 1)),
    )
