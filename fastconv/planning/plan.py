"""A plan is plain data: tensors to assemble from copies, and the files that they go into."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import Literal, NamedTuple

from fastconv.io.dtypes import FP32, DType
from fastconv.io.location import Location
from fastconv.io.view import Computed, Frame, Shape, Storage, View, dense_strides, dense_view
from fastconv.planning.model import TensorId
from fastconv.planning.placement import Box

Axes = tuple[tuple[int, int, int], ...]  # Count, source stride in bytes, target stride in elements.


class Copy(NamedTuple):
    """Moves a strided box of source elements into a tensor."""

    storage: Storage
    source: int  # In bytes.
    dtype: DType
    target: int  # In elements.
    axes: Axes


class Output(NamedTuple):
    """A dense tensor that its copies cover exactly once. A copy from another dtype casts.

    quantized_from: Instead of copies: a quantization, and which of its results this is.
    """

    key: str
    dtype: DType
    shape: Shape
    copies: tuple[Copy, ...]
    quantized_from: tuple[Quantization, int] | None = None

    @classmethod
    def of(cls, key: str, view: View) -> Output:
        axes = tuple(zip(view.shape, view.strides, dense_strides(view.shape), strict=True))
        copies = (Copy(view.storage, view.offset, view.dtype, 0, axes),) if prod(view.shape) else ()
        return cls(key, view.dtype, view.shape, copies)

    @property
    def size(self) -> int:
        return prod(self.shape) * self.dtype.size


@dataclass(frozen=True, eq=False)
class Dequantized(Computed):
    """round(decode(codes) * scales + offset), where a scale serves a block of weights.

    block: Its rows and columns. With no rows, blocks run on from row to row and `scales` is a single row.
    """

    dtype: DType
    shape: Shape
    code: Literal["e4m3", "int8", "int4", "table4", "table8"]
    codes: Output
    scales: Output
    block: tuple[int, int]
    table: Output | None = None
    offset: float = 0.0

    @property
    def scheme(self) -> str:
        """The nearest name that --quant has. Other quantizers may use it with other blocks."""
        if self.code == "table4":
            return "nf4-double" if any(isinstance(c.storage, Dequantized) for c in self.scales.copies) else "nf4"
        if self.code == "e4m3":
            per_tensor = self.block == self.shape != (128, 128)
            return "fp8" if self.block[0] == 1 or per_tensor else "fp8-block"
        return self.code


@dataclass(frozen=True, eq=False)
class Merged(Computed):
    """round(base + (b @ a) * scale), computed in fp32.

    operation: "square" squares that sum. "multiply" gives base * (b @ a), element by element.
    """

    dtype: DType
    shape: Shape
    base: Output
    b: Output
    a: Output
    scale: float
    operation: Literal["add", "square", "multiply"] = "add"


@dataclass(frozen=True, eq=False)
class Normalized(Merged):
    """DoRA: the sum, with each row scaled so that its length is its magnitude. If `axis` is 1, each column."""

    _: KW_ONLY
    magnitudes: Output
    axis: int


@dataclass(frozen=True, eq=False)
class Gathered(Computed):
    """The copies of `source`, as one matrix."""

    dtype: DType
    shape: Shape
    source: Output


def computed_view(matrix: Dequantized | Merged | Gathered, shape: Shape | None = None) -> View:
    """`shape` divides each row into several axes."""
    shape = shape or matrix.shape
    return View(matrix, 0, matrix.dtype, shape, (Computed.PITCH, *dense_strides(shape[1:], matrix.dtype.size)))


def gathered_view(output: Output) -> View:
    """One view of a tensor that lies in any number of places."""
    if len(output.shape) < 2:
        row = output._replace(shape=(1, prod(output.shape)))
        return dense_view(Gathered(row.dtype, row.shape, row), 0, row.dtype, output.shape)
    rows = output._replace(shape=(output.shape[0], prod(output.shape[1:])))
    return computed_view(Gathered(rows.dtype, rows.shape, rows), output.shape)


def transposed(view: View) -> View:
    return view._replace(shape=view.shape[::-1], strides=view.strides[::-1])


def filled(shape: Shape, value: float) -> Output:
    return Output.of(str(value), View(struct.pack("<f", value), 0, FP32, shape, (0,) * len(shape)))


@dataclass(frozen=True, eq=False)
class Quantization:
    """Quantizes whole rows of `weights`, and stores the values of the columns in `keep`.

    offset: Under double quantization, the mean of the first scales.
    """

    scheme: str
    weights: Output
    keep: range
    offset: float = 0.0


class EqualityCheck(NamedTuple):
    """Two tensors that must be equal, checked before anything is committed.

    replica_of: If they are two ranks' copies of one box of a logical tensor, that tensor and box.
    """

    first: Output
    second: Output
    advice: str
    replica_of: tuple[TensorId, Box] | None = None


class TensorFile(NamedTuple):
    name: str  # Relative to the destination.
    frame: Frame
    outputs: Sequence[Output]

    @property
    def size(self) -> int:
        return self.frame.size


class Document(NamedTuple):
    """A small file: given outright, or copied from the source folder."""

    name: str
    content: bytes | Location

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size


OutputFile = TensorFile | Document
