"""Quantized sources. Each weight's codes and scales become one computed matrix, which tables read like any other."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.dtypes import BF16, BY_TORCH, CASTABLE, FP8, FP32, INT8, INT32, INT64, UINT8, DType
from fastconv.io.json_files import parse_object
from fastconv.io.view import Deflated, File, View, dense_strides, dense_view, is_shape
from fastconv.io.zips import Record, read_record
from fastconv.planning.binding import Stored
from fastconv.planning.model import Config
from fastconv.planning.plan import Dequantized, Output, computed_view
from fastconv.quant.schemes import NF4_STATE

QUANTIZATION = "quantization_config"
_LARGEST_RECORD = 4096
_SUFFIXES = (
    "", "_packed", "_scale", "_scale_inv", "_shape", ".absmax", ".quant_map", ".nested_absmax",
    ".nested_quant_map", NF4_STATE,
)  # fmt: skip


class Grid(NamedTuple):
    """A stored tensor as a matrix, each element of which stands for this many rows and columns of weights."""

    view: View
    rows: int
    columns: int


class Pack(NamedTuple):
    """What is stored for one weight, by the suffix of its key.

    grids: Those that can be cut and joined with the weight. Empty if it can only move whole.
    """

    stored: Mapping[str, View]
    grids: Mapping[str, Grid]
    state: dict[str, Any] | None = None  # bitsandbytes' record, which names the shape.


class Packing(NamedTuple):
    """`unsupported` says why the weights cannot be dequantized; the tensors are then left as they are."""

    config: dict[str, Any]
    packs: Mapping[Dequantized, Pack]
    unsupported: str | None


def unpacked(
    stored_tensors: Mapping[str, Stored], config: Config, config_origin: str, dtype: DType | None
) -> tuple[Mapping[str, Stored], Packing]:
    """The tensors of a checkpoint whose config says that it is quantized, with each weight dequantized."""
    settings = config[QUANTIZATION]
    if not isinstance(settings, dict):
        raise FastconvError(f"{config_origin}: {QUANTIZATION} must be an object.")
    if reason := _unsupported(settings, stored_tensors):
        return stored_tensors, Packing(settings, {}, reason)
    named = BY_TORCH.get(str(config.get("dtype") or config.get("torch_dtype")))
    dtype = dtype or (named if named is not None and named in CASTABLE else BF16)
    tensors, packs = dict(stored_tensors), {}
    for key in _packed_keys(tensors):
        stored = {suffix: tensors.pop(key + suffix) for suffix in _SUFFIXES if key + suffix in tensors}
        origin = next(iter(stored.values())).origin
        module = _Module(f"{origin}: {key}", {suffix: tensor.chunks[0][1] for suffix, tensor in stored.items()}, dtype)
        matrix, pack = module.nf4() if NF4_STATE in stored else module.scaled(_block(settings))
        tensors[key], packs[matrix] = Stored.whole(origin, computed_view(matrix)), pack
    for key, tensor in tensors.items():
        if key.endswith(".weight") and tensor.chunks[0][1].dtype in (FP8, INT8, UINT8):
            raise FastconvError(
                f"{tensor.origin}: {key} is quantized, but its scales are missing. The checkpoint is incomplete."
            )
    return tensors, Packing(settings, packs, None)


def _packed_keys(tensors: Mapping[str, Stored]) -> list[str]:
    marks = (".weight_scale", ".weight_scale_inv", f".weight{NF4_STATE}")
    return list(dict.fromkeys(key.removesuffix(m) + ".weight" for key in tensors for m in marks if key.endswith(m)))


def _groups(settings: dict[str, Any]) -> list[dict[str, Any]]:
    groups = settings.get("config_groups")
    weights = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    return [found for found in weights if isinstance(found, dict)]


def _unsupported(settings: dict[str, Any], tensors: Mapping[str, Stored]) -> str | None:
    method = settings.get("quant_method")
    if method == "bitsandbytes":
        return (
            None
            if settings.get("load_in_4bit") and settings.get("bnb_4bit_quant_type") == "nf4"
            else "bitsandbytes other than NF4"
        )
    if method not in ("fp8", "compressed-tensors"):
        return f"the method {method}"
    extras = ("_zero_point", "_g_idx", "_global_scale", ".input_scale", ".k_scale", ".v_scale", ".bitmask")
    if key := next((key for key in tensors if key.endswith(extras)), None):
        return f"{method} with {key.rpartition('.')[2]}"
    if settings.get("transform_config") or not all(group.get("symmetric", True) for group in _groups(settings)):
        return f"{method} with transforms or zero points"
    packed = any(key.endswith(".weight_packed") for key in tensors)
    if packed and not all(
        (group.get("type"), group.get("num_bits")) == ("int", 4) for group in _groups(settings) or [{}]
    ):
        return f"{method} with packed values other than int4"
    if any(
        key.endswith(("_scale", "_scale_inv")) and stored.chunks[0][1].dtype not in CASTABLE
        for key, stored in tensors.items()
    ):
        return f"{method} with scales that are not bf16, fp16 or fp32"
    if any(key.endswith("_scale_inv") and not key.endswith(".weight_scale_inv") for key in tensors):
        return f"{method} with stacked experts"
    return None


def _block(settings: dict[str, Any]) -> tuple[int, int] | None:
    """Shapes cannot reveal the size of blocks when the last ones are ragged."""
    groups = _groups(settings)
    sizes = [settings.get("weight_block_size"), *(g.get("block_structure") or [1, g.get("group_size")] for g in groups)]
    found = {(size[0], size[1]) for size in sizes if size and is_shape(size) and len(size) == 2 and min(size) > 0}
    return found.pop() if len(found) == 1 else None


class _Module(NamedTuple):
    name: str
    views: Mapping[str, View]
    dtype: DType

    def damaged(self, fault: str) -> FastconvError:
        return FastconvError(f"{self.name}{fault}. The checkpoint is damaged, or its config belongs to another.")

    def dense(self, suffix: str, dtype: DType | None, *shape: int) -> View:
        """A stored tensor's bytes under another shape, and possibly another dtype."""
        view = self.views.get(suffix)
        if view is None:
            raise self.damaged(f"{suffix} is missing")
        strides = dense_strides(view.shape, view.dtype.size)
        if any(size > 1 and a != b for size, a, b in zip(view.shape, view.strides, strides, strict=True)):
            raise FastconvError(f"{self.name}{suffix} is not contiguous. Save it after calling contiguous().")
        if (dtype is None and view.dtype not in CASTABLE) or prod(view.shape) * view.dtype.size != prod(shape) * (
            dtype or view.dtype
        ).size:
            raise self.damaged(f"{suffix} is {view.dtype} {list(view.shape)}, which does not fit the weight")
        return dense_view(view.storage, view.offset, dtype or view.dtype, shape)

    def record(self, suffix: str) -> bytes:
        size = prod(self.views[suffix].shape) * self.views[suffix].dtype.size
        view = self.dense(suffix, UINT8, min(size, _LARGEST_RECORD))
        if isinstance(view.storage, File):
            return read_record(Record(view.storage, view.offset, size))
        if isinstance(view.storage, Deflated):
            return read_record(Record(view.storage, 0, view.storage.size))[view.offset : view.offset + size]
        raise FastconvError(f"{self.name} is packed, and can be read only from a file. Pass the checkpoint's folder.")

    def scaled(self, block: tuple[int, int] | None) -> tuple[Dequantized, Pack]:
        """compressed-tensors' formats and block FP8."""
        suffix = "_packed" if "_packed" in self.views else ""
        scale_suffix = "_scale_inv" if "_scale_inv" in self.views else "_scale"
        values, per_word = self.views.get(suffix), 8 if suffix else 1
        if (
            values is None
            or len(values.shape) != 2
            or 0 in values.shape
            or values.dtype not in ((INT32,) if suffix else (FP8, INT8))
        ):
            raise self.damaged(" has scales, but is missing or is no matrix of fp8, int8 or packed int4")
        if extra := self.views.keys() - {suffix, scale_suffix, "_shape"}:
            raise self.damaged(f"{extra.pop()} does not belong to its scheme")
        rows, columns = values.shape[0], values.shape[1] * per_word
        if "_shape" in self.views:
            record = self.record("_shape")
            if record != struct.pack("<2q" if self.views["_shape"].dtype == INT64 else "<2i", rows, columns):
                raise self.damaged(f"_shape is not [{rows}, {columns}], as the packed values imply")
        stored = self.views[scale_suffix].shape
        grid = (*stored, 1, 1)[:2]
        down, across = self._cell(grid, rows, columns, block) if len(stored) <= 2 else (0, 0)
        if not down or (suffix and across % 2):
            raise self.damaged(
                f"{scale_suffix} has shape {list(stored)}, which does not fit {rows} x {columns} weights"
            )
        scales = self.views[scale_suffix] if len(stored) == 2 else self.dense(scale_suffix, None, *grid)
        codes = self.dense(suffix, UINT8, rows, columns // 2) if suffix else values._replace(dtype=UINT8)
        code: Any = "int4" if suffix else "e4m3" if values.dtype == FP8 else "int8"
        matrix = Dequantized(
            self.dtype, (rows, columns), code, Output.of(self.name, codes), Output.of(self.name, scales), (down, across)
        )
        grids = {suffix: Grid(values, 1, per_word), scale_suffix: Grid(scales, down, across)}
        return matrix, Pack(self.views, grids if len(stored) == 2 else {})

    @staticmethod
    def _cell(grid: tuple[int, ...], rows: int, columns: int, block: tuple[int, int] | None) -> tuple[int, int]:
        """The weights that one scale serves: a block, a row, the whole matrix or a group within a row."""
        group = (1, columns // max(grid[1], 1) or 1)
        for down, across in (block or (128, 128), (1, columns), (rows, columns), block or group):
            if grid == (-(-rows // down), -(-columns // across)) and max(down, across) < 2**30:
                return down, across
        return 0, 0

    def nf4(self) -> tuple[Dequantized, Pack]:
        state = parse_object(self.record(NF4_STATE), self.name + NF4_STATE)
        nested = ".nested_absmax" in self.views
        shape, size = state.get("shape", ()), state.get("blocksize", 0)
        nested_size, offset = (state.get("nested_blocksize", 0), state.get("nested_offset")) if nested else (1, 0.0)
        numbers = [*shape, size, nested_size] if is_shape(shape) and len(shape) == 2 else []
        if not (
            numbers and is_shape(numbers) and 0 < min(numbers) <= max(numbers) < 2**30 and isinstance(offset, float)
        ):
            raise self.damaged(f"{NF4_STATE} is malformed")
        rows, columns = shape
        if columns % 2 or size % 2:
            raise FastconvError(f"{self.name} has rows or blocks of odd length, which fastconv cannot dequantize.")
        blocks = -(-rows * columns // size)

        def row(suffix: str, dtype: DType | None, count: int) -> Output:
            return Output.of(self.name + suffix, self.dense(suffix, dtype, 1, count))

        if nested:
            second = row(".nested_absmax", None, -(-blocks // nested_size))
            table = row(".nested_quant_map", None, 256)
            first = Dequantized(
                FP32, (1, blocks), "table8", row(".absmax", UINT8, blocks), second, (1, nested_size), table, offset
            )
        scales = Output.of(self.name, computed_view(first)) if nested else row(".absmax", None, blocks)
        codes = self.dense("", UINT8, rows, columns // 2)
        matrix = Dequantized(
            self.dtype,
            (rows, columns),
            "table4",
            Output.of(self.name, codes),
            scales,
            (0, size),
            row(".quant_map", None, 16),
        )
        if nested or columns % size or self.views[""].dtype != UINT8:
            return matrix, Pack(self.views, {})
        grids = {"": Grid(codes, 1, 2), ".absmax": Grid(self.dense(".absmax", None, rows, columns // size), 1, size)}
        return matrix, Pack(self.views, grids, state)
