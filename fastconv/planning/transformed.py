"""The storage behind a row that has a transform."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from fastconv.errors import FastconvError
from fastconv.io.dtypes import CASTABLE, FP32, INT32, INT64, DType
from fastconv.io.view import Storage, View, dense_view
from fastconv.planning.plan import Output, Step
from fastconv.planning.transforms import Transform

_UNCHANGED = Transform("x", float, float)
_SAME_INDEX = Transform("the same index", int, int)
INDICES = (INT32, INT64)
TYPE_CODES = {FP32: "f", INT32: "i", INT64: "q"}  # Those of `array`.


@dataclass(frozen=True, eq=False)
class Transformed(Step, Storage):
    """Dense values, each a function of one in `source`. They are all worked out before a job reads any."""

    source: Output
    transform: Transform
    reading: bool
    dtype: DType = FP32

    def identity(self) -> tuple[object, ...]:
        return self.source, self.transform.name, self.reading, self.dtype

    @property
    def input(self) -> Output:
        """The source, in the dtype that `apply` takes."""
        return self.source._replace(dtype=FP32) if self.dtype == FP32 else self.source

    def apply(self, values: Iterable[float]) -> array[float]:
        function = self.transform.from_stored if self.reading else self.transform.to_stored
        try:
            return array(TYPE_CODES[self.dtype], map(function, values))
        except (ValueError, OverflowError):
            raise FastconvError(
                f"{self.source.key} is stored as {self.transform.name}, and one of its values is out of range for "
                "that. Check that the checkpoint is sound."
            ) from None


def transformed(output: Output, transform: Transform, reading: bool) -> View:
    """Writing what was read through the same transform gives back the very bits."""
    if output.dtype not in CASTABLE:
        raise FastconvError(f"{output.key} is {output.dtype}, but should be bf16, fp16 or fp32.")
    storages = [copy.storage for copy in output.copies]
    read = [found for found in storages if isinstance(found, Transformed) and found.transform == transform]
    if reading or len(read) < len(storages):
        return dense_view(Transformed(output, transform, reading), 0, FP32, output.shape)
    stored = {found: Transformed(found.source, _UNCHANGED, reading=True) for found in read}
    copies = tuple(copy._replace(storage=stored[found]) for copy, found in zip(output.copies, read, strict=True))
    return dense_view(Transformed(output._replace(copies=copies), _UNCHANGED, reading), 0, FP32, output.shape)


def resized(indices: Output, dtype: DType) -> Output:
    """The same integers in another width. One that does not fit is an error."""
    storage = Transformed(indices, _SAME_INDEX, reading=False, dtype=dtype)
    return Output.of(indices.key, dense_view(storage, 0, dtype, indices.shape))


def may_round(output: Output) -> bool:
    """Whether it narrows the result of a transform."""
    return output.dtype not in TYPE_CODES and bool(output.copies) and isinstance(output.copies[0].storage, Transformed)
