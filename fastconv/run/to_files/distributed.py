"""A group of torch.distributed ranks.

A thread on each rank swaps news with all others several times a second, and makes every call of torch. So a
failure or a death is heard of in the middle of a file, and the calling thread never blocks where a signal cannot
reach it. Ranks may take as long as they like over their work: the timeout only measures silence.
"""

from __future__ import annotations

import atexit
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from fastconv.errors import FastconvError, SystemFailure, translated_os_errors
from fastconv.run.link import Link
from fastconv.run.rank_group import LostContact, RankGroup, T

_TIMEOUT = timedelta(minutes=5)
_BEAT_SECONDS = 0.05
_FAREWELL_SECONDS = 0.4  # How long an interrupted rank waits for the others.


class _RankState(NamedTuple):
    values: list[Any]  # Those posted since the last beat.
    done: int
    failure: FastconvError | None
    left: bool


class DistributedGroup(RankGroup):
    def __init__(self) -> None:
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        elif dist.is_available() and all(os.environ.get(name, "").isdecimal() for name in ("RANK", "WORLD_SIZE")):
            self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        else:
            raise FastconvError("distributed=True needs a process group. Start the program with torchrun.")
        self._changed = threading.Condition()
        self._mine = _RankState([], 0, None, False)
        self._values: list[list[Any]] = [[] for _ in range(self.size)]
        self._posted = self._others_done = 0
        self._failure: FastconvError | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> RankGroup:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Waits for all to leave: torchrun kills the rest when one exits, and rank 0 has yet to clear up."""
        with self._changed:
            failure = None if error is None or error is self._failure else self._for_others(error)
            self._mine = self._mine._replace(failure=failure, left=True)
        self._thread.join(None if error is None or isinstance(error, Exception) else _FAREWELL_SECONDS)

    def gather(self, value: T, meanwhile: Callable[[], None] | None = None) -> list[T]:
        return self._post(value, range(self.size), meanwhile)

    def broadcast(self, value: T) -> T:
        found = self._post(value, [0] if self.rank else [], None)
        return found[0] if found else value

    def progress(self, done: int) -> int:
        with self._changed:
            if self._failure:
                raise self._failure
            self._mine = self._mine._replace(done=done)
            return done + self._others_done

    def _post(self, value: T, awaited: Sequence[int], meanwhile: Callable[[], None] | None) -> list[T]:
        with self._changed:
            self._mine.values.append(value)
        self._posted += 1
        while True:
            with self._changed:
                if all(len(self._values[rank]) >= self._posted for rank in awaited):
                    return [self._values[rank][self._posted - 1] for rank in awaited]
                if self._failure:
                    raise self._failure
                self._changed.wait()
            if meanwhile:
                meanwhile()

    def _for_others(self, error: BaseException) -> FastconvError:
        try:
            with translated_os_errors():
                raise error
        except FastconvError as known:
            return (SystemFailure if isinstance(known, SystemFailure) else FastconvError)(f"rank {self.rank}: {known}")
        except BaseException:
            what = f"failed: {error!r}" if isinstance(error, Exception) else "was stopped."
            return SystemFailure(f"rank {self.rank} {what}")

    def _run(self) -> None:
        try:
            if not dist.is_initialized():  # It stays for later conversions: torchrun's store serves only one set-up.
                dist.init_process_group("gloo", timeout=_TIMEOUT)
                atexit.register(_close)
            group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
            try:
                link = Link(group, _TIMEOUT)
                while self._beat(link):
                    time.sleep(_BEAT_SECONDS)
            finally:
                dist.destroy_process_group(group)  # Closing its connections tells ranks that wait on this one.
        except Exception as error:  # gloo raises plain RuntimeErrors.
            reason = str(error).strip().partition("\n")[0]
            with self._changed:
                self._failure = self._failure or LostContact(f"rank {self.rank} lost contact with another: {reason}")
                self._changed.notify_all()

    def _beat(self, link: Link) -> bool:
        """Returns whether any rank is still at work."""
        with self._changed:
            mine, self._mine = self._mine, self._mine._replace(values=[])
        everyone = [pickle.loads(data) for data in link.swap(pickle.dumps(mine))]
        with self._changed:
            for values, news in zip(self._values, everyone, strict=True):
                values += news.values
                self._failure = self._failure or news.failure
            self._others_done = sum(news.done for news in everyone) - mine.done
            self._changed.notify_all()
        return not all(news.left for news in everyone)


def _close() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
