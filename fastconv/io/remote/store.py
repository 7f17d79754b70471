"""The one interface under every remote source: list a folder, and read a range of a file as it was listed."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from fastconv import _native
from fastconv.errors import FastconvError, SystemFailure

T = TypeVar("T")
Chunks = Generator[bytes, None, None]

RETRY_DELAYS = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0)  # In seconds.
_LONGEST_WAIT = 600  # That a service may ask for. The hub counts requests in windows of five minutes.
HEAD_BYTES = 256 << 10  # Kept of a file's start. Finding a format and opening it read the same headers and configs.
CHUNK_BYTES = 256 << 10  # Of an answer, held at a time.
IN_FLIGHT = 64  # A request waits tens of milliseconds for its first byte, and one connection is slow.

log = logging.getLogger("fastconv")


class Status(NamedTuple):
    """A file or a folder. `version` changes whenever a file's content does."""

    is_folder: bool
    size: int = 0
    version: str = ""


class RequestFailed(Exception):
    """`status` is the HTTP status, or None if no whole answer came.

    `wait` is the seconds after which the request may succeed, where more is known than the status tells.
    It holds none of the service's own words, which may repeat a key or a signed URL.
    """

    def __init__(self, status: int | None, wait: float | None = None) -> None:
        self.status, self.wait = status, wait

    @property
    def may_pass(self) -> bool:
        if self.wait is not None:
            return self.wait <= _LONGEST_WAIT
        return self.status is None or self.status in (408, 429) or self.status >= 500


class Answer:
    """The bytes of a file up to `end`, to be taken a range at a time. Ranges that come in order share one request."""

    def __init__(self, request: Callable[[int, int], Chunks], end: int) -> None:
        self._request, self._end = request, end
        self._chunks: Chunks | None = None
        self._rest = memoryview(b"")  # Of the last chunk,
        self._position = 0  # and where in the file that begins.

    def read_into(self, offset: int, target: memoryview) -> None:
        """After a failure, the next call makes a new request."""
        if self._chunks is None or offset < self._position:
            self.close()
            self._chunks, self._position = self._request(offset, self._end), offset
        try:
            while self._position < offset:
                self._take(self._chunks, offset - self._position)
            while len(target):
                data = self._take(self._chunks, len(target))
                _native.copy_bytes(target[: len(data)], data)
                target = target[len(data) :]
            if self._position == self._end:
                next(self._chunks, None)  # Only an answer that is read to its end leaves its connection open.
        except BaseException:
            self.close()
            raise

    def _take(self, chunks: Chunks, most: int) -> memoryview:
        rest = self._rest or memoryview(next(chunks, b""))
        if not rest:
            raise RequestFailed(None)
        data, self._rest = rest[:most], rest[most:]
        self._position += len(data)
        return data

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        self._chunks, self._rest = None, memoryview(b"")


class Store(ABC):
    """A bucket or a repository. Keys are relative to it, and a folder is listed only once."""

    url: str
    credentials_advice: str
    endpoint_advice: str
    download = False  # Whether its files are read from a cache on this machine.

    def __init__(self) -> None:
        self.listings: dict[str, Mapping[str, Status]] = {}
        self._heads: dict[tuple[str, Status], bytes] = {}
        self._announced = 0.0  # The end of the last wait that the user was told of.

    @abstractmethod
    def _list(self, folder: str) -> Mapping[str, Status]:
        """Empty if there is no such folder."""

    @abstractmethod
    def chunks(self, key: str, entry: Status, start: int, end: int) -> Chunks:
        """One request's answer, as it arrives. Fails with status 412 unless the file still has the entry's version."""

    def _read(self, key: str, entry: Status, offset: int, target: memoryview) -> None:
        Answer(partial(self.chunks, key, entry), offset + len(target)).read_into(offset, target)

    def local_copy(self, key: str, fetch: bool) -> Path | None:
        """For a store with a cache on this machine. With `fetch`, the whole file is wanted."""
        return None

    def list(self, folder: str) -> Mapping[str, Status]:
        if folder not in self.listings:
            self.listings[folder] = self.retried(folder, partial(self._list, folder))
        return self.listings[folder]

    def read(self, key: str, entry: Status, offset: int, target: memoryview) -> None:
        head = self._heads.get((key, entry), b"")
        if offset == 0 and len(target) <= len(head):
            target[:] = head[: len(target)]
            return
        self.retried(key, partial(self._read, key, entry, offset, target))
        if offset == 0:
            self._heads[key, entry] = bytes(target[:HEAD_BYTES])

    def url_of(self, key: str) -> str:
        return f"{self.url}/{key}" if key else self.url

    def lasting_name(self, key: str) -> str:
        """What to store, so as to find the same files again."""
        return self.url_of(key)

    def retried(self, key: str, request: Callable[[], T]) -> T:
        delays = iter(RETRY_DELAYS)
        while True:
            try:
                return request()
            except RequestFailed as failure:
                delay = next(delays, None)
                if delay is None or not failure.may_pass:
                    raise self.explained(key, failure.status) from None
                wait = failure.wait or 0
            if wait > max(RETRY_DELAYS) and time.monotonic() > self._announced:
                self._announced = time.monotonic() + wait
                log.warning("%s: the service asks to wait for %d seconds.", self.url, wait)
            time.sleep(wait + delay)

    def explained(self, key: str, status: int | None) -> FastconvError:
        url = self.url_of(key)
        if status is None:
            return SystemFailure(f"{url}: the service is unreachable, or keeps hanging up. {self.endpoint_advice}")
        if status in (401, 403):
            return FastconvError(f"{url}: access is denied. {self.credentials_advice}")
        if status == 404:
            return FastconvError(f"{url}: it does not exist. Check the spelling.")
        if status in (412, 416):
            return FastconvError(f"{url}: it changed while it was being read. Run again once it is complete.")
        if RequestFailed(status).may_pass:
            return SystemFailure(f"{url}: the service keeps failing with status {status}. Try again later.")
        return FastconvError(f"{url}: the service refuses the request with status {status}. {self.endpoint_advice}")
