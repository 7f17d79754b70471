"""One loader, written as a server's is, fed by safetensors and by lazy tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from safetensors import safe_open

from fastconv.bench import plain, system
from fastconv.bench.loads import Track
from fastconv.bench.plain import Tensors
from fastconv.bench.timing import OURS, Section, race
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


def _through_lazy(settings: BenchOptions, track: Track) -> Tensors:
    with lazy(settings.model.path, device=track.device, threads=track.threads) as weights:
        return load_weights(weights.items(), track.device)


def _race(name: str, settings: BenchOptions, cold: bool, on_gpu: bool = False) -> Section:
    title = f"A server's own loader on {settings.model}, from a {'cold' if cold else 'warm'} cache"
    if on_gpu:
        title += f", onto {torch.cuda.get_device_name()}"
    if not settings.model.safetensors:
        return Section(name, title, notes=["Not run: it needs a Hugging Face folder of safetensors."])
    if cold and not system.can_evict(settings.model.path):
        return Section(name, title, notes=["Not run: the model's folder is in memory."])

    track = Track(settings, cold, on_gpu)

    def theirs() -> Tensors:
        return load_weights(_from_safetensors(settings), track.device)

    def is_right(got: Tensors) -> bool:
        want = theirs()  # It may also hold what fastconv leaves out, such as a spare copy of a tied head.
        return bool(got) and plain.same_tensors(got, {key: want[key] for key in got.keys() & want.keys()})

    contenders = [
        track.contender(_WORK, "safetensors", theirs, bool),
        track.contender(_WORK, OURS, partial(_through_lazy, settings, track), is_right),
    ]
    return race(name, title, contenders, settings.effort(), keep_going=on_gpu)


def warm_lazy_loads(settings: BenchOptions) -> Section:
    system.preload(settings.model.files)
    return _race("lazy", settings, cold=False)


def gpu_lazy_loads(settings: BenchOptions) -> Section:
    system.preload(settings.model.files)
    return _race("gpu-lazy", settings, cold=False, on_gpu=True)


def cold_lazy_loads(settings: BenchOptions) -> Section:
    return _race("cold-lazy", settings, cold=True)
