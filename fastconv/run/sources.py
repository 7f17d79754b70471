"""The files that one conversion reads: handing them to jobs, and making sure that they stay as they were."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from fastconv import _native
from fastconv.errors import FastconvError, SystemFailure
from fastconv.io.remote.path import RemotePath, local_file
from fastconv.io.view import File, Storage
from fastconv.io.zips import Deflated, damaged, inflate
from fastconv.run.remote_reads import RemoteReads

_BLOCK_BYTES = 8 << 20
_ALIGNMENT = 8


class Sources(ExitStack):
    def __init__(self, level: str, memory_limit: int | None = None) -> None:
        super().__init__()
        self.remote = RemoteReads(memory_limit)
        self.callback(self.remote.close)
        self._accelerated = level != "portable"
        self._checksums: dict[File, _native.Checksums] = {}
        self._files: set[File] = set()
        self._own: set[File] = set()  # The scratch file, which grows.
        self._inflated: dict[Deflated, tuple[File, int]] = {}
        self._scratch: BinaryIO | None = None

    def add_to(self, job: _native.Job, storage: File | Deflated, when_cold: _native.WhenCold) -> int:
        """Returns the job's new buffer."""
        file, _ = self.file_of(storage)
        local, checksums = local_file(file.absolute), self._checksums_of(file)
        if local is None:
            assert isinstance(file.path, RemotePath)
            return self.remote.add_to(job, file.path, file.size, checksums)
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

    def is_remote(self, storage: Storage) -> bool:
        """Whether each read of it costs a request."""
        return isinstance(storage, File) and local_file(storage.absolute) is None

    def _checksums_of(self, file: File) -> _native.Checksums | None:
        """Jobs share them, since each may read only a part of a record."""
        if file.checksums and file not in self._checksums:
            records = [(offset, stated.size, stated.crc) for offset, stated in file.checksums.items()]
            self._checksums[file] = _native.Checksums(records, accelerated=self._accelerated)
        return self._checksums.get(file)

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

    def overwrite(self, start: int, offset: int, data: memoryview) -> None:
        """Replaces a part of what `keep` has put at `start`."""
        assert self._scratch is not None
        while len(data):
            written = os.pwrite(self._scratch.fileno(), data, start + offset)
            offset, data = offset + written, data[written:]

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


def _complete(file: File, checksums: _native.Checksums) -> None:
    """Reads the little that is missing of some records, such as the padding of a vocabulary."""
    for start, size in checksums.small_gaps():
        with file.absolute.open("rb") as stream:
            stream.seek(start)
            for done in range(0, size, _BLOCK_BYTES):
                checksums.add(start + done, stream.read(min(_BLOCK_BYTES, size - done)))


def changed(path: object) -> FastconvError:
    return FastconvError(f"{path}: it changed while it was being read. Run again once it is complete.")
