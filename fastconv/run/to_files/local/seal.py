"""Tells whether a written folder was changed since, without reading it.

All its files get one modification time. Whatever writes or replaces one of them gives it another, while `chown`, a
move or a copy that keeps times does not. Times in the record would make two runs' outputs differ.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from fastconv.formats.record import RECORD
from fastconv.run.to_files.belongings import files_below, has_rival


def seal(output: Path, destination: Path) -> list[str]:
    """Returns a warning if it cannot."""
    try:
        paths = list(files_below([output]))
        earlier = min(path.stat().st_mtime_ns for path in paths) - 1  # A later write cannot get this time.
        for path in paths:
            os.utime(path, ns=(earlier, earlier))
    except OSError:
        return [f"{destination}: the times of its files cannot be set, so --if-needed will not trust it."]
    return []


def is_untouched(folder: Path, sizes: Mapping[str, int]) -> bool:
    """`sizes` has those of all written files but the record."""
    sealed = (folder / RECORD).stat().st_mtime_ns
    for name, size in sizes.items():
        status = (folder / name).stat() if (folder / name).exists() else None
        if status is None or (status.st_size, status.st_mtime_ns) != (size, sealed):
            return False
    return not has_rival(name for name in os.listdir(folder) if name not in sizes)
