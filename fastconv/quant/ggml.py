"""llama.cpp's block types, which hold their scales inside."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from math import prod

from fastconv.errors import listed
from fastconv.io import gguf
from fastconv.io.dtypes import FP32, UINT8, DType
from fastconv.io.gguf import Entry, TensorType
from fastconv.io.imatrix import Sums
from fastconv.io.view import Computed, View, dense_strides, dense_view
from fastconv.planning.model import Config
from fastconv.planning.plan import EXACT, Decoding, Dequantized, ErrorBound, Output, Quantization
from fastconv.quant.quantization_config import Found
from fastconv.quant.scheme import product
from fastconv.quant.stored import StoredQuantization, declared_dtype

# The largest multiple of the fp16 scale, and the worst error as a share of a block's largest weight. Each share allows
# for roundings to bf16. Those of the types whose search may clip a weight also have a wide margin.
_ERRORS = {
    gguf.Q8_0: ErrorBound(largest=127, share=0.012),
    gguf.Q4_0: ErrorBound(largest=8, share=0.135),
    gguf.Q4_1: ErrorBound(largest=16, share=0.076),
    gguf.Q5_0: ErrorBound(largest=16, share=0.072),
    gguf.Q5_1: ErrorBound(largest=32, share=0.042),
    gguf.Q2_K: ErrorBound(largest=15 * 4, share=0.65),
    gguf.Q3_K: ErrorBound(largest=32 * 4, share=0.4),
    gguf.Q4_K: ErrorBound(largest=63 * 16, share=0.16),
    gguf.Q5_K: ErrorBound(largest=63 * 32, share=0.09),
    gguf.Q6_K: ErrorBound(largest=128 * 32, share=0.045),
    gguf.IQ4_NL: ErrorBound(largest=127, share=0.25),
    gguf.IQ4_XS: ErrorBound(largest=32 * 127, share=0.25),
    gguf.MXFP4: ErrorBound(share=0.35),
}
_OUTLIERS = 0.1  # Under an importance matrix, nothing bounds the error of a single weight.
READABLE = tuple(_ERRORS)
_UNWEIGHTED = (gguf.Q8_0, gguf.MXFP4)
_WEIGHTED = "-weighted"


def kernel_of(kind: TensorType) -> str:
    """`mxfp4` is the scheme whose scales are a tensor of their own."""
    return "mxfp4-blocks" if kind == gguf.MXFP4 else kind.name


def type_made_by(quantization: Quantization) -> TensorType | None:
    kernel = quantization.kernel.removesuffix(_WEIGHTED)
    return next((kind for kind in READABLE if kernel_of(kind) == kernel), None)


def quantized(weights: Output, kind: TensorType, importance: Sums | None = None) -> Output:
    """`importance` has a sum for each column of each matrix in the stack."""
    *stack, _, columns = weights.shape
    quantization = Quantization(kernel_of(kind), weights, range(columns))
    if importance is not None and kind not in _UNWEIGHTED:
        view, matrices = importance.view, prod(stack)
        sums = Output.of("importance", dense_view(view.storage, view.offset, FP32, (matrices, columns)))
        counts = importance.counts * (matrices // len(importance.counts))
        quantization = replace(quantization, kernel=kind.name + _WEIGHTED, sums=sums, counts=counts)
    return product(quantization, 0, "", UINT8, *kind.stored_shape(weights.shape))


def packing_of(
    entries: Iterable[Entry], config: Config, dtype: DType | None, weighted: bool
) -> StoredQuantization | None:
    """None unless some tensor is quantized. The weights of a type that is not readable can only be described.

    weighted: Whether the file was made with an importance matrix.
    """
    counts = Counter(entry.type for entry in entries if entry.type.dtype is None)
    if not counts:
        return None
    types = {kind.name: count for kind, count in counts.most_common()}
    found = Found({"quant_method": "gguf", "types": types} | ({"imatrix": True} if weighted else {}), {}, [])
    unreadable = [kind.name for kind in counts if kind not in READABLE]
    unsupported = f"ggml's {listed(unreadable)}" if unreadable else None
    return StoredQuantization(found, dtype or declared_dtype(config), unsupported=unsupported, portable=False)


def dequantized(entry: Entry, stored: View, packing: StoredQuantization | None) -> View:
    """A tensor's weights, given its bytes. Stacked matrices lie one below the other in one that is computed."""
    kind = entry.type
    if packing is None or kind.dtype is not None:
        return stored
    *stack, columns = entry.shape
    blocks = dense_view(stored.storage, stored.offset, UINT8, (prod(stack), stored.shape[-1]))
    error = _ERRORS.get(kind, EXACT)
    if packing.config.get("imatrix") and kind not in _UNWEIGHTED:
        error = error._replace(outliers=_OUTLIERS)
    decoding = Decoding(kernel_of(kind), Output.of(entry.name, blocks), error, block=(1, kind.weights))
    matrix = Dequantized(packing.dtype, (prod(stack), columns), kind.name, decoding)
    strides = (*dense_strides(stack, Computed.PITCH), packing.dtype.size)
    return View(matrix, 0, packing.dtype, entry.shape, strides)
