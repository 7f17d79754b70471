"""Damaged and oversized GGUF files are refused by name, before anything is allocated for them."""

import struct

import pytest

from fastconv import limits
from tests.support.command import refusal
from tests.support.gguf import CASES

WHOLE = (CASES / "llama3/q8_0.gguf").read_bytes()


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def tensor(name=b"a", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


FAULTS = {
    "empty": (b"", "is empty"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "other": (b"<html>", "is not GGUF"),
    "version": (start(version=1), "version 1"),
    "big-endian": (start(version=3 << 24), "big-endian"),
    "cut-header": (WHOLE[:1000], "cut short"),
    "cut-data": (WHOLE[:-100], "cut short"),
    "appended": (WHOLE + bytes(64), "the header describes"),
    "tensors": (start(tensors=limits.MAX_TENSORS + 1), "limit of 1,000,000 tensors"),
    "keys": (start(keys=2**60), "limit of 10,000 settings"),
    "texts": (start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 2**40), "limit of 10,000,000 texts"),
    "long-text": (start(keys=1) + struct.pack("<Q", 2**63), "cut short"),
    "nested": (start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1), "unknown type 9"),
    "repeated-key": (start(keys=2) + (text(b"k") + struct.pack("<II", 4, 1)) * 2, "k appears twice"),
    "alignment": (start(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "power of two"),
    "axes": (start(1) + tensor(shape=(1,) * 5), "5 axes"),
    "huge": (start(1) + tensor(shape=(2**62, 2**62)), "no f32 tensor can have"),
    "ragged": (start(1) + tensor(shape=(48,), kind=8), "no q8_0 tensor can have"),
    "type": (start(1) + tensor(kind=99), "type 99"),
    "overlap": (start(2) + tensor() + tensor(b"b"), "b does not begin"),
    "repeated-tensor": (start(2) + tensor() + tensor(offset=128), "a appears twice"),
    "architecture": (start(keys=1) + text(b"general.architecture") + struct.pack("<I", 8) + text(b"clip"), "'clip'"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_file_is_named(fault, tmp_path):
    data, named = FAULTS[fault]
    (tmp_path / "bad.gguf").write_bytes(data)
    message = refusal(tmp_path / "bad.gguf", dtype="bf16")
    assert "bad.gguf" in message and named in message


def test_a_header_beyond_the_limit_is_not_read(tmp_path):
    with (tmp_path / "bad.gguf").open("wb") as stream:
        stream.write(start(keys=1) + struct.pack("<Q", 2**32))
        stream.truncate(2**33)
    assert f"limit of {limits.MAX_GGUF_HEADER_BYTES:,} bytes" in refusal(tmp_path / "bad.gguf")
