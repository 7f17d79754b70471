"""A source's file or folder, wherever it lies. Formats use only this, so each reads local and remote folders alike."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import copy_context
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, Protocol, TypeVar

T = TypeVar("T")
L = TypeVar("L", bound="Location")

_PARALLEL_FILES = 8


class Location(Protocol):
    """The part of `pathlib.Path` that `RemotePath` has too."""

    @property
    def name(self) -> str: ...
    @property
    def stem(self) -> str: ...
    @property
    def suffix(self) -> str: ...
    @property
    def parts(self) -> tuple[str, ...]: ...
    @property
    def parent(self) -> Location: ...
    @property
    def parents(self) -> Sequence[Location]: ...
    def __truediv__(self, name: str, /) -> Location: ...
    def __hash__(self) -> int: ...
    def __lt__(self, other: Any, /) -> bool: ...
    def with_name(self, name: str) -> Location: ...
    def resolve(self) -> Location: ...
    def exists(self) -> bool: ...
    def is_dir(self) -> bool: ...
    def is_file(self) -> bool: ...
    def is_symlink(self) -> bool: ...
    def iterdir(self) -> Iterator[Location]: ...
    def glob(self, pattern: str) -> Iterator[Location]: ...
    def rglob(self, pattern: str) -> Iterator[Location]: ...
    def stat(self) -> os.stat_result: ...
    def open(self, mode: Literal["rb"], buffering: int = -1) -> BinaryIO: ...
    def read_bytes(self) -> bytes: ...


def name_within(path: Location, folder: Location) -> str:
    return PurePosixPath(*path.parts[len(folder.parts) :]).as_posix()


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def is_listed(path: Location) -> bool:
    """Unlike `exists`, also true of a link that leads nowhere."""
    return os.path.lexists(path) if isinstance(path, Path) else path.exists()


def for_each(function: Callable[[Location], T], paths: Sequence[Location]) -> list[T]:
    """Remote files are taken several at a time, since the time goes to waiting."""
    if all(isinstance(path, Path) for path in paths):
        return list(map(function, paths))
    from concurrent.futures import ThreadPoolExecutor

    pool, context = ThreadPoolExecutor(_PARALLEL_FILES), copy_context()  # It says who is watching what is opened.
    try:
        return list(pool.map(lambda path: context.copy().run(function, path), paths))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
