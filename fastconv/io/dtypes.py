"""Element types, and what each container calls them."""

from __future__ import annotations

from typing import NamedTuple

from fastconv.errors import FastconvError


class DType(NamedTuple):
    name: str
    size: int
    safetensors: str
    torch: str
    storage: str | None = None  # torch's typed storage class; newer dtypes have none.
    bits: int | None = None  # Of an element that is narrower than a byte. Its tensors are handled as their bytes.

    def __str__(self) -> str:
        return self.name


FP32 = DType("fp32", 4, "F32", "float32", "FloatStorage")
BF16 = DType("bf16", 2, "BF16", "bfloat16", "BFloat16Storage")
FP16 = DType("fp16", 2, "F16", "float16", "HalfStorage")
FP8 = DType("fp8", 1, "F8_E4M3", "float8_e4m3fn")
E8M0 = DType("fp8-e8m0", 1, "F8_E8M0", "float8_e8m0fnu")
INT64 = DType("int64", 8, "I64", "int64", "LongStorage")
INT32 = DType("int32", 4, "I32", "int32", "IntStorage")
INT8 = DType("int8", 1, "I8", "int8", "CharStorage")
UINT8 = DType("uint8", 1, "U8", "uint8", "ByteStorage")

# Widest first: the order of tensors in a safetensors file, which keeps each one aligned.
DTYPES = (
    DType("uint64", 8, "U64", "uint64"),
    INT64,
    DType("fp64", 8, "F64", "float64", "DoubleStorage"),
    DType("complex64", 8, "C64", "complex64", "ComplexFloatStorage"),
    FP32,
    DType("uint32", 4, "U32", "uint32"),
    INT32,
    BF16,
    FP16,
    DType("uint16", 2, "U16", "uint16"),
    DType("int16", 2, "I16", "int16", "ShortStorage"),
    DType("fp8-e5m2fnuz", 1, "F8_E5M2FNUZ", "float8_e5m2fnuz"),
    DType("fp8-e4m3fnuz", 1, "F8_E4M3FNUZ", "float8_e4m3fnuz"),
    E8M0,
    FP8,
    DType("fp8-e5m2", 1, "F8_E5M2", "float8_e5m2"),
    INT8,
    UINT8,
    DType("fp6-e3m2", 1, "F6_E3M2", "uint8", bits=6),
    DType("fp6-e2m3", 1, "F6_E2M3", "uint8", bits=6),
    DType("fp4", 1, "F4", "float4_e2m1fn_x2", bits=4),
    DType("bool", 1, "BOOL", "bool", "BoolStorage"),
)
CASTABLE = (BF16, FP16, FP32)

BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in DTYPES}
BY_TORCH = {dtype.torch: dtype for dtype in DTYPES if dtype.bits != 6}  # torch has no type for those.
BY_STORAGE = {dtype.storage: dtype for dtype in DTYPES if dtype.storage}


def castable(name: object) -> DType:
    """Accepts `bf16`, `bfloat16` and `torch.bfloat16` alike."""
    text = str(name).removeprefix("torch.").lower()
    for dtype in CASTABLE:
        if text in (dtype.name, dtype.torch):
            return dtype
    raise FastconvError(f"cannot cast to {name}. Choose bf16, fp16 or fp32.")
