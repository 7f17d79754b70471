"""A destination that ends in `.gguf`: that file, with its parts and its tower beside it, in a folder of other things.

It is staged as a folder is. The record does not come along, so what `--if-needed` needs is attached to the file.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from fastconv.errors import FastconvError
from fastconv.formats.gguf.parts import files_of
from fastconv.formats.record import RECORD
from fastconv.pipeline.provenance import Provenance, recorded_provenance
from fastconv.pipeline.target import Plan
from fastconv.planning.plan import Document
from fastconv.run.to_files.gguf_names import as_file, check_only_gguf
from fastconv.run.to_files.local import disk, in_place
from fastconv.run.to_files.local.folder import Folder
from fastconv.run.to_files.local.seal import seal
from fastconv.run.to_files.local.staging import Staging

_ATTRIBUTE = "user.fastconv"


@dataclass(frozen=True)
class LoneFile(Folder):
    keeps_record = False

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def note(self) -> Path:
        """Stands in for the attribute on a file system that has none."""
        return self.workspace.with_suffix(".fastconv")

    @property
    def occupied(self) -> bool:
        """An empty file, as mktemp leaves one, counts as nothing."""
        return any(path.lstat().st_size for path in self.contents())

    def contents(self) -> list[Path]:
        return files_of(self.path)

    def fitted(self, plan: Plan) -> Plan:
        return as_file(plan, self.path)

    def sizes(self, made: Provenance) -> dict[str, int]:
        return made.sizes

    @contextmanager
    def as_folder(self, plan: Plan) -> Iterator[Path]:
        record = plan.files[-1]
        assert isinstance(record, Document)
        with TemporaryDirectory() as name:
            Path(name, RECORD).write_bytes(record.read_bytes())
            for path in self.contents():
                Path(name, path.name).symlink_to(path)
            yield Path(name)

    def finished_conversion(self) -> Provenance | None:
        files = self.contents()
        with suppress(OSError, ValueError, LookupError, TypeError):  # It is missing, or another program's.
            try:
                attached = json.loads(os.getxattr(files[0], _ATTRIBUTE))
            except (OSError, AttributeError):
                attached = json.loads(self.note.read_bytes())
            made = Provenance(**attached["conversion"])
            states = {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in files}
            if states == {name: (size, attached["sealed"]) for name, size in dict(made.sizes).items()}:
                return made
        return None

    def check(self) -> None:
        if self.occupied and not self.overwrite:
            raise FastconvError(
                f"{self.contents()[0]}: it already exists. Pass --overwrite, or choose another destination."
            )
        check_only_gguf(self.contents())

    def replaced(self) -> list[Path]:
        return self.contents()


class FileStaging(Staging):
    _destination: LoneFile

    def commit(self, sync: bool) -> None:
        """One file takes another's place in one step. Of several, the old all go first, so that none are mixed."""
        destination, staged = self._destination, files_of(self._output / self._destination.path.name)
        destination.check()  # Hours may have passed.
        old = destination.contents()
        self._attach_provenance(staged[0])
        for path in staged if old else ():
            disk.copy_file_access(old[0], path)
        if len(staged) == 1 and old in ([], [destination.path]):
            staged[0].replace(destination.path)
        else:
            in_place.fill(destination, self._output)
        for path in (destination.path, *self._made) if sync else ():
            disk.flush(path.parent)
        self._discard(self._output.parent)

    def _attach_provenance(self, file: Path) -> None:
        made = recorded_provenance(self._output)
        assert made is not None
        (self._output / RECORD).unlink()
        try:
            seal(self._output)
        except OSError:
            self.warnings.append(f"{self._destination.path}: its time cannot be set, so --if-needed will not trust it.")
        attached = json.dumps({"conversion": made._asdict(), "sealed": file.stat().st_mtime_ns}).encode()
        try:
            os.setxattr(file, _ATTRIBUTE, attached)
        except (OSError, AttributeError):
            self._destination.note.write_bytes(attached)

    def _take_on_access(self) -> bool:
        """Until the files have the old one's mode, nobody else can open them."""
        if self._destination.occupied:
            with suppress(OSError):  # Some file systems give every folder one mode.
                self._output.chmod(self._output.stat().st_mode & ~0o077)
        return True
