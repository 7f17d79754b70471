"""Moves quantized weights as they are: values and scales are cut and joined together, and never recomputed."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.view import Computed
from fastconv.planning.plan import Copy, Dequantized, Output
from fastconv.quant.schemes import nf4_state, shape_record
from fastconv.quant.stored import Grid, Pack


class Unsplittable(FastconvError):
    """A layout would cut through weights that share a scale."""


class _Move(NamedTuple):
    """A box of a source matrix and where it goes, as (row, column) pairs."""

    matrix: Dequantized
    source: tuple[int, int]
    target: tuple[int, int]
    size: tuple[int, int]


def _move(output: Output, copy: Copy) -> _Move:
    columns, width, size = output.shape[-1], copy.dtype.size, [1, 1]
    for count, source, target in copy.axes:
        down, across = divmod(source, Computed.PITCH)
        if target != down * columns + across // width:
            raise Unsplittable(f"{output.key} would reorder quantized weights. Dequantize them with --dtype.")
        size = [size[0] + (count - 1) * down, size[1] + (count - 1) * across // width]
    if not isinstance(copy.storage, Dequantized) or prod(size) != prod(axis[0] for axis in copy.axes):
        raise Unsplittable(f"{output.key} would mix quantized and other weights. Dequantize them with --dtype.")
    row, offset = divmod(copy.source, Computed.PITCH)
    return _Move(copy.storage, (row, offset // width), divmod(copy.target, columns), (size[0], size[1]))


def _cells(output: Output, move: _Move, grid: Grid, pitch: int, flat: bool) -> Copy:
    """The copy that moves a grid's elements for one box of weights.

    flat: Blocks run on from row to row, so part of a row cannot keep the row's scale.
    """
    extent = (prod(output.shape[:-1]), output.shape[-1])
    source, target, axes = grid.view.offset, 0, []
    for axis, (cell, step) in enumerate(((grid.rows, pitch), (grid.columns, 1))):
        begin, at, size = move.source[axis], move.target[axis], move.size[axis]
        within_one = (
            size == extent[axis] and begin // cell == (begin + size - 1) // cell and cell == move.matrix.shape[axis]
        )
        ragged_end = begin + size == move.matrix.shape[axis] and at + size == extent[axis]
        if (flat or not within_one) and (begin % cell or at % cell or (size % cell and not ragged_end)):
            raise Unsplittable(
                f"{output.key} would cut through {grid.rows} x {grid.columns} weights that share a scale. "
                "Choose another layout, or dequantize with --dtype."
            )
        source += begin // cell * grid.view.strides[axis]
        target += at // cell * step
        axes.append((-(-size // cell), grid.view.strides[axis], step))
    return Copy(grid.view.storage, source, grid.view.dtype, target, tuple(axes))


def repacked(output: Output, packs: Mapping[Dequantized, Pack]) -> list[Output]:
    """The stored tensors for an output whose copies read dequantized matrices."""
    moves = [_move(output, copy) for copy in output.copies]
    first = packs[moves[0].matrix]
    if len(moves) == 1 and moves[0].size == moves[0].matrix.shape == output.shape:
        return [Output.of(output.key + suffix, view) for suffix, view in first.stored.items()]
    kinds = {tuple((s, g.view.dtype, g.rows, g.columns) for s, g in packs[move.matrix].grids.items()) for move in moves}
    if len(kinds) > 1 or not first.grids:
        raise Unsplittable(
            f"{output.key} would cut or join weights whose scales allow neither. Dequantize with --dtype."
        )
    *stacked, rows, columns = output.shape
    outputs, flat = [], first.state is not None  # bitsandbytes stores both flat.
    for suffix, grid in first.grids.items():
        shape: tuple[int, ...] = (*stacked, -(-rows // grid.rows), -(-columns // grid.columns))
        copies = tuple(_cells(output, move, packs[move.matrix].grids[suffix], shape[-1], flat) for move in moves)
        if flat:
            shape = (prod(shape),) if suffix else (prod(shape), 1)
        outputs.append(Output(output.key + suffix, grid.view.dtype, shape, copies))
    if first.state is not None:
        table = Output.of(f"{output.key}.quant_map", first.stored[".quant_map"])
        return [*outputs, table, nf4_state(output.key, first.state | {"shape": output.shape})]
    return [*outputs, shape_record(output.key, output.shape)] if "_shape" in first.stored else outputs
