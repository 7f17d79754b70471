"""llama.cpp's block types, which hold their scales inside. Their kernels have the types' names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from math import prod

from fastconv.io.dtypes import UINT8, DType
from fastconv.io.gguf import Q4_0, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, Entry, TensorType
from fastconv.io.view import Computed, View, dense_strides, dense_view
from fastconv.planning.model import Config
from fastconv.planning.plan import Decoding, Dequantized, ErrorBound, Output, Quantization
from fastconv.quant.quantization_config import Found
from fastconv.quant.scheme import product
from fastconv.quant.stored import Packing, declared_dtype

# The largest multiple of the fp16 scale, and the worst error as a share of a block's largest weight. Each share allows
# for roundings to bf16. Those of the K types, whose search may clip a weight, also have a wide margin.
_ERRORS = {
    Q8_0: ErrorBound(largest=127, share=0.012),
    Q4_0: ErrorBound(largest=8, share=0.135),
    Q5_0: ErrorBound(largest=16, share=0.072),
    Q5_1: ErrorBound(largest=32, share=0.042),
    Q4_K: ErrorBound(largest=63 * 16, share=0.16),
    Q5_K: ErrorBound(largest=63 * 32, share=0.09),
    Q6_K: ErrorBound(largest=128 * 32, share=0.045),
}


def quantized(weights: Output, kind: TensorType) -> Output:
    quantization = Quantization(kind.name, weights, range(weights.shape[-1]))
    return product(quantization, 0, "", UINT8, *kind.stored_shape(weights.shape))


def packing_of(entries: Iterable[Entry], config: Config, dtype: DType | None) -> Packing | None:
    """None unless some tensor is quantized."""
    counts = Counter(entry.type.name for entry in entries if entry.type.dtype is None)
    if not counts:
        return None
    found = Found({"quant_method": "gguf", "types": dict(counts.most_common())}, {}, [])
    return Packing(found, dtype or declared_dtype(config), portable=False)


def dequantized(entry: Entry, stored: View, packing: Packing | None) -> View:
    """A tensor's weights, given its bytes. Stacked matrices lie one below the other in one that is computed."""
    kind = entry.type
    if packing is None or kind.dtype is not None:
        return stored
    *stack, columns = entry.shape
    blocks = dense_view(stored.storage, stored.offset, UINT8, (prod(stack), stored.shape[-1]))
    decoding = Decoding(kind.name, Output.of(entry.name, blocks), _ERRORS[kind], block=(1, kind.weights))
    matrix = Dequantized(packing.dtype, (prod(stack), columns), kind.name, decoding)
    strides = (*dense_strides(stack, Computed.PITCH), packing.dtype.size)
    return View(matrix, 0, packing.dtype, entry.shape, strides)
