"""Gathers a file's bytes, which come in any order, into parts, and uploads each as soon as it is whole."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from fastconv import _native
from fastconv.io.remote.store import IN_FLIGHT
from fastconv.io.remote.writing import Writer

PART_BYTES = 8 << 20  # S3 takes no less than 5 MiB,
_MOST_PARTS = 10_000  # and no more parts than this.
_POLL_SECONDS = 0.05

Piece = tuple[int, bytes | memoryview]  # An offset, and the bytes there.


def part_size(file_size: int) -> int:
    return max(PART_BYTES, -(-file_size // _MOST_PARTS))


class Requests:
    """Runs requests in the background, and keeps the buffers of parts for the next ones."""

    def __init__(self, memory: int) -> None:
        """`memory` is for the parts that are on their way."""
        self._most = min(max(memory // PART_BYTES, 2), IN_FLIGHT)
        self._pool = ThreadPoolExecutor(self._most)
        self._changed = threading.Condition()
        self._running = 0
        self._failure: BaseException | None = None
        self._spare: list[bytearray] = []

    def start(self, request: Callable[[], None]) -> None:
        with self._changed:
            self._running += 1
        self._pool.submit(self._run, request)

    def _run(self, request: Callable[[], None]) -> None:
        try:
            if self._failure is None:
                request()
        except BaseException as error:
            self._failure = self._failure or error
        with self._changed:
            self._running -= 1
            self._changed.notify_all()

    def wait_for_room(self) -> None:
        """Holds back whoever makes bytes faster than they leave."""
        self._wait_below(self._most)

    def wait(self) -> None:
        self._wait_below(1)

    def _wait_below(self, count: int) -> None:
        with self._changed:
            while self._running >= count and self._failure is None:
                self._changed.wait(_POLL_SECONDS)
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Returns once no request is under way."""
        self._pool.shutdown(cancel_futures=True)

    def buffer(self, size: int) -> bytearray:
        with self._changed:
            if self._spare and len(self._spare[-1]) == size:
                return self._spare.pop()
        return bytearray(size)

    def take_back(self, buffer: bytearray) -> None:
        if len(buffer) == PART_BYTES:
            with self._changed:
                self._spare.append(buffer)


@dataclass
class _Part:
    data: bytearray
    missing: int


class Upload:
    """One object, which nobody sees before `complete`. `known` are all the bytes that `write` will not be given."""

    def __init__(self, writer: Writer, requests: Requests, key: str, size: int, known: Iterable[Piece]) -> None:
        self._writer, self._requests, self.key, self._size = writer, requests, key, size
        self._part_size = part_size(size)
        self._known: dict[int, list[tuple[int, memoryview]]] = defaultdict(list)
        for offset, data in known:
            for index, start, piece in self._cut(offset, memoryview(data)):
                self._known[index].append((start, piece))
        self._lock = threading.Lock()
        self._open: dict[int, _Part] = {}
        self._unopened = set(range(-(-size // self._part_size)))
        self._tags: dict[int, str] = {}
        self._id: str | None = None

    def begin(self, metadata: Mapping[str, str]) -> None:
        self._id = self._writer.begin(self.key, metadata)

    def write(self, offset: int, data: memoryview) -> None:
        """From any thread, and each byte once."""
        for index, start, piece in self._cut(offset, data):
            self._requests.wait_for_room()
            part = self._part(index)
            _native.copy_bytes(memoryview(part.data)[start : start + len(piece)], piece)
            self._count(index, len(piece))

    def flush(self) -> None:
        """After the last `write`: sends the parts that were known from the start."""
        for index in sorted(self._unopened):
            self._requests.wait_for_room()
            self._part(index)
            self._count(index, 0)
        assert not self._open, f"{self.key} has bytes that were never made"

    def complete(self, only_if_new: bool) -> None:
        assert self._id is not None
        self._writer.complete(self.key, self._id, self._tags, only_if_new)
        self._id = None

    def abort(self) -> None:
        if self._id is not None:
            self._writer.abort(self.key, self._id)

    def _cut(self, offset: int, data: memoryview) -> Iterator[tuple[int, int, memoryview]]:
        """For each part that the bytes touch: its index, their offset in it, and those that it holds."""
        while len(data):
            index, start = divmod(offset, self._part_size)
            length = min(self._part_size - start, len(data))
            yield index, start, data[:length]
            offset, data = offset + length, data[length:]

    def _part(self, index: int) -> _Part:
        with self._lock:
            if index not in self._open:
                self._unopened.remove(index)
                size = min(self._part_size, self._size - index * self._part_size)
                part = self._open[index] = _Part(self._requests.buffer(size), size)
                for start, piece in self._known.pop(index, []):
                    part.data[start : start + len(piece)] = piece
                    part.missing -= len(piece)
            return self._open[index]

    def _count(self, index: int, written: int) -> None:
        with self._lock:
            self._open[index].missing -= written
            if self._open[index].missing == 0:
                self._requests.start(partial(self._send, index, self._open.pop(index).data))

    def _send(self, index: int, data: bytearray) -> None:
        assert self._id is not None
        self._tags[index] = self._writer.put_part(self.key, self._id, index, data)
        self._requests.take_back(data)
