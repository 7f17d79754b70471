"""Output is built beside its destination and then renamed, so a destination that exists is complete.

    .NAME.fastconv-partial/
        lock
        run-TOKEN/output/       becomes the destination
        run-TOKEN/journal-RANK  the finished files
        previous/               the old destination, between the two renames of a swap that is not atomic
        replacing/, moving/     the output, while it is moved into a destination that cannot be renamed
        trash-TOKEN/            being deleted

Every run has a new token, and a folder is renamed before it is reused or deleted. So a process that the lock
missed, such as a stray rank, loses its paths instead of writing into another run's output or committing half of it.
"""

from __future__ import annotations

import logging
import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from pathlib import Path

from fastconv.errors import FastconvError, SystemFailure
from fastconv.run.to_files.local import disk, in_place
from fastconv.run.to_files.local.folder import Folder
from fastconv.run.to_files.local.journal import Journal

_QUICKLY_DELETED = 1 << 30  # Bytes. Deleting more would keep Ctrl-C waiting.
_LOCK_ATTEMPTS = 8
_LOCK_POLL_SECONDS = 0.2

log = logging.getLogger("fastconv")


class _Busy(FastconvError):
    """Another process holds the lock."""


def staged_folder(destination: Folder, token: str) -> Path:
    return destination.workspace / f"run-{token}" / "output"


class Staging:
    """Holds a destination's lock. Leaving the block removes everything that `--resume` could not use."""

    def __init__(self, destination: Folder, wait: bool = False) -> None:
        """With `wait`, a destination that another process is writing is waited for instead of refused."""
        self._wait = wait
        self.token = os.urandom(6).hex()
        self.warnings: list[str] = []
        self._destination, self._workspace = destination, destination.workspace
        self._output = staged_folder(destination, self.token)
        self._made: list[Path] = []  # Parents of the destination, innermost first.
        self._lock: int | None = None

    def __enter__(self) -> Staging:
        try:
            self._await_lock()
            self._settle_previous()
            for trash in self._workspace.glob("trash-*"):
                shutil.rmtree(trash, ignore_errors=True)
            for run in list(self._workspace.glob("run-*")):
                if not (run / "output").exists():
                    self._discard(run)
        except BaseException:
            self._release()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            with suppress(OSError, FastconvError):  # The first failure is the one to report.
                self._settle_previous()
                if error is not None and self._output.parent.exists():
                    self._abandon(error)
        finally:
            self._release()

    def begin(self, resuming: str | None) -> set[str]:
        """Clears what earlier runs left, except finished files with the fingerprint `resuming`. Returns their names."""
        kept: set[str] = set()
        for run in list(self._workspace.glob("run-*")):
            journal = Journal(run / "output")
            if resuming and not kept and (kept := journal.finished(resuming)):
                run.rename(self._output.parent)
                for path in self._unfinished(kept):
                    path.unlink()
                continue
            if resuming and not kept:
                why = "had another source or other options" if journal.finished() else "finished no file"
                self.warnings.append(f"the interrupted run {why}, so --resume started from the beginning.")
            self._discard(run)
        self._output.mkdir(parents=True, exist_ok=True)
        # Now already, so that a private destination's files are never open to others, and inherit its group.
        self._destination.take_on_access(self._output)
        return kept

    def commit(self, sync: bool) -> None:
        """The files must have been flushed."""
        self._destination.check()  # Hours may have passed.
        self.warnings += self._destination.receive(self._output, sync)
        if sync:  # Before the old checkpoint is deleted.
            for path in (self._destination.path, *self._made):
                disk.flush(path.parent)
        self._settle_previous()
        self._discard(self._output.parent)

    def _await_lock(self) -> None:
        for attempt in count():
            try:
                return self._take_lock()
            except _Busy:
                if not self._wait:
                    raise
            if attempt == 0:
                log.warning("%s: waiting for another fastconv that is writing it.", self._destination.path)
            time.sleep(_LOCK_POLL_SECONDS)

    def _take_lock(self) -> None:
        self._made = [folder for folder in self._workspace.parents if not folder.exists()]
        path = self._workspace / "lock"
        if self._workspace.is_symlink():
            raise FastconvError(f"{self._workspace}: fastconv needs this name for a folder, but it is a link.")
        for _ in range(_LOCK_ATTEMPTS):
            with suppress(FileNotFoundError):  # Another run has just removed the folder or the file.
                self._workspace.mkdir(parents=True, exist_ok=True)
                with open(path, "ab") as file:
                    try:
                        locked = disk.lock(file.fileno())
                    except BlockingIOError:
                        raise self._busy() from None
                    if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                        self._lock = os.dup(file.fileno())
                        if not locked:
                            self.warnings.append(
                                f"{self._workspace.parent} has no file locks, so a second run aimed at the same "
                                "destination makes the first fail instead of being refused."
                            )
                        return
        if not path.exists():
            raise FastconvError(f"{self._workspace}: this folder cannot be created. Choose another destination.")
        raise self._busy()

    def _busy(self) -> _Busy:
        return _Busy(f"{self._destination.path}: another fastconv is writing it. Wait for that one, or stop it.")

    def _release(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                (self._workspace / "lock").unlink()
            os.close(self._lock)
        for folder in (self._workspace, *self._made):
            with suppress(OSError):  # It stays if it holds anything.
                folder.rmdir()

    def _settle_previous(self) -> None:
        """Finishes or undoes a swap in several steps."""
        in_place.finish(self._destination.folder, self._workspace)
        previous = self._destination.previous
        if not previous.exists():
            return
        if not self._destination.occupied:
            previous.rename(self._destination.path)
        elif any(self._workspace.glob("run-*/output")):  # So it is not the output that has taken its place.
            raise FastconvError(
                f"{self._destination.path}: an interrupted run left its checkpoint in {previous}, and other "
                "files are in its place. Move either away."
            )
        else:
            self._discard(previous)

    def _abandon(self, error: BaseException) -> None:
        refused = isinstance(error, FastconvError) and not isinstance(error, SystemFailure)
        finished = set() if refused else Journal(self._output).finished()
        unfinished = self._unfinished(finished)
        if not isinstance(error, Exception) and sum(p.lstat().st_blocks for p in unfinished) * 512 > _QUICKLY_DELETED:
            return
        if not finished:
            self._discard(self._output.parent)
            return
        for path in unfinished:
            path.unlink(missing_ok=True)

    def _unfinished(self, finished: Collection[str]) -> list[Path]:
        paths = (Path(folder, name) for folder, _, names in os.walk(self._output) for name in names)
        return [path for path in paths if path.relative_to(self._output).as_posix() not in finished]

    def _discard(self, folder: Path) -> None:
        trash = folder.rename(self._workspace / f"trash-{os.urandom(6).hex()}")
        shutil.rmtree(trash, ignore_errors=True)
        if trash.exists():
            self.warnings.append(f"{trash} is no longer needed, but could not be deleted.")
