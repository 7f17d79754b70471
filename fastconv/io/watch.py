"""Tells which files some work opens, so that nobody has to keep a list of a conversion's inputs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fastconv.io.location import Location

OpenedFiles = dict[Location, os.stat_result]  # Each as it was when it was first opened.

_watched: ContextVar[OpenedFiles | None] = ContextVar("watched", default=None)


@contextmanager
def watching(earlier: OpenedFiles | None = None) -> Iterator[OpenedFiles]:
    """Collects what the block opens through `File.at`, in addition to `earlier`."""
    opened = dict(earlier or {})
    token = _watched.set(opened)
    try:
        yield opened
    finally:
        _watched.reset(token)


def note_opened(path: Location, status: os.stat_result) -> None:
    if (opened := _watched.get()) is not None:
        opened.setdefault(path, status)
