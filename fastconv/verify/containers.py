"""Checks of the files themselves, whatever they are compared with."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from fastconv.errors import FastconvError
from fastconv.io import distcp
from fastconv.io.location import Location
from fastconv.io.remote.path import local_file
from fastconv.io.safetensors import read_safetensors
from fastconv.io.view import File
from fastconv.io.zips import failing_records
from fastconv.planning.binding import Weights
from fastconv.planning.inputs import stored_inputs
from fastconv.verify.torch_executor import PlainReader, bits


def _files(weights: Weights) -> list[File]:
    """Also those behind quantized and merged weights, and those that hold only replicas."""
    outputs = [piece.output() for tensor in weights.tensors.values() for piece in tensor.pieces.values()]
    outputs += [equality.second for equality in weights.equalities]
    return [storage for storage in stored_inputs(outputs) if isinstance(storage, File)]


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
    """The file and name of each record that fails its CRC32. Only torch's zip files have any."""
    read_index = cache(distcp.read_index)
    for file in _files(weights):
        if file.path.suffix == ".distcp":
            archives = _chunks_in(file.path, read_index(file.path.with_name(distcp.INDEX)))
        else:
            archives = [(0, file.size)] if _is_zip(file) else []
        for start, size in archives:
            where = f" at byte {start:,}" if start else ""
            yield from (f"{file.path}: {name}{where}" for name in failing_records(file, start, size))


def _chunks_in(path: Location, index: distcp.Index) -> list[tuple[int, int]]:
    items = [chunk.item for tensor in index.tensors.values() for chunk in tensor.chunks]
    return sorted((item.offset, item.length) for item in items if item.file == path.name)


def _is_zip(file: File) -> bool:
    with file.path.open("rb") as stream:
        return stream.read(4) == b"PK\x03\x04"
