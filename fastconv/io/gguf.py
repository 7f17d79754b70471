"""The GGUF container: typed settings, a list of tensors, and their data.

The `gguf` package takes seconds to open a file and cannot fill one from tiles, so it serves only as a check.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from math import prod
from typing import BinaryIO, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.dtypes import BF16, FP16, FP32, UINT8, DType
from fastconv.io.view import File, Frame, Shape, View, dense_view
from fastconv.limits import MAX_GGUF_HEADER_BYTES, MAX_GGUF_KEYS, MAX_GGUF_TEXTS, MAX_SIZE, MAX_TENSORS

SUFFIX = ".gguf"
MAGIC = b"GGUF"
_VERSION, _ALIGNMENT, _MAX_AXES = 3, 32, 4
_READ_BYTES = 1 << 16

_UINT16, _UINT32, _INT32, _FLOAT32, _BOOL, _TEXT, _ARRAY, _INT64 = 2, 4, 5, 6, 7, 8, 9, 11
_NUMBERS = {
    0: "B", 1: "b", 2: "H", 3: "h", _UINT32: "I", _INT32: "i", _FLOAT32: "f", _BOOL: "?", 10: "Q", _INT64: "q", 12: "d",
}  # fmt: skip
_LENGTH = struct.Struct("<Q")


class TensorType(NamedTuple):
    """Each block of a row holds `weights` in `size` bytes. A type whose blocks are plain numbers has their `dtype`."""

    name: str
    number: int
    weights: int
    size: int
    dtype: DType | None = None

    def stored_shape(self, shape: Shape) -> Shape:
        """Of a tensor's blocks, as bytes."""
        return (*shape[:-1], shape[-1] // self.weights * self.size)


F32 = TensorType("f32", 0, 1, 4, FP32)
F16 = TensorType("f16", 1, 1, 2, FP16)
Q4_0 = TensorType("q4_0", 2, 32, 18)
Q4_1 = TensorType("q4_1", 3, 32, 20)
Q5_0 = TensorType("q5_0", 6, 32, 22)
Q5_1 = TensorType("q5_1", 7, 32, 24)
Q8_0 = TensorType("q8_0", 8, 32, 34)
Q2_K = TensorType("q2_k", 10, 256, 84)
Q3_K = TensorType("q3_k", 11, 256, 110)
Q4_K = TensorType("q4_k", 12, 256, 144)
Q5_K = TensorType("q5_k", 13, 256, 176)
Q6_K = TensorType("q6_k", 14, 256, 210)
IQ4_NL = TensorType("iq4_nl", 20, 32, 18)
IQ4_XS = TensorType("iq4_xs", 23, 256, 136)
MXFP4 = TensorType("mxfp4", 39, 32, 17)
# Those that fastconv can name and measure, but not decode.
_DESCRIBED = (
    ("q8_1", 9, 32, 36), ("q8_k", 15, 256, 292), ("iq2_xxs", 16, 256, 66), ("iq2_xs", 17, 256, 74),
    ("iq3_xxs", 18, 256, 98), ("iq1_s", 19, 256, 50), ("iq3_s", 21, 256, 110), ("iq2_s", 22, 256, 82),
    ("i8", 24, 1, 1), ("i16", 25, 1, 2), ("i32", 26, 1, 4), ("i64", 27, 1, 8), ("f64", 28, 1, 8),
    ("iq1_m", 29, 256, 56), ("tq1_0", 34, 256, 54), ("tq2_0", 35, 256, 66), ("nvfp4", 40, 64, 36),
    ("q1_0", 41, 128, 18),
)  # fmt: skip
TYPES = (
    *(F32, F16, TensorType("bf16", 30, 1, 2, BF16)),
    *(Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4),
    *(TensorType(*facts) for facts in _DESCRIBED),
)

BY_DTYPE = {kind.dtype: kind for kind in TYPES if kind.dtype}
_BY_NUMBER = {kind.number: kind for kind in TYPES}


class Array(NamedTuple):
    """A list of settings, left as it is stored."""

    element: int
    length: int
    data: bytes

    @classmethod
    def of_texts(cls, texts: Sequence[str]) -> Array:
        return cls(_TEXT, len(texts), b"".join(map(_text, texts)))

    @classmethod
    def of_integers(cls, numbers: Sequence[int]) -> Array:
        return cls(_INT32, len(numbers), struct.pack(f"<{len(numbers)}i", *numbers))

    @classmethod
    def of_floats(cls, numbers: Sequence[float]) -> Array:
        return cls(_FLOAT32, len(numbers), struct.pack(f"<{len(numbers)}f", *numbers))

    @classmethod
    def of_flags(cls, flags: Sequence[bool]) -> Array:
        return cls(_BOOL, len(flags), bytes(flags))

    def numbers(self) -> list[bool | int | float]:
        """Empty if it holds anything else."""
        code = _NUMBERS.get(self.element)
        return list(struct.unpack(f"<{self.length}{code}", self.data)) if code else []

    def __repr__(self) -> str:
        return f"a list of {self.length:,}"

    def texts(self) -> list[str]:
        if self.element != _TEXT:
            raise TypeError("a list of numbers stands where one of texts belongs")
        texts, end = [], 0
        for _ in range(self.length):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(self.data, end)[0]
            texts.append(self.data[start:end].decode())
        return texts


class Int32(int):
    """A setting that is stored as this type, rather than as u32."""


class Uint16(int):
    """Likewise."""


Value = bool | int | float | str | Array
_KINDS = {bool: _BOOL, float: _FLOAT32, Int32: _INT32, Uint16: _UINT16}


class Entry(NamedTuple):
    name: str
    type: TensorType
    shape: Shape  # Outermost first, as everywhere but in the file.

    @property
    def size(self) -> int:
        return prod(self.type.stored_shape(self.shape))


class GgufFile(NamedTuple):
    """`tensors` has a view of each one's numbers, or of its blocks as bytes."""

    settings: dict[str, Value]
    tensors: dict[Entry, View]


class _Header:
    """Reads a header piece by piece. Its length is stated nowhere."""

    def __init__(self, file: File, stream: BinaryIO) -> None:
        self.file, self.position = file, 0
        self._stream, self._data = stream, bytearray()
        self._texts = 0

    def at_most(self, count: int, limit: int, things: str) -> None:
        if count > limit:
            raise FastconvError(f"{self.file.path}: its header holds more than the limit of {limit:,} {things}.")

    def _reach(self, end: int) -> None:
        if len(self._data) < end <= self.file.size:
            self.at_most(end, MAX_GGUF_HEADER_BYTES, "bytes")
            self._data += self._stream.read(max(end - len(self._data), len(self._data) // 2, _READ_BYTES))
        if len(self._data) < end:
            raise self.file.header_too_long(end)

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        self._reach(self.position)
        return bytes(self._data[start : self.position])

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self, key: str) -> Value:
        kind = self.integer(4)
        if kind == _TEXT:
            return self.text()
        if kind != _ARRAY:
            number: Value = struct.unpack(f"<{_NUMBERS.get(kind)}", self.take(self._width(key, kind)))[0]
            return number
        element, length = self.integer(4), self.integer(8)
        size = self._size_of_texts(length) if element == _TEXT else length * self._width(key, element)
        return Array(element, length, self.take(size))

    def _width(self, key: str, kind: int) -> int:
        if kind not in _NUMBERS:
            raise self.file.damaged(f"{key} has the unknown type {kind}")
        return struct.calcsize(f"<{_NUMBERS[kind]}")

    def _size_of_texts(self, count: int) -> int:
        self._texts += count
        self.at_most(self._texts, MAX_GGUF_TEXTS, "texts")
        end = self.position
        for _ in range(count):
            if end + _LENGTH.size > len(self._data):
                self._reach(end + _LENGTH.size)
            end += _LENGTH.size + _LENGTH.unpack_from(self._data, end)[0]
        return end - self.position

    def entry(self) -> Entry:
        name, rank = self.text(), self.integer(4)
        if not 1 <= rank <= _MAX_AXES:
            raise self.file.damaged(f"{name} has {rank} axes")
        shape = tuple(reversed([self.integer(8) for _ in range(rank)]))
        number = self.integer(4)
        if number not in _BY_NUMBER:
            raise FastconvError(
                f"{self.file.path}: {name} has ggml's type {number}, which fastconv does not know.\n"
                "  `llama-quantize --allow-requantize FILE OUT F32` turns it into a file that fastconv reads."
            )
        kind = _BY_NUMBER[number]
        if not 0 < min(shape) <= max(shape) <= MAX_SIZE or shape[-1] % kind.weights:
            raise self.file.damaged(f"{name} has shape {list(shape)}, which no {kind.name} tensor can have")
        return Entry(name, kind, shape)


def read_gguf(file: File) -> GgufFile:
    with file.path.open("rb") as stream:
        header = _Header(file, stream)
        _check_start(header)
        tensor_count, key_count = header.integer(8), header.integer(8)
        header.at_most(tensor_count, MAX_TENSORS, "tensors")
        header.at_most(key_count, MAX_GGUF_KEYS, "settings")
        settings: dict[str, Value] = {}
        for _ in range(key_count):
            key = header.text()
            if key in settings:
                raise file.damaged(f"{key} appears twice")
            settings[key] = header.value(key)
        placed = [(header.entry(), header.integer(8)) for _ in range(tensor_count)]
    return GgufFile(settings, _views(file, header.position, placed, settings.get("general.alignment", _ALIGNMENT)))


def _check_start(header: _Header) -> None:
    path = header.file.path
    if header.take(min(len(MAGIC), header.file.size)) != MAGIC:
        fault = "is not GGUF" if header.file.first_bytes() else "is empty"
        raise FastconvError(f"{path}: this file {fault}. Copy or download it again.")
    version = header.integer(4)
    if version not in (2, _VERSION):
        found = "is big-endian" if version and version % 0x10000 == 0 else f"has version {version}"
        raise FastconvError(f"{path}: it {found}, and fastconv reads little-endian GGUF of versions 2 and 3.")


def _views(file: File, header_size: int, placed: Sequence[tuple[Entry, int]], alignment: Value) -> dict[Entry, View]:
    """As llama.cpp does, this insists that tensors follow one another in the header's order."""
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise file.damaged(f"general.alignment is {alignment!r}, which is no power of two")
    start = _aligned(header_size, alignment)
    views, names, end = {}, set(), 0
    for entry, offset in placed:
        if entry.name in names:
            raise file.damaged(f"{entry.name} appears twice")
        if offset != _aligned(end, alignment):
            raise file.damaged(f"{entry.name} does not begin where the tensor before it ends")
        names.add(entry.name)
        end = offset + entry.size
        shape = entry.shape if entry.type.dtype else entry.type.stored_shape(entry.shape)
        views[entry] = dense_view(file, start + offset, entry.type.dtype or UINT8, shape)
    if placed and not start + end <= file.size <= start + _aligned(end, alignment):
        raise file.wrong_size(start + end)
    return views


def _aligned(offset: int, alignment: int = _ALIGNMENT) -> int:
    return offset + -offset % alignment


def _text(text: str) -> bytes:
    data = text.encode()
    return _LENGTH.pack(len(data)) + data


def _encoded(value: Value) -> bytes:
    """llama.cpp insists on each setting's type: counts are u32, and reals f32."""
    if isinstance(value, Array):
        return struct.pack("<IIQ", _ARRAY, value.element, value.length) + value.data
    if isinstance(value, str):
        return struct.pack("<I", _TEXT) + _text(value)
    as_count = _UINT32 if 0 <= value < 2**32 else _INT64
    kind = next((kind for python_type, kind in _KINDS.items() if isinstance(value, python_type)), as_count)
    return struct.pack(f"<I{_NUMBERS[kind]}", kind, value)


def frame_gguf(settings: Mapping[str, Value], entries: Sequence[Entry]) -> Frame:
    header = bytearray(MAGIC + struct.pack("<IQQ", _VERSION, len(entries), len(settings)))
    for key, value in settings.items():
        header += _text(key) + _encoded(value)
    offsets, end = [], 0
    for entry in entries:
        rank = len(entry.shape)
        header += _text(entry.name) + struct.pack(f"<I{rank}QIQ", rank, *reversed(entry.shape), entry.type.number, end)
        offsets.append(end)
        end = _aligned(end + entry.size)
    start, records = _aligned(len(header)), [(0, bytes(header))]
    return Frame(start + end, [start + offset for offset in offsets], lambda _: records, needs_checksums=False)
