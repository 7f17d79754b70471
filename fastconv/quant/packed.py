"""A weight that is stored quantized, as the matrix that tables read.

A model may have 100,000 of them in a handful of shapes. So the checks are made once for each form, and a weight's
decoding is spelled out only if it is dequantized.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod

from fastconv.errors import FastconvError
from fastconv.io.dtypes import DType
from fastconv.io.view import Computed, Shape, View, dense_strides
from fastconv.planning.plan import Decoding, Dequantized
from fastconv.quant.module import Module, Reading, Settings, Unsupported
from fastconv.quant.scheme import Scheme


@dataclass(frozen=True, eq=False)
class Form:
    """What weights with the same stored dtypes and shapes share. `first` is the reading of one of them.

    shape, strides: Those of the weight, within its matrix.
    """

    scheme: Scheme
    settings: Settings
    dtype: DType
    first: Reading
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, scheme: Scheme, module: Module, dtype: DType) -> Form:
        reading = scheme.read(module)
        rows, columns = reading.shape
        shape = [*reading.stack, rows // prod(reading.stack), columns]
        strides = [*dense_strides(shape[:-1], Computed.PITCH), dtype.size]
        if reading.transposed:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        return cls(scheme, module.settings, dtype, reading, tuple(shape), tuple(strides))

    @property
    def movable(self) -> bool:
        return self.scheme.movable and not self.first.transposed


class Packed(Dequantized):
    def __init__(self, form: Form, origin: str, stem: str, views: Mapping[str, View]) -> None:
        self.dtype, self.shape, self.scheme = form.dtype, form.first.shape, form.first.scheme
        self.form, self.origin, self.stem, self.views = form, origin, stem, views

    @property
    def module(self) -> Module:
        return Module(f"{self.origin}: {self.stem}", self.views, self.form.settings)

    @cached_property
    def decoding(self) -> Decoding:
        try:
            return self.form.scheme.read(self.module).decoding
        except Unsupported as error:
            raise FastconvError(f"{self.module.name}: fastconv cannot dequantize {error}.") from None

    def view(self) -> View:
        return View(self, 0, self.dtype, self.form.shape, self.form.strides)
