"""The processes that share one conversion."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from fastconv.errors import SystemFailure
from fastconv.planning.plan import TensorFile

T = TypeVar("T")

EXCHANGE_THREAD = "fastconv-exchange"  # How the names begin of the threads that pass bytes between ranks.


class LostContact(SystemFailure):
    """The one failure that rank 0 may never hear of."""


def torchrun_rank() -> int | None:
    """This process's rank, if torchrun started it as one of several."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    started = "TORCHELASTIC_RUN_ID" in os.environ and rank.isdecimal() and size.isdecimal() and int(size) > 1
    return int(rank) if started else None


class RankGroup:
    """A process that works alone. `fastconv.run.to_files.distributed` has the group of several."""

    rank, size = 0, 1

    def __enter__(self) -> RankGroup:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass

    def gather(self, value: T, meanwhile: Callable[[], None] | None = None) -> list[T]:
        """Waits for every rank's value, calling `meanwhile` now and then."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Waits for rank 0's value."""
        return value

    def progress(self, done: int) -> int:
        """The bytes that all ranks have written. Raises if one has failed."""
        return done

    def share(self, files: Sequence[TensorFile]) -> list[TensorFile]:
        """This rank's files, in their order. Largest first, each goes to the rank that has least so far."""
        loads, mine = [0] * self.size, set()
        for file in sorted(files, key=lambda file: -file.size):
            rank = loads.index(min(loads))
            loads[rank] += file.size
            if rank == self.rank:
                mine.add(file.name)
        return [file for file in files if file.name in mine]
