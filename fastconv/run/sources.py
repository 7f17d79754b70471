"""The files that one conversion reads: handing them to jobs, and making sure that they stay as they were."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from fastconv import _native
from fastconv.errors import FastconvError, SystemFailure
from fastconv.io.remote.path import RemotePath, local_file
from fastconv.io.remote.store import IN_FLIGHT
from fastconv.io.view import File
from fastconv.io.zips import Deflated, damaged, inflate

_GAP_BYTES = 256 << 10  # More than any row, so that a rank's columns take one request.
_REQUEST_BYTES = 8 << 20
_SMALLEST_REQUEST = 512 << 10  # A quarter of the least memory that the engine gives a thread.
_RANGES_AT_ONCE = 16
_ALIGNMENT = 8


class Sources(ExitStack):
    def __init__(self, level: str, memory_limit: int | None = None) -> None:
        super().__init__()
        self._request_bytes = _request_bytes(memory_limit)
        self._accelerated = level != "portable"
        self._checksums: dict[File, _native.Checksums] = {}
        self._files: set[File] = set()
        self._own: set[File] = set()  # The scratch file, which grows.
        self._inflated: dict[Deflated, tuple[File, int]] = {}
        self._scratch: BinaryIO | None = None

    def keep_within(self, memory: int) -> None:
        """From now on, the answers of a remote source count towards the engine's memory."""
        self._request_bytes = _request_bytes(memory)

    def add_to(self, job: _native.Job, storage: File | Deflated, when_cold: _native.WhenCold) -> int:
        """Returns the job's new buffer."""
        file, _ = self.file_of(storage)
        local, checksums = local_file(file.absolute), self._checksums_of(file)
        if local is None:
            assert isinstance(file.path, RemotePath)
            read = partial(self._fetch, file.path)
            return job.add_remote(
                read, file.size, gap=_GAP_BYTES, request=self._request_bytes, in_flight=IN_FLIGHT, checksums=checksums
            )
        if local is not file.absolute:
            file = File.at(local, is_input=False)
        return job.add_source(
            os.fsencode(local),
            file.size,
            device=file.device,
            inode=file.inode,
            when_cold=when_cold,
            checksums=checksums,
        )

    def _checksums_of(self, file: File) -> _native.Checksums | None:
        """Jobs share them, since each may read only a part of a record."""
        if file.checksums and file not in self._checksums:
            records = [(offset, stated.size, stated.crc) for offset, stated in file.checksums.items()]
            self._checksums[file] = _native.Checksums(records, accelerated=self._accelerated)
        return self._checksums.get(file)

    @staticmethod
    def _fetch(path: RemotePath, ranges: list[tuple[int, memoryview]]) -> None:
        """Returns, or raises, only once no request writes to its view any more."""
        if len(ranges) == 1:
            path.read_into(*ranges[0])
            return
        from concurrent.futures import ThreadPoolExecutor  # Slow to import.

        with ThreadPoolExecutor(_RANGES_AT_ONCE) as pool:
            list(pool.map(lambda wanted: path.read_into(*wanted), ranges))

    def file_of(self, storage: File | Deflated) -> tuple[File, int]:
        """The file that holds a storage's plain bytes, and where in it they begin."""
        self._files.add(storage.stored_in())
        if isinstance(storage, File):
            return storage, 0
        if storage not in self._inflated:
            self._inflated[storage] = self._inflate(storage)
        return self._inflated[storage]

    def _inflate(self, record: Deflated) -> tuple[File, int]:
        with self._appending(f"inflate {record.file.path}") as output:
            start = output.tell()
            inflate(record, output)
        return self._scratch_as_it_is(), start

    def keep(self, data: bytes | bytearray, purpose: str) -> tuple[File, int]:
        """Puts bytes that jobs will read out of memory. Returns their file, and where in it they begin."""
        with self._appending(purpose) as output:
            output.write(bytes(-output.tell() % _ALIGNMENT))
            start = output.tell()
            output.write(data)
        return self._scratch_as_it_is(), start

    @contextmanager
    def _appending(self, purpose: str) -> Iterator[BinaryIO]:
        """Everything shares one file, which has no name, so that not even a kill leaves it behind."""
        import tempfile  # Slow to import, and rarely needed.

        self._scratch = self._scratch or self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        try:
            with open(self._scratch.fileno(), "ab", closefd=False) as output:
                yield output
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise SystemFailure(
                f"{tempfile.gettempdir()}: there is no room to {purpose}. Set TMPDIR to a larger disk."
            ) from None

    def _scratch_as_it_is(self) -> File:
        assert self._scratch is not None
        file = File.at(Path(f"/dev/fd/{self._scratch.fileno()}"), is_input=False)
        self._own.add(file)
        return file

    def check_unchanged(self) -> None:
        """Since they were opened; and since they were saved, as far as their checksums tell."""
        for file in self._files - self._own:
            if File.at(file.absolute).version != file.version:
                raise changed(file.path)
        for file, checksums in self._checksums.items():
            _complete(file, checksums)
            if failures := checksums.failures():
                raise damaged(file, file.checksums[failures[0]].name)


def _request_bytes(memory_limit: int | None) -> int:
    """A client holds each answer until it is whole. Under a limit, the engine's windows leave room for that."""
    if memory_limit is None:
        return _REQUEST_BYTES
    return min(max(memory_limit // IN_FLIGHT // 4, _SMALLEST_REQUEST), _REQUEST_BYTES)


def _complete(file: File, checksums: _native.Checksums) -> None:
    """Reads the little that is missing of some records, such as the padding of a vocabulary."""
    for start, size in checksums.small_gaps():
        with file.absolute.open("rb") as stream:
            stream.seek(start)
            for done in range(0, size, _REQUEST_BYTES):
                checksums.add(start + done, stream.read(min(_REQUEST_BYTES, size - done)))


def changed(path: object) -> FastconvError:
    return FastconvError(f"{path}: it changed while it was being read. Run again once it is complete.")
