"""llama-imatrix's files: for each weight, how strongly some text drove each of its columns.

The newer form is GGUF. The older has, for each weight, a name, a count and fp32 sums. Only the counts are held in
memory, since the sums of a model with experts take up to a gigabyte.
"""

from __future__ import annotations

import struct
from math import prod
from typing import BinaryIO, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.dtypes import FP32
from fastconv.io.gguf import F32, MAGIC, read_gguf
from fastconv.io.view import File, View, dense_view, refuse_lfs_pointer
from fastconv.limits import MAX_TENSORS

_SUMS, _COUNTS = ".in_sum2", ".counts"
_LONGEST_NAME = 1024
_CHECKED_BYTES = 1 << 20
_USUAL_TOP_BYTES = bytes(range(0x7F))  # Of an fp32 that is not negative, and below 2^127.


class Sums(NamedTuple):
    """Of the squared inputs of each column, for one expert after the other.

    counts: The terms in them: one number for all, or one for each expert. An unused expert has 0.
    """

    view: View
    counts: tuple[float, ...]


def read_imatrix(file: File) -> dict[str, Sums]:
    """By the GGUF name of the weight."""
    with file.path.open("rb") as stream:
        start = stream.read(64)
        refuse_lfs_pointer(start, file.path)
        entries = _from_gguf(file, stream) if start.startswith(MAGIC) else _from_older_form(file, stream)
        if not entries:
            raise _not_one(file)
        for name, sums in entries.items():
            _check_numbers(file, stream, name, sums.view)
    return entries


def _not_one(file: File) -> FastconvError:
    return FastconvError(f"{file.path}: this is not a whole importance matrix. Pass a file that llama-imatrix wrote.")


def _from_gguf(file: File, stream: BinaryIO) -> dict[str, Sums]:
    views = {entry.name: view for entry, view in read_gguf(file).tensors.items() if entry.type == F32}
    entries = {}
    for name in (key.removesuffix(_SUMS) for key in views if key.endswith(_SUMS)):
        sums, counts = views[name + _SUMS], views.get(name + _COUNTS)
        matrices = prod(sums.shape) // sums.shape[-1]
        if counts is None or prod(counts.shape) != matrices or matrices > MAX_TENSORS:
            raise _not_one(file)
        _check_numbers(file, stream, name, counts)
        stream.seek(counts.offset)
        numbers = struct.unpack(f"<{matrices}f", stream.read(counts.size))
        entries[name] = Sums(dense_view(file, sums.offset, FP32, (prod(sums.shape),)), numbers)
    return entries


def _from_older_form(file: File, stream: BinaryIO) -> dict[str, Sums]:
    def integer(least: int, most: int) -> int:
        data = stream.read(4)
        number = int.from_bytes(data, "little", signed=True)
        if len(data) < 4 or not least <= number <= most:
            raise _not_one(file)
        return number

    stream.seek(0)
    entries = {}
    for _ in range(integer(1, MAX_TENSORS)):
        name = stream.read(integer(1, _LONGEST_NAME)).decode(errors="replace")
        calls = integer(0, 2**31)
        length = integer(1, (file.size - stream.tell()) // FP32.size - 1)
        entries[name] = Sums(dense_view(file, stream.tell(), FP32, (length,)), (float(calls or 1),))
        stream.seek(stream.tell() + length * FP32.size)
    return entries


def _check_numbers(file: File, stream: BinaryIO, name: str, view: View) -> None:
    stream.seek(view.offset)
    for left in range(view.size, 0, -_CHECKED_BYTES):
        if stream.read(min(left, _CHECKED_BYTES))[3::4].translate(None, _USUAL_TOP_BYTES):
            raise FastconvError(
                f"{file.path}: {name} has an importance that is negative or not finite. Run llama-imatrix again."
            )
