"""A local destination that ends in `.gguf`.

It is staged as a folder is. The record does not come along, so what `--if-needed` needs is attached to the file.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from fastconv.formats.gguf.parts import files_of
from fastconv.formats.record import RECORD
from fastconv.pipeline.provenance import Provenance, recorded_provenance
from fastconv.pipeline.target import Plan
from fastconv.planning.plan import Document
from fastconv.run.to_files.gguf_file import GgufFile
from fastconv.run.to_files.local import disk, in_place
from fastconv.run.to_files.local.folder import Folder
from fastconv.run.to_files.local.seal import seal

_ATTRIBUTE = "user.fastconv"


class LoneFile(GgufFile[Path], Folder):
    @property
    def note(self) -> Path:
        """Stands in for the attribute on a file system that has none."""
        return self.workspace.with_suffix(".fastconv")

    @property
    def occupied(self) -> bool:
        """An empty file, as mktemp leaves one, counts as nothing."""
        return any(path.lstat().st_size for path in self.contents())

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

    def replaced(self) -> list[Path]:
        return self.contents()

    def take_on_access(self, output: Path) -> bool:
        """Until the files have the old one's mode, nobody else can open them."""
        if self.occupied:
            with suppress(OSError):  # Some file systems give every folder one mode.
                output.chmod(output.stat().st_mode & ~0o077)
        return True

    def receive(self, output: Path, sync: bool) -> list[str]:
        """One file takes another's place in one step. Of several, the old all go first, so that none are mixed."""
        old, staged, made = self.contents(), files_of(output / self.path.name), recorded_provenance(output)
        assert made is not None
        (output / RECORD).unlink()
        warnings = seal(output, self.path)
        self._attach(made, staged[0])
        for path in staged if old else ():
            disk.copy_file_access(old[0], path)
        if len(staged) == 1 and old in ([], [self.path]):
            staged[0].replace(self.path)
        else:
            in_place.fill(self.folder, old, output, self.workspace)
        return warnings

    def _attach(self, made: Provenance, file: Path) -> None:
        attached = json.dumps({"conversion": made._asdict(), "sealed": file.stat().st_mtime_ns}).encode()
        try:
            os.setxattr(file, _ATTRIBUTE, attached)
        except (OSError, AttributeError):
            self.note.write_bytes(attached)
