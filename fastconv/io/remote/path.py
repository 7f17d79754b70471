"""A `Location` in a store."""

from __future__ import annotations

import errno
import io
import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal

from fastconv.errors import FastconvError
from fastconv.io.location import Location, for_each
from fastconv.io.remote.store import HEAD_BYTES, Answer, Status, Store

_ROOT = PurePosixPath()
_FOLDER = Status(is_folder=True)
_BUFFER_BYTES = 32 << 10  # Enough for a small file or a header in one request.


@dataclass(frozen=True)
class RemotePath:
    store: Store
    key: PurePosixPath = _ROOT

    def __str__(self) -> str:
        return self.store.url_of(self._text)

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(self.store, self.key / name)

    def __lt__(self, other: Location) -> bool:
        return str(self) < str(other)

    @property
    def _text(self) -> str:
        return "/".join(self.key.parts)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parts(self) -> tuple[str, ...]:
        return self.key.parts

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self.store, self.key.parent)

    @property
    def parents(self) -> list[RemotePath]:
        return [RemotePath(self.store, key) for key in self.key.parents]

    def with_name(self, name: str) -> RemotePath:
        return self.parent / name

    def resolve(self) -> RemotePath:
        return self

    def entry(self) -> Status | None:
        if not self.key.parts:
            return _FOLDER
        # Looking inside first spares listing the folder above, which may be vast or forbidden.
        if self.parent._text not in self.store.listings and self.store.list(self._text):
            return _FOLDER
        return self.store.list(self.parent._text).get(self.name)

    def exists(self) -> bool:
        return self.entry() is not None

    def is_dir(self) -> bool:
        return self.entry() == _FOLDER

    def is_file(self) -> bool:
        return self.entry() not in (None, _FOLDER)

    def is_symlink(self) -> bool:
        return False

    def iterdir(self) -> Iterator[RemotePath]:
        return (self / name for name in self.store.list(self._text))

    def glob(self, pattern: str) -> Iterator[RemotePath]:
        first, _, rest = pattern.partition("/")
        for path in self.iterdir() if self.is_dir() else ():
            if fnmatchcase(path.name, first):
                yield from path.glob(rest) if rest else [path]

    def rglob(self, pattern: str) -> Iterator[RemotePath]:
        yield from self.glob(pattern)
        for path in self.glob("*"):
            yield from path.rglob(pattern)

    def _existing(self) -> Status:
        entry = self.entry()
        if entry is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return entry

    def stat(self) -> os.stat_result:
        """The version stands in for the times, which only tell whether a file has changed."""
        entry = self._existing()
        mode = stat.S_IFDIR if entry.is_folder else stat.S_IFREG
        stamp = zlib.crc32(entry.version.encode())
        return os.stat_result((mode, 0, 0, 1, 0, 0, entry.size, 0, 0, 0), {"st_mtime_ns": stamp, "st_ctime_ns": stamp})

    def local_copy(self, fetch: bool = True) -> Path | None:
        """Downloads the file, if its store works that way."""
        return self.store.local_copy(self._text, fetch)

    def read_into(self, offset: int, target: memoryview) -> None:
        """One request."""
        self.store.read(self._text, self._existing(), offset, target)

    def read_on(self, answer: Answer, offset: int, target: memoryview) -> None:
        self.store.retried(self._text, partial(answer.read_into, offset, target))

    def answer_until(self, end: int) -> Answer:
        """For `read_on`, which asks for it."""
        return Answer(partial(self.store.chunks, self._text, self._existing()), end)

    def open(self, mode: Literal["rb"], buffering: int = -1) -> BinaryIO:
        size = self._existing().size
        if (local := self.local_copy(fetch=False)) is not None:
            return local.open(mode, buffering)
        return io.BufferedReader(_Ranges(self, size), buffering if buffering > 1 else _BUFFER_BYTES)

    def read_bytes(self) -> bytes:
        size = self._existing().size
        self.local_copy()
        with self.open("rb") as stream:
            return stream.read(size)


def local_file(path: Location) -> Path | None:
    """The file itself, or its download if it is a model id's."""
    if isinstance(path, RemotePath):
        return path.local_copy()
    assert isinstance(path, Path)
    return path


def expect(folder: Location, names: Iterable[str]) -> None:
    """Asks for the starts of some remote files side by side, so that reading them in turn waits only once."""

    def fetch_start(path: Location) -> None:
        with suppress(FastconvError), path.open("rb") as stream:  # It is no fault until the file is needed.
            stream.read(HEAD_BYTES)

    if isinstance(folder, RemotePath) and not folder.store.download:
        listed = {path.name for path in folder.iterdir() if path.is_file()}
        for_each(fetch_start, [folder / name for name in names if name in listed])


class _Ranges(io.RawIOBase):
    """A file of which each read is one request."""

    def __init__(self, path: RemotePath, size: int) -> None:
        self._path, self._size, self._position = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        if len(target):
            self._path.read_into(self._position, target)
        self._position += len(target)
        return len(target)
