"""Quantizing and dequantizing in the native module's terms. It finds its kernels by name."""

from __future__ import annotations

from collections.abc import Callable

from fastconv import _native
from fastconv.io.dtypes import FP32
from fastconv.planning.plan import Dequantized, Output, Quantization, Statistic
from fastconv.run.codes import element

_MEASURING_KERNELS = {"largest": "absmax", "mean": "absmax-64"}


def native_quantization(quantization: Quantization) -> _native.Quantization:
    return _native.Quantization(
        quantization.kernel,
        keep_begin=quantization.keep.start,
        keep_end=quantization.keep.stop,
        number=quantization.number,
        second=quantization.second,
        second_row=quantization.second_row,
    )


def first_pass(statistic: Statistic, weights: Output) -> Quantization:
    """Its only result is a list of fp32 magnitudes, whose summary has the statistic."""
    return Quantization(_MEASURING_KERNELS[statistic], weights, range(weights.shape[-1]))


def measured(statistic: Statistic, summary: _native.ScaleSummary) -> float:
    return summary.mean if statistic == "mean" else summary.largest


def add_dequantized(job: _native.Job, matrix: Dequantized, add_matrix: Callable[[Output], int]) -> int:
    def floats(part: Output | None) -> int | None:
        return None if part is None else add_matrix(part._replace(dtype=FP32))

    decoding = matrix.decoding
    return job.add_dequantized(
        element=element(matrix.dtype),
        rows=matrix.shape[0],
        columns=matrix.shape[1],
        code=decoding.code,
        codes=add_matrix(decoding.codes),
        scales=floats(decoding.scales),
        zeros=floats(decoding.zeros),
        groups=None if decoding.groups is None else add_matrix(decoding.groups),
        table=floats(decoding.table),
        block_rows=decoding.block[0],
        block_columns=decoding.block[1],
        zero=decoding.zero,
        divides=decoding.divides,
        factor=decoding.factor,
        offset=decoding.offset,
    )
