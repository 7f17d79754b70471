"""The safetensors container, by the rules of the reference library.

The library itself exposes no offsets and cannot fill a file from tiles, so it serves only as a check.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from fastconv._native import scan_header
from fastconv.errors import FastconvError
from fastconv.io.dtypes import BY_SAFETENSORS, DTYPES, DType
from fastconv.io.json_files import check_value_count, parse_object
from fastconv.io.view import File, Frame, Shape, View, dense_strides, is_shape
from fastconv.limits import MAX_JSON_BYTES, MAX_TENSORS

_ORDER = {dtype: place for place, dtype in enumerate(DTYPES)}
_ALIGNMENT = 64


def read_safetensors(file: File) -> tuple[dict[str, View], dict[str, str]]:
    """The file's tensors and its metadata."""
    with file.path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if 8 + length > file.size:
            raise file.header_too_long(8 + length)
        if length > MAX_JSON_BYTES:
            raise FastconvError(f"{file.path}: the header is larger than the limit of {MAX_JSON_BYTES:,} bytes.")
        text = stream.read(length)
    subject = f"{file.path}: the safetensors header"
    check_value_count(text, subject)
    start = 8 + length
    scanned = scan_header(text, _form, View, file, start=start, size=file.size, most_tensors=MAX_TENSORS)
    if scanned is None:
        return _parse_unusual(parse_object(text, subject, equal_repeats=False), file, start)
    views, metadata = scanned
    return views, parse_object(metadata, subject, equal_repeats=False)


def _parse_unusual(header: dict[str, Any], file: File, start: int) -> tuple[dict[str, View], dict[str, str]]:
    """For a header that is damaged, or has what the native scan leaves alone, such as escapes in its names."""
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise file.damaged("__metadata__ must map names to text")
    if len(header) > MAX_TENSORS:
        raise FastconvError(f"{file.path}: it holds more than the limit of {MAX_TENSORS:,} tensors.")
    views = {key: _view(key, entry, file, start) for key, entry in header.items()}
    _check_tiling(file, start, views)
    return views, metadata


def _view(key: str, entry: Any, file: File, start: int) -> View:
    fields = entry if isinstance(entry, dict) else {}
    shape, span, name = fields.get("shape", 0), fields.get("data_offsets", 0), fields.get("dtype")
    if not (is_shape(shape) and is_shape(span) and len(span) == 2 and isinstance(name, str)):
        raise file.damaged(f"the header's entry for {key} is malformed")
    if name not in BY_SAFETENSORS:
        raise FastconvError(f"{file.path}: {key} has dtype {name}, which fastconv does not support.")
    form, given = _form(name, *shape), span[1] - span[0]
    if form is None:
        raise FastconvError(
            f"{file.path}: {key} is {BY_SAFETENSORS[name]} {shape}, whose rows end within a byte, "
            "which fastconv does not support."
        )
    if given != form.size:
        raise file.damaged(f"{key} is given {given:,} bytes, but {form.dtype} {shape} takes {form.size:,}")
    return View(file, start + span[0], form.dtype, form.shape, form.strides)


class _Form(NamedTuple):
    dtype: DType
    shape: Shape
    strides: Shape
    size: int  # In bytes.


@lru_cache(maxsize=1024)  # Most tensors of a model have the dtype and shape of another.
def _form(name: str, *shape: int) -> _Form | None:
    """None if fastconv has no such tensors."""
    dtype = BY_SAFETENSORS.get(name)
    if dtype is None or not is_shape(shape):
        return None
    if dtype.bits:
        if not shape or shape[-1] * dtype.bits % 8:
            return None
        shape = (*shape[:-1], shape[-1] * dtype.bits // 8)
    return _Form(dtype, shape, dense_strides(shape, dtype.size), prod(shape) * dtype.size)


def _check_tiling(file: File, position: int, views: Mapping[str, View]) -> None:
    previous = "the header"
    for offset, size, key in sorted((view.offset, view.size, key) for key, view in views.items()):
        if offset != position:
            fault = "overlaps" if offset < position else "leaves a gap after"
            raise file.damaged(f"{key} {fault} {previous}")
        position, previous = offset + size, key
    if position != file.size:
        raise file.wrong_size(position)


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
