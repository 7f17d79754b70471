"""A weight that is stored quantized, as the matrix that tables read.

A model may have 100,000 of them in a handful of shapes. So the checks are made once for each form, and a weight's
decoding is spelled out only if it is dequantized.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod

from fastconv._native import acyclic
from fastconv.errors import FastconvError
from fastconv.io.dtypes import DType
from fastconv.io.view import Computed, Shape, View, dense_strides
from fastconv.planning.binding import Stored
from fastconv.planning.plan import Decoding, Dequantized
from fastconv.planning.table import Table
from fastconv.quant.module import Module, Reading, Settings, Unsupported
from fastconv.quant.scheme import Scheme

_NUMBER = re.compile(r"\{[^}]*\}|(?<=\.)[0-9]+(?=\.)")  # In a key: a layer's or an expert's, or a field for it.


@dataclass(frozen=True, eq=False)
class PackedLayout:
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
    def of(cls, scheme: Scheme, module: Module, dtype: DType, is_conv1d: bool) -> PackedLayout:
        """is_conv1d: The plain weight is [in, out], but quantizers made a linear layer of it."""
        reading = scheme.read(module)
        if is_conv1d:
            reading = reading._replace(transposed=not reading.transposed)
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
    def __init__(self, form: PackedLayout, origin: str, stem: str, views: Mapping[str, View]) -> None:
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
        return acyclic(View, self, 0, self.dtype, self.form.shape, self.form.strides)


def idle_biases(tensors: Mapping[str, Stored], table: Table) -> list[str]:
    """The biases of zeros that GPTQ's tools save for every layer, where the model has none."""
    expected = {_NUMBER.sub("#", row.key) for row in table.rows}
    idle = []
    for key, bias in tensors.items():
        if key.endswith(".bias") and _NUMBER.sub("#", key) not in expected:
            weight, view = tensors.get(key.removesuffix("bias") + "weight"), bias.first
            is_quantized = weight is not None and isinstance(weight.first.storage, Packed)
            if is_quantized and not any(Module(f"{bias.origin}: {key}", {"": view}, {}).record("")):
                idle.append(key)
    return idle
