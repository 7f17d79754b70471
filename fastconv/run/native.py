"""Elements, faults and quantization in the native module's terms. It finds its kernels by name."""

from __future__ import annotations

from collections.abc import Callable

from fastconv import _native
from fastconv.io.dtypes import CASTABLE, DTYPES, FP32, DType
from fastconv.planning.plan import Dequantized, Output, Quantization, Statistic

# Without a cast only the width matters.
_ELEMENTS = {dtype.name: _native.elements[dtype.name if dtype in CASTABLE else f"raw{dtype.size}"] for dtype in DTYPES}
_MEASURING_KERNELS = {"largest": "absmax", "mean": "absmax-64"}


def element(dtype: DType) -> int:
    return _ELEMENTS[dtype.name]


def fault_message(subject: str, faults: int, dtype: DType) -> str:
    if faults & _native.overflowed:
        return f"{subject} holds a finite value that is too large for {dtype}. Choose a wider --dtype."
    return f"{subject} holds a NaN or an infinity, which cannot be quantized. Repair it, or leave it out with --skip."


def native_quantization(quantization: Quantization, sums: int | None = None) -> _native.Quantization:
    """sums: The job's matrix for those of a weighted kernel."""
    return _native.Quantization(
        quantization.kernel,
        keep_begin=quantization.keep.start,
        keep_end=quantization.keep.stop,
        number=quantization.number,
        second=quantization.second,
        second_row=quantization.second_row,
        importance=None if sums is None else (sums, quantization.counts, quantization.weights.shape[-2]),
    )


def searches_for_scales(quantization: Quantization) -> bool:
    """Such a kernel tries many scales for each run of weights, so arithmetic limits it."""
    return quantization.kernel.endswith(("_k", "iq4_nl", "iq4_xs", "-weighted", "-search"))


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
