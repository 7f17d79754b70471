"""One round's bytes on one rank: from the files, through the other ranks, to where a job reads them."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from itertools import accumulate

import numpy as np

from fastconv.io.remote.path import RemotePath, local_file
from fastconv.io.view import File, Memory
from fastconv.run.exchange.needs import Need, joined
from fastconv.run.exchange.schedule import REQUEST_BYTES, SMALL_GAP, Round
from fastconv.run.link import Bytes, Link
from fastconv.run.sources import changed

_ALIGNMENT = 16


def read_into(file: File, offset: int, target: memoryview) -> None:
    local = local_file(file.absolute)
    if local is None:
        assert isinstance(file.path, RemotePath)
        file.path.read_into(offset, target)
        return
    with local.open("rb", buffering=0) as stream:
        while len(target):
            count = os.preadv(stream.fileno(), [target], offset)
            if count == 0:
                raise changed(file.path)
            offset, target = offset + count, target[count:]


def _starts(needs: Sequence[Need]) -> list[int]:
    """Where each lies if they are side by side, and then where the last ends."""
    return [0, *accumulate(-(-need.size // _ALIGNMENT) * _ALIGNMENT for need in needs)]


class TransitBuffer:
    """Some needs side by side in one buffer, without the gaps between their rows."""

    def __init__(self, needs: Sequence[Need]) -> None:
        *starts, size = _starts(needs)
        self.data = np.empty(size, np.uint8)
        self.memory = Memory(self.data.ctypes.data, size, None, self.data)
        self.starts = dict(zip(needs, starts, strict=True))
        self._runs: list[Need] = []  # Sorted, and none lies within another.
        for run in sorted(need for need in needs if need.rows == 1):
            if not self._runs or (run.file, run.end) > (self._runs[-1].file, self._runs[-1].end):
                self._runs.append(run)

    def find(self, file: int, offset: int, length: int) -> Bytes | None:
        """These bytes of a file, if they lie here in one piece."""
        after = bisect_right(self._runs, (file, offset + 1))
        run = self._runs[after - 1] if after else None
        if run is None or run.file != file or offset + length > run.end:
            return None
        start = self.starts[run] + offset - run.offset
        return self.data[start : start + length]


class Transit:
    """Starts to fetch this rank's portion at once. `wake` is called, on another thread, when a request ends."""

    def __init__(
        self, chosen: Round, link: Link, files: Mapping[int, File], pool: Executor, wake: Callable[[], None]
    ) -> None:
        self.tasks = [ask.number for ask in chosen.asks if ask.rank == link.rank]
        self._link = link
        parcels = [chosen.parcels(rank) for rank in range(link.size)]
        self._incoming = parcels[link.rank]
        self._outgoing = [theirs.get(link.rank, []) for theirs in parcels]
        spans = joined((need for needs in self._outgoing for need in needs), SMALL_GAP)
        self._fetched = TransitBuffer(spans)
        self._requests: list[Future[None]] = []
        for span in spans:
            for start in range(span.offset, span.end, REQUEST_BYTES):
                target = self._fetched.find(span.file, start, min(REQUEST_BYTES, span.end - start))
                assert target is not None
                self._requests.append(pool.submit(read_into, files[span.file], start, target.data))
                self._requests[-1].add_done_callback(lambda request: wake())

    def is_fetched(self) -> bool:
        """Raises what a request has raised."""
        for request in self._requests:
            if request.done() and (error := request.exception()):
                raise error
        self._requests = [request for request in self._requests if not request.done() or request.exception()]
        return not self._requests

    def allocate(self) -> None:
        """Beforehand, since a failure among the transfers would leave other ranks waiting."""
        self._received = TransitBuffer([need for needs in self._incoming.values() for need in needs])
        sent = [needs for rank, needs in enumerate(self._outgoing) if rank != self._link.rank]
        self._parcel = np.empty(max(_starts(needs)[-1] for needs in sent), np.uint8)

    def pass_on(self) -> TransitBuffer:
        """Each step sends to one rank and receives from another, so one buffer serves for every parcel."""
        rank, size = self._link.rank, self._link.size
        self._pack(self._outgoing[rank], self._room_for(rank))
        for distance in range(1, size):
            receiver, sender = (rank + distance) % size, (rank - distance) % size
            sends, receives = {}, {}
            if self._outgoing[receiver]:
                sends[receiver] = self._pack(self._outgoing[receiver], self._parcel)
            if sender in self._incoming:
                receives[sender] = self._room_for(sender)
            self._link.transfer(sends, receives)
        return self._received

    def _room_for(self, sender: int) -> Bytes:
        needs = self._incoming.get(sender, [])
        start = self._received.starts[needs[0]] if needs else 0
        return self._received.data[start : start + _starts(needs)[-1]]

    def _pack(self, needs: Sequence[Need], room: Bytes) -> Bytes:
        *starts, size = _starts(needs)
        for need, start in zip(needs, starts, strict=True):
            span = self._fetched.find(need.file, need.offset, need.end - need.offset)
            assert span is not None
            rows = np.ndarray((need.rows, need.length), np.uint8, span, strides=(need.pitch, 1))
            room[start : start + need.size].reshape(rows.shape)[:] = rows
        return room[:size]
