"""Runs a plan's copies with `pread` and torch indexing, so that a fault in a kernel cannot hide itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from math import prod

import torch
from torch import Tensor

from fastconv.errors import FastconvError
from fastconv.io.dtypes import FP32, DType
from fastconv.io.remote.path import local_file
from fastconv.io.view import Computed, File, Shape, View
from fastconv.io.zips import Deflated
from fastconv.planning.plan import Copy, Dequantized, Gathered, Merged, Output
from fastconv.planning.slicing import Area, Window, part_of
from fastconv.planning.transformed import Transformed
from fastconv.quant.round_trip import Encoded
from fastconv.run.jobs import Runner
from fastconv.run.to_tensors.tensors import torch_dtype
from fastconv.verify.merged import MergedBox
from fastconv.verify.quantized import DequantizedBox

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
            source, strides = copy.view(), [stride for _, _, stride in copy.axes]
            result.as_strided(source.shape, strides, copy.target).copy_(self.read(source))
        return result.view(shape)

    def window(self, output: Output, window: Window) -> Tensor:
        """Some of a tensor's elements."""
        if part := part_of(output, window):
            return self.assemble(part.copies, part.shape, part.dtype)
        whole = self.assemble(output.copies, output.shape, output.dtype)
        return whole.as_strided(window.shape, window.strides, window.offset)

    def box(self, matrix: Output, area: Area) -> Tensor:
        return self.window(matrix, area.window(matrix.shape[1]))

    def read(self, view: View) -> Tensor:
        match storage := view.storage:
            case Transformed():
                return _laid_over(self._transformed(storage), view, view.offset // view.dtype.size)
            case Gathered():
                box = self.box(storage.source, Area.of(view))
            case Encoded():
                box = self._encoded(storage, Area.of(view))
            case Dequantized():
                box = self._dequantized(storage, Area.of(view))
            case Merged():
                box = self._merged(storage, Area.of(view))
            case _:
                return self._stored(view)
        steps = [divmod(stride, Computed.PITCH) for stride in view.strides]
        strides = [down * box.shape[1] + across // view.dtype.size for down, across in steps]
        return box.contiguous().as_strided(view.shape, strides)

    def _encoded(self, matrix: Encoded, area: Area) -> Tensor:
        """These codes are the engine's own."""
        return self.box(self._runner.encoded(matrix), area)

    def _dequantized(self, matrix: Dequantized, area: Area) -> Tensor:
        return DequantizedBox(matrix, area, self.box).values().to(torch_dtype(matrix.dtype))

    def _merged(self, matrix: Merged, area: Area) -> Tensor:
        return MergedBox(matrix, area, self.box).values().to(torch_dtype(matrix.dtype))

    def _transformed(self, storage: Transformed) -> Tensor:
        source = storage.input
        return _applied(storage, self.assemble(source.copies, source.shape, source.dtype))

    def _stored(self, view: View) -> Tensor:
        """One read if the elements lie close together; else one for each step along the widest axis."""
        if view.span <= 2 * view.size + _SLACK_BYTES:
            return self._runs(view, [view.offset], view.span)
        long_axes = [axis for axis, count in enumerate(view.shape) if count > 1]
        widest = max(long_axes, key=lambda axis: view.strides[axis])
        steps = [view.narrow(widest, step, 1) for step in range(view.shape[widest])]
        run = steps[0].span
        if run > 2 * steps[0].size:
            return torch.cat([self._stored(step) for step in steps], widest)
        strides = tuple(run if axis == widest else stride for axis, stride in enumerate(view.strides))
        return self._runs(view._replace(strides=strides), [step.offset for step in steps], run)

    def _runs(self, view: View, offsets: Sequence[int], size: int) -> Tensor:
        """Reads `size` bytes at each offset, end to end, and lays the view's shape and strides over them."""
        data = memoryview(bytearray(len(offsets) * size))
        if isinstance(view.storage, File | Deflated):
            file, start = self._runner.sources.file_of(view.storage)
            _read_runs(file, [start + offset for offset in offsets], size, data)
        else:
            data[:] = b"".join(view.storage.read(offset, size) for offset in offsets)
        return _laid_over(torch.frombuffer(data, dtype=torch_dtype(view.dtype)), view)


def _laid_over(flat: Tensor, view: View, first: int = 0) -> Tensor:
    return flat.as_strided(view.shape, [stride // view.dtype.size for stride in view.strides], first)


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

    def box(self, matrix: Output, area: Area) -> Tensor:
        return super().box(matrix._replace(dtype=FP32), area)

    def _encoded(self, matrix: Encoded, area: Area) -> Tensor:
        return torch.zeros(area.shape)

    def _dequantized(self, matrix: Dequantized, area: Area) -> Tensor:
        return DequantizedBox(matrix, area, self._values.box).tolerance(self.box)

    def _merged(self, matrix: Merged, area: Area) -> Tensor:
        return MergedBox(matrix, area, self._values.box).tolerance()

    def _transformed(self, storage: Transformed) -> Tensor:
        """What one step of the stored value's dtype does to the result, and one step of the result itself."""
        source = storage.source
        if storage.dtype != FP32:
            return torch.zeros(prod(source.shape))
        values = self._values.assemble(source.copies, source.shape, FP32)
        step = torch.finfo(torch_dtype(source.dtype)).eps
        result = _applied(storage, values)
        return (_applied(storage, values * (1 + step)) - result).abs() + result.abs() * step

    def _stored(self, view: View) -> Tensor:
        return torch.zeros(view.shape)


def _applied(storage: Transformed, values: Tensor) -> Tensor:
    return torch.tensor(storage.apply(values.flatten().tolist()), dtype=torch_dtype(storage.dtype))
