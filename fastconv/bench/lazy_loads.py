"""One loader, written as a server's is, fed by safetensors and by lazy tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from safetensors import safe_open

from fastconv.bench import plain
from fastconv.bench.loads import LoadTrack
from fastconv.bench.plain import Tensors
from fastconv.bench.timing import OURS, NotRun, Section
from fastconv.bench.workload import BenchOptions
from fastconv.lazy_tensors.block import lazy

_TP, _RANK = 4, 1
_WORK = f"one rank of TP {_TP}"
_ROW_PARALLEL = ("o_proj.weight", "down_proj.weight")


def load_weights(weights: Iterable[tuple[str, torch.Tensor]], device: str, tp: int = _TP, rank: int = _RANK) -> Tensors:
    """It knows nothing of fastconv: it narrows each matrix to the rank's share, and copies that."""
    parameters = {}
    for name, weight in weights:
        if weight.dim() == 2:
            axis = 1 if name.endswith(_ROW_PARALLEL) else 0
            size = weight.shape[axis] // tp
            weight = weight.narrow(axis, rank * size, size)
        parameters[name] = torch.empty(weight.shape, dtype=weight.dtype, device=device)
        parameters[name].copy_(weight)
    return parameters


def _from_safetensors(settings: BenchOptions) -> Iterator[tuple[str, torch.Tensor]]:
    """As vLLM's default loader reads."""
    for file in settings.model.safetensors:
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118
                yield name, opened.get_tensor(name)


def _through_lazy(settings: BenchOptions, track: LoadTrack) -> Tensors:
    with lazy(settings.model.path, device=track.device, threads=track.threads) as weights:
        return load_weights(weights.items(), track.device)


def lazy_loads(settings: BenchOptions, cold: bool = False, on_gpu: bool = False) -> Section:
    if not settings.model.safetensors:
        raise NotRun("it needs a Hugging Face folder of safetensors files.")
    track = LoadTrack(settings, cold, on_gpu)

    def theirs() -> Tensors:
        return load_weights(_from_safetensors(settings), track.device)

    def is_right(got: Tensors) -> bool:
        want = theirs()  # It may also hold what fastconv leaves out, such as a spare copy of a tied head.
        return bool(got) and plain.same_tensors(got, {key: want[key] for key in got.keys() & want.keys()})

    contenders = [
        track.contender(_WORK, "safetensors", theirs, bool),
        track.contender(_WORK, OURS, partial(_through_lazy, settings, track), is_right),
    ]
    return track.race(f"A server's own loader on {settings.model}, {track}", contenders)
