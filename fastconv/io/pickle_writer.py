"""Writes inert data as the pickle of the objects that it stands for."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

from fastconv.io.pickle_reader import Global, Instance, Persistent

_INDEX = struct.Struct("<I")


@dataclass(frozen=True, eq=False)
class Template:
    """For writing many like values quickly. `Instance(template, values)` is `value` with a value for each `...`.

    Those values must not repeat a name that the template has.
    """

    value: object


def pickle_bytes(value: object) -> bytes:
    """Protocol 2, with only the opcodes that `torch.load(weights_only=True)` accepts."""
    encoder = _Encoder()
    encoder.add(value)
    return bytes(encoder.output + b".")


class _Encoder:
    def __init__(self) -> None:
        self.output = bytearray(b"\x80\x02")
        self._recalls: dict[str | Global, bytes] = {}  # Names recur for every tensor, so each is spelled once.
        self._pieces: dict[Template, list[bytes]] = {}
        self._holes: list[int] = []

    def add(self, value: object) -> None:
        output = self.output
        if type(value) is int:
            output += _encode_integer(value)
        elif isinstance(value, (str, Global)):
            output += self._recalls.get(value) or self._first_use(value)
        elif isinstance(value, tuple):
            self._add_marked(value, b"t" if value else b")")
        elif isinstance(value, Instance) and isinstance(value.kind, Template):
            first, *pieces = self._pieces.get(value.kind) or self._first_pieces(value.kind)
            output += first
            for filling, piece in zip(value.args, pieces, strict=True):
                self.add(filling)
                output += piece
        elif value is None or isinstance(value, bool):
            output += b"N" if value is None else b"\x88" if value else b"\x89"
        elif value is ...:
            self._holes.append(len(output))
        elif isinstance(value, Instance):
            self.add(value.kind)
            self.add(value.args)
            output += b"R" if value.called else b"\x81"
            if value.items:
                self._add_items(value.items)
            if value.state is not None:
                self.add(value.state)
                output += b"b"
        elif isinstance(value, dict):
            output += b"}"
            self._add_items(value)
        elif isinstance(value, Persistent):
            self.add(value.key)
            output += b"Q"
        elif isinstance(value, list):
            output += b"]"
            self._add_marked(value, b"e" if value else b"")
        elif isinstance(value, float):
            output += b"G" + struct.pack(">d", value)
        else:
            raise TypeError(f"cannot pickle a {type(value).__name__}")

    def _add_marked(self, values: Sequence[object], closing: bytes) -> None:
        if values:
            self.output += b"("
        for value in values:
            self.add(value)
        self.output += closing

    def _add_items(self, items: dict[Any, Any]) -> None:
        self._add_marked([part for item in items.items() for part in item], b"u" if items else b"")

    def _first_pieces(self, template: Template) -> list[bytes]:
        """The first use spells out the template's names, and later ones recall them."""
        spelled = self._cut(template)
        self._pieces[template] = self._cut(template)
        return spelled

    def _cut(self, template: Template) -> list[bytes]:
        self._holes = [len(self.output)]
        self.add(template.value)
        pieces = [bytes(self.output[begin:end]) for begin, end in pairwise([*self._holes, len(self.output)])]
        del self.output[self._holes[0] :]
        return pieces

    def _first_use(self, name: str | Global) -> bytes:
        number = len(self._recalls)
        get, put, index = (b"h", b"q", bytes([number])) if number < 256 else (b"j", b"r", _INDEX.pack(number))
        self._recalls[name] = get + index
        if isinstance(name, Global):
            return f"c{name.module}\n{name.name}\n".encode() + put + index
        text = name.encode("utf-8", "surrogatepass")
        return b"X" + _INDEX.pack(len(text)) + text + put + index


@lru_cache(maxsize=1024)
def _encode_integer(value: int) -> bytes:
    if 0 <= value < 256:
        return b"K" + bytes([value])
    if -(2**31) <= value < 2**31:
        return b"J" + value.to_bytes(4, "little", signed=True)
    digits = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    return (b"\x8a" + bytes([len(digits)]) if len(digits) < 256 else b"\x8b" + _INDEX.pack(len(digits))) + digits
