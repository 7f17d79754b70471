"""Loading a model into memory that the caller owns, beside the loaders that convert nothing."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module, metadata
from typing import Any

import torch
from safetensors.torch import load_file

from fastconv import api, loading
from fastconv.bench import plain, system
from fastconv.bench.plain import Tensors
from fastconv.bench.timing import OURS, Contender, NotRun, Sample, Section, race, timed
from fastconv.bench.workload import BenchOptions
from fastconv.errors import FastconvError
from fastconv.planning.plan import Output
from fastconv.run.machine import Machine
from fastconv.verify.comparison import PlainRunner
from fastconv.verify.torch_executor import PlainReader

Loader = Callable[[Sequence[str], str], Tensors]
_WHOLE = "whole model"
_SWEEP = (4, 8, 16)


def _mapped(files: Sequence[str], device: str, **keywords: Any) -> Tensors:
    """On the CPU and by default, these tensors are views of the file: nothing has been read yet."""
    return {key: tensor for file in files for key, tensor in load_file(file, device, **keywords).items()}


def _owned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_cuda else tensor.clone()


def _safetensors(files: Sequence[str], device: str) -> Tensors:
    return {key: _owned(tensor) for key, tensor in _mapped(files, device).items()}


def _safetensors_and_torch(files: Sequence[str], device: str) -> Tensors:
    return plain.to_vllm(_mapped(files, device), _owned)


def _fastsafetensors(files: Sequence[str], device: str) -> Tensors:
    if tuple(map(int, metadata.version("fastsafetensors").split(".")[:2])) < (0, 5):
        raise ImportError("it needs release 0.5 or later, whose tensors outlive the loader.")
    with import_module("fastsafetensors").fastsafe_open(list(files), nogds=True, device=device) as opened:
        return {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118


def runai(files: Sequence[str], device: str) -> Tensors:
    with import_module("runai_model_streamer").SafetensorsStreamer() as streamer:
        streamer.stream_files(list(files), owned=True)
        return {key: tensor.to(device) for key, tensor in streamer.get_tensors()}


def _instanttensor(files: Sequence[str], device: str) -> Tensors:
    with import_module("instanttensor").safe_open(list(files), "pt", device) as opened:
        return dict(opened.tensors())


def _loaders(device: str) -> Iterator[tuple[str, Loader, str | None]]:
    yield "safetensors", _safetensors, None
    if "backend" in inspect.signature(load_file).parameters:
        yield "safetensors, pread", partial(_mapped, backend="pread"), None
    yield "fastsafetensors", _fastsafetensors, "fastsafetensors"
    yield "runai-model-streamer", runai, "runai_model_streamer"
    if device != "cpu":
        yield "instanttensor", _instanttensor, "instanttensor"


class LoadTrack:
    """Runs loads in this process, from a warm or a cold cache."""

    def __init__(self, settings: BenchOptions, cold: bool = False, on_gpu: bool = False) -> None:
        self._model, self._effort, self._cold, self._on_gpu = settings.model, settings.effort(), cold, on_gpu
        self.device = settings.gpu if on_gpu else "cpu"
        self.threads = settings.asked_threads if on_gpu else settings.threads  # A GPU has a default of its own.
        self.notes: list[str] = []
        system.keep_tensors_off_the_heap()
        if not cold:
            system.preload(self._model.files)
        elif not system.can_evict(self._model.path):
            raise NotRun("the model's folder is in memory.")

    def __str__(self) -> str:
        cache = f"from a {'cold' if self._cold else 'warm'} cache"
        return f"onto {torch.cuda.get_device_name()} {cache}" if self._on_gpu else cache

    def race(self, title: str, contenders: Sequence[Contender]) -> Section:
        if not contenders:
            return Section(title, notes=self.notes)
        return race(title, contenders, self._effort, self.notes, keep_going=self._on_gpu)

    def contender(self, work: str, tool: str, load: Callable[[], Any], is_right: Callable[[Any], bool]) -> Contender:
        made = 0

        def check() -> bool:
            nonlocal made
            tensors = load()
            made = sum(tensor.nbytes for tensor in tensors.values())
            return is_right(tensors)

        def finished() -> object:
            tensors = load()
            torch.cuda.synchronize()
            return tensors

        def run() -> Sample:
            if self._cold:
                system.evict(self._model.files)
            if self._on_gpu:
                return timed(finished)
            system.touch_free_memory(int(1.2 * made) + (self._model.size if self._cold else 0))
            return system.with_peak_memory(load, made)

        return Contender(work, tool, run, check, self._model.size if work == _WHOLE else None)

    def _load(self, tp: int, threads: int | None = None) -> Tensors:
        return loading.load(self._model.path, "vllm", tp=tp, device=self.device, threads=threads or self.threads)

    def ours(self, work: str, tp: int, sweep: Sequence[int] = ()) -> Iterator[Contender]:
        """sweep: Other counts of threads, each for a row of its own."""
        try:
            files = api.plan(self._model.path, "vllm", tp=tp).tensor_files
        except FastconvError as error:
            self.notes.append(f"Left out fastconv for {work}: {str(error).splitlines()[0]}")
            return
        outputs = [output for file in files if file.name.startswith("model-rank-0-") for output in file.outputs]
        yield self.contender(work, OURS, partial(self._load, tp), partial(_are_outputs, outputs))
        for threads in sweep:
            load = partial(self._load, tp, threads)
            yield self.contender(work, f"{OURS}, {threads} threads", load, partial(_are_outputs, outputs))

    def peers(self) -> Iterator[Contender]:
        if not (files := [str(file) for file in self._model.safetensors]):
            return
        for tool, loader, needs in _loaders(self.device):
            load = partial(loader, files, self.device)
            entry = self.contender(_WHOLE, tool, load, lambda got: plain.same_tensors(got, _mapped(files, "cpu")))
            yield entry._replace(needs=needs)

        def is_ours(got: Tensors) -> bool:
            ours = self._load(1)
            ours.setdefault("model.embed_tokens.weight", ours["lm_head.weight"])  # vLLM's name for a tied pair.
            return plain.same_tensors(got, {key: ours[key] for key in got})

        convert = partial(_safetensors_and_torch, files, self.device)
        yield self.contender(_WHOLE, "safetensors + torch", convert, is_ours)


def _are_outputs(outputs: Sequence[Output], tensors: Tensors) -> bool:
    with PlainRunner(Machine.choose()) as runner:
        assemble = PlainReader(runner).assemble
        return tensors.keys() == {output.key for output in outputs} and all(
            plain.same_bits(tensors[o.key], assemble(o.copies, o.shape, o.dtype)) for o in outputs
        )


def pinned_upload(track: LoadTrack, settings: BenchOptions) -> Contender:
    """What the bus can do with as many bytes as the model has."""
    size = settings.model.size
    pinned = torch.ones(min(size, 256 << 20), dtype=torch.uint8).pin_memory()

    def upload() -> Tensors:
        parts = (pinned[: size - start] for start in range(0, size, len(pinned)))
        return {str(number): part.to(settings.gpu, non_blocking=True) for number, part in enumerate(parts)}

    return track.contender(_WHOLE, "pinned host to device", upload, lambda got: all(t.all() for t in got.values()))


def _race(settings: BenchOptions, track: LoadTrack, first: Sequence[Contender], sweep: Sequence[int]) -> Section:
    contenders = [*first, *track.ours(_WHOLE, 1, sweep), *track.peers(), *track.ours("one rank of TP 4", 4)]
    title = f"Loading {settings.model} {track}; fastconv and safetensors + torch also convert to vllm"
    return track.race(title, contenders)


def loads(settings: BenchOptions, cold: bool = False, on_gpu: bool = False) -> Section:
    return _race(settings, LoadTrack(settings, cold, on_gpu), first=(), sweep=())


def gpu_loads(settings: BenchOptions) -> Section:
    """From a warm cache the bus is the limit, and the number of threads decides how near a load comes."""
    track = LoadTrack(settings, on_gpu=True)
    return _race(settings, track, [pinned_upload(track, settings)], () if settings.asked_threads else _SWEEP)
