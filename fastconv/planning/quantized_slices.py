"""Parts of a quantization: which blocks of a weight must be quantized to get some of its codes or scales.

Every result of a quantization is taken as a matrix of bytes, in which a block of weights has a box of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from fastconv.planning.plan import Copy, Output, Quantization
from fastconv.planning.slicing import Area, part_of

_MOST_MATRICES = 1024  # Of a stack, from each of which a copy takes some rows.


class _Grid(NamedTuple):
    """One result: its rows and the bytes of each, and the rows and bytes that a block has in it."""

    shape: tuple[int, int]
    block: tuple[int, int]


class QuantizedSlice(NamedTuple):
    """The results of quantizing some blocks, and where each lies in the result for the whole weight."""

    outputs: list[Output]
    areas: list[Area]


@dataclass(eq=False)
class Quantized:
    """A weight, and its results: first the codes, and then the scales.

    block: The rows and columns that share a scale. No columns stand for a whole row.
    """

    quantization: Quantization
    results: Sequence[Output]
    block: tuple[int, int]

    def __post_init__(self) -> None:
        *rows, columns = self.quantization.weights.shape
        self._shape = prod(rows), columns
        if self.quantization.second is not None:  # The scales of its scales span rows, so it is all one block.
            self._grids = [_Grid((1, result.size), (1, result.size)) for result in self.results]
            return
        codes, scales = self.results
        down, across = self.block
        rows_of_scales = -(-prod(rows) // down)
        code_bytes, scale_bytes = codes.size // prod(rows), scales.size // rows_of_scales
        self._grids = [
            _Grid((prod(rows), code_bytes), (down, across * code_bytes // columns or 1)),
            _Grid((rows_of_scales, scale_bytes), (1, scales.dtype.size)),
        ]

    def needs(self, index: int, copy: Copy) -> Iterator[tuple[Copy, Area]]:
        """Cuts a copy out of the result `index` into some that each read most of a box of blocks."""
        grid = self._grids[index]
        pitch = grid.shape[1]
        for piece in _by_matrix(copy, pitch):
            blocks = _bounds(piece, pitch).in_blocks(*grid.block)
            is_scale_of_row = index > 0 and not self.block[1] and self.quantization.second is None
            yield piece, Area(blocks.rows, range(0)) if is_scale_of_row else blocks

    def part(self, blocks: Area) -> QuantizedSlice:
        """Where a scale serves a whole row, each column of codes counts as a block, and there need be none."""
        whole = QuantizedSlice(list(self.results), [Area.whole(grid.shape) for grid in self._grids])
        if self.quantization.second is not None:
            return whole
        down, across = self.block
        columns = blocks.columns or range(1)
        areas = [Area(blocks.rows, columns).scaled(*grid.block, grid.shape) for grid in self._grids]
        box = blocks.scaled(down, across, self._shape)
        keep = range(len(box.columns))
        if not across:
            box = Area(box.rows, range(self._shape[1]))
            areas[1] = Area(blocks.rows, range(self._grids[1].shape[1]))
            keep = self.quantization.keep[columns.start : columns.stop]
        if (weights := part_of(self.quantization.weights, box.window(self._shape[1]))) is None:
            return whole
        quantization = replace(self.quantization, weights=weights, keep=keep)
        outputs = []
        for index, (result, area) in enumerate(zip(self.results, areas, strict=True)):
            shape = len(area.rows), len(area.columns) // result.dtype.size
            outputs.append(Output(result.key, result.dtype, shape, (), (quantization, index)))
        return QuantizedSlice(outputs, areas)

    def moved(self, index: int, copy: Copy, area: Area) -> Copy:
        """The same copy, out of a dense matrix that holds only this area of the result."""
        old, new = self._grids[index].shape[1], len(area.columns)
        row, column = divmod(copy.source, old)
        source = (row - area.rows.start) * new + column - area.columns.start
        axes = tuple((count, step // old * new + step % old, target) for count, step, target in copy.axes)
        return copy._replace(source=source, axes=axes)


def _bounds(copy: Copy, pitch: int) -> Area:
    """The smallest box of bytes around all that a copy reads."""
    row, column = divmod(copy.source, pitch)
    rows = 1 + sum((count - 1) * (step // pitch) for count, step, _ in copy.axes)
    columns = copy.dtype.size + sum((count - 1) * (step % pitch) for count, step, _ in copy.axes)
    if column + columns <= pitch:
        return Area(range(row, row + rows), range(column, column + columns))
    further_rows = (column + columns - 1) // pitch  # It runs on from one row to the next.
    return Area(range(row, row + rows + further_rows), range(pitch))


def _by_matrix(copy: Copy, pitch: int) -> list[Copy]:
    """A copy that takes a few rows of every expert or head becomes one for each, so the rows between are spared."""
    if not copy.axes:
        return [copy]
    (count, step, target), *inner = sorted(copy.axes, key=lambda axis: axis[1], reverse=True)
    first = copy._replace(axes=tuple(inner))
    rows = len(_bounds(first, pitch).rows)
    if count > _MOST_MATRICES or not 1 < rows < step // pitch:
        return [copy]
    return [first._replace(source=copy.source + at * step, target=copy.target + at * target) for at in range(count)]
