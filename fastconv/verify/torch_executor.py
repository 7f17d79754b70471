"""Runs a plan's copies with `pread` and torch indexing, so that a fault in a kernel cannot hide itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, product
from math import prod

import torch
from torch import Tensor

from fastconv.errors import FastconvError
from fastconv.io.dtypes import FP32, DType
from fastconv.io.remote.path import local_file
from fastconv.io.view import Computed, Deflated, File, Shape, View
from fastconv.planning.plan import Copy, Dequantized, Gathered, Merged, Output
from fastconv.planning.transformed import Transformed
from fastconv.quant.round_trip import Encoded
from fastconv.run.jobs import Runner
from fastconv.run.to_tensors.tensors import torch_dtype
from fastconv.verify import merged, quantized

Boxes = Callable[[Shape], Iterable[tuple[Shape, Shape]]]

TILE_ELEMENTS = 1 << 21
_REMOTE_BYTES = 8 << 20
_SLACK_BYTES = 1 << 16  # Worth reading in vain to save further reads.


def tiles(shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The start and shape of boxes that cover a tensor. They are squarish, since either side may be transposed."""
    size = list(shape)
    while prod(size) > TILE_ELEMENTS:
        longest = size.index(max(size))
        size[longest] = (size[longest] + 1) // 2
    starts = [range(0, whole, max(step, 1)) for whole, step in zip(shape, size, strict=True)]
    for start in product(*starts):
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


class PlainReader:
    """Makes torch tensors of the values that copies would move."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def assemble(self, copies: Iterable[Copy], shape: Shape, dtype: DType) -> Tensor:
        result = torch.zeros(prod(shape), dtype=torch_dtype(dtype))
        for copy in copies:
            counts = tuple(count for count, _, _ in copy.axes)
            source_strides = tuple(stride for _, stride, _ in copy.axes)
            target_strides = tuple(stride for _, _, stride in copy.axes)
            values = self.read(View(copy.storage, copy.source, copy.dtype, counts, source_strides))
            result.as_strided(counts, target_strides, copy.target).copy_(values)
        return result.view(shape)

    def elements(self, output: Output, span: range) -> Tensor:
        """A span of a tensor's elements, in row-major order."""
        inside = _clipped(output.copies, span, lambda index: index)
        moved = [copy._replace(target=copy.target - span.start) for copy in inside]
        return self.assemble(moved, (len(span),), output.dtype)

    def box(self, output: Output, rows: range, columns: range) -> Tensor:
        """Some rows and columns of a matrix."""
        width = output.shape[1]

        def in_box(index: int) -> int:
            row, column = divmod(index, width)
            return row * len(columns) + column

        in_rows = _clipped(output.copies, rows, lambda index: index // width)
        inside = _clipped(in_rows, columns, lambda index: index % width)
        corner = rows.start * width + columns.start
        moved = []
        for copy in inside:
            axes = tuple((count, source, in_box(target)) for count, source, target in copy.axes)
            moved.append(copy._replace(target=in_box(copy.target - corner), axes=axes))
        return self.assemble(moved, (len(rows), len(columns)), output.dtype)

    def read(self, view: View) -> Tensor:
        if isinstance(view.storage, Transformed):
            strides = [stride // view.dtype.size for stride in view.strides]
            return self._transformed(view.storage).as_strided(view.shape, strides, view.offset // view.dtype.size)
        if not isinstance(view.storage, Computed):
            return self._stored(view)

        def row_and_column(offset: int) -> tuple[int, int]:
            row, within_row = divmod(offset, Computed.PITCH)
            return row, within_row // view.dtype.size

        top, left = bottom, right = row_and_column(view.offset)
        steps = [row_and_column(stride) for stride in view.strides]
        for count, (down, across) in zip(view.shape, steps, strict=True):
            bottom += (count - 1) * down
            right += (count - 1) * across
        box = self._computed(view.storage, range(top, bottom + 1), range(left, right + 1))
        strides = [down * box.shape[1] + across for down, across in steps]
        return box.contiguous().as_strided(view.shape, strides)

    def _computed(self, matrix: Computed, rows: range, columns: range) -> Tensor:
        if isinstance(matrix, Gathered):
            return self.box(matrix.source, rows, columns)
        if isinstance(matrix, Encoded):  # These codes are the engine's own.
            return self.box(self._runner.encoded(matrix), rows, columns)
        if isinstance(matrix, Dequantized):
            return quantized.values(matrix, rows, columns, self.box).to(torch_dtype(matrix.dtype))
        assert isinstance(matrix, Merged)
        return merged.values(matrix, rows, columns, self.box).to(torch_dtype(matrix.dtype))

    def _transformed(self, storage: Transformed) -> Tensor:
        source = storage.input
        return _applied(storage, self.assemble(source.copies, source.shape, source.dtype))

    def _stored(self, view: View) -> Tensor:
        """One read if the elements lie close together; else one for each step along the widest axis."""
        if _span(view) <= 2 * _size(view) + _SLACK_BYTES:
            return self._runs(view, [view.offset], _span(view))
        long_axes = [axis for axis, count in enumerate(view.shape) if count > 1]
        widest = max(long_axes, key=lambda axis: view.strides[axis])
        steps = [view.narrow(widest, step, 1) for step in range(view.shape[widest])]
        run = _span(steps[0])
        if run > 2 * _size(steps[0]):
            return torch.cat([self._stored(step) for step in steps], widest)
        strides = tuple(run if axis == widest else stride for axis, stride in enumerate(view.strides))
        return self._runs(view._replace(strides=strides), [step.offset for step in steps], run)

    def _runs(self, view: View, offsets: Sequence[int], size: int) -> Tensor:
        """Reads `size` bytes at each offset, end to end, and lays the view's shape and strides over them."""
        data = memoryview(bytearray(len(offsets) * size))
        if isinstance(view.storage, bytes):
            data[:] = b"".join(view.storage[offset : offset + size] for offset in offsets)
        else:
            assert isinstance(view.storage, File | Deflated)
            file, start = self._runner.sources.file_of(view.storage)
            _read_runs(file, [start + offset for offset in offsets], size, data)
        flat = torch.frombuffer(data, dtype=torch_dtype(view.dtype))
        return flat.as_strided(view.shape, [stride // view.dtype.size for stride in view.strides])


def _read_runs(file: File, offsets: Sequence[int], size: int, data: memoryview) -> None:
    local = local_file(file.absolute)
    # A request for each run would take far longer than fetching what lies between them.
    buffering = 0 if local else min(offsets[-1] - offsets[0] + size, _REMOTE_BYTES)
    with (local or file.path).open("rb", buffering) as stream:
        for run, offset in enumerate(offsets):
            stream.seek(offset)
            if stream.readinto(data[run * size : (run + 1) * size]) != size:  # type: ignore[attr-defined]
                raise FastconvError(f"{file.path}: it was cut short while it was being read.")


class ToleranceReader(PlainReader):
    """A read gives not the values, but how far they may lie from the true weights."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._values = PlainReader(runner)

    def box(self, output: Output, rows: range, columns: range) -> Tensor:
        return super().box(output._replace(dtype=FP32), rows, columns)

    def _computed(self, matrix: Computed, rows: range, columns: range) -> Tensor:
        if isinstance(matrix, Gathered):
            return self.box(matrix.source, rows, columns)
        if isinstance(matrix, Encoded):
            return torch.zeros(len(rows), len(columns))
        if isinstance(matrix, Dequantized):
            return quantized.tolerance(matrix, rows, columns, self._values.box, self.box)
        assert isinstance(matrix, Merged)
        return merged.tolerance(matrix, rows, columns, self._values.box)

    def _transformed(self, storage: Transformed) -> Tensor:
        """What one step of the stored value's dtype does to the result, and one step of the result itself."""
        source = storage.source
        if storage.dtype != FP32:
            return torch.zeros(prod(source.shape))
        values, step = (
            self._values.assemble(source.copies, source.shape, FP32),
            torch.finfo(torch_dtype(source.dtype)).eps,
        )
        result = _applied(storage, values)
        return (_applied(storage, values * (1 + step)) - result).abs() + result.abs() * step

    def _stored(self, view: View) -> Tensor:
        return torch.zeros(view.shape)


def _applied(storage: Transformed, values: Tensor) -> Tensor:
    return torch.tensor(storage.apply(values.flatten().tolist()), dtype=torch_dtype(storage.dtype))


def _size(view: View) -> int:
    return prod(view.shape) * view.dtype.size


def _span(view: View) -> int:
    """The bytes from its first element to the end of its last."""
    return view.dtype.size + sum((count - 1) * stride for count, stride in zip(view.shape, view.strides, strict=True))


def _clipped(copies: Iterable[Copy], wanted: range, position: Callable[[int], int]) -> Iterator[Copy]:
    """The parts of copies that land in `wanted`. `position` gives the row, say, of an index or stride in the target."""
    for copy in copies:
        counts = [count for count, _, _ in copy.axes]
        steps = [position(stride) if count > 1 else 0 for count, _, stride in copy.axes]
        start = position(copy.target)
        stop = start + 1 + sum((count - 1) * step for count, step in zip(counts, steps, strict=True))
        if wanted.start <= start and stop <= wanted.stop:
            yield copy
        elif start < wanted.stop and wanted.start < stop:
            # It crosses an edge. Along its widest axis, only the step that holds an edge needs further cutting.
            axis = steps.index(max(steps))
            at_edges = [(edge - start) // steps[axis] for edge in (wanted.start, wanted.stop)]
            cuts = {cut for at in at_edges for cut in (at, at + 1) if 0 < cut < counts[axis]}
            parts = [_narrowed(copy, axis, begin, end) for begin, end in pairwise(sorted({0, *cuts, counts[axis]}))]
            yield from _clipped(parts, wanted, position)


def _narrowed(copy: Copy, axis: int, begin: int, end: int) -> Copy:
    _, source, target = copy.axes[axis]
    axes = (*copy.axes[:axis], (end - begin, source, target), *copy.axes[axis + 1 :])
    return copy._replace(source=copy.source + begin * source, target=copy.target + begin * target, axes=axes)
