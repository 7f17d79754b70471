"""Which folders a conversion may create or replace."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastconv.errors import FastconvError
from fastconv.formats.record import RECORD
from fastconv.io.location import Location
from fastconv.pipeline.locate import is_url
from fastconv.pipeline.provenance import Provenance, recorded_provenance
from fastconv.pipeline.target import Plan
from fastconv.run.to_files.belongings import check_only_checkpoint
from fastconv.run.to_files.destination import Destination
from fastconv.run.to_files.local import disk
from fastconv.run.to_files.local.seal import is_untouched

_WORKSPACE = ".fastconv-partial"
_LONGEST_NAME = 200  # In bytes. Most file systems allow 255.


@dataclass(frozen=True)
class Folder(Destination):
    """in_place: The folder itself cannot be replaced, so the output is built inside it."""

    path: Path
    overwrite: bool
    in_place: bool = False

    @classmethod
    def at(cls, path: str | os.PathLike[str], overwrite: bool) -> Folder:
        """Links are resolved, so that every spelling of one folder shares a workspace and its lock."""
        if not os.fspath(path):
            raise FastconvError("the destination is empty text. Name the folder to create.")
        if is_url(path):
            raise FastconvError("the destination is a URL, but this can be written only to a local folder.")
        real = Path(os.path.realpath(os.path.expanduser(path)))
        parent_is_closed = real.is_dir() and not os.access(real.parent, os.W_OK)
        return cls(real, overwrite, in_place=parent_is_closed or disk.is_mount_point(real))

    def __str__(self) -> str:
        return str(self.path)

    @property
    def folder(self) -> Path:
        """The one that gets the files."""
        return self.path

    @property
    def workspace(self) -> Path:
        """The hidden folder in which the output is built."""
        if self.in_place:
            return self.path / _WORKSPACE
        name = os.fsencode(self.path.name)
        short = self.path.name if len(name) <= _LONGEST_NAME else f"{self.path.name[:40]}-{zlib.crc32(name):08x}"
        return self.path.with_name(f".{short}{_WORKSPACE}")

    @property
    def occupied(self) -> bool:
        return self.path.exists() and (not self.path.is_dir() or bool(self.contents()))

    def contents(self) -> list[Path]:
        """A new file system counts as empty."""
        ignored = (_WORKSPACE, "lost+found") if self.in_place else ()
        return [path for path in self.path.iterdir() if path.name not in ignored]

    def replaced(self) -> list[Path]:
        """What a conversion deletes, beside its workspace."""
        return [self.path]

    def sizes(self, made: Provenance) -> dict[str, int]:
        return made.sizes | {RECORD: (self.path / RECORD).stat().st_size}

    @contextmanager
    def as_folder(self, plan: Plan) -> Iterator[Path]:
        yield self.path

    def finished_conversion(self) -> Provenance | None:
        """The one that wrote the folder, unless the folder was changed since."""
        made = recorded_provenance(self.path)
        return made if made and is_untouched(self.path, made.sizes) else None

    def check(self) -> None:
        if self.path.is_dir() and not os.access(self.path, os.W_OK):
            raise FastconvError(f"{self.path}: this folder is read-only. Allow writing, or choose another destination.")
        if not self.occupied:
            return
        if not self.overwrite:
            raise FastconvError(f"{self.path}: it already exists. Pass --overwrite, or choose another destination.")
        check_only_checkpoint(self.path, self.contents() if self.path.is_dir() else [])

    def check_spares(self, inputs: Iterable[Location]) -> None:
        """Refuses if an input, or a link on the way to one, lies in a folder that the conversion would delete."""
        doomed = {_identity(folder): folder for folder in (self.workspace, *self.replaced()) if folder.exists()}
        local = [path for path in inputs if isinstance(path, Path)]
        for path in local if doomed else ():
            for place in _places(path):
                if place.exists() and (folder := doomed.get(_identity(place))):
                    raise FastconvError(
                        f"{folder}: it is or contains {path}, which this conversion reads. Choose another destination."
                    )


def _identity(path: Path) -> tuple[int, int]:
    """Unlike a name, it sees through bind mounts and file systems that ignore case."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _places(path: Path) -> set[Path]:
    """The path and the folders above it, as it is spelled and as it really lies."""
    forms = Path(os.path.abspath(path)), Path(os.path.realpath(path))
    return {place for form in forms for place in (form, *form.parents)}
