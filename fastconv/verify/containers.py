"""Checks of the files themselves, whatever they are compared with."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from fastconv.errors import FastconvError
from fastconv.io.location import Location
from fastconv.io.remote.path import local_file
from fastconv.io.safetensors import read_safetensors
from fastconv.io.view import File
from fastconv.io.zips import failing_records
from fastconv.planning.binding import Weights
from fastconv.planning.inputs import every_copy
from fastconv.verify.torch_executor import PlainReader, bits

_CHUNK = 8 << 20


def _files(weights: Weights) -> dict[File, list[int]]:
    """Each file that is read, and the offsets at which its reads begin, in order.

    Also those behind quantized and merged weights, and those that hold only replicas.
    """
    outputs = [piece.output() for tensor in weights.tensors.values() for piece in tensor.pieces.values()]
    outputs += [equality.second for equality in weights.equalities]
    offsets = defaultdict(list)
    for copy in every_copy(outputs):
        if (file := copy.storage.stored_in()) is copy.storage:  # A compressed record is checked as it inflates.
            offsets[file].append(copy.source)
    return {file: sorted(starts) for file, starts in offsets.items()}


def check_offsets(weights: Weights, reader: PlainReader) -> None:
    """The safetensors library must find each tensor where fastconv's own parser does."""
    for file in _files(weights):
        if file.path.suffix == ".safetensors" and (local := local_file(file.absolute)):  # It cannot read a URL.
            try:
                _compare_with_library(file, local, reader)
            except SafetensorError as error:
                raise FastconvError(f"{file.path}: the safetensors library refuses it: {error}") from None


def _compare_with_library(file: File, local: Path, reader: PlainReader) -> None:
    views, _ = read_safetensors(file)
    with safe_open(local, "pt") as library:
        for key, view in views.items():
            if view.dtype.bits == 6:  # torch has no such type.
                continue
            theirs = bits(library.get_tensor(key)).flatten()[:64]
            if theirs.numel():
                ours = reader.read(view._replace(shape=(theirs.numel(),), strides=(view.dtype.size,)))
                if not torch.equal(theirs, bits(ours)):
                    raise FastconvError(f"{file.path}: the safetensors library reads {key} differently.")


def damaged_records(weights: Weights) -> Iterator[str]:
    """The file and name of each record that fails its CRC32. Only torch's zip files have any.

    Records that hold none of the weights, such as an optimizer's, are not read.
    """
    for file, offsets in _files(weights).items():
        used = [start for start, stated in file.checksums.items() if _has_any(offsets, start, stated.size)]
        for start in failing_records(file, used) if used else ():
            yield f"{file.path}: {file.checksums[start].name} at byte {start:,}"


def _has_any(offsets: Sequence[int], start: int, size: int) -> bool:
    return bisect_left(offsets, start) < bisect_left(offsets, start + size)


def same_bytes(first: Location, second: Location) -> bool:
    with first.open("rb") as a, second.open("rb") as b:
        while chunk := a.read(_CHUNK):
            if chunk != b.read(_CHUNK):
                return False
        return not b.read(1)
