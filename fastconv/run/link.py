"""Messages between the ranks of a torch.distributed group.

They are all point to point, under a tag of their own. So over gloo they do not get in the way of the caller's
collectives.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from fastconv.errors import FastconvError
from fastconv.run.rank_group import EXCHANGE_THREAD, LostContact

Bytes = npt.NDArray[np.uint8]

_SILENCE = timedelta(minutes=2)  # Ranks speak several times a second, however long their work takes.
_PROBE_SECONDS, _GRACE_SECONDS = 0.5, 2.0
_FIRST_TAG, _TAGS = 0x66630000, 1 << 16
_PROBE_TAG = _FIRST_TAG - 1  # Nothing is ever sent under it.
_HEAD_BYTES, _LENGTH_BYTES = 256, 8

# Ranks make their calls in the same order, so counting them gives each call the same tag everywhere.
_calls: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def is_one_rank(group: object) -> bool:
    return dist.is_available() and isinstance(group, dist.ProcessGroup) and group.size() == 1


class Link:
    """Its calls raise `LostContact` once a rank has died, or has been silent for too long. The group is closed then."""

    def __init__(self, group: Any, silence: timedelta = _SILENCE) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise FastconvError(f"group must be a torch.distributed group that this process is in, not {group!r}.")
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._group: Any = group
        self._silence = silence
        _calls[group] = _calls.get(group, -1) + 1
        self._tag = _FIRST_TAG + _calls[group] % _TAGS
        # A group with both back ends is used through gloo.
        is_for_gpus = group.name() == "nccl" and torch.device("cpu") not in self._group._device_types
        self._gpu = torch.cuda.current_device() if is_for_gpus else None
        self._has_met = False

    def swap(self, message: bytes) -> list[bytes]:
        """Sends a message to all ranks, and returns that of each, with this one's."""
        framed = len(message).to_bytes(_LENGTH_BYTES, "little") + message
        mine = np.frombuffer(bytearray(framed.ljust(_HEAD_BYTES)), np.uint8)
        heads = {peer: np.zeros(_HEAD_BYTES, np.uint8) for peer in self._peers}
        self.transfer(dict.fromkeys(self._peers, mine[:_HEAD_BYTES]), heads)
        self._has_met = True
        tails = {peer: np.empty(_tail_bytes(heads[peer]), np.uint8) for peer in self._peers}
        self.transfer(dict.fromkeys(self._peers, mine[_HEAD_BYTES:]), tails)
        return [message if rank == self.rank else _message_in(heads[rank], tails[rank]) for rank in range(self.size)]

    def transfer(self, sends: Mapping[int, Bytes], receives: Mapping[int, Bytes]) -> None:
        """All are posted before any is awaited, since two ranks that both wait to send would wait for ever."""
        outgoing, incoming = _as_tensors(sends), _as_tensors(receives)
        if self._gpu is not None:
            self._through_gpu(outgoing, incoming, self._gpu)
            return
        posted, lost = [], set()
        for post, tensors in ((self._group.recv, incoming), (self._group.send, outgoing)):
            for peer, tensor in tensors.items():
                try:
                    posted.append((peer, post([tensor], peer, self._tag)))
                except RuntimeError:
                    lost.add(peer)
        if posted and not lost:
            lost = self._wait_for(posted)
        if lost:
            time.sleep(_GRACE_SECONDS)  # Meanwhile the others find the same rank gone, and so do not blame this one.
            self._hang_up()
            ranks = " or ".join(map(str, sorted(lost)))
            raise LostContact(f"rank {ranks} of the group has died or stopped answering. See its log.")

    def _wait_for(self, posted: Sequence[tuple[int, Any]]) -> set[int]:
        """Returns the ranks that were lost meanwhile.

        gloo tells of a death only in a wait for the dead rank, and not even there if the message is under way. No wait
        can be broken off either. So another thread does the waiting, while this one watches the connections.
        """
        failed: set[int] = set()
        waiter = threading.Thread(target=self._wait_in_turn, args=(posted, failed), name=EXCHANGE_THREAD, daemon=True)
        waiter.start()
        waiter.join(_PROBE_SECONDS)
        gone: set[int] = set()
        while waiter.is_alive() and not gone:
            gone = {peer for peer in self._peers if self._probe(peer) is None}
            # A rank may well end after its last message, while that of another is still to come.
            waiter.join(_GRACE_SECONDS if gone else _PROBE_SECONDS)
        if waiter.is_alive() or failed:
            return gone or failed
        return set()

    def _wait_in_turn(self, posted: Sequence[tuple[int, Any]], failed: set[int]) -> None:
        for peer, work in posted:
            try:
                if self._has_met:
                    work.wait(self._silence)
                else:  # Ranks may take as long to arrive as the group's own timeout allows.
                    work.wait()
            except RuntimeError:
                failed.add(peer)
                return

    def _probe(self, peer: int) -> Any | None:
        """A receive that nothing answers, or None if the connection has closed."""
        try:
            return self._group.recv([torch.empty(1)], peer, _PROBE_TAG)
        except RuntimeError:
            return None

    def _hang_up(self) -> None:
        """A timeout makes gloo close all the group's connections, which ends the waits at both their ends."""
        for peer in self._peers:
            if (probe := self._probe(peer)) is not None:
                with suppress(RuntimeError):
                    probe.wait(timedelta(milliseconds=1))

    def _through_gpu(self, outgoing: dict[int, torch.Tensor], incoming: dict[int, torch.Tensor], gpu: int) -> None:
        """NCCL moves only a GPU's memory, and notices the loss of a rank by its own timeout."""
        torch.cuda.set_device(gpu)
        rooms = {peer: torch.empty_like(tensor, device=gpu) for peer, tensor in incoming.items()}
        steps = [(dist.irecv, peer, room) for peer, room in rooms.items()]
        steps += [(dist.isend, peer, tensor.cuda(gpu)) for peer, tensor in outgoing.items()]  # type: ignore[misc]
        group = self._group
        batch = [dist.P2POp(post, tensor, dist.get_global_rank(group, peer), group) for post, peer, tensor in steps]
        for work in dist.batch_isend_irecv(batch) if batch else ():
            work.wait()
        for peer, room in rooms.items():
            incoming[peer].copy_(room)


def _as_tensors(messages: Mapping[int, Bytes]) -> dict[int, torch.Tensor]:
    return {peer: torch.from_numpy(data) for peer, data in messages.items() if len(data)}


def _end_of_message(head: Bytes) -> int:
    return _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES].tobytes(), "little")


def _tail_bytes(head: Bytes) -> int:
    return max(_end_of_message(head) - _HEAD_BYTES, 0)


def _message_in(head: Bytes, tail: Bytes) -> bytes:
    return head[_LENGTH_BYTES : _end_of_message(head)].tobytes() + tail.tobytes()
