"""Weights as they are after a quantization to NF4 and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Literal

from fastconv import _native
from fastconv.errors import FastconvError
from fastconv.io.dtypes import FP32, UINT8, DType
from fastconv.io.view import Computed, Constant, Shape, View, dense_view
from fastconv.planning.plan import Decoding, Dequantized, Output, Step, computed_view
from fastconv.quant.bitsandbytes import Nf4
from fastconv.quant.module import Module


@dataclass(frozen=True, eq=False)
class Encoded(Step, Computed):
    """The codes of `weights` in a scheme, or a row of their scales. The runner makes both when either is read."""

    dtype: DType
    shape: Shape
    weights: Output
    scheme_name: str
    part: Literal["codes", "scales"]


def round_trip(weights: Output, scheme: str) -> Dequantized:
    """`scheme` is nf4 or nf4-double."""
    rows, columns = weights.shape
    blocks, left_over = divmod(prod(weights.shape), Nf4.columns)
    if left_over or columns % 2:
        raise FastconvError(
            f"{weights.key} has shape {list(weights.shape)}, which fastconv cannot divide into blocks of "
            f"{Nf4.columns}. Save the quantized base from transformers, and pass that as SRC."
        )

    def encoded(part: Literal["codes", "scales"], dtype: DType, shape: Shape) -> Output:
        return Output.of(weights.key, computed_view(Encoded(dtype, shape, weights, scheme, part)))

    codes, scales = encoded("codes", UINT8, (rows, columns // 2)), encoded("scales", FP32, (1, blocks))
    table = Output.of(weights.key, dense_view(Constant(_native.nf4_values), 0, FP32, (1, 16)))
    decoding = Decoding("table4", codes, Nf4.error, scales, (0, Nf4.columns), table=table)
    return Dequantized(weights.dtype, weights.shape, scheme, decoding)


def as_blocks(weights: Output) -> Output:
    """One block to a row, since bitsandbytes lets them run on from one row into the next."""
    return weights._replace(shape=(prod(weights.shape) // Nf4.columns, Nf4.columns))


def stored_part(matrix: Encoded, stored: Mapping[str, View]) -> Output:
    """`stored` are the tensors that the scheme has written for the weights, by suffix."""
    if matrix.part == "codes":
        return Output.of(matrix.weights.key, dense_view(stored[""].storage, stored[""].offset, UINT8, matrix.shape))
    scales = Nf4().read(Module(matrix.weights.key, stored, {})).decoding.scales
    assert scales is not None
    return scales._replace(dtype=FP32)
