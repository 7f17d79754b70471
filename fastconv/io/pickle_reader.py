"""Pickles as inert data. Nothing named in one is ever imported or called.

Classes and functions become `Global`, and whatever a pickle would build by calling them becomes `Instance`.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.limits import MAX_PICKLE_DEPTH, MAX_PICKLE_STEPS


@dataclass(frozen=True)
class Global:
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """The result of `kind(*args)`, then of setting its state and items."""

    kind: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] | None = None
    called: bool = True  # False for `kind.__new__(kind, *args)`, as ordinary objects are pickled.


@dataclass(eq=False, repr=False, slots=True)
class Persistent:
    """A reference to data outside the pickle: for torch, a storage."""

    key: Any


class Pickle(NamedTuple):
    value: Any
    references: list[Persistent]
    end: int  # Just after its last byte.
    steps: int


_MAPPINGS = (Global("collections", "OrderedDict"), Global("collections", "defaultdict"))


def mapping_of(value: object) -> dict[Any, Any] | None:
    if isinstance(value, Instance) and value.kind in _MAPPINGS:
        return value.items or {}
    return value if isinstance(value, dict) else None


def fields_of(value: object) -> dict[Any, Any]:
    """The attributes of an object, or of its state. A class with slots has those in a second dict."""
    state = value.state if isinstance(value, Instance) and mapping_of(value) is None else value
    parts = state if isinstance(state, tuple) and len(state) == 2 else [state]
    return {name: field for part in parts for name, field in (mapping_of(part) or {}).items()}


def kind_of(value: object) -> str:
    """A name for a value's type. Never its contents, which may be huge or endless."""
    kind = value.kind if isinstance(value, Instance) else value
    return str(kind) if isinstance(kind, Global) else type(value).__name__


_CONSTANTS = {b"N"[0]: None, 0x88: True, 0x89: False, b")"[0]: ()}
_NUMBERS = {b"J"[0]: struct.Struct("<i"), b"M"[0]: struct.Struct("<H"), b"G"[0]: struct.Struct(">d")}
_INDEX = struct.Struct("<I")
# Opcode: bytes in the length that follows it.
_TEXTS = {b"X"[0]: 4, 0x8C: 1, 0x8D: 8, b"U"[0]: 1, b"T"[0]: 4}
_BYTES = {b"B"[0]: 4, b"C"[0]: 1, 0x8E: 8, 0x96: 8}
_LONGS = {0x8A: 1, 0x8B: 4}
_SIZED = _TEXTS | _BYTES | _LONGS
_SKIPS = {0x80: 1, 0x95: 8}  # The protocol, and frame lengths.
_LONGEST_NAME = 1000


def read_pickle(data: bytes, subject: object, start: int = 0, steps: int = MAX_PICKLE_STEPS) -> Pickle:
    """Reads one pickle of protocol 2 to 5."""
    try:
        return _run(data, start, steps)
    except (ValueError, IndexError, KeyError, TypeError, struct.error) as error:
        reason = error if isinstance(error, ValueError) else "it is broken or ends early"
        raise FastconvError(f"{subject}: cannot read the pickle: {reason}. Copy or download the file again.") from None


def _run(data: bytes, at: int, steps: int) -> Pickle:
    """This loop is most of reading a header, so the commonest opcodes come first, inline and as plain numbers."""
    stack: list[Any] = []
    marked: list[list[Any]] = []
    references: list[Persistent] = []
    memo: dict[int, Any] = {}
    texts: dict[bytes, str] = {}
    for step in range(steps):
        code = data[at]
        at += 1
        if code == 0x68:  # BINGET
            stack.append(memo[data[at]])
            at += 1
        elif code == 0x4B:  # BININT1
            stack.append(data[at])
            at += 1
        elif code == 0x94:  # MEMOIZE
            memo[len(memo)] = stack[-1]
        elif code == 0x72:  # LONG_BINPUT
            memo[_INDEX.unpack_from(data, at)[0]] = stack[-1]
            at += 4
        elif code == 0x6A:  # LONG_BINGET
            stack.append(memo[_INDEX.unpack_from(data, at)[0]])
            at += 4
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code == 0x28:  # MARK
            if len(marked) == MAX_PICKLE_DEPTH:
                raise ValueError(f"it is nested deeper than the limit of {MAX_PICKLE_DEPTH:,}")
            marked.append(stack)
            stack = []
        elif code == 0x74:  # TUPLE
            values, stack = stack, marked.pop()
            stack.append(tuple(values))
        elif code in _NUMBERS:
            stack.append(_NUMBERS[code].unpack_from(data, at)[0])
            at += _NUMBERS[code].size
        elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
            args = stack.pop()
            if type(args) is not tuple:
                raise TypeError
            stack[-1] = Instance(stack[-1], args, None, None, code == 0x52)
        elif 0x85 <= code <= 0x87:  # TUPLE1 to TUPLE3
            stack[0x84 - code :] = [tuple(stack[0x84 - code :])]
        elif code == 0x7D:  # EMPTY_DICT
            stack.append({})
        elif code == 0x62:  # BUILD
            state = stack.pop()
            if type(stack[-1]) is Instance:
                stack[-1].state = state
        elif code == 0x75:  # SETITEMS
            values, stack = stack, marked.pop()
            _set_items(stack[-1], values)
        elif code in _SIZED:
            start = at + _SIZED[code]
            at = start + int.from_bytes(data[at:start], "little")
            raw = data[start:at]
            if code in _TEXTS:
                stack.append(texts.get(raw) or texts.setdefault(raw, raw.decode("utf-8", "replace")))
            else:
                stack.append(raw if code in _BYTES else _long(raw))
        elif code == 0x71:  # BINPUT
            memo[data[at]] = stack[-1]
            at += 1
        elif code == 0x51:  # BINPERSID
            stack[-1] = Persistent(stack[-1])
            references.append(stack[-1])
        elif code == 0x63:  # GLOBAL
            middle = data.find(b"\n", at, at + _LONGEST_NAME)
            end = data.find(b"\n", middle + 1, at + _LONGEST_NAME)
            if middle < 0 or end < 0:
                raise IndexError
            stack.append(_global(data[at:middle], data[middle + 1 : end]))
            at = end + 1
        elif code in _SKIPS:
            at += _SKIPS[code]
        elif code == 0x2E:  # STOP
            return Pickle(stack.pop(), references, at, step)
        else:
            stack = _rare_step(bytes([code]), stack, marked)
    raise ValueError(f"it has more than the limit of {steps:,} steps")


def _rare_step(code: bytes, stack: list[Any], marked: list[list[Any]]) -> list[Any]:
    """Returns the stack that is current afterwards."""
    values: list[Any] = []
    if code in b"le1\x90\x91":
        values, stack = stack, marked.pop()
    if code in b"]l\x8f\x91":  # Sets become lists: hashing a hostile value can overflow the C stack.
        stack.append(values)
    elif code in b"ae\x90":
        values = [stack.pop()] if code == b"a" else values
        if isinstance(stack[-1], list):
            stack[-1].extend(values)
    elif code == b"s":
        value, key = stack.pop(), stack.pop()
        _set_items(stack[-1], [key, value])
    elif code == b"\x92":
        _, args = stack.pop(), stack.pop()  # Keyword arguments are never needed.
        if not isinstance(args, tuple):
            raise TypeError
        stack[-1] = Instance(stack[-1], args, called=False)
    elif code == b"\x93":
        name, module = stack.pop(), stack.pop()
        if not isinstance(name, str) or not isinstance(module, str):
            raise TypeError
        stack.append(Global(module, name))
    elif code == b"0":
        stack.pop()
    elif code != b"1":
        raise ValueError(f"opcode {code!r} is not one that torch writes")
    return stack


@lru_cache(maxsize=256)
def _global(module: bytes, name: bytes) -> Global:
    return Global(module.decode("utf-8", "replace"), name.decode("utf-8", "replace"))


def _long(digits: bytes) -> int:
    if len(digits) > 255:
        raise ValueError("it holds an absurdly long integer")
    return int.from_bytes(digits, "little", signed=True)


def _set_items(target: object, values: list[Any]) -> None:
    if isinstance(target, Instance):
        target.items = target.items or {}
        target = target.items
    if not isinstance(target, dict) or len(values) % 2:
        raise TypeError
    for at in range(0, len(values), 2):
        key = values[at]
        # Keys that are containers are never needed, and are kept unhashed, like the members of a set.
        target[Persistent(key) if type(key) is tuple else key] = values[at + 1]
