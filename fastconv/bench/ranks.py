"""The ranks of a gloo group on this machine. They are forked from one process that has imported torch."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist

from fastconv.errors import SystemFailure

_PRELOADED = ["fastconv.lazy_tensors.block", "fastconv.io.remote.buckets", "fastconv.bench.ranks", "boto3", "obstore"]
_PATIENCE_SECONDS = 600


class RankProcesses(ExitStack):
    """`variables` are added to each one's environment."""

    def __init__(self, size: int, variables: Mapping[str, str]) -> None:
        super().__init__()
        self.size = size
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        store = f"file://{self.enter_context(tempfile.TemporaryDirectory())}/store"
        self._pipes = []
        for rank in range(size):
            mine, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, store, rank, size, dict(variables)), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(self.enter_context(mine))
            self.callback(process.join)
            self.callback(process.kill)

    def run(self, function: Callable[..., Any], *arguments: object, seconds: float = _PATIENCE_SECONDS) -> list[Any]:
        """What `function(group, *arguments)` returns or raises on each rank. A rank that dies gives an EOFError."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results = []
        for rank, pipe in enumerate(self._pipes):
            if not pipe.poll(seconds):
                raise SystemFailure(f"rank {rank} has not answered for {seconds} seconds.")
            try:
                results.append(pickle.loads(pipe.recv_bytes()))
            except EOFError as error:
                results.append(error)
        return results


def _serve(pipe: Connection, store: str, rank: int, size: int, variables: Mapping[str, str]) -> None:
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
    while True:
        function, arguments = pipe.recv()
        try:
            result = function(dist.group.WORLD, *arguments)
        except Exception as error:
            result = error
        pipe.send_bytes(pickle.dumps(result))
