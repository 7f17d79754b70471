"""The benchmark's sections, and the machine that they ran on."""

from __future__ import annotations

import platform
import re
import tempfile
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from fastconv.bench import computed_loads, conversions, gguf, groups, kernels, planning, remote, system, training
from fastconv.bench.lazy_loads import lazy_loads
from fastconv.bench.loads import gpu_loads, loads
from fastconv.bench.pretrained import model_builds
from fastconv.bench.start_up import start_up
from fastconv.bench.timing import NotRun, Section
from fastconv.bench.workload import BenchOptions
from fastconv.errors import FastconvError
from fastconv.run.cores import cpu_count
from fastconv.run.machine import gpu_names, instruction_set, thread_count
from fastconv.version import __version__

SECTIONS: dict[str, Callable[[BenchOptions], Section]] = {
    "kernels": kernels.cpu_kernels,
    "gpu-kernels": kernels.gpu_kernels,
    "gpu-calls": kernels.gpu_calls,
    "convert": conversions.warm_conversions,
    "experts": conversions.expert_conversions,
    "hybrid": conversions.hybrid_conversions,
    "gguf": gguf.gguf_conversions,
    "training": training.training_conversions,
    "load": loads,
    "lazy": lazy_loads,
    "model": model_builds,
    "gpu-load": gpu_loads,
    "gpu-computed": computed_loads.gpu_computed_loads,
    "gpu-lazy": partial(lazy_loads, on_gpu=True),
    "disk": conversions.cold_conversions,
    "cold-load": partial(loads, cold=True),
    "gpu-cold-load": partial(loads, cold=True, on_gpu=True),
    "cold-lazy": partial(lazy_loads, cold=True),
    "cold-model": partial(model_builds, cold=True),
    "cold-group": groups.cold_groups,
    "s3-load": remote.s3_loads,
    "s3-load-light": remote.light_loads,
    "s3-convert": remote.s3_conversions,
    "s3-group": groups.groups,
    "s3-group-experts": groups.expert_groups,
    "start": start_up,
    "plan": planning.expert_planning,
}
_WAITING = re.compile("disk|cold|s3")  # Sections that wait for a disk or a server may take minutes.


def why_no_gpu() -> str | None:
    try:
        if not gpu_names():
            return "there is no GPU."
    except FastconvError as error:
        return str(error)
    return None if torch.cuda.is_available() else "torch sees no GPU. Install a CUDA build of torch."


def machine(threads: int) -> dict[str, object]:
    return {
        "fastconv": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cpu": system.cpu_name(),
        "instruction_set": instruction_set(),
        "cores": cpu_count(),
        "threads": threads,
        "gpu": None if why_no_gpu() else torch.cuda.get_device_name(),
    }


def chosen_sections(only: Sequence[str], full: bool) -> list[str]:
    if unknown := [name for name in only if name not in SECTIONS]:
        raise FastconvError(f"--only {unknown[0]}: choose among {', '.join(SECTIONS)}.")
    if (reason := why_no_gpu()) and (asked := [name for name in only if name.startswith("gpu")]):
        raise FastconvError(f"--only {asked[0]}: {reason}")
    possible = [name for name in SECTIONS if not (reason and name.startswith("gpu"))]
    usual = [name for name in possible if full or not _WAITING.search(name)]
    return [name for name in SECTIONS if name in (only or usual)]


def run(
    names: Sequence[str], source: str | None, folder: Path | None, threads: int | None, quick: bool, full: bool
) -> Generator[Section, None, None]:
    count = thread_count(threads)
    torch.set_num_threads(count)
    with tempfile.TemporaryDirectory(prefix="fastconv-bench-", dir=folder) as scratch:
        settings = BenchOptions(Path(scratch).resolve(), source, count, quick, full, asked_threads=threads)
        if source:
            _ = settings.model  # A bad source is refused before anything is measured.
        for name in names:
            try:
                section = SECTIONS[name](settings)
            except NotRun as reason:
                section = Section(f"Section {name}", notes=[f"Not run: {reason}"])
            yield replace(section, name=name)
