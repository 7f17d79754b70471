"""How jobs read remote files: the size and number of their requests, and those that fill several windows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fastconv import _native
from fastconv.io.remote.path import RemotePath
from fastconv.io.remote.store import IN_FLIGHT, Answer

_GAP_BYTES = 256 << 10  # More than any row, so that a rank's columns take one request.
_REQUEST_BYTES = 16 << 20  # Each costs a wait, the server's time and a fee, however small it is.
_SMALLEST_WINDOW = 512 << 10  # A quarter of the least memory that the engine gives a thread.
_RANGES_AT_ONCE = 16
_FEW_IN_FLIGHT = 16  # They bring in more than the uploads of a conversion take out.


class RemoteReads:
    def __init__(self, memory_limit: int | None) -> None:
        self._window = _REQUEST_BYTES if memory_limit is None else _window_within(memory_limit)
        self._in_flight, self._longest = IN_FLIGHT, _REQUEST_BYTES
        self._answers: dict[tuple[RemotePath, int], Answer] = {}  # Those that are under way, by where they end.

    def keep_close(self, memory: int, threads: int) -> None:
        """For a target that holds whatever lies between the threads' places: keeps that within half of `memory`."""
        self._window, self._in_flight = _window_within(memory), _FEW_IN_FLIGHT
        self._longest = min(memory // 2 // max(_FEW_IN_FLIGHT, threads), _REQUEST_BYTES)

    def add_to(self, job: _native.Job, path: RemotePath, size: int, checksums: _native.Checksums | None) -> int:
        return job.add_remote(
            partial(self._fetch, path),
            size,
            gap=_GAP_BYTES,
            request=self._window,
            in_flight=self._in_flight,
            longest=self._longest,
            checksums=checksums,
        )

    def _fetch(self, path: RemotePath, ranges: Sequence[tuple[int, memoryview, int | None]]) -> None:
        """Returns, or raises, only once no request writes to its view any more."""
        if len(ranges) == 1:
            self._read(path, *ranges[0])
            return
        from concurrent.futures import ThreadPoolExecutor  # Slow to import.

        with ThreadPoolExecutor(_RANGES_AT_ONCE) as pool:
            list(pool.map(lambda wanted: self._read(path, *wanted), ranges))

    def _read(self, path: RemotePath, offset: int, target: memoryview, request_end: int | None) -> None:
        if request_end is None:
            path.read_into(offset, target)
            return
        # It is taken out meanwhile, since another thread may want the same bytes.
        answer = self._answers.pop((path, request_end), None) or path.answer_until(request_end)
        path.read_on(answer, offset, target)
        if offset + len(target) < request_end:
            self._answers[path, request_end] = answer

    def close(self) -> None:
        """Hangs up on the answers that a failed job has left."""
        while self._answers:
            self._answers.popitem()[1].close()


def _window_within(memory: int) -> int:
    """The client holds about as much as a window, so the engine's windows leave room for that."""
    return min(max(memory // IN_FLIGHT // 4, _SMALLEST_WINDOW), _REQUEST_BYTES)
