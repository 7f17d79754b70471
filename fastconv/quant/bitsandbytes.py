"""bitsandbytes: 4-bit codes with a table and a record of their shape, and int8 with a scale for each row."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from fastconv import _native
from fastconv.io.dtypes import FP32, INT8, UINT8, DType
from fastconv.io.json_files import parse_object
from fastconv.io.view import Shape, is_shape
from fastconv.planning.plan import Decoding, ErrorBound, Output, Quantization
from fastconv.quant.integer import INT8_ERROR
from fastconv.quant.module import LARGEST_BLOCK, Codes, Grid, Module, Reading, Settings, Unsupported, blocks_in, decoded
from fastconv.quant.scheme import Scheme, constant, product

NF4_STATE = ".quant_state.bitsandbytes__nf4"
_METHOD = "bitsandbytes"
_NESTED_BLOCK = 256
_NESTED_ERROR = ErrorBound(half_step=0.0071, largest=1, share=0.02)
_TABLES = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


def _is_method(settings: Settings) -> bool:
    """Configs from before 4 bits name no method."""
    return bool(settings.get("quant_method", _METHOD) == _METHOD)


class _FourBit(Scheme):
    """Blocks run on from one row into the next."""

    methods = (_METHOD,)
    kind: str  # Its `bnb_4bit_quant_type`.

    def is_announced(self, settings: Settings) -> bool:
        is_kind = settings.get("bnb_4bit_quant_type", "fp4") == self.kind
        return _is_method(settings) and bool(settings.get("load_in_4bit")) and is_kind

    def state(self, module: Module) -> dict[str, Any]:
        return parse_object(module.record(self.mark), module.name + self.mark)

    def read(self, module: Module) -> Reading:
        state = self.state(module)
        shape, size = state.get("shape"), state.get("blocksize")
        if not (is_shape(shape) and len(state["shape"]) == 2 and all(map(_is_count, [*state["shape"], size]))):
            raise module.damaged(f"{self.mark} is malformed")
        (rows, columns), size = state["shape"], state["blocksize"]
        if columns % 2 or size % 2:
            raise Unsupported("rows or blocks of odd length")
        blocks = blocks_in(rows * columns, size)
        is_nested = ".nested_absmax" in module.views
        scales = self._nested_scales(module, state, blocks) if is_nested else _row(module, ".absmax", None, blocks)
        codes = module.dense("", UINT8, rows, columns // 2)
        table = _row(module, ".quant_map", None, 16)
        decoding = Decoding("table4", module.output(codes), self.error, scales, (0, size), table=table)
        grids = None
        if not is_nested and columns % size == 0 and module.dtype("") == UINT8:
            absmax = module.dense(".absmax", None, rows, columns // size)
            grids = {"": Grid(codes, 1, 2), ".absmax": Grid(absmax, 1, size)}
        name = f"{self.kind}-double" if is_nested else self.kind
        return Reading(name, (rows, columns), decoding, grids=grids, typical=False)

    def _nested_scales(self, module: Module, state: Settings, blocks: int) -> Output:
        if not _is_count(state.get("nested_blocksize")) or not isinstance(state.get("nested_offset"), float):
            raise module.damaged(f"{self.mark} is malformed")
        size = state["nested_blocksize"]
        decoding = Decoding(
            "table8",
            _row(module, ".absmax", UINT8, blocks),
            _NESTED_ERROR,
            _row(module, ".nested_absmax", None, blocks_in(blocks, size)),
            (1, size),
            table=_row(module, ".nested_quant_map", None, 256),
            offset=state["nested_offset"],
        )
        return module.output(decoded((1, blocks), decoding))


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value <= LARGEST_BLOCK


def _row(module: Module, suffix: str, dtype: DType | None, count: int) -> Output:
    return module.output(module.dense(suffix, dtype, 1, count))


def _state_record(key: str, state: Settings) -> Output:
    return constant(key + NF4_STATE, UINT8, json.dumps(state).encode())


class Nf4(_FourBit):
    name = kind = "nf4"
    error = ErrorBound(half_step=0.152, largest=1, share=0.18)
    columns = 64

    mark = NF4_STATE
    suffixes = ("", *_TABLES, mark)
    movable = True

    def outputs(self, weights: Output, keep: range | None = None, measured: float = 0.0) -> list[Output]:
        quantization = Quantization("nf4", weights, range(weights.shape[-1]))
        absmax = product(quantization, 1, ".absmax", FP32, prod(weights.shape) // self.columns)
        return self._stored(quantization, [absmax], {})

    def _stored(self, quantization: Quantization, scales: Sequence[Output], more_state: Settings) -> list[Output]:
        weights = quantization.weights
        state = {"quant_type": "nf4", "blocksize": self.columns, "dtype": weights.dtype.torch, "shape": weights.shape}
        return [
            product(quantization, 0, "", UINT8, prod(weights.shape) // 2, 1),
            constant(f"{weights.key}.quant_map", FP32, _native.nf4_values),
            *scales,
            _state_record(weights.key, {**state, **more_state}),
        ]

    def config(self, dtype: DType, left_alone: Sequence[str]) -> dict[str, Any]:
        return {
            "quant_method": _METHOD,
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": self.statistic is not None,
            "bnb_4bit_compute_dtype": dtype.torch,
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": list(left_alone),
        }

    def rejoined(self, key: str, shape: Shape, grids: Mapping[str, Output], sources: Sequence[Module]) -> list[Output]:
        values, absmax = grids[""], grids[".absmax"]
        return [
            values._replace(shape=(prod(values.shape), 1)),
            absmax._replace(shape=(prod(absmax.shape),)),
            Output.of(f"{key}.quant_map", sources[0].views[".quant_map"]),
            _state_record(key, self.state(sources[0]) | {"shape": shape}),
        ]


class Nf4Double(Nf4):
    """Its scales, less their mean, are quantized again. `Nf4` reads both."""

    name = "nf4-double"
    statistic = "mean"

    def outputs(self, weights: Output, keep: range | None = None, measured: float = 0.0) -> list[Output]:
        quantization = Quantization("nf4", weights, range(weights.shape[-1]), measured, "nf4-scales", _NESTED_BLOCK)
        blocks = prod(weights.shape) // self.columns
        scales = [
            product(quantization, 1, ".absmax", UINT8, blocks),
            product(quantization, 2, ".nested_absmax", FP32, blocks_in(blocks, _NESTED_BLOCK)),
            constant(f"{weights.key}.nested_quant_map", FP32, _native.nested_values),
        ]
        state = {"nested_blocksize": _NESTED_BLOCK, "nested_dtype": "float32", "nested_offset": measured}
        return self._stored(quantization, scales, state)


class Fp4(_FourBit):
    """Not E2M1: the stored table has the values."""

    name = kind = "fp4"
    error = ErrorBound(half_step=0.167, largest=1, share=0.19)
    mark = ".quant_state.bitsandbytes__fp4"
    suffixes = ("", *_TABLES, mark)


class RowwiseInt8(Scheme):
    name = "bnb-int8"
    error = INT8_ERROR._replace(underflow=2.0**-24)  # It casts the weights to fp16 first.
    suffixes = (".weight", ".SCB", ".weight_format")
    mark = ".SCB"
    weight_suffix = ".weight"

    def is_announced(self, settings: Settings) -> bool:
        return _is_method(settings) and bool(settings.get("load_in_8bit"))

    def read(self, module: Module) -> Reading:
        if ".weight_format" in module.views and any(module.record(".weight_format")):
            raise Unsupported("weights in a GPU's tiled weight_format")
        module.view(".SCB", shape=module.view(".weight", [INT8]).shape[:1])
        reading = module.scaled(self.name, self.error, Codes(".weight", "int8", INT8), ".SCB")
        return reading._replace(decoding=reading.decoding._replace(factor=1 / 127))
