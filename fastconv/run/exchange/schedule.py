"""Which tasks go into the next round, and which rank fetches what. Every rank works out the same answer."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fastconv.run.exchange.needs import Need, joined

REQUEST_BYTES = 4 << 20
SMALL_GAP = 1024  # Such as the header between two records of a zip file.
_MOST_MISSES = 128  # How far a round looks for clusters that still fit.


class Ask(NamedTuple):
    """A rank's task, by its number in that rank's order."""

    rank: int
    number: int
    needs: Sequence[Need]
    size: int


class Cluster(NamedTuple):
    """Tasks that read the same span of a file, and so belong in the same round."""

    span: Need
    asks: list[Ask]


def anchor(needs: Sequence[Need]) -> Need:
    """Where a task lies. Its other needs are smaller, such as scales or an adapter."""
    return max(needs, key=lambda need: need.size)


def _spans(needs: Sequence[Need], longest: int) -> dict[Need, list[int]]:
    """The needs in each joined span, by their positions."""
    spans = joined(needs, SMALL_GAP, longest)
    starts = [(span.file, span.offset) for span in spans]
    members: dict[Need, list[int]] = {span: [] for span in spans}
    for at, need in enumerate(needs):
        members[spans[bisect_right(starts, (need.file, need.offset)) - 1]].append(at)
    return members


class Round:
    """No rank fetches more than its room, nor is sent more.

    owners: The rank that fetches each need. It is one that reads that file itself.
    """

    def __init__(self, rooms: Sequence[int], longest: int) -> None:
        self.asks: list[Ask] = []
        self.owners: dict[Need, int] = {}
        self._rooms, self._longest = rooms, longest
        self._fetched, self._received = [0] * len(rooms), [0] * len(rooms)

    def add(self, asks: Sequence[Ask]) -> bool:
        """False if it does not fit. A first task always does."""
        must_fit = len(asks) == 1 and not self.asks
        fetched, received = list(self._fetched), list(self._received)
        for ask in asks:
            received[ask.rank] += ask.size
        if not must_fit and not self._have_room(received):
            return False
        wanted = [(need, ask.rank) for ask in asks for need in ask.needs if need not in self.owners]
        owners: dict[Need, int] = {}
        for span, members in _spans([need for need, _ in wanted], self._longest).items():
            # Whole requests are counted, so that small neighbours go to one rank, which joins them.
            _, owner = min((fetched[wanted[at][1]] // self._longest, wanted[at][1]) for at in members)
            fetched[owner] += span.length
            owners |= {wanted[at][0]: owner for at in members}
        if not must_fit and not self._have_room(fetched):
            return False
        self.asks += asks
        self.owners |= owners
        self._fetched, self._received = fetched, received
        return True

    def _have_room(self, sizes: Sequence[int]) -> bool:
        return all(size <= room for size, room in zip(sizes, self._rooms, strict=True))

    def parcels(self, receiver: int) -> dict[int, list[Need]]:
        """What each owner sends this rank, in order."""
        parcels = defaultdict(list)
        for need in dict.fromkeys(need for ask in self.asks if ask.rank == receiver for need in ask.needs):
            parcels[self.owners[need]].append(need)
        return dict(parcels)


class Schedule:
    """The tasks of all ranks that are in no round yet. `waiting` has the bytes of each rank's."""

    def __init__(self, size: int) -> None:
        self.waiting = [0] * size
        self._rooms = [0] * size
        self._longest = REQUEST_BYTES
        self._clusters: list[Cluster] = []

    def replace(self, orders: Mapping[int, tuple[int, Sequence[Sequence[Need]]]]) -> None:
        """These ranks now have this room, and these tasks instead of any others."""
        asks = [ask for cluster in self._clusters for ask in cluster.asks if ask.rank not in orders]
        for rank, (room, tasks) in orders.items():
            own = [Ask(rank, at, needs, sum(need.size for need in needs)) for at, needs in enumerate(tasks)]
            self._rooms[rank], self.waiting[rank] = room, sum(ask.size for ask in own)
            asks += own
        self._longest = min([REQUEST_BYTES, *(room // 4 for room in self._rooms if room)])
        asks.sort(key=lambda ask: anchor(ask.needs))
        spans = _spans([anchor(ask.needs) for ask in asks], 0)
        self._clusters = [Cluster(span, [asks[at] for at in members]) for span, members in spans.items()]

    def next_round(self) -> Round:
        """A rank that asks for little at a time may yet want what another has asked for, so that has to wait."""
        least = min(filter(None, self.waiting))
        is_urgent = [size <= 2 * least for size in self.waiting]
        chosen, misses = Round(list(self._rooms), self._longest), 0
        urgent = (cluster for cluster in self._clusters if any(is_urgent[ask.rank] for ask in cluster.asks))
        for asks in _with_neighbours(urgent, self._longest):
            count = len(asks)
            while not (fits := chosen.add(asks[:count])) and not chosen.asks:
                count //= 2  # No round could hold them all.
            misses += not fits
            if misses >= _MOST_MISSES:
                break
        self._remove(chosen.asks)
        return chosen

    def _remove(self, asks: Sequence[Ask]) -> None:
        taken = {(ask.rank, ask.number) for ask in asks}
        for ask in asks:
            self.waiting[ask.rank] -= ask.size
        for cluster in self._clusters:
            cluster.asks[:] = [ask for ask in cluster.asks if (ask.rank, ask.number) not in taken]
        self._clusters = [cluster for cluster in self._clusters if cluster.asks]


def _with_neighbours(clusters: Iterable[Cluster], longest: int) -> Iterator[list[Ask]]:
    """The tasks of small clusters that touch come together, so that one request can serve them all."""
    span: Need | None = None
    asks: list[Ask] = []
    for cluster in clusters:
        *apart, span = joined([cluster.span] if span is None else [span, cluster.span], SMALL_GAP, longest)
        if apart:
            yield asks
            asks = []
        asks += cluster.asks
    yield asks
