"""Runs a plan's copies with `pread` and torch indexing, so that a fault in a kernel cannot hide itself."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from math import prod

import torch
from torch import Tensor

from fastconv.errors import FastconvError
from fastconv.io.dtypes import FP32, DType
from fastconv.io.view import Computed, Deflated, File, Shape, View
from fastconv.planning.plan import Copy, Dequantized, Merged, Output
from fastconv.run.jobs import Runner
from fastconv.run.to_tensors.tensors import torch_dtype

Boxes = Callable[[Shape], Iterable[tuple[Shape, Shape]]]

TILE_ELEMENTS = 1 << 21
_SLACK_BYTES = 1 << 16  # Worth reading in vain to save further reads.


def tiles(shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The start and shape of boxes that cover a tensor. They are squarish, since either side may be transposed."""
    size = list(shape)
    while prod(size) > TILE_ELEMENTS:
        size[size.index(max(size))] = -(-max(size) // 2)
    for start in product(*(range(0, whole, max(step, 1)) for whole, step in zip(shape, size, strict=True))):
        yield start, tuple(min(step, whole - at) for at, step, whole in zip(start, size, shape, strict=True))


def one_band(shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """For a spot check: a few whole rows, from the middle, where two shards would meet."""
    if not shape:
        yield (), ()
    elif prod(shape):
        rows = min(max(TILE_ELEMENTS // 16 // prod(shape[1:]), 1), shape[0])
        yield ((shape[0] - rows) // 2, *(0 for _ in shape[1:])), (rows, *shape[1:])


def bits(values: Tensor) -> Tensor:
    return values.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()])


def _span(view: View) -> int:
    return view.dtype.size + sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))


def _is_compact(view: View) -> bool:
    return _span(view) <= 2 * prod(view.shape) * view.dtype.size + _SLACK_BYTES


class PlainReader:
    """With `tolerance`, a read gives not the values, but how far computed ones may lie from the true weights."""

    def __init__(self, runner: Runner, tolerance: bool = False) -> None:
        self._runner, self._tolerance = runner, tolerance

    def assemble(self, copies: Iterable[Copy], shape: Shape, dtype: DType) -> Tensor:
        result = torch.zeros(prod(shape), dtype=torch_dtype(dtype))
        for copy in copies:
            counts, sources, targets = (tuple(axis[side] for axis in copy.axes) for side in range(3))
            view = View(copy.storage, copy.source, copy.dtype, counts, sources)
            result.as_strided(counts, targets, copy.target).copy_(self.read(view))
        return result.view(shape)

    def read(self, view: View) -> Tensor:
        if isinstance(view.storage, Dequantized | Merged):
            return self._from_matrix(view.storage, view)
        if self._tolerance:
            return torch.zeros(view.shape)
        if _is_compact(view):
            return self._runs(view, [view.offset], _span(view), view.strides)
        axis = max((a for a, count in enumerate(view.shape) if count > 1), key=view.strides.__getitem__)
        steps = [view.narrow(axis, step, 1) for step in range(view.shape[axis])]
        if _span(steps[0]) > 2 * prod(steps[0].shape) * view.dtype.size:
            return torch.cat([self.read(step) for step in steps], axis)
        strides = tuple(_span(steps[0]) if a == axis else stride for a, stride in enumerate(view.strides))
        return self._runs(view, [step.offset for step in steps], _span(steps[0]), strides)

    def _runs(self, view: View, offsets: Sequence[int], size: int, strides: Shape) -> Tensor:
        data = memoryview(bytearray(len(offsets) * size))
        if isinstance(view.storage, bytes):
            data[:] = b"".join(view.storage[offset : offset + size] for offset in offsets)
        else:
            assert isinstance(view.storage, File | Deflated)
            file, start = self._runner.file_of(view.storage)
            with file.path.open("rb", buffering=0) as stream:
                for run, offset in enumerate(offsets):
                    if os.preadv(stream.fileno(), [data[run * size : (run + 1) * size]], start + offset) != size:
                        raise FastconvError(f"{file.path}: it was cut short while it was being read.")
        flat = torch.frombuffer(data, dtype=torch_dtype(view.dtype))
        return flat.as_strided(view.shape, [stride // view.dtype.size for stride in strides])

    def _from_matrix(self, matrix: Dequantized | Merged, view: View) -> Tensor:
        def place(offset: int) -> tuple[int, int]:
            return offset // Computed.PITCH, offset % Computed.PITCH // view.dtype.size

        steps, first = [place(stride) for stride in view.strides], place(view.offset)
        rows, columns = (
            range(first[side], first[side] + 1 + sum((n - 1) * s[side] for n, s in zip(view.shape, steps, strict=True)))
            for side in (0, 1)
        )
        box = (
            self._merged(matrix, rows, columns)
            if isinstance(matrix, Merged)
            else self._dequantized(matrix, rows, columns)
        )
        box = box if self._tolerance else box.to(torch_dtype(matrix.dtype))
        return box.contiguous().as_strided(view.shape, [down * len(columns) + across for down, across in steps])

    def box(self, output: Output, rows: range, columns: range) -> Tensor:
        """Part of a matrix. Each copy is narrowed along its outermost axes, and what still sticks out is cropped."""
        result, width = torch.zeros(len(rows), len(columns), dtype=torch_dtype(output.dtype)), output.shape[1]
        for copy in output.copies:
            axes, source, corner = [list(axis) for axis in copy.axes if axis[0] > 1], copy.source, []
            for wanted, unit, start in ((rows, width, copy.target // width), (columns, 1, copy.target % width)):
                own = [axis for axis in axes if (axis[2] >= width) == (wanted is rows)]
                if own:
                    outer = max(own, key=lambda axis: axis[2])
                    step = outer[2] // unit
                    first = min(max((wanted.start - start) // step, 0), outer[0] - 1)
                    outer[0] = max(min(outer[0], -((start - wanted.stop) // step)) - first, 1)
                    source, start = source + first * outer[1], start + first * step
                corner.append((start, 1 + sum((n - 1) * target // unit for n, _, target in own)))
            (top, height), (left, length) = corner
            if top >= rows.stop or top + height <= rows.start or left >= columns.stop or left + length <= columns.start:
                continue
            moved = tuple((n, stride, target // width * length + target % width) for n, stride, target in axes)
            part = self.assemble([copy._replace(source=source, target=0, axes=moved)], (height, length), output.dtype)
            covers = prod(axis[0] for axis in moved) == height * length
            if covers and (top, height, left, length) == (rows.start, len(rows), columns.start, len(columns)):
                return part
            filled = torch.zeros(height * length, dtype=torch.bool)
            filled.as_strided([axis[0] for axis in moved], [axis[2] for axis in moved]).fill_(True)
            shift = (left - columns.start, columns.stop - left - length, top - rows.start, rows.stop - top - height)
            part, filled = (torch.nn.functional.pad(x.view(height, length), shift) for x in (part, filled))
            result = torch.where(filled, part, result)
        return result

    def _exact(self, output: Output, rows: range, columns: range) -> Tensor:
        return PlainReader(self._runner).box(output, rows, columns)

    def _merged(self, matrix: Merged, rows: range, columns: range) -> Tensor:
        rank = range(matrix.b.shape[1])
        b, a = self._exact(matrix.b, rows, rank).float(), self._exact(matrix.a, rank, columns).float()
        values = self._exact(matrix.base, rows, columns).float() + (b @ a) * matrix.scale
        if not self._tolerance:
            return values
        # The order of the sum is free, and so one rounding may fall the other way.
        info = torch.finfo(torch_dtype(matrix.dtype))
        return (b.abs() @ a.abs()) * abs(matrix.scale) * (len(rank) + 2) * 2.0**-22 + (
            values.abs() + info.tiny
        ) * info.eps * 1.01

    def _spread(self, matrix: Dequantized, per_block: PlainReader, rows: range, columns: range) -> Tensor:
        """Each weight's scale, or one column if that broadcasts to them."""
        (down, across), r, c = (
            matrix.block,
            torch.arange(rows.start, rows.stop),
            torch.arange(columns.start, columns.stop),
        )
        i, j = (r // down, c // across) if down else (r[:1] * 0, (r[:, None] * matrix.shape[1] + c) // across)
        used = [range(int(index.min()), int(index.max()) + 1) for index in (i, j)]
        scales = per_block.box(matrix.scales._replace(dtype=FP32), *used)
        if not down:
            return scales[0][j - used[1].start]
        scales = scales[i - used[0].start]
        return scales if len(used[1]) == 1 else scales[:, j - used[1].start]

    def _dequantized(self, matrix: Dequantized, rows: range, columns: range) -> Tensor:
        scales = self._spread(matrix, PlainReader(self._runner), rows, columns)
        if matrix.code in ("int4", "table4"):
            packed = self._exact(matrix.codes, rows, range(columns.start // 2, -(-columns.stop // 2)))
            halves = (packed & 15, packed >> 4) if matrix.code == "int4" else (packed >> 4, packed & 15)
            codes = torch.stack(halves, -1).flatten(1)[:, columns.start % 2 :][:, : len(columns)]
        else:
            codes = self._exact(matrix.codes, rows, columns)
        if matrix.table is not None:
            decoded = self._exact(matrix.table, range(1), range(matrix.table.shape[1])).float()[0][codes.long()]
        elif matrix.code == "int4":
            decoded = codes.float() - 8
        elif matrix.code == "int8":
            decoded = codes.view(torch.int8).float()
        else:
            decoded = _E4M3.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)
        if not self._tolerance:
            return decoded * scales + matrix.offset if matrix.code == "table8" else decoded * scales
        # Half a step of the code; the roundings of the weight, the scale and the quotient; an inexact scale.
        half_step = (decoded.abs() * 2.0**-4).clamp(min=2.0**-10) if matrix.code == "e4m3" else _HALF_STEPS[matrix.code]
        info = torch.finfo(torch_dtype(matrix.scales.dtype))
        inexact = self._spread(matrix, self, rows, columns) + (decoded.abs() + 1) * info.tiny * info.eps
        return torch.addcmul(1.2 * inexact, scales.abs(), half_step + (decoded.abs() + half_step) * 0.011)


_HALF_STEPS = {"int8": 0.5, "int4": 0.5, "table4": 0.152, "table8": 0.0071}
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()  # Looking up is faster than casting.
