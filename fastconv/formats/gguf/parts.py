"""The files that one model takes: whole or in parts, under the usual name or the user's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import cast

from fastconv.errors import FastconvError
from fastconv.formats.gguf.files import model_files
from fastconv.io.gguf import SUFFIX, Entry, Int32, Uint16, Value, frame_gguf
from fastconv.io.location import L, Location
from fastconv.planning.plan import Output, TensorFile

STEM = "model"
_TOWER, _NUMBERS = "mmproj-", "-[0-9]{5}-of-[0-9]{5}"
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
        name = f"{STEM}-{number + 1:05d}-of-{len(groups):05d}{SUFFIX}"
        parts.append(TensorFile(name, frame_gguf(settings, group), [tensors[entry] for entry in group]))
    return parts


def _place(number: int, count: int, tensors: int) -> dict[str, Value]:
    return {"split.no": Uint16(number), "split.count": Uint16(count), "split.tensors.count": Int32(tensors)}


def settings_file(paths: Iterable[Location]) -> Location | None:
    """Of the files that were read, if they are GGUF: the model's first part."""
    own = [path for path in paths if path.suffix == SUFFIX]
    file = min(own, key=lambda path: (path.name.startswith(_TOWER), path.name), default=None)
    return None if file is None else model_files(file.parent, file)[0]


def check_file_name(file: Location) -> None:
    if re.search(f"{_NUMBERS}$", file.stem) or file.stem.startswith(_TOWER):
        raise FastconvError(f"{file}: this is the name of a part or of a tower. Name the model, and those follow.")


def named_after(file: Location, usual_name: str) -> str:
    return usual_name.replace(STEM, file.stem, 1)


def files_of(file: L) -> list[L]:
    """Those that are there of the model with this name: itself or its parts in order, and then its tower."""
    if not file.parent.is_dir():
        return []
    stem = re.escape(file.stem)
    names = re.compile(f"({stem}({_NUMBERS})?|{_TOWER}{stem}){re.escape(SUFFIX)}")
    found = [cast(L, path) for path in file.parent.iterdir() if names.fullmatch(path.name)]
    return sorted(found, key=lambda path: (path.name.startswith(_TOWER), path.name))


def served_files(destination: Path) -> tuple[Path, Path]:
    """The file to give llama.cpp for a written folder or file, and where its tower is if it has one."""
    is_file = destination.suffix == SUFFIX and not destination.is_dir()
    file = destination if is_file else destination / (STEM + SUFFIX)
    return next(iter(files_of(file)), file), file.with_name(_TOWER + file.name)
