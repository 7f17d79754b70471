"""Keeps a link in a cloned model from bringing the machine's other files into an output that may be published."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from fastconv.errors import FastconvError
from fastconv.formats.side_files import PAPERS
from fastconv.io.location import Location, matches
from fastconv.pipeline.source import Opened
from fastconv.planning.plan import Document


def without_outside_links(files: Iterable[Document], opened: Opened, named: Sequence[Location]) -> list[Document]:
    """`named` are the other folders that the user gave. A paper is left behind; a file that is needed is refused."""
    homes = [place.resolve() for place in (opened.root, opened.folder, *named) if isinstance(place, Path)]
    kept = []
    for file in files:
        if not isinstance(file.content, Path) or _stays_inside(file, file.content.resolve(), homes, opened):
            kept.append(file)
        elif matches(file.name, PAPERS):
            opened.notes.dropped[file.name] = "a link to a file outside the source"
        else:
            raise FastconvError(
                f"{file.content}: it leads to {file.content.resolve()}, outside the source, so it is not copied.\n"
                "  If you want that file in the output, replace the link by a copy of it."
            )
    return kept


def _stays_inside(file: Document, real: Path, homes: Sequence[Path], opened: Opened) -> bool:
    if any(home in real.parents for home in homes) or _is_hub_blob(real):
        return True
    beside_weights = any(isinstance(path, Path) and path.resolve().parent == real.parent for path in opened.files)
    # The source is then a folder of links: to another model's folder, or to a cache's blobs that were moved.
    return beside_weights and (real.name == file.name or real.parent.name == "blobs")


def _is_hub_blob(real: Path) -> bool:
    """The cache keeps blobs in each model's folder, and those that models share beside these folders."""
    for blobs in real.parents[:2]:
        if blobs.name == "blobs":
            return any(name.startswith("models--") for name in (blobs.parent.name, *os.listdir(blobs.parent)))
    return False
