"""Whole conversions, each in a process of its own, beside `cp` and the other tools."""

from __future__ import annotations

import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
from fastconv.bench.timing import OURS, Contender, NotRun, Sample, Section, race
from fastconv.bench.workload import BenchOptions, Workload
from fastconv.errors import FastconvError, Mismatch, SystemFailure
from fastconv.pipeline.target import Plan
from fastconv.run.to_files.local.disk import free_space
from fastconv.verify.staged import check_staged
from fastconv.verify.torch_executor import one_band, tiles

COMMAND = (sys.executable, "-m", "fastconv")
_SHARED_MEMORY = Path("/dev/shm")


class Peer(NamedTuple):
    tool: str
    script: str
    needs: str | None = None


class Case(NamedTuple):
    """`target` and `origin` are keywords of `convert`. With `origin`, the model is first put in that format."""

    work: str
    target: dict[str, Any]
    peers: Sequence[Peer] = ()
    origin: dict[str, Any] | None = None
    merges: bool = False


_META, _RTP, _FP8 = {"to": "meta", "tp": 2}, {"to": "rtp-llm"}, {"to": "hf", "quant": "fp8"}
_SCRIPT = "torch script"
_CASES = (
    Case("to meta, TP 2", _META, [Peer(_SCRIPT, "meta")]),
    Case("to rtp-llm", _RTP, [Peer(_SCRIPT, "rtp-llm")]),
    Case("rtp-llm to hf", {"to": "hf"}, origin=_RTP),
    Case("to fp8", _FP8, [Peer(_SCRIPT, "fp8"), Peer("llmcompressor", "llmcompressor", "llmcompressor")]),
    Case("to nvfp4", {"to": "hf", "quant": "nvfp4"}, [Peer("llmcompressor", "llmcompressor-nvfp4", "llmcompressor")]),
    Case("to nvfp4-search", {"to": "hf", "quant": "nvfp4-search"}),
    Case("LoRA, to fp8", _FP8, [Peer(_SCRIPT, "fp8")], merges=True),
    Case("megatron to nanotron", {"to": "nanotron", "tp": 4}, origin={"to": "megatron", "tp": 2, "pp": 2}),
)
_MORE_CASES = (
    Case("LoRA", {"to": "hf"}, [Peer(_SCRIPT, "merge"), Peer("peft", "peft", "peft")], merges=True),
    Case("to hf", {"to": "hf"}),
    Case("to torchtune", {"to": "torchtune"}),
    Case("to vllm, TP 4", {"to": "vllm", "tp": 4}),
    Case("to megatron, TP 2, PP 2", {"to": "megatron", "tp": 2, "pp": 2}),
    Case("to megatron-dist, TP 2", {"to": "megatron-dist", "tp": 2}),
    Case("meta to hf", {"to": "hf"}, origin=_META),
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


class CommandTrack:
    """Runs commands that write to one place, from a warm or a cold cache."""

    def __init__(self, settings: BenchOptions, folder: Path, cold: bool) -> None:
        self._settings, self.out, self._cold = settings, folder / "out", cold
        self.notes: list[str] = []

    def race(self, title: str, contenders: Sequence[Contender]) -> Section:
        place = "cold cache, flushed to" if self._cold else "warm cache, output on"
        title = f"{title}: whole process, {place} {system.file_system(self.out.parent)}"
        return race(title, contenders, self._settings.effort(), self.notes)

    def _run(self, source: Workload, command: Sequence[object]) -> Sample:
        shutil.rmtree(self.out, ignore_errors=True)
        if self._cold:
            system.run_process("sync")  # Freeing the last output's blocks must not fall on this contender.
            system.evict(source.files)
        if not self._settings.quick:
            system.touch_free_memory(int(source.size * (2.2 if self._cold else 1.2)))
        return system.run_process(*command)

    def contender(
        self, work: str, tool: str, source: Workload, command: Sequence[object], is_right: Callable[[], bool]
    ) -> Contender:
        def check() -> bool:
            if not self._cold:
                system.preload(source.files)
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

    def entries(self, case: Case, with_peers: bool) -> Iterator[Contender]:
        target = dict(case.target)
        try:
            source = self._source(case)
            if case.merges:
                target["lora"] = self._adapter()
            planned = api.plan(source.path, **target)
        except SystemFailure:
            raise
        except FastconvError as error:
            self.notes.append(f"Left out {case.work}: {str(error).splitlines()[0]}")
            return
        flags = [f"--{name}={value}" for name, value in target.items() if name != "options"]
        flags += [f"--opt={name}={value}" for name, value in target.get("options", {}).items()]
        command = (*COMMAND, "convert", source.path, self.out, *flags, "--threads", self._settings.threads)
        origin = Origin(source.path, lora=target.get("lora"))
        yield self.contender(case.work, OURS, source, command, partial(self._holds, origin, planned))
        for peer in case.peers if with_peers and source.safetensors else ():
            folders = (source.path, self.out, *([target["lora"]] if case.merges else []))
            script = (sys.executable, "-m", "fastconv.bench.scripts", peer.script, *folders)
            matches = partial(self._matches_ours, source, target)
            yield self.contender(case.work, peer.tool, source, script, matches)._replace(needs=peer.needs)

    def _holds(self, origin: Origin, planned: Plan) -> bool:
        """Checking every weight takes many times as long as converting it, so it is done once, and in a full run."""
        try:
            check_staged(origin, None, planned, self.out, tiles if self._settings.full and not self._cold else one_band)
        except Mismatch:
            return False
        return True

    def _matches_ours(self, source: Workload, target: dict[str, Any]) -> bool:
        with tempfile.TemporaryDirectory(dir=self._settings.scratch) as folder:
            api.convert(source.path, Path(folder, "ours"), sync=False, **target)
            return _agree(_read(self.out), _read(Path(folder, "ours")), exactly="lora" not in target)

    def _source(self, case: Case) -> Workload:
        model = self._settings.model
        if case.origin is None:
            return model
        folder = self._settings.scratch / f"as-{case.origin['to']}"
        if not folder.exists():
            self._settings.need_space(3 * model.size)
            api.convert(model.path, folder, **case.origin)
        return Workload.at(folder, model.name)

    def _adapter(self) -> Path:
        folder = self._settings.scratch / "adapter"
        if not folder.exists():
            files = api.plan(self._settings.model.path, "hf").tensor_files
            write_adapter(folder, {output.key: output.shape for file in files for output in file.outputs})
        return folder


@contextmanager
def track_in_memory(settings: BenchOptions) -> Iterator[CommandTrack]:
    """On tmpfs a flush costs nothing, so tools that flush and tools that do not can be compared."""
    if not _SHARED_MEMORY.is_dir() or (free_space(_SHARED_MEMORY) or 0) < 1.5 * settings.model.size:
        raise NotRun(f"{_SHARED_MEMORY} has no room for the output.")
    with tempfile.TemporaryDirectory(prefix="fastconv-", dir=_SHARED_MEMORY) as folder:
        yield CommandTrack(settings, Path(folder), cold=False)


def _race(settings: BenchOptions, track: CommandTrack, cases: Sequence[Case], with_peers: bool) -> Section:
    entries = (entry for case in cases for entry in track.entries(case, with_peers))
    return track.race(f"Conversions of {settings.model}", [track.copy(), track.parallel_copy(), *entries])


def warm_conversions(settings: BenchOptions) -> Section:
    with track_in_memory(settings) as track:
        return _race(settings, track, _CASES + _MORE_CASES if settings.full else _CASES, settings.full)


def expert_conversions(settings: BenchOptions) -> Section:
    """On a model of its own, with many small tensors."""
    case = Case("to vllm, TP 8", {"to": "vllm", "tp": 8, "options": {"moe_backend": "triton"}})
    with settings.with_model("a DeepSeek-shaped model") as own, track_in_memory(own) as track:
        return _race(own, track, [case], with_peers=False)


def hybrid_conversions(settings: BenchOptions) -> Section:
    """From a training run's chunks, of which each expert and each piece of a mixer has its own."""
    case = Case("megatron-dist to hf", {"to": "hf"}, origin={"to": "megatron-dist", "tp": 2, "ep": 4})
    with settings.with_model("a Nemotron-shaped model") as own, track_in_memory(own) as track:
        return _race(own, track, [case], with_peers=False)


def cold_conversions(settings: BenchOptions) -> Section:
    if not (system.can_evict(settings.scratch) and system.can_evict(settings.model.path)):
        raise NotRun("the folder is in memory. Name one with --dir.")
    settings.need_space(2 * settings.model.size)
    return _race(settings, CommandTrack(settings, settings.scratch, cold=True), _CASES, with_peers=False)
