"""A plan is plain data: tensors to assemble from copies, and the files that they go into."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from copy import copy as shallow_copy
from dataclasses import KW_ONLY, dataclass, fields, replace
from math import prod
from typing import Literal, NamedTuple

from fastconv.io.dtypes import CASTABLE, FP32, DType
from fastconv.io.json_files import parse_object, read_json
from fastconv.io.location import Location
from fastconv.io.view import Computed, Constant, Frame, Shape, Storage, View, dense_strides, dense_view
from fastconv.planning.model import Config, TensorId
from fastconv.planning.placement import Box

Axes = tuple[tuple[int, int, int], ...]  # Count, source stride in bytes, target stride in elements.


class Copy(NamedTuple):
    """Moves a strided box of source elements into a tensor."""

    storage: Storage
    source: int  # In bytes.
    dtype: DType
    target: int  # In elements.
    axes: Axes

    def view(self) -> View:
        """What it reads."""
        shape, strides = tuple(count for count, _, _ in self.axes), tuple(stride for _, stride, _ in self.axes)
        return View(self.storage, self.source, self.dtype, shape, strides)

    def in_dtype(self, dtype: DType) -> Copy:
        """A computed matrix is then rounded to that dtype, and to no other."""
        is_cast = self.dtype != dtype and self.dtype in CASTABLE and dtype in CASTABLE
        if not is_cast or not isinstance(self.storage, Computed):
            return self

        def rescaled(offset: int) -> int:
            row, within = divmod(offset, Computed.PITCH)
            return row * Computed.PITCH + within // self.dtype.size * dtype.size

        axes = tuple((count, rescaled(source), target) for count, source, target in self.axes)
        return Copy(self.storage.in_dtype(dtype), rescaled(self.source), dtype, self.target, axes)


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

    @property
    def contents(self) -> tuple[object, ...]:
        """Outputs that agree in this are equal, whatever their keys."""
        return self.dtype, self.shape, self.copies, self.quantized_from

    def view(self) -> View:
        """The inverse of `of`."""
        (copy,) = self.copies
        return copy.view()

    def in_dtype(self, dtype: DType) -> Output:
        """As if it had been planned in that dtype."""
        return self._replace(dtype=dtype, copies=tuple(copy.in_dtype(dtype) for copy in self.copies))


class Step:
    """Something that is worked out from outputs. A dataclass need not list its fields again."""

    def identity(self) -> tuple[object, ...]:
        return tuple(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]

    def inputs(self) -> list[Output]:
        return [value for value in self.identity() if isinstance(value, Output)]


class ErrorBound(NamedTuple):
    """How far a quantizer that rounds to the nearest code may move a weight, in units of its scale.

    half_step, relative: Half the distance between codes; and its share of a code's value, if that is more.
    largest: The magnitude of the largest code.
    share: Under a fitting scale, no error exceeds this share of the largest value among those that share it.
    underflow: A further error, whatever the scale.
    outliers: The share of the weights that may lie further off, since the quantizer was told that they matter little.
    """

    half_step: float = 0.0
    relative: float = 0.0
    largest: float = 0.0
    share: float | None = None
    underflow: float = 0.0
    outliers: float = 0.0


EXACT = ErrorBound()


class Decoding(NamedTuple):
    """weights = (decode(codes) - zeros) * scales * factor + offset. Without scales, they are the decoded codes.

    code: The name of a kernel in csrc/schemes.
    block: The rows and columns that share a scale. With no rows, blocks run on from row to row and `scales` is a row.
    zeros, zero: A zero point beside each scale, or else one for all.
    groups: A column that names each row's row of scales, instead of the block's rows.
    table: A row with the value of each code, for codes that need one.
    divides: Whether the scales divide instead.
    """

    code: str
    codes: Output
    error: ErrorBound
    scales: Output | None = None
    block: tuple[int, int] = (1, 1)
    zeros: Output | None = None
    zero: float = 0.0
    groups: Output | None = None
    table: Output | None = None
    divides: bool = False
    factor: float = 1.0
    offset: float = -0.0  # Adding it changes nothing, not even the sign of a zero.


class Dequantized(Step, Computed):
    """A decoding's weights, rounded to `dtype`. `scheme` is the nearest name that --quant has, or else a method's."""

    scheme: str

    def __init__(self, dtype: DType, shape: Shape, scheme: str, decoding: Decoding) -> None:
        self.dtype, self.shape, self.scheme, self._decoding = dtype, shape, scheme, decoding

    @property
    def decoding(self) -> Decoding:
        return self._decoding

    def in_dtype(self, dtype: DType) -> Dequantized:
        changed = shallow_copy(self)  # A subclass works out its decoding only when that is needed.
        changed.dtype = dtype
        return changed

    def identity(self) -> tuple[object, ...]:
        return self.dtype, self.shape, *self.decoding


@dataclass(frozen=True, eq=False)
class Merged(Step, Computed):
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

    def in_dtype(self, dtype: DType) -> Merged:
        has_computed_base = any(copy.storage.is_computed for copy in self.base.copies)
        return replace(self, dtype=dtype, base=self.base.in_dtype(dtype) if has_computed_base else self.base)


@dataclass(frozen=True, eq=False)
class Normalized(Merged):
    """DoRA: the sum, with each row scaled so that its length is its magnitude. If `axis` is 1, each column."""

    _: KW_ONLY
    magnitudes: Output
    axis: int


@dataclass(frozen=True, eq=False)
class Gathered(Step, Computed):
    """The copies of `source`, as one matrix."""

    dtype: DType
    shape: Shape
    source: Output

    def in_dtype(self, dtype: DType) -> Gathered:
        return replace(self, dtype=dtype, source=self.source.in_dtype(dtype))


def computed_view(matrix: Computed, shape: Shape | None = None) -> View:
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
    return Output.of(str(value), View(Constant(struct.pack("<f", value)), 0, FP32, shape, (0,) * len(shape)))


@dataclass(frozen=True, eq=False)
class Quantization(Step):
    """Quantizes whole rows of `weights`, and stores the values of the columns in `keep`.

    kernel: The name of one in csrc/schemes.
    number: What that must know of the whole tensor, such as a global scale.
    second: A kernel that quantizes the scales again, in rows of `second_row`.
    sums, counts: For a weighted kernel. Each matrix in the stack of `weights` has a row of sums and a count, whose
        quotients say how important its columns are.
    """

    kernel: str
    weights: Output
    keep: range
    number: float = 0.0
    second: str | None = None
    second_row: int = 0
    sums: Output | None = None
    counts: tuple[float, ...] = ()


# What a first pass finds: the largest magnitude, or the mean of the largest among every 64 weights.
Statistic = Literal["largest", "mean"]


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

    @property
    def source(self) -> Location | None:
        """The file that it is a copy of."""
        return None if isinstance(self.content, bytes) else self.content

    def read_bytes(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.content.read_bytes()

    def read_json(self) -> Config:
        return parse_object(self.content, self.name) if isinstance(self.content, bytes) else read_json(self.content)


OutputFile = TensorFile | Document
