"""A plan is plain data: tensors to assemble from copies, and the files that they go into."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

from fastconv.io.dtypes import DType
from fastconv.io.location import Location
from fastconv.io.view import Computed, Frame, Shape, Storage, View, dense_strides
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
    """round(base + (b @ a) * scale), computed in fp32."""

    dtype: DType
    shape: Shape
    base: Output
    b: Output
    a: Output
    scale: float


def computed_view(matrix: Dequantized | Merged) -> View:
    return View(matrix, 0, matrix.dtype, matrix.shape, (Computed.PITCH, matrix.dtype.size))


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
