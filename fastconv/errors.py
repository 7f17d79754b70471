"""The exceptions that fastconv raises."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


class FastconvError(Exception):
    """Bad usage or bad input. The message says where, what was found and what to try."""

    exit_status = 2


class SystemFailure(FastconvError):
    """The request was sound, but the machine failed: a full disk, an I/O error, a CUDA error."""

    exit_status = 3


class NotAccepted(FastconvError):
    """The result would be another model. `accept` has the names that allow it."""

    accept: Sequence[str] = ()


class Mismatch(FastconvError):
    """A comparison found a difference."""

    exit_status = 1


class TargetMismatch(FastconvError):
    """The target's names or shapes do not fit the model. Raised before anything is written; not public."""


class Misfit(FastconvError):
    """A source's config or tensors are not those that its family's table describes. Not public."""

    @property
    def finding(self) -> str:
        """The message without its advice."""
        return str(self).splitlines()[0].removesuffix(".")


_CAUSED_BY_USER = {
    errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG,
    errno.EROFS, errno.EEXIST, errno.ENOTEMPTY,
}  # fmt: skip


def no_thread(cause: object) -> SystemFailure:
    return SystemFailure(f"no further thread could be started ({cause}). Try fewer --threads, or raise the ulimit.")


def as_callers_own(progress: Callable[[int, int], None] | None) -> Callable[[int, int], None] | None:
    """Marks what the caller's function raises, so that it comes out unchanged."""
    if progress is None:
        return None

    def marking(done: int, total: int) -> None:
        try:
            progress(done, total)
        except (OSError, MemoryError) as error:
            vars(error)["is_callers_own"] = True
            raise

    return marking


@contextmanager
def translated_os_errors(spare_callers: bool = True) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if error.args != ("can't start new thread",):  # Python has no class for it.
            raise
        raise no_thread(error) from error
    except (OSError, MemoryError) as error:
        if spare_callers and hasattr(error, "is_callers_own"):
            raise
        if isinstance(error, MemoryError):
            raise SystemFailure("out of memory. Try a smaller --max-memory or fewer --threads.") from error
        kind = FastconvError if error.errno in _CAUSED_BY_USER else SystemFailure
        subject = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | os.PathLike) else ""
        raise kind(f"{subject}{error.strerror or error}") from error


@contextmanager
def naming(origin: object) -> Iterator[None]:
    """Begins the message of any refusal within the block with the file that it is about."""
    try:
        yield
    except FastconvError as error:
        raise FastconvError(f"{origin}: {error}") from None


@contextmanager
def malformed_as(fault: str, advice: str) -> Iterator[None]:
    """For a block that takes a file's data apart without checking its structure at each step."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise FastconvError(f"{fault} ({error!r}).\n  {advice}") from None


def listed(names: list[str], most: int = 4) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
