"""Where a stored tensor's elements lie, and where a written one's will."""

from __future__ import annotations

import stat
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.allowance import Limit
from fastconv.io.dtypes import DType
from fastconv.io.location import Location
from fastconv.io.watch import note_opened
from fastconv.limits import MAX_AXES

Shape = tuple[int, ...]

_CUT_SHORT = "The file was cut short; copy or download it again."


class Storage:
    """Bytes that a copy can read."""

    is_computed = False  # Whether it is a `Computed` matrix, whose offsets stand for rows and columns.
    scheme: str | None = None  # That of the codes which it is dequantized from.

    @property
    def is_on_gpu(self) -> bool:
        return False

    @property
    def scratch_size(self) -> int:
        """The bytes of temporary disk that it takes while jobs read it."""
        return 0

    def read(self, offset: int, size: int) -> bytes:
        """A few bytes that planning needs, without a job."""
        raise FastconvError("these quantized weights can be read only from files or from the CPU's memory.")

    def stored_in(self) -> File | None:
        return None

    def inputs(self) -> Sequence[Any]:
        """The outputs that it is worked out from."""
        return ()

    def identity(self) -> tuple[object, ...]:
        """All that decides its bytes: plain values, and its inputs."""
        raise NotImplementedError


class Checksum(NamedTuple):
    """The CRC32 that a file states for one of its records."""

    name: str
    size: int
    crc: int


@dataclass(frozen=True, eq=False)
class File(Storage):
    """A file as it was when its header was read.

    absolute: The path for reading it later, when the working folder may be another.
    changed: Unlike `modified`, this time cannot be set back.
    checksums: Those that its headers have shown so far, by the offset of their record.
    spent: What reading it has cost so far.
    """

    path: Location
    absolute: Location
    size: int
    modified: int
    changed: int
    device: int
    inode: int
    checksums: dict[int, Checksum] = field(default_factory=dict, repr=False)
    spent: Counter[Limit] = field(default_factory=Counter, repr=False)

    def spend(self, limit: Limit, amount: int) -> None:
        self.spent[limit] += amount
        if self.spent[limit] > limit.always + limit.per_byte * self.size:
            raise FastconvError(f"{self.path}: {limit.fault}")

    def damaged(self, fault: str) -> FastconvError:
        return FastconvError(f"{self.path}: {fault}. The file is damaged.")

    def header_too_long(self, size: int) -> FastconvError:
        return FastconvError(f"{self.path}: the header needs {size:,} of {self.size:,} bytes. {_CUT_SHORT}")

    def wrong_size(self, described: int) -> FastconvError:
        advice = _CUT_SHORT if self.size < described else "The file is damaged."
        return FastconvError(
            f"{self.path}: the header describes {described:,} bytes, but there are {self.size:,}. {advice}"
        )

    @property
    def version(self) -> object:
        """Differs once the path names another file, or this one has been written to."""
        return self.size, self.modified, self.changed, self.device, self.inode

    def read(self, offset: int, size: int) -> bytes:
        with self.absolute.open("rb") as stream:
            stream.seek(offset)
            return stream.read(size)

    def first_bytes(self) -> bytes:
        """Enough to tell what kind of file it is."""
        start = self.read(0, 200)
        refuse_lfs_pointer(start, self.path)
        return start

    def stored_in(self) -> File:
        return self

    def identity(self) -> tuple[object, ...]:
        """Every node of a cluster gives the same. The change time reveals an edit whose other time was set back."""
        return str(self.path.resolve()), self.size, self.modified, self.path.stat().st_ctime_ns

    @classmethod
    def at(cls, path: Location, is_input: bool = True) -> File:
        """Every reader of an input begins here, which is how `--if-needed` learns what to watch."""
        try:
            status = path.stat()
        except FileNotFoundError:
            fault = "is a link to a file that is missing" if path.is_symlink() else "is missing"
            raise FastconvError(f"{path}: this file {fault}. Copy or download it again.") from None
        if not stat.S_ISREG(status.st_mode):
            raise FastconvError(f"{path}: expected a file, but this is a folder or a device.")
        if is_input:
            note_opened(path, status)
        absolute = path.absolute() if isinstance(path, Path) else path
        return cls(path, absolute, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_dev, status.st_ino)


def refuse_lfs_pointer(start: bytes, subject: object) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise FastconvError(f"{subject}: this is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def read_whole(path: Location, limit: int, kind: str) -> bytes:
    """The contents of a small file. `kind` is what it should be, such as "a JSON file"."""
    if File.at(path).size > limit:
        raise FastconvError(f"{path}: larger than the limit of {limit:,} bytes for {kind}.")
    data = path.read_bytes()
    refuse_lfs_pointer(data, path)
    return data


@dataclass(frozen=True, eq=False)
class Memory(Storage):
    """Host or GPU memory, which stays valid for as long as `owner` lives."""

    address: int
    size: int
    gpu: int | None
    owner: object

    @property
    def is_on_gpu(self) -> bool:
        return self.gpu is not None

    def read(self, offset: int, size: int) -> bytes:
        import ctypes  # Slow to import, and rarely needed.

        if self.is_on_gpu or offset + size > self.size:
            return super().read(offset, size)
        return ctypes.string_at(self.address + offset, size)


class Computed(Storage):
    """A matrix that is stored nowhere. Any box of it is worked out when it is read."""

    PITCH = 1 << 32  # Bytes between rows, so that an offset tells its row from its column.
    is_computed = True
    dtype: DType
    shape: Shape

    def in_dtype(self, dtype: DType) -> Computed:
        """The same matrix, rounded to that dtype and to no other."""
        raise NotImplementedError


class Constant(bytes, Storage):
    """Values that planning itself supplies."""

    def read(self, offset: int, size: int) -> bytes:
        return self[offset : offset + size]

    def identity(self) -> tuple[object, ...]:
        return (bytes(self),)


class View(NamedTuple):
    storage: Storage
    offset: int  # In bytes, like the strides.
    dtype: DType
    shape: Shape
    strides: Shape

    @property
    def size(self) -> int:
        return prod(self.shape) * self.dtype.size

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        return self.dtype.size + sum((count - 1) * step for count, step in zip(self.shape, self.strides, strict=True))

    def narrow(self, axis: int, start: int, count: int) -> View:
        shape = with_axis(self.shape, axis, count)
        return self._replace(offset=self.offset + start * self.strides[axis], shape=shape)


def with_axis(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def dense_strides(shape: Sequence[int], itemsize: int = 1) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))


_shared_strides = lru_cache(maxsize=1024)(dense_strides)  # Most tensors of a model have the shape of another.


def dense_view(storage: Storage, offset: int, dtype: DType, shape: Shape) -> View:
    return View(storage, offset, dtype, shape, _shared_strides(shape, dtype.size))


def is_shape(value: object) -> bool:
    if not isinstance(value, (list, tuple)) or len(value) > MAX_AXES:
        return False
    for size in value:  # noqa: SIM110 - A generator takes twice as long, and this runs several times for each tensor.
        if type(size) is not int or not 0 <= size < 2**62:
            return False
    return True


class Frame(NamedTuple):
    """A file laid out around tensors that are filled in later, in any order."""

    size: int
    offsets: Sequence[int]  # Of each tensor's first byte.
    # Everything else in the file, as (offset, bytes), given each tensor's CRC32.
    records: Callable[[Sequence[int]], Iterable[tuple[int, bytes]]]
    needs_checksums: bool
