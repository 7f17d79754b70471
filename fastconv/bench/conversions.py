"""Whole conversions, each in a process of its own, beside `cp` and the other tools."""

from __future__ import annotations

import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from fastconv import api
from fastconv.arguments import Origin
from fastconv.bench import system
from fastconv.bench.models import write_adapter
from fastconv.bench.plain import Tensors, same_bits
from fastconv.bench.timing import OURS, Contender, Sample, Section, race
from fastconv.bench.workload import BenchOptions, Model
from fastconv.errors import FastconvError, Mismatch, SystemFailure
from fastconv.pipeline.target import Plan
from fastconv.run.to_files.local.disk import free_space
from fastconv.verify.staged import check_staged
from fastconv.verify.torch_executor import one_band, tiles

COMMAND = (sys.executable, "-m", "fastconv")
SHARED_MEMORY = Path("/dev/shm")


class Peer(NamedTuple):
    tool: str
    script: str
    needs: str | None = None


class Job(NamedTuple):
    """`target` and `origin` are keywords of `convert`. With `origin`, the model is first put in that format."""

    work: str
    target: dict[str, Any]
    peers: Sequence[Peer] = ()
    origin: dict[str, Any] | None = None
    merges: bool = False


_META, _RTP, _FP8 = {"to": "meta", "tp": 2}, {"to": "rtp-llm"}, {"to": "hf", "quant": "fp8"}
_SCRIPT = "torch script"
_JOBS = (
    Job("to meta, TP 2", _META, [Peer(_SCRIPT, "meta")]),
    Job("to rtp-llm", _RTP, [Peer(_SCRIPT, "rtp-llm")]),
    Job("rtp-llm to hf", {"to": "hf"}, origin=_RTP),
    Job("to fp8", _FP8, [Peer(_SCRIPT, "fp8"), Peer("llmcompressor", "llmcompressor", "llmcompressor")]),
    Job("to nvfp4", {"to": "hf", "quant": "nvfp4"}, [Peer("llmcompressor", "llmcompressor-nvfp4", "llmcompressor")]),
    Job("to nvfp4-search", {"to": "hf", "quant": "nvfp4-search"}),
    Job("LoRA, to fp8", _FP8, [Peer(_SCRIPT, "fp8")], merges=True),
    Job("megatron to nanotron", {"to": "nanotron", "tp": 4}, origin={"to": "megatron", "tp": 2, "pp": 2}),
)
_MORE_JOBS = (
    Job("LoRA", {"to": "hf"}, [Peer(_SCRIPT, "merge"), Peer("peft", "peft", "peft")], merges=True),
    Job("to hf", {"to": "hf"}),
    Job("to torchtune", {"to": "torchtune"}),
    Job("to vllm, TP 4", {"to": "vllm", "tp": 4}),
    Job("to megatron, TP 2, PP 2", {"to": "megatron", "tp": 2, "pp": 2}),
    Job("to megatron-dist, TP 2", {"to": "megatron-dist", "tp": 2}),
    Job("meta to hf", {"to": "hf"}, origin=_META),
)


def _read(folder: Path) -> Tensors:
    tensors: Tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    for file in folder.glob("*.pth"):
        tensors |= {f"{file.name}:{k}": t for k, t in torch.load(file, mmap=True, weights_only=True).items()}
    return tensors


def _agree(a: Tensors, b: Tensors, exactly: bool) -> bool:
    """Tools sum a merge's products in orders of their own, which changes a rounding here and there."""

    def close(x: torch.Tensor, y: torch.Tensor) -> bool:
        x, y = x[::37].float(), y[::37].float()
        return x.shape == y.shape and bool((x - y).abs().mean() <= 0.005 * y.abs().mean())

    return a.keys() == b.keys() and all((same_bits if exactly else close)(a[key], b[key]) for key in a)


class Track:
    """Runs commands that write to one place, from a warm or a cold cache."""

    def __init__(self, settings: BenchOptions, folder: Path, cold: bool) -> None:
        self._settings, self.out, self._cold = settings, folder / "out", cold
        self.notes: list[str] = []

    def _run(self, source: Model, command: Sequence[object]) -> Sample:
        shutil.rmtree(self.out, ignore_errors=True)
        if self._cold:
            system.run_process("sync")  # Freeing the last output's blocks must not fall on this contender.
            system.evict(source.files)
        if not self._settings.quick:
            system.touch_free_memory(int(source.size * (2.2 if self._cold else 1.2)))
        return system.run_process(*command)

    def contender(
        self, work: str, tool: str, source: Model, command: Sequence[object], is_right: Callable[[], bool]
    ) -> Contender:
        def check() -> bool:
            self._run(source, command)
            return is_right()

        return Contender(work, tool, partial(self._run, source, command), check, source.size)

    def copy(self) -> Contender:
        """Of just the files that a conversion reads: a download may hold the weights twice."""
        model, links = self._settings.model, Path(tempfile.mkdtemp(dir=self._settings.scratch))
        for number, file in enumerate(model.files):
            (links / str(number)).symlink_to(file.resolve())
        return self._copying("cp -r", shlex.join(["cp", "-rL", str(links), str(self.out)]))

    def parallel_copy(self) -> Contender:
        """The real limit. Each thread writes files of its own, since writes to one file wait for each other."""
        threads, jobs = self._settings.threads, []
        for thread in range(threads):
            steps = []
            for number, file in enumerate(self._settings.model.files):
                share = -(-file.stat().st_size // threads)
                places = (f"if={file}", f"of={self.out}/{number}-{thread}", f"skip={thread * share}", f"count={share}")
                steps.append(shlex.join(["dd", *places, "bs=256K", "iflag=skip_bytes,count_bytes", "status=none"]))
            jobs.append(f"({'; '.join(steps)}) &")
        return self._copying(f"dd, {threads} at once", f"mkdir {shlex.quote(str(self.out))}; {' '.join(jobs)} wait")

    def _copying(self, tool: str, script: str) -> Contender:
        model = self._settings.model
        if self._cold:
            tool, script = f"{tool}, sync", f"{script} && sync"

        def whole() -> bool:
            return sum(file.stat().st_size for file in self.out.iterdir()) == model.size

        return self.contender("copy", tool, model, ("sh", "-c", script), whole)

    def entries(self, job: Job, with_peers: bool) -> Iterator[Contender]:
        target = dict(job.target)
        try:
            source = self._source(job)
            if job.merges:
                target["lora"] = self._adapter()
            planned = api.plan(source.path, **target)
        except SystemFailure:
            raise
        except FastconvError as error:
            self.notes.append(f"Left out {job.work}: {str(error).splitlines()[0]}")
            return
        flags = [f"--{name}={value}" for name, value in target.items() if name != "options"]
        flags += [f"--opt={name}={value}" for name, value in target.get("options", {}).items()]
        command = (*COMMAND, "convert", source.path, self.out, *flags, "--threads", self._settings.threads)
        origin = Origin(source.path, lora=target.get("lora"))
        yield self.contender(job.work, OURS, source, command, partial(self._holds, origin, planned))
        for peer in job.peers if with_peers and source.safetensors else ():
            folders = (source.path, self.out, *([target["lora"]] if job.merges else []))
            script = (sys.executable, "-m", "fastconv.bench.scripts", peer.script, *folders)
            matches = partial(self._matches_ours, source, target)
            yield self.contender(job.work, peer.tool, source, script, matches)._replace(needs=peer.needs)

    def _holds(self, origin: Origin, planned: Plan) -> bool:
        """Checking every weight takes many times as long as converting it, so it is done once, and in a full run."""
        try:
            check_staged(origin, None, planned, self.out, tiles if self._settings.full and not self._cold else one_band)
        except Mismatch:
            return False
        return True

    def _matches_ours(self, source: Model, target: dict[str, Any]) -> bool:
        with tempfile.TemporaryDirectory(dir=self._settings.scratch) as folder:
            api.convert(source.path, Path(folder, "ours"), sync=False, **target)
            return _agree(_read(self.out), _read(Path(folder, "ours")), exactly="lora" not in target)

    def _source(self, job: Job) -> Model:
        model = self._settings.model
        if job.origin is None:
            return model
        folder = self._settings.scratch / f"as-{job.origin['to']}"
        if not folder.exists():
            self._settings.need_space(3 * model.size)
            api.convert(model.path, folder, **job.origin)
        source = Model.at(folder, model.name)
        if not self._cold:
            system.preload(source.files)
        return source

    def _adapter(self) -> Path:
        folder = self._settings.scratch / "adapter"
        if not folder.exists():
            files = api.plan(self._settings.model.path, "hf").tensor_files
            write_adapter(folder, {output.key: output.shape for file in files for output in file.outputs})
        return folder


def warm_conversions(settings: BenchOptions) -> Section:
    return _warm("convert", settings, (*_JOBS, *(_MORE_JOBS if settings.full else ())))


def expert_conversions(settings: BenchOptions) -> Section:
    """On a model of its own, with many small tensors."""
    with tempfile.TemporaryDirectory(dir=settings.scratch) as scratch:
        own = replace(settings, scratch=Path(scratch), source=None, kind="a DeepSeek-shaped model")
        return _warm(
            "experts", own, [Job("to vllm, TP 8", {"to": "vllm", "tp": 8, "options": {"moe_backend": "triton"}})]
        )


def hybrid_conversions(settings: BenchOptions) -> Section:
    """From a training run's chunks, of which each expert and each piece of a mixer has its own."""
    with tempfile.TemporaryDirectory(dir=settings.scratch) as scratch:
        own = replace(settings, scratch=Path(scratch), source=None, kind="a Nemotron-shaped model")
        run = {"to": "megatron-dist", "tp": 2, "ep": 4}
        return _warm("hybrid", own, [Job("megatron-dist to hf", {"to": "hf"}, origin=run)])


def no_room_in_memory(model: Model) -> list[str]:
    """A note that says so, or nothing."""
    fits = SHARED_MEMORY.is_dir() and (free_space(SHARED_MEMORY) or 0) >= 1.5 * model.size
    return [] if fits else [f"Not run: {SHARED_MEMORY} has no room for them."]


def _warm(name: str, settings: BenchOptions, jobs: Sequence[Job]) -> Section:
    """On tmpfs a flush costs nothing, so tools that flush and tools that do not can be compared."""
    model = settings.model
    if notes := no_room_in_memory(model):
        return Section(name, "Conversions to tmpfs", notes=notes)
    with tempfile.TemporaryDirectory(prefix="fastconv-", dir=SHARED_MEMORY) as folder:
        system.preload(model.files)
        track = Track(settings, Path(folder), cold=False)
        entries = (entry for job in jobs for entry in track.entries(job, settings.full))
        contenders = [track.copy(), track.parallel_copy(), *entries]
        title = f"Conversions of {model}: whole process, warm cache, output on {system.file_system(Path(folder))}"
        return race(name, title, contenders, settings.effort(), track.notes)


def cold_conversions(settings: BenchOptions) -> Section:
    model = settings.model
    if not (system.can_evict(settings.scratch) and system.can_evict(model.path)):
        return Section("disk", "Conversions to disk", notes=["Not run: the folder is in memory. Name one with --dir."])
    settings.need_space(2 * model.size)
    track = Track(settings, settings.scratch, cold=True)
    contenders = [track.copy(), track.parallel_copy(), *(entry for job in _JOBS for entry in track.entries(job, False))]
    title = f"Conversions of {model}: whole process, cold cache, flushed to {system.file_system(settings.scratch)}"
    return race("disk", title, contenders, settings.effort(), track.notes)
