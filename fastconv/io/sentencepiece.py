"""SentencePiece's `tokenizer.model`, a protocol buffer.

The library shows the pieces, but not how it merges and normalizes them, which decides whether another program can.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.location import Location
from fastconv.io.view import File, read_whole
from fastconv.limits import MAX_TOKENIZER_BYTES

# Field numbers: of the model, of a piece, of the trainer's settings and of the normalizer's.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM = 3
_CHARACTER_MAP, _ADDS_SPACE, _TRIMS_SPACES = 2, 3, 4

_BPE, _NORMAL = 2, 1
_VARINT, _SIZED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}


class SentencePiece(NamedTuple):
    """`texts`, `scores` and `kinds` are by id."""

    texts: list[str]
    scores: list[float]
    kinds: list[int]
    is_bpe: bool
    adds_space: bool
    normalizes: bool  # Whether it changes characters or runs of spaces before it splits a text.


def is_sentencepiece(path: Location) -> bool:
    """Meta gives its tiktoken files, which are text, the same name."""
    return File.at(path).read(0, 1) == bytes([_PIECE << 3 | _SIZED])


def read_tokenizer_file(path: Location) -> bytes:
    return read_whole(path, MAX_TOKENIZER_BYTES, "a tokenizer")


def read_sentencepiece(path: Location) -> SentencePiece:
    data = read_tokenizer_file(path)
    try:
        return _model(data)
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise FastconvError(f"{path}: this SentencePiece model is damaged. Copy or download it again.") from None


def _model(data: bytes) -> SentencePiece:
    texts, scores, kinds, settings = [], [], [], {}
    for number, content in _fields(data):
        if number != _PIECE:
            settings[number] = content
            continue
        piece = dict(_fields(content))
        texts.append(piece[_TEXT].decode())
        scores.append(struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0])
        kinds.append(piece.get(_KIND, _NORMAL))
    if not set(kinds) <= set(range(1, 7)):
        raise ValueError
    trainer, normalizer = (dict(_fields(settings[number])) for number in (_TRAINER, _NORMALIZER))
    return SentencePiece(
        texts,
        scores,
        kinds,
        is_bpe=trainer.get(_ALGORITHM) == _BPE,
        adds_space=bool(normalizer.get(_ADDS_SPACE, True)),
        normalizes=bool(normalizer.get(_CHARACTER_MAP) or normalizer.get(_TRIMS_SPACES, True)),
    )


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its integer or its bytes."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        encoding = tag & 7
        if encoding == _VARINT:
            value, at = _varint(data, at)
            yield tag >> 3, value
            continue
        size, start = _varint(data, at) if encoding == _SIZED else (_FIXED_WIDTHS[encoding], at)
        at = start + size
        if at > len(data):
            raise ValueError
        yield tag >> 3, data[start:at]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and where the next thing begins."""
    if data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for count in range(10):
        value |= (data[at + count] & 0x7F) << 7 * count
        if data[at + count] < 0x80:
            return value, at + count + 1
    raise ValueError
