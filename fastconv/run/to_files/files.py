"""Fills a plan's files, a wave at a time, so that an interrupted run has some that are finished."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from fastconv.descriptors import Place
from fastconv.io.location import Location
from fastconv.io.remote.path import RemotePath, local_file
from fastconv.planning.inputs import input_files
from fastconv.planning.plan import Document, OutputFile, TensorFile
from fastconv.run.jobs import Job, Progress, Runner
from fastconv.run.to_files.local.disk import flush

# A wave holds a sixteenth of the work, within these bounds: starting one costs a little, and losing one a lot.
_WAVES, _SMALLEST_WAVE, _LARGE_WAVE = 16, 8 << 20, 1 << 30
_REMOTE_RANKS = 16
_POLL_SECONDS = 0.05
_COPY_BYTES = 8 << 20


def in_waves(files: Sequence[TensorFile], threads: int) -> list[list[TensorFile]]:
    """Threads on one file queue behind each other, so a wave has a file for each, and none that dwarfs the rest."""
    least = min(max(sum(file.size for file in files) // _WAVES, _SMALLEST_WAVE), _LARGE_WAVE)
    waves: list[list[TensorFile]] = [[]]
    size = largest = 0
    for file in files:
        waves[-1].append(file)
        size, largest = size + file.size, max(largest, file.size)
        if len(waves[-1]) >= threads and size >= max(least, 0.75 * threads * largest):
            waves.append([])
            size = largest = 0
    if len(waves) > 1 and len(waves[-1]) < threads:
        waves[-2:] = [waves[-2] + waves[-1]]
    return waves


def write_files(
    files: Sequence[OutputFile],
    folder: Path,
    runner: Runner,
    progress: Progress,
    on_disk: Callable[[list[str]], None] | None,
) -> None:
    """`on_disk` is told of each wave once it is flushed. Without it nothing is flushed, and one wave holds all."""
    tensor_files = [file for file in files if isinstance(file, TensorFile)]
    documents = [file for file in files if isinstance(file, Document)]
    done, flushing = 0, None

    def advance(written: int) -> None:
        if flushing:
            flushing.check()
        progress(done + written)

    for wave in in_waves(tensor_files, _threads(tensor_files, runner)) if on_disk else [tensor_files]:
        _write_tensors(wave, folder, runner, on_disk is not None, advance)
        done += sum(file.size for file in wave)
        if flushing:
            flushing.wait(advance)
        if on_disk:
            flushing = _Flushing(folder, [file.name for file in wave], on_disk)
        advance(0)
    for file in documents:
        with _naming(folder / file.name):
            if isinstance(file.content, bytes):
                (folder / file.name).write_bytes(file.content)
            else:
                _copy(file.content, folder / file.name)
        if on_disk:
            flush(folder / file.name)
    if flushing:
        flushing.wait(advance)


def _threads(files: Sequence[TensorFile], runner: Runner) -> int:
    """A remote source gets more. Its ranks then fall into one wave, and fetch the rows that they share once."""
    sources = input_files(output for file in files[:1] for output in file.outputs[:1])
    is_remote = any(isinstance(source, RemotePath) for source in sources)
    return max(runner.machine.threads, _REMOTE_RANKS if is_remote else 1)


def _copy(source: Location, target: Path) -> None:
    with (local_file(source) or source).open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, _COPY_BYTES)


class _Flushing(threading.Thread):
    """Waits for the disk while the next wave is written, and while the calling thread answers signals."""

    def __init__(self, folder: Path, names: list[str], on_disk: Callable[[list[str]], None]) -> None:
        super().__init__(daemon=True)
        self._folder, self._names, self._on_disk = folder, names, on_disk
        self._failure: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            for name in self._names:
                flush(self._folder / name)
            with _naming(self._folder):
                self._on_disk(self._names)
        except Exception as error:
            self._failure = error

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def wait(self, advance: Progress) -> None:
        self.join(_POLL_SECONDS)
        while self.is_alive():
            advance(0)
            self.join(_POLL_SECONDS)
        self.check()


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A failed write does not say which file it was for."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise


def _write_tensors(files: Sequence[TensorFile], folder: Path, runner: Runner, sync: bool, progress: Progress) -> None:
    job = Job(runner)
    for file in files:
        with _naming(folder / file.name), (folder / file.name).open("wb") as stream:
            stream.truncate(file.size)
        buffer = job.native.add_file(os.fsencode(folder / file.name), file.size)
        for output, offset in zip(file.outputs, file.frame.offsets, strict=True):
            job.add(output, Place(buffer, offset))
    checksums = iter(job.write(any(file.frame.needs_checksums for file in files), sync, progress))
    for file in files:
        with _naming(folder / file.name), (folder / file.name).open("r+b") as stream:
            for offset, data in file.frame.records(list(islice(checksums, len(file.outputs)))):
                stream.seek(offset)
                stream.write(data)
