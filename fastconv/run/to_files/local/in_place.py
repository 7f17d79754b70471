"""Fills a destination that cannot be renamed: a mount point, a folder of a container's image, or several files.

That takes many steps, so the finished output's name says how far they got, and the next run completes them. The user
may have put files there meanwhile, so it deletes only those that were listed at the start, and replaces none.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fastconv.errors import FastconvError
from fastconv.formats.folders import CONFIG
from fastconv.formats.record import RECORD
from fastconv.run.to_files.belongings import files_below
from fastconv.run.to_files.local import disk

_REPLACING, _MOVING, _OLD_FILES = "replacing", "moving", "old-files.json"


def fill(folder: Path, replaced: Iterable[Path], output: Path, workspace: Path) -> None:
    old = sorted(files_below(replaced), key=_arrival, reverse=True)
    states = {os.path.relpath(path, folder): _state(path) for path in old}
    (workspace / _OLD_FILES).write_text(json.dumps(states))
    disk.flush(workspace / _OLD_FILES)
    output.rename(workspace / _REPLACING)
    finish(folder, workspace)


def finish(folder: Path, workspace: Path) -> None:
    replacing, moving, old_files = (workspace / name for name in (_REPLACING, _MOVING, _OLD_FILES))
    if replacing.exists():
        _delete(folder, json.loads(old_files.read_text()) if old_files.exists() else {})
        replacing.rename(moving)
    old_files.unlink(missing_ok=True)
    if moving.exists():
        for new in sorted(files_below([moving]), key=_arrival):
            _move(new, folder / new.relative_to(moving))
        shutil.rmtree(moving)


def _arrival(path: Path) -> tuple[bool, bool, int]:
    """Loaders look for small files first, above all the config. So those come last, and leave first.

    The record comes first, since without it fastconv would guess what it states.
    """
    return path.name != RECORD, path.name == CONFIG, -path.lstat().st_size


def _state(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _delete(folder: Path, states: dict[str, list[int]]) -> None:
    for name, state in states.items():
        with suppress(FileNotFoundError):
            if _state(folder / name) == state:
                (folder / name).unlink()
    subfolders = {parent for name in states for parent in Path(name).parents if parent.name}
    for subfolder in sorted(subfolders, reverse=True):
        with suppress(OSError):  # It stays if it holds anything.
            (folder / subfolder).rmdir()


def _move(new: Path, target: Path) -> None:
    if os.path.lexists(target):
        raise FastconvError(
            f"{target}: an interrupted conversion has yet to put its own file here. Move this one away, and run again."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    new.rename(target)
