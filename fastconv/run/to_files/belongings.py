"""Which files in a folder belong to its checkpoint. `--overwrite` may delete those, and no others."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from fastconv.errors import FastconvError
from fastconv.formats import detect
from fastconv.formats.base import Source
from fastconv.formats.folders import CONFIG
from fastconv.formats.record import POINTER, RECORD
from fastconv.formats.side_files import side_files
from fastconv.io.watch import watching
from fastconv.notes import Notes
from fastconv.pipeline.pointer import Pointer, read_pointer
from fastconv.pipeline.provenance import recorded_provenance

# What file managers, Python and the hub's client leave in a model's folder.
_LITTER = ("*.DS_Store", "._*", "*/._*", "*__pycache__/*", ".gitattributes", ".cache/huggingface/*")


def files_below(paths: Iterable[Path]) -> Iterator[Path]:
    """Those that are files, and the files in those that are folders. A link counts as a file."""
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            yield from files_below(path.iterdir())
        else:
            yield path


def strangers(folder: Path, contents: Iterable[Path]) -> list[str] | None:
    """The names of the files that are no part of the folder's checkpoint. None if it holds no checkpoint."""
    own = _stubs_files(folder) or _written_files(folder) or _read_files(folder)
    if own is None:
        return None
    names = (path.relative_to(folder).as_posix() for path in files_below(contents))
    return sorted(name for name in names if name not in own and not _matches(name, _LITTER))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _stubs_files(folder: Path) -> set[str] | None:
    """Those of release 0.1.0 do not list theirs."""
    try:
        pointer = read_pointer(folder)
    except FastconvError:  # A damaged one is to be written again.
        pointer = Pointer("", "", {})
    if pointer is None:
        return None
    return {POINTER, CONFIG, *(pointer.files or [file.name for file in side_files(folder)])}


def _written_files(folder: Path) -> set[str] | None:
    """A conversion lists its files in the record."""
    made = recorded_provenance(folder)
    return made and {RECORD, *made.sizes}


def _read_files(folder: Path) -> set[str] | None:
    """Those that reading the checkpoint opens, and those that go with them. A config alone is no checkpoint."""
    try:
        format = detect(folder, None)
        with watching() as opened:
            format.open(Source(folder, None, format.parsed_options({}, reading=True), None, Notes(), None))
        if format.model_folder(folder) != folder:
            return None
        beside = [file.name for file in side_files(folder)]
    except FastconvError:
        return None
    paths = {Path(str(path)) for path in opened}
    for place in {folder, *(path.parent for path in paths)}:
        paths |= {path for path in place.iterdir() if _matches(path.name, format.own_files)}
    return {CONFIG, RECORD, *beside, *(os.path.relpath(path, folder) for path in paths)}
