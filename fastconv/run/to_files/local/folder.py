"""Which folders a conversion may create or replace, and how its output takes their place."""

from __future__ import annotations

import errno
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastconv.errors import FastconvError
from fastconv.io.location import Location
from fastconv.pipeline.locate import is_url
from fastconv.pipeline.provenance import Provenance, recorded_provenance
from fastconv.pipeline.target import Plan
from fastconv.run.to_files.destination import Destination
from fastconv.run.to_files.local import disk, in_place
from fastconv.run.to_files.local.seal import is_untouched, seal

_WORKSPACE = ".fastconv-partial"
_LONGEST_NAME = 200  # In bytes. Most file systems allow 255.


@dataclass(frozen=True)
class Folder(Destination):
    """in_place: The folder itself cannot be replaced, so the output is built inside it."""

    path: Path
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
    def previous(self) -> Path:
        """Where the old checkpoint lies between the two renames of a swap that is not atomic."""
        return self.workspace / "previous"

    def contents(self) -> list[Path]:
        """A new file system counts as empty."""
        if not self.path.is_dir():
            return [self.path] if self.path.exists() else []
        ignored = (_WORKSPACE, "lost+found") if self.in_place else ()
        return [path for path in self.path.iterdir() if path.name not in ignored]

    def replaced(self) -> list[Path]:
        """What a conversion deletes, beside its workspace."""
        return [self.path]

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
        super().check()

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

    def take_on_access(self, output: Path) -> bool:
        """Whether `output` now has the owner, group and mode of the folder that it is to replace, if any."""
        return not self.path.is_dir() or disk.copy_access(self.path, output)

    def receive(self, output: Path, sync: bool) -> list[str]:
        """Moves a finished output here from the workspace. Returns warnings."""
        if sync:
            for folder, _, _ in os.walk(output):
                disk.flush(Path(folder))
        warnings = seal(output, self.path)
        if self.in_place or not (self.take_on_access(output) and self._swap_with(output)):
            in_place.fill(self.path, self.contents(), output, self.workspace)
            if sync:
                disk.flush(self.path)
        return warnings

    def _swap_with(self, output: Path) -> bool:
        """False, with nothing done, for a folder in the lower layer of an overlay, which cannot be renamed."""
        try:
            if not (self.overwrite and self.occupied):
                output.rename(self.path)
            elif not disk.exchange(output, self.path):
                self.path.rename(self.previous)
                output.rename(self.path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
        return True


def _identity(path: Path) -> tuple[int, int]:
    """Unlike a name, it sees through bind mounts and file systems that ignore case."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _places(path: Path) -> set[Path]:
    """The path and the folders above it, as it is spelled and as it really lies."""
    forms = Path(os.path.abspath(path)), Path(os.path.realpath(path))
    return {place for form in forms for place in (form, *form.parents)}
