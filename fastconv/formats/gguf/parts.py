"""The files that one model takes: whole or in parts, under the usual name or the user's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import cast

from fastconv.errors import FastconvError, listed
from fastconv.io.gguf import SUFFIX, Entry, Int32, Uint16, Value, frame_gguf, read_gguf
from fastconv.io.location import L, Location
from fastconv.io.view import File
from fastconv.planning.plan import Output, TensorFile

Metadata = dict[str, Value]  # The settings in a file's header.

STEM = "model"
TOWER = "mmproj-"  # Before the model's name, for the file of its vision tower.
_NUMBERS = "-[0-9]{5}-of-([0-9]{5})"
_PART = re.compile(_NUMBERS + r"\.gguf$")
_MOST_PARTS = 0xFFFF
_ROOM_FOR_ENTRY = 96  # Beside its name and data: its place in the header, and padding.


def model_parts(metadata: Mapping[str, Value], tensors: Mapping[Entry, Output], limit: int | None) -> list[TensorFile]:
    """As llama-gguf-split makes them: the first has the settings. Only a part with one tensor exceeds the limit."""
    whole = frame_gguf(metadata, list(tensors))
    if limit is None or whole.size <= limit:
        return [TensorFile(STEM + SUFFIX, whole, list(tensors.values()))]
    groups: list[list[Entry]] = [[]]
    size = frame_gguf({**metadata, **_place(0, 0, 0)}, []).size
    for entry in tensors:
        needed = len(entry.name) + _ROOM_FOR_ENTRY + entry.size
        if groups[-1] and size + needed > limit:
            groups.append([])
            size = frame_gguf(_place(0, 0, 0), []).size
        groups[-1].append(entry)
        size += needed
    if len(groups) > _MOST_PARTS:
        raise FastconvError(f"--max-shard-size gives {len(groups):,} parts, and llama.cpp takes {_MOST_PARTS:,}.")
    parts = []
    for number, group in enumerate(groups):
        settings = {**(metadata if number == 0 else {}), **_place(number, len(groups), len(tensors))}
        name = _part_name(STEM, number, len(groups))
        parts.append(TensorFile(name, frame_gguf(settings, group), [tensors[entry] for entry in group]))
    return parts


def _place(number: int, count: int, tensors: int) -> dict[str, Value]:
    return {"split.no": Uint16(number), "split.count": Uint16(count), "split.tensors.count": Int32(tensors)}


def _part_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number + 1:05d}-of-{count:05d}{SUFFIX}"


def gguf_files(folder: Location) -> list[Location]:
    return sorted(path for path in folder.iterdir() if path.suffix == SUFFIX and not path.name.startswith("."))


def is_projector(path: Location) -> bool:
    """Whether it holds a vision tower, by the name that llama.cpp's own programs look for."""
    return "mmproj" in path.name


def model_files(folder: Location, file: Location | None) -> list[Location]:
    """In order. The first holds the settings."""
    found = [file] if file else [path for path in gguf_files(folder) if not is_projector(path)]
    firsts = sorted({_PART.sub(r"-00001-of-\1.gguf", path.name) for path in found})
    if len(firsts) != 1:
        fault = f"it holds {listed(firsts)}. Pass one of them as SRC" if firsts else f"there is no {SUFFIX} file"
        raise FastconvError(f"{folder}: {fault}.")
    part = _PART.search(firsts[0])
    if part is None:
        return [folder / firsts[0]]
    stem, count = firsts[0][: part.start()], int(part[1])
    return [folder / _part_name(stem, number, count) for number in range(max(count, 1))]


def tower_file(folder: Location, file: Location | None) -> Location | None:
    """The only one of a folder, or the one that is named after the file that the user named."""
    found = [path for path in gguf_files(folder) if is_projector(path)]
    if file:
        found = [path for path in found if path.name == TOWER + _PART.sub(SUFFIX, file.name)]
    return found[0] if len(found) == 1 else None


def settings_file(paths: Iterable[Location]) -> Location | None:
    """Of the files that were read, if they are GGUF: the model's first part."""
    own = [path for path in paths if path.suffix == SUFFIX]
    file = min(own, key=lambda path: (is_projector(path), path.name.startswith(TOWER), path.name), default=None)
    return None if file is None else model_files(file.parent, file)[0]


def metadata_in(file: Location | None) -> Metadata:
    return read_gguf(File.at(file)).settings if file else {}


def check_file_name(file: Location) -> None:
    if re.search(f"{_NUMBERS}$", file.stem) or file.stem.startswith(TOWER):
        raise FastconvError(f"{file}: this is the name of a part or of a tower. Name the model, and those follow.")


def named_after(file: Location, usual_name: str) -> str:
    return usual_name.replace(STEM, file.stem, 1)


def files_of(file: L) -> list[L]:
    """Those that are there of the model with this name: itself or its parts in order, and then its tower."""
    if not file.parent.is_dir():
        return []
    stem = re.escape(file.stem)
    names = re.compile(f"({stem}({_NUMBERS})?|{TOWER}{stem}){re.escape(SUFFIX)}")
    found = [cast(L, path) for path in file.parent.iterdir() if names.fullmatch(path.name)]
    return sorted(found, key=lambda path: (path.name.startswith(TOWER), path.name))
