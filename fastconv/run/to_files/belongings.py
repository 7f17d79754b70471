"""Which files in a folder belong to its checkpoint. `--overwrite` may delete those, and no others."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from typing import cast

from fastconv.errors import FastconvError, listed
from fastconv.formats import detect
from fastconv.formats.base import Source
from fastconv.formats.folders import CONFIG
from fastconv.formats.record import POINTER, RECORD
from fastconv.formats.side_files import side_files
from fastconv.io.location import L, Location, matches, name_within
from fastconv.io.watch import watching
from fastconv.notes import Notes
from fastconv.pipeline.pointer import Pointer, read_pointer
from fastconv.pipeline.provenance import recorded_provenance

# What file managers, Python and the hub's client leave in a model's folder.
_LITTER = ("*.DS_Store", "._*", "*/._*", "*__pycache__/*", ".gitattributes", ".cache/huggingface/*")

# Loaders would take these instead of the written weights, or on top of them.
_RIVALS = ("*.safetensors", "*.index.json", "*.gguf", "*.pth", "adapter_config.json")


def files_below(paths: Iterable[L]) -> Iterator[L]:
    """Those that are files, and the files in those that are folders. A link counts as a file."""
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            yield from files_below(cast("Iterator[L]", path.iterdir()))
        else:
            yield path


def check_only_checkpoint(folder: Location, contents: Iterable[Location]) -> None:
    """Refuses to replace a folder that holds no checkpoint, or anything besides."""
    own = folder.is_dir() and (_stubs_files(folder) or _written_files(folder) or _read_files(folder))
    if not own:
        raise FastconvError(
            f"{folder}: this is not a checkpoint folder, so --overwrite will not replace it. "
            "Remove it yourself, or choose another destination."
        )
    names = (name_within(path, folder) for path in files_below(contents))
    if others := sorted(name for name in names if name not in own and not matches(name, _LITTER)):
        raise FastconvError(
            f"{folder}: it holds more than a checkpoint, so --overwrite will not replace it: {listed(others)}.\n"
            "  Move that away, or choose another destination."
        )


def has_rival(added: Iterable[str]) -> bool:
    """Whether files that were put beside a conversion's change what is loaded."""
    return any(matches(name, _RIVALS) for name in added if not name.startswith("."))


def _stubs_files(folder: Location) -> set[str] | None:
    """Those of release 0.1.0 do not list theirs."""
    try:
        pointer = read_pointer(folder)
    except FastconvError:  # A damaged one is to be written again.
        pointer = Pointer("", "", {})
    if pointer is None:
        return None
    return {POINTER, CONFIG, *(pointer.files or [file.name for file in side_files(folder)])}


def _written_files(folder: Location) -> set[str] | None:
    """A conversion lists its files in the record."""
    made = recorded_provenance(folder)
    return made and {RECORD, *made.sizes}


def _read_files(folder: Location) -> set[str] | None:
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
    paths = set(opened)
    for place in {folder, *(path.parent for path in paths)}:
        paths |= {path for path in place.iterdir() if matches(path.name, format.own_files)}
    return {CONFIG, RECORD, *beside, *(posixpath.relpath(str(path), str(folder)) for path in paths)}
