"""Messages between the ranks of a torch.distributed group.

They are all point to point, under a tag of their own. So over gloo they do not get in the way of the caller's
collectives, and the loss of one rank leaves the others able to tell each other.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from fastconv.errors import FastconvError

Bytes = npt.NDArray[np.uint8]

_SILENCE = timedelta(minutes=2)  # Ranks speak several times a second, however long their work takes.
_FIRST_TAG, _TAGS = 0x66630000, 1 << 16
_HEAD_BYTES, _LENGTH_BYTES = 256, 8

# Ranks make their calls in the same order, so counting them gives each call the same tag everywhere.
_calls: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def is_one_rank(group: object) -> bool:
    return dist.is_available() and isinstance(group, dist.ProcessGroup) and group.size() == 1


class Link:
    """`lost` has the ranks that stopped answering. They are left out from then on."""

    def __init__(self, group: Any) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise FastconvError(f"group must be a torch.distributed group that this process is in, not {group!r}.")
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.lost: set[int] = set()
        self._group: Any = group
        _calls[group] = _calls.get(group, -1) + 1
        self._tag = _FIRST_TAG + _calls[group] % _TAGS
        # A group with both back ends is used through gloo.
        is_for_gpus = group.name() == "nccl" and torch.device("cpu") not in self._group._device_types
        self._gpu = torch.cuda.current_device() if is_for_gpus else None
        self._has_met = False

    def swap(self, message: object) -> dict[int, Any]:
        """Sends plain data to all ranks, and returns that of each that answers, with this one's."""
        text = json.dumps(message).encode()
        framed = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        mine = np.frombuffer(bytearray(framed.ljust(_HEAD_BYTES)), np.uint8)
        peers = [rank for rank in range(self.size) if rank != self.rank]
        heads = {peer: np.zeros(_HEAD_BYTES, np.uint8) for peer in peers}
        self.transfer(dict.fromkeys(peers, mine[:_HEAD_BYTES]), heads)
        self._has_met = True
        tails = {peer: np.empty(_tail_bytes(heads[peer]), np.uint8) for peer in peers if peer not in self.lost}
        self.transfer(dict.fromkeys(peers, mine[_HEAD_BYTES:]), tails)
        texts = {peer: heads[peer][_LENGTH_BYTES:].tobytes() + tails[peer].tobytes() for peer in tails}
        texts[self.rank] = text
        return {rank: json.loads(texts[rank]) for rank in sorted(texts.keys() - self.lost)}

    def transfer(self, sends: Mapping[int, Bytes], receives: Mapping[int, Bytes]) -> None:
        """All are posted before any is awaited, since two ranks that both wait to send would wait for ever."""
        outgoing, incoming = self._as_tensors(sends), self._as_tensors(receives)
        if self._gpu is not None:
            self._through_gpu(outgoing, incoming, self._gpu)
            return
        posted = []
        for post, tensors in ((self._group.recv, incoming), (self._group.send, outgoing)):
            for peer, tensor in tensors.items():
                try:
                    posted.append((peer, post([tensor], peer, self._tag)))
                except RuntimeError:
                    self.lost.add(peer)
        for peer, work in posted:
            try:
                if self._has_met:
                    work.wait(_SILENCE)
                else:  # Ranks may take as long to arrive as the group's own timeout allows.
                    work.wait()
            except RuntimeError:
                self.lost.add(peer)

    def _as_tensors(self, messages: Mapping[int, Bytes]) -> dict[int, torch.Tensor]:
        return {peer: torch.from_numpy(data) for peer, data in messages.items() if len(data) and peer not in self.lost}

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


def _tail_bytes(head: Bytes) -> int:
    return max(_LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES].tobytes(), "little") - _HEAD_BYTES, 0)
