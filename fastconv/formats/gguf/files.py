"""Finds a model's GGUF file, or the several that llama-gguf-split made of it, and reads their headers."""

from __future__ import annotations

import re
import struct

from fastconv.errors import FastconvError, listed
from fastconv.io.gguf import F32, SUFFIX, Entry, GgufFile, read_gguf
from fastconv.io.location import Location
from fastconv.io.view import File, View
from fastconv.limits import MAX_HIDDEN_SIZE

_PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})\.gguf$")


def gguf_files(folder: Location) -> list[Location]:
    return sorted(path for path in folder.iterdir() if path.suffix == SUFFIX and not path.name.startswith("."))


def is_projector(path: Location) -> bool:
    """Whether it holds a vision tower, by the name that llama.cpp's own programs look for."""
    return "mmproj" in path.name


def whole_name(file: Location) -> str:
    """That of the model, if the file is one of its parts."""
    return _PART.sub(SUFFIX, file.name)


def model_files(folder: Location, file: Location | None) -> list[Location]:
    """In order. The first holds the settings."""
    found = [file] if file else [path for path in gguf_files(folder) if not is_projector(path)]
    firsts = sorted({_PART.sub(r"-00001-of-\2.gguf", path.name) for path in found})
    if len(firsts) != 1:
        fault = f"it holds {listed(firsts)}. Pass one of them as SRC" if firsts else f"there is no {SUFFIX} file"
        raise FastconvError(f"{folder}: {fault}.")
    part = _PART.search(firsts[0])
    if part is None:
        return [folder / firsts[0]]
    stem, count = firsts[0][: part.start()], part[2]
    return [folder / f"{stem}-{number + 1:05d}-of-{count}{SUFFIX}" for number in range(max(int(count), 1))]


def read_model(paths: list[Location]) -> GgufFile:
    parts = [read_gguf(File.at(path)) for path in paths]
    tensors: dict[Entry, View] = {}
    names: set[str] = set()
    for number, (path, part) in enumerate(zip(paths, parts, strict=True)):
        stated = part.settings.get("split.no", 0), part.settings.get("split.count") or 1
        if stated != (number, len(paths)):
            raise FastconvError(
                f"{path}: its name makes it part {number + 1} of {len(paths)}, and its header does not. "
                "Give the parts the names that llama-gguf-split gave them."
            )
        if repeated := sorted(names & {entry.name for entry in part.tensors}):
            raise FastconvError(f"{path}: an earlier part holds {listed(repeated)} too. They do not belong together.")
        names.update(entry.name for entry in part.tensors)
        tensors |= part.tensors
    return GgufFile(parts[0].settings, tensors)


def read_vector(entry: Entry, view: View) -> tuple[float, ...]:
    """One of the few short ones that stand for settings."""
    assert isinstance(view.storage, File)
    path = view.storage.path
    if entry.type != F32 or len(entry.shape) != 1 or entry.shape[0] > MAX_HIDDEN_SIZE:
        raise FastconvError(f"{path}: {entry.name} is not a short vector of f32. The file is damaged.")
    with path.open("rb") as stream:
        stream.seek(view.offset)
        return tuple(value for (value,) in struct.iter_unpack("<f", stream.read(entry.size)))
