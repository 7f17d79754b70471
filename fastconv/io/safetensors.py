"""The safetensors container, by the rules of the reference library.

The library itself exposes no offsets and cannot fill a file from tiles, so it serves only as a check.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

from fastconv._native import acyclic
from fastconv.errors import FastconvError
from fastconv.io.dtypes import BY_SAFETENSORS, DTYPES, DType
from fastconv.io.json_files import parse_object
from fastconv.io.view import File, Frame, Shape, View, dense_strides, is_shape
from fastconv.limits import MAX_JSON_BYTES, MAX_TENSORS

_ORDER = {dtype: place for place, dtype in enumerate(DTYPES)}
_ALIGNMENT = 64
_CUT_SHORT = "The file was cut short; copy or download it again."


def read_safetensors(file: File) -> tuple[dict[str, View], dict[str, str]]:
    """The file's tensors and its metadata."""
    with file.path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if 8 + length > file.size:
            raise FastconvError(f"{file.path}: the header needs {8 + length:,} of {file.size:,} bytes. {_CUT_SHORT}")
        if length > MAX_JSON_BYTES:
            raise FastconvError(f"{file.path}: the header is larger than the limit of {MAX_JSON_BYTES:,} bytes.")
        text = stream.read(length)
    entries = _Entries(file, 8 + length)
    subject = f"{file.path}: the safetensors header"
    header = parse_object(text, subject, convert=entries.as_view)
    metadata = header.pop("__metadata__", None) or {}
    # Finding repeated names is slow. There are none if the text has just the names that were parsed.
    if text.count(b":") != 4 * len(header) + bool(metadata) + (len(metadata) if type(metadata) is dict else 0):
        parse_object(text, subject, equal_repeats=False)
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise FastconvError(f"{file.path}: __metadata__ must map names to text. The file is damaged.")
    if len(header) > MAX_TENSORS:
        raise FastconvError(f"{file.path}: it holds more than the limit of {MAX_TENSORS:,} tensors.")
    for key, entry in header.items():
        if not isinstance(entry, View):
            raise FastconvError(f"{file.path}: {_fault(key, entry)}")
    if not entries.fill_the_file(len(header)):
        _check_tiling(file, 8 + length, header)
    return header, metadata


class _Entries:
    """Turns a header's entries into views while it is parsed. There may be a hundred thousand."""

    def __init__(self, file: File, start: int) -> None:
        self._file, self._start = file, start
        self._begins: list[int] = []
        self._ends: list[int] = []

    def as_view(self, entry: dict[str, Any]) -> View | dict[str, Any]:
        """Anything but a sound entry is returned as it is."""
        try:
            begin, end = entry["data_offsets"]
            dtype, shape, strides, size = _form(entry["dtype"], *entry["shape"])
        except (KeyError, TypeError, ValueError):
            return entry
        if type(begin) is not int or type(end) is not int or type(entry["shape"]) is not list or end - begin != size:
            return entry
        self._begins.append(begin)
        self._ends.append(end)
        return acyclic(View, self._file, self._start + begin, dtype, shape, strides)

    def fill_the_file(self, count: int) -> bool:
        """Whether there were this many, and each begins where another ends."""
        last = self._file.size - self._start
        return len(self._begins) == count and [*sorted(self._begins), last] == [0, *sorted(self._ends)]


@lru_cache(maxsize=1024, typed=True)  # Most tensors of a model have the dtype and shape of another.
def _form(name: str, *shape: int) -> tuple[DType, Shape, Shape, int]:
    """The dtype, shape, strides and size in bytes."""
    dtype = BY_SAFETENSORS[name]
    if not is_shape(shape):
        raise ValueError(shape)
    if dtype.bits:
        if not _has_whole_rows(dtype.bits, shape):
            raise ValueError(shape)
        shape = (*shape[:-1], shape[-1] * dtype.bits // 8)
    return dtype, shape, dense_strides(shape, dtype.size), prod(shape) * dtype.size


def _has_whole_rows(bits: int, shape: Sequence[int]) -> bool:
    return len(shape) > 0 and shape[-1] * bits % 8 == 0


def _fault(key: str, entry: Any) -> str:
    fields = entry if isinstance(entry, dict) else {}
    shape, span, name = fields.get("shape", 0), fields.get("data_offsets", 0), fields.get("dtype")
    if not (is_shape(shape) and is_shape(span) and len(span) == 2 and isinstance(name, str)):
        return f"the header's entry for {key} is malformed. The file is damaged."
    dtype = BY_SAFETENSORS.get(name)
    if dtype is None:
        return f"{key} has dtype {name}, which fastconv does not support."
    if dtype.bits and not _has_whole_rows(dtype.bits, shape):
        return f"{key} is {dtype} {shape}, whose rows end within a byte, which fastconv does not support."
    size = prod(shape) * (dtype.bits or 8 * dtype.size) // 8
    return f"{key} is given {span[1] - span[0]:,} bytes, but {dtype} {shape} takes {size:,}. The file is damaged."


def _check_tiling(file: File, position: int, views: Mapping[str, View]) -> None:
    previous = "the header"
    for offset, size, key in sorted((v.offset, prod(v.shape) * v.dtype.size, key) for key, v in views.items()):
        if offset != position:
            fault = "overlaps" if offset < position else "leaves a gap after"
            raise FastconvError(f"{file.path}: {key} {fault} {previous}. The file is damaged.")
        position, previous = offset + size, key
    if position != file.size:
        advice = _CUT_SHORT if position > file.size else "The file is damaged."
        raise FastconvError(
            f"{file.path}: the header describes {position:,} bytes, but there are {file.size:,}. {advice}"
        )


def frame_safetensors(entries: Sequence[tuple[str, DType, Shape]], metadata: Mapping[str, str] | None) -> Frame:
    header: dict[str, object] = {"__metadata__": metadata} if metadata is not None else {}
    offsets = [0] * len(entries)
    position = 0
    for index in sorted(range(len(entries)), key=lambda i: (_ORDER[entries[i][1]], entries[i][0])):
        key, dtype, shape = entries[index]
        offsets[index], position = position, position + prod(shape) * dtype.size
        if dtype.bits:
            if not shape or shape[-1] * 8 % dtype.bits:
                raise FastconvError(f"{key} is {dtype} {list(shape)}, which safetensors cannot hold. Remove it.")
            shape = (*shape[:-1], shape[-1] * 8 // dtype.bits)
        header[key] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": (offsets[index], position)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    start = 8 + len(text)
    records = [(0, len(text).to_bytes(8, "little") + text)]
    return Frame(start + position, [start + offset for offset in offsets], lambda _: records, needs_checksums=False)
