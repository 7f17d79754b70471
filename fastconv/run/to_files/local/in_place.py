"""Fills a destination that cannot be renamed: a mount point, or a folder of a container's image.

That takes many steps, so the finished output's name says how far they got, and the next run completes them.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from fastconv.run.to_files.destination import Destination

_REPLACING, _MOVING = "replacing", "moving"


def fill(destination: Destination, output: Path) -> None:
    output.rename(destination.workspace / (_REPLACING if destination.occupied else _MOVING))
    finish(destination)


def finish(destination: Destination) -> None:
    """Loaders look for the small files first, so the old ones go first, and the new ones come last."""
    replacing, moving = destination.workspace / _REPLACING, destination.workspace / _MOVING
    if replacing.exists():
        for old in sorted(destination.contents(), key=_weight):
            _delete(old)
        replacing.rename(moving)
    if moving.exists():
        destination.path.mkdir(exist_ok=True)
        for new in sorted(moving.iterdir(), key=_weight, reverse=True):
            new.rename(destination.path / new.name)
        moving.rmdir()


def _weight(path: Path) -> tuple[bool, int]:
    return path.is_dir(), path.lstat().st_size


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
