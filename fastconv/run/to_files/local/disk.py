"""The file system calls that staging relies on."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK}
_AT_FDCWD, _EXCHANGE = -100, 2


def free_space(path: Path) -> int | None:
    """Where `path` is or would be. None if the file system does not say."""
    usage = shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists()))
    return usage.free if usage.total else None


def is_mount_point(path: Path) -> bool:
    """`os.path.ismount` misses a folder that is bound from the same file system."""
    mounts = Path("/proc/self/mountinfo")
    lines = mounts.read_bytes().splitlines() if mounts.exists() else []
    escaped = os.fsencode(path).replace(b" ", rb"\040")
    return os.path.ismount(path) or any(line.split()[4] == escaped for line in lines)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno in _UNSUPPORTED and path.is_dir()):  # Some file systems have nothing to flush for one.
            raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)


def lock(descriptor: int) -> bool:
    """False if the file system has no locks. Raises BlockingIOError if it is taken. It ends with its process."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def copy_access(original: Path, folder: Path) -> bool:
    """Gives `folder` the other's owner, group, mode and access lists. False if that is not permitted."""
    wanted, status = original.stat(), folder.stat()
    try:
        if (status.st_uid, status.st_gid) != (wanted.st_uid, wanted.st_gid):
            os.chown(folder, wanted.st_uid, wanted.st_gid)
    except OSError:
        with suppress(OSError):
            folder.chmod(0o700)  # The original's mode would let in the wrong group.
        return False
    with suppress(OSError):  # Some file systems give every folder one mode.
        shutil.copystat(original, folder)
    return folder.stat().st_mode == wanted.st_mode


def copy_file_access(original: Path, file: Path) -> None:
    """Where the owner or the group cannot be kept, only the file's own owner may open it."""
    wanted, status = original.stat(), file.stat()
    mode = wanted.st_mode & 0o777
    try:
        if (status.st_uid, status.st_gid) != (wanted.st_uid, wanted.st_gid):
            os.chown(file, wanted.st_uid, wanted.st_gid)
    except OSError:
        mode &= 0o700
    with suppress(OSError):  # Some file systems give every file one mode.
        file.chmod(mode)


def exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step. False, with nothing done, where the system cannot."""
    import ctypes

    library, names = ctypes.CDLL(None, use_errno=True), (os.fsencode(first), os.fsencode(second))
    if not hasattr(library, "renameat2"):
        return False
    if library.renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(code, os.strerror(code), second)
    return False
