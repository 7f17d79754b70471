"""One rank's part in the exchange.

A thread on each rank swaps news with all others, in beats, and makes every transfer. So a rank serves the others
whatever its caller is doing, and a failure is heard of within a beat or two.
"""

from __future__ import annotations

import atexit
import json
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastconv.errors import FastconvError, SystemFailure, translated_os_errors
from fastconv.run.exchange.needs import Catalog, Need
from fastconv.run.exchange.schedule import Schedule
from fastconv.run.exchange.transit import Transit, TransitBuffer
from fastconv.run.link import Link
from fastconv.run.rank_group import EXCHANGE_THREAD

# How long the others wait for a rank that asks for nothing. It may be waiting for them, in the caller's own code.
PATIENCE_SECONDS = 5.0

_BEAT_SECONDS = 0.05
_FAREWELL_SECONDS = 1.0  # How long an interrupted rank waits for the others to hear of it.
_ROUNDS_AT_ONCE = 2
_IN_FLIGHT = 64


class Delivery(NamedTuple):
    tasks: Sequence[int]
    store: TransitBuffer


@dataclass(eq=False)
class Order:
    """The needs of some tasks. `room` is how many bytes this rank may fetch, or be sent, in one round."""

    room: int
    tasks: Sequence[Sequence[Need]]
    deliveries: deque[Delivery] = field(default_factory=deque)


class _News(NamedTuple):
    """order: If the rank has a new one, its room and tasks.

    is_ready: It has fetched its portion of the oldest round, and has room for what it will be sent.
    is_away: The others should not wait for its next order.
    failure: Whether the machine was at fault, and the message.
    """

    order: tuple[int, Any] | None = None
    is_ready: bool = False
    is_away: bool = False
    has_finished: bool = False
    failure: tuple[bool, str] | None = None


class Exchange:
    """Every rank of the group enters it once. Leaving waits for all, so that all succeed or all raise."""

    def __init__(self, group: object) -> None:
        self.catalog = Catalog()
        self._link = Link(group)
        self._thread = threading.Thread(target=self._run, name=EXCHANGE_THREAD, daemon=True)
        self._one_order = threading.Lock()
        # Shared with the caller's thread.
        self._changed = threading.Condition()
        self._order: Order | None = None
        self._has_finished = False
        self._failure: BaseException | None = None
        # The thread's own.
        self._pool = ThreadPoolExecutor(_IN_FLIGHT, EXCHANGE_THREAD)
        self._schedule = Schedule(self._link.size)
        self._announced: Order | None = None
        self._rounds: deque[tuple[Transit, Order | None]] = deque()
        self._passes = False  # All were ready in the last beat, so the oldest round is passed on after the next.
        self._patience = PATIENCE_SECONDS
        self._awaited_since: float | None = None

    @property
    def is_open(self) -> bool:
        return not self._has_finished

    def __enter__(self) -> Exchange:
        atexit.register(self._end_with_process)
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_dropped = isinstance(error, GeneratorExit)  # The caller wants no more, and the thread serves on.
        if error is not None and not is_dropped:
            self._fail(error)
        self.finish()
        if is_dropped:
            return
        self._thread.join(None if error is None or isinstance(error, Exception) else _FAREWELL_SECONDS)
        if error is None and self._failure is not None:
            raise self._failure

    def _end_with_process(self) -> None:
        """For a stream that was left unfinished."""
        self._thread.join(_FAREWELL_SECONDS)
        self._fail(SystemFailure("its process ended before the others had loaded."))
        self._thread.join(_FAREWELL_SECONDS)

    def finish(self) -> None:
        """This rank will order nothing more."""
        with self._changed:
            self._has_finished = True
            self._changed.notify_all()

    def deliveries(self, order: Order) -> Generator[Delivery, None, None]:
        """The needs of some tasks at a time, in any order. Closing it withdraws the rest."""
        with self._one_order:
            self._place(order)
            try:
                left = len(order.tasks)
                while left:
                    with self._changed:
                        self._changed.wait_for(lambda: order.deliveries or self._failure)
                    if self._failure is not None:
                        raise self._failure
                    yield order.deliveries[0]
                    left -= len(order.deliveries.popleft().tasks)
                    self._wake()
            finally:
                self._place(None)

    def _place(self, order: Order | None) -> None:
        with self._changed:
            self._order = order
            self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while self._beat():
                pass
        except BaseException as error:
            self._fail(error)
        finally:
            self._rounds.clear()
            self._pool.shutdown(wait=False, cancel_futures=True)
            atexit.unregister(self._end_with_process)

    def _beat(self) -> bool:
        """False after the last, which is the same on every rank. A failure here is told in the next."""
        mine = json.dumps(self._news()).encode()
        news = [_News(*json.loads(text)) for text in self._link.swap(mine)]
        for rank, theirs in enumerate(news):
            if theirs.failure is not None:
                is_machine, message = theirs.failure
                self._fail((SystemFailure if is_machine else FastconvError)(f"rank {rank} of the group: {message}"))
                return False
        if all(theirs.has_finished for theirs in news):
            return False
        if self._passes:
            self._pass_on()
        self._passes = all(theirs.is_ready for theirs in news)
        try:
            with translated_os_errors():
                self._plan(news)
        except Exception as error:
            self._fail(error)
        return True

    def _news(self) -> _News:
        try:
            with translated_os_errors(), self._changed:
                self._changed.wait_for(self._has_news, _BEAT_SECONDS)
                if self._failure is None:
                    return self._good_news()
        except Exception as error:
            self._fail(error)
        failure = self._failure
        if isinstance(failure, FastconvError):
            return _News(failure=(isinstance(failure, SystemFailure), str(failure)))
        return _News(failure=(True, f"it stopped with {type(failure).__name__}. See its log."))

    def _has_news(self) -> bool:
        """Or else it is this rank that the others wait for, and it holds the beat back a little."""
        if self._failure is not None or self._passes or self._order is not self._announced:
            return True
        if self._rounds:
            return self._is_ready()
        return self._has_finished or self._schedule.waiting[self._link.rank] > 0

    def _is_ready(self) -> bool:
        transit, order = self._rounds[0]
        has_room = order is None or order is not self._order or len(order.deliveries) < 2
        return transit.is_fetched() and has_room

    def _good_news(self) -> _News:
        order = None
        if self._order is not self._announced:
            self._announced = self._order
            order = (0, ()) if self._order is None else (self._order.room, self._order.tasks)
        if self._passes:
            self._rounds[0][0].allocate()
        is_ready = not self._passes and bool(self._rounds) and self._is_ready()
        return _News(order, is_ready, self._is_away(), self._has_finished)

    def _is_away(self) -> bool:
        """A rank that has kept the others waiting is waited for half as long the next time."""
        waited = 0.0 if self._awaited_since is None else time.monotonic() - self._awaited_since
        if self._order is None and self._awaited_since is None and any(self._schedule.waiting):
            self._awaited_since = time.monotonic()
        if self._order is not None:
            self._patience /= 2 if waited > self._patience else 1
            self._awaited_since = None
            return False
        return self._has_finished or waited > self._patience

    def _pass_on(self) -> None:
        transit, order = self._rounds.popleft()
        store = transit.pass_on()
        if order is not None and transit.tasks:
            order.deliveries.append(Delivery(transit.tasks, store))
            self._wake()

    def _plan(self, news: Sequence[_News]) -> None:
        orders = {}
        for rank, theirs in enumerate(news):
            if theirs.order is not None:
                room, tasks = theirs.order
                orders[rank] = room, [[Need(*need) for need in needs] for needs in tasks]
        if orders:
            self._schedule.replace(orders)
        waiting = self._schedule.waiting
        while len(self._rounds) < _ROUNDS_AT_ONCE and any(waiting):
            if not all(waiting[rank] or theirs.is_away for rank, theirs in enumerate(news)):
                return
            transit = Transit(self._schedule.next_round(), self._link, self.catalog.files, self._pool, self._wake)
            self._rounds.append((transit, self._announced))
