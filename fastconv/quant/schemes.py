"""Quantization schemes: the tensors that each stores for a weight, and the config that announces them."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from fastconv import _native
from fastconv.errors import FastconvError
from fastconv.io.dtypes import CASTABLE, FP8, FP32, INT8, INT32, INT64, UINT8, DType
from fastconv.io.view import Shape, dense_view
from fastconv.planning.plan import Output, Quantization

NF4_STATE = ".quant_state.bitsandbytes__nf4"
NESTED_BLOCK = 256


def constant(key: str, dtype: DType, data: bytes) -> Output:
    return Output.of(key, dense_view(data, 0, dtype, (len(data) // dtype.size,)))


def shape_record(key: str, shape: Shape) -> Output:
    return constant(f"{key}_shape", INT64, struct.pack("<2q", *shape[-2:]))


def nf4_state(key: str, state: dict[str, Any]) -> Output:
    return constant(key + NF4_STATE, UINT8, json.dumps(state).encode())


class Scheme(NamedTuple):
    """`rows` by `columns` weights share a scale. With no columns, a whole row does."""

    name: str
    rows: int
    columns: int

    @property
    def needs_mean(self) -> bool:
        return self.name == "nf4-double"

    def fits(self, shape: Shape) -> bool:
        return 0 not in shape and shape[-2] % self.rows == 0 and shape[-1] % (self.columns or 1) == 0

    def check(self, weights: Output, advice: str) -> None:
        if weights.dtype not in CASTABLE:
            raise FastconvError(f"{weights.key} is {weights.dtype}, but only bf16, fp16 and fp32 can be quantized.")
        if not self.fits(weights.shape):
            others = ", ".join(scheme.name for scheme in SCHEMES.values() if scheme.fits(weights.shape))
            raise FastconvError(
                f"{weights.key} has shape {list(weights.shape)}, which {self.name} cannot divide into units of "
                f"{self.rows} x {self.columns or 'all'}.\n  {advice} These would fit it: {others or 'none'}."
            )

    def outputs(self, weights: Output, keep: range | None = None, offset: float = 0.0) -> list[Output]:
        """`keep` selects the columns of a tensor-parallel rank from whole rows."""
        key, (*stacked, rows, whole) = weights.key, weights.shape
        quantization = Quantization(self.name, weights, keep or range(whole), offset)
        columns, count = len(quantization.keep), prod(weights.shape)

        def product(index: int, suffix: str, dtype: DType, *shape: int) -> Output:
            return Output(key + suffix, dtype, shape, (), (quantization, index))

        if self.name in ("fp8", "int8"):
            values = product(0, "", FP8 if self.name == "fp8" else INT8, *stacked, rows, columns)
            return [values, product(1, "_scale", weights.dtype, *stacked, rows, 1)]
        if self.name == "int4":
            scales = product(1, "_scale", weights.dtype, *stacked, rows, columns // self.columns)
            return [
                product(0, "_packed", INT32, *stacked, rows, columns // 8),
                scales,
                shape_record(key, weights.shape),
            ]
        if self.name == "fp8-block":
            scales = product(1, "_scale_inv", FP32, *stacked, rows // self.rows, columns // self.columns)
            return [product(0, "", FP8, *weights.shape), scales]
        blocks = count // self.columns
        state = {"quant_type": "nf4", "blocksize": self.columns, "dtype": weights.dtype.torch, "shape": weights.shape}
        stored = [product(0, "", UINT8, count // 2, 1), constant(f"{key}.quant_map", FP32, _native.nf4_values)]
        if not self.needs_mean:
            return [*stored, product(1, ".absmax", FP32, blocks), nf4_state(key, state)]
        return [
            *stored,
            product(1, ".absmax", UINT8, blocks),
            product(2, ".nested_absmax", FP32, -(-blocks // NESTED_BLOCK)),
            constant(f"{key}.nested_quant_map", FP32, _native.nested_values),
            nf4_state(
                key, state | {"nested_blocksize": NESTED_BLOCK, "nested_dtype": "float32", "nested_offset": offset}
            ),
        ]

    def config(self, dtype: DType, left_alone: Sequence[str], pattern: str | None) -> dict[str, Any]:
        """The `quantization_config`. Loaders leave alone the modules that are named or that match `pattern`."""
        skipped = [*left_alone, *([pattern] if pattern else [])]
        if self.name == "fp8-block":
            settings = {"activation_scheme": "dynamic", "weight_block_size": [self.rows, self.columns]}
            return {"quant_method": "fp8", **settings, "modules_to_not_convert": skipped}
        if self.name.startswith("nf4"):
            return {
                "quant_method": "bitsandbytes",
                "load_in_4bit": True,
                "load_in_8bit": False,
                "bnb_4bit_quant_type": "nf4",
                "bnb_4bit_use_double_quant": self.needs_mean,
                "bnb_4bit_compute_dtype": dtype.torch,
                "bnb_4bit_quant_storage": "uint8",
                "llm_int8_skip_modules": skipped,
            }
        preset, layout, kind, bits = _COMPRESSED_TENSORS[self.name]
        numbers = {"num_bits": bits, "type": kind, "symmetric": True, "group_size": self.columns or None}
        group = {
            "targets": ["Linear"],
            "format": layout,
            "weights": numbers | {"strategy": "group" if self.columns else "channel", "dynamic": False},
            "input_activations": None if self.columns else numbers | {"strategy": "token", "dynamic": True},
            "output_activations": None,
        }
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": layout,
            "config_groups": {preset: group},
            "ignore": [*left_alone, *([f"re:{pattern}"] if pattern else [])],
            "kv_cache_scheme": None,
            "global_compression_ratio": None,
        }


_COMPRESSED_TENSORS = {
    "fp8": ("FP8_DYNAMIC", "float-quantized", "float", 8),
    "int8": ("W8A8", "int-quantized", "int", 8),
    "int4": ("W4A16", "pack-quantized", "int", 4),
}
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8", 1, 0),
        Scheme("fp8-block", 128, 128),
        Scheme("int8", 1, 0),
        Scheme("int4", 1, 128),
        Scheme("nf4", 1, 64),
        Scheme("nf4-double", 1, 64),
    )
}


def scheme_named(name: str) -> Scheme:
    if name not in SCHEMES:
        raise FastconvError(f"--quant {name}: no such scheme. Choose from {', '.join(SCHEMES)}.")
    return SCHEMES[name]
