"""The stored tensors of one quantized weight, and the checked ways in which schemes look at them."""

from __future__ import annotations

import struct
from collections.abc import Collection, Mapping
from math import prod
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.dtypes import CASTABLE, E8M0, FP32, INT32, UINT8, DType
from fastconv.io.view import Constant, Shape, View, dense_strides, dense_view
from fastconv.planning.plan import EXACT, Decoding, Dequantized, ErrorBound, Output, computed_view

Settings = Mapping[str, Any]  # A quantization_config.
Block = tuple[int, int]  # The rows and columns of the weights that share a scale.

LARGEST_BLOCK = 2**30 - 1
_USUAL_BLOCK = (128, 128)
_LARGEST_RECORD = 1 << 22


class Unsupported(Exception):
    """Names what a checkpoint uses that fastconv cannot dequantize."""


class Damaged(FastconvError):
    """A weight's tensors do not fit each other, or the config."""


class Unsplittable(FastconvError):
    """A layout would cut through weights that share a scale."""


class Grid(NamedTuple):
    """A stored tensor as a matrix, each element of which stands for this many rows and columns of weights.

    With no columns it stands for a whole row, of any length.
    """

    view: View
    rows: int
    columns: int

    def shape_for(self, rows: int, columns: int) -> Shape:
        return blocks_in(rows, self.rows), blocks_in(columns, self.columns or columns)


class Codes(NamedTuple):
    """Where a weight's codes are stored, in which code and dtype, and how many an element of that tensor holds."""

    suffix: str
    code: str
    dtype: DType
    per_element: int = 1


class Reading(NamedTuple):
    """What a scheme makes of a module.

    shape: That of the matrix that `decoding` gives.
    stack: The leading axes of a weight whose matrices lie one below the other in that.
    transposed: Whether each of those is the transpose of the weight's.
    grids: By suffix, the tensors that are cut and joined with the weight. None if it can only move whole.
    typical: Whether the same holds for any module with these dtypes and shapes.
    """

    scheme: str
    shape: Shape
    decoding: Decoding
    stack: Shape = ()
    transposed: bool = False
    grids: Mapping[str, Grid] | None = None
    typical: bool = True


def blocks_in(count: int, size: int) -> int:
    return -(-count // size)


def decoded(shape: Shape, decoding: Decoding) -> View:
    """Scales or zero points that are themselves stored as codes."""
    return computed_view(Dequantized(FP32, shape, decoding.code, decoding))


class Module(NamedTuple):
    name: str  # The file and the stem, for messages.
    views: Mapping[str, View]  # By suffix.
    settings: Settings

    def damaged(self, fault: str) -> Damaged:
        return Damaged(f"{self.name}{fault}. The checkpoint is damaged, or its config belongs to another.")

    def misfit(self, suffix: str) -> Damaged:
        view = self.views[suffix]
        return self.damaged(f"{suffix} is {view.dtype} {list(view.shape)}, which does not fit the weight")

    def dtype(self, suffix: str) -> DType | None:
        return self.views[suffix].dtype if suffix in self.views else None

    def view(self, suffix: str, dtypes: Collection[DType] | None = None, shape: Shape | None = None) -> View:
        view = self.views.get(suffix)
        if view is None:
            raise self.damaged(f"{suffix} is missing")
        if 0 in view.shape or (dtypes and view.dtype not in dtypes) or shape not in (None, view.shape):
            raise self.misfit(suffix)
        return view

    def output(self, view: View) -> Output:
        return Output.of(self.name, view)

    def dense(self, suffix: str, dtype: DType | None, *shape: int) -> View:
        """A stored tensor's bytes under another shape, and as another dtype or else as the floats that they are."""
        view = self.view(suffix, None if dtype else CASTABLE)
        strides = dense_strides(view.shape, view.dtype.size)
        if any(size > 1 and a != b for size, a, b in zip(view.shape, view.strides, strides, strict=True)):
            raise FastconvError(f"{self.name}{suffix} is not contiguous. Save it after calling contiguous().")
        dtype = dtype or view.dtype
        if view.size != prod(shape) * dtype.size:
            raise self.misfit(suffix)
        return dense_view(view.storage, view.offset, dtype, shape)

    def matrix(self, suffix: str, dtypes: Collection[DType] | None = None) -> View:
        """A stored tensor with all its rows one below the other."""
        view = self.view(suffix, dtypes)
        if len(view.shape) < 2:
            raise self.misfit(suffix)
        if len(view.shape) == 2:
            return view
        return self.dense(suffix, view.dtype, prod(view.shape[:-1]), view.shape[-1])

    def record(self, suffix: str) -> bytes:
        """The contents of a small tensor."""
        view = self.dense(suffix, UINT8, min(self.view(suffix).size, _LARGEST_RECORD))
        return view.storage.read(view.offset, view.size)

    def floats(self, suffix: str, view: View) -> Output:
        """Scales, which are stored as floats or as exponents."""
        if view.dtype in (UINT8, E8M0):
            return self.output(decoded(view.shape, Decoding("e8m0", self.output(view), EXACT)))
        if view.dtype not in CASTABLE:
            raise Unsupported(f"{suffix.lstrip('._')} in {view.dtype}")
        return self.output(view)

    def group_indices(self, suffix: str, count: int, size: int) -> Output | None:
        """The group of each of `count` inputs, as a column. None if they simply follow each other in `size`s."""
        if suffix not in self.views:
            return None
        self.view(suffix, [INT32], (count,))
        groups = struct.unpack(f"<{count}i", self.record(suffix))
        if set(groups) == {-1}:  # compressed-tensors never filled them in.
            return None
        if min(groups) < 0 or max(groups) >= blocks_in(count, size):
            raise self.damaged(f"{suffix} names a group that has no scale")
        in_order = all(set(groups[start : start + size]) == {start // size} for start in range(0, count, size))
        return None if in_order else self.output(self.dense(suffix, INT32, count, 1))

    def scaled(
        self, scheme: str, error: ErrorBound, codes: Codes, scale_suffix: str, block: Block | None = None
    ) -> Reading:
        """Codes in rows, times a grid of scales. `block` settles what shapes cannot, if the last blocks are ragged."""
        stored = self.view(codes.suffix, [codes.dtype])
        words = self.matrix(codes.suffix)
        stack, rows = stored.shape[:-2], stored.shape[-2]
        columns = words.shape[1] * codes.per_element
        scales, grid = self._grid(scale_suffix, stack)
        down, across = self._block(scale_suffix, grid, rows, columns, block)
        grids = None
        is_declared = (down, across) == (block or _USUAL_BLOCK)
        if len(self.views[scale_suffix].shape) == len(stored.shape) and (is_declared or down == 1):
            scale_grid = Grid(scales, down, across if is_declared or across < columns else 0)
            grids = {codes.suffix: Grid(words, 1, codes.per_element), scale_suffix: scale_grid}
        if words.dtype.size > 1:
            words = self.dense(codes.suffix, UINT8, words.shape[0], words.shape[1] * words.dtype.size)
        decoding = Decoding(codes.code, self.output(words), error, self.floats(scale_suffix, scales), (down, across))
        if stack and rows % down:  # Each matrix begins a block of its own.
            groups = [matrix * grid[0] + row // down for matrix in range(prod(stack)) for row in range(rows)]
            column = dense_view(Constant(struct.pack(f"<{len(groups)}i", *groups)), 0, INT32, (len(groups), 1))
            decoding = decoding._replace(groups=self.output(column))
        return Reading(scheme, (words.shape[0], columns), decoding, stack, grids=grids)

    def _grid(self, suffix: str, stack: Shape) -> tuple[View, Shape]:
        """The scales as one matrix, and the shape of those of each matrix in the stack."""
        view = self.view(suffix)
        own = view.shape[len(stack) :]
        if view.shape[: len(stack)] != stack or len(own) > 2:
            raise self.misfit(suffix)
        if len(view.shape) == 2 and not stack:
            return view, own
        rows, columns = (*own, 1, 1)[:2]
        return self.dense(suffix, view.dtype, prod(stack) * rows, columns), (rows, columns)

    def _block(self, suffix: str, grid: Shape, rows: int, columns: int, declared: Block | None) -> Block:
        """The weights that one scale serves: a block, a row, the whole matrix or a group within a row."""
        group = (1, max(columns // grid[1], 1))
        for down, across in (declared or _USUAL_BLOCK, (1, columns), (rows, columns), declared or group):
            if grid == (blocks_in(rows, down), blocks_in(columns, across)) and max(down, across) <= LARGEST_BLOCK:
                return down, across
        raise self.misfit(suffix)
