"""Building a ready transformers model, beside transformers' own `from_pretrained`."""

from __future__ import annotations

import io
import mmap
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from importlib import import_module
from typing import Any

import torch

from fastconv.bench import plain
from fastconv.bench.loads import LoadTrack
from fastconv.bench.plain import Tensors
from fastconv.bench.timing import OURS, NotRun, Section
from fastconv.bench.workload import BenchOptions
from fastconv.pretrained import from_pretrained
from fastconv.structure.skeleton import quietly

_WORK = "a model in memory"


def _in_memory(build: Callable[[], Any]) -> Tensors:
    """transformers may only map a file. Reading a byte of each page is the least that using the model costs."""
    tensors: Tensors = build().state_dict()
    for tensor in tensors.values():
        tensor.reshape(-1).view(torch.uint8)[:: mmap.PAGESIZE].sum()
    return tensors


def model_builds(settings: BenchOptions, cold: bool = False) -> Section:
    if not settings.model.safetensors:
        raise NotRun("it needs a Hugging Face folder of safetensors files.")
    folder, track = settings.model.path, LoadTrack(settings, cold)

    def theirs() -> Any:
        with quietly(), redirect_stderr(io.StringIO()):  # It draws a progress bar.
            return import_module("transformers").AutoModelForCausalLM.from_pretrained(folder, dtype="auto")

    def is_right(got: Tensors) -> bool:
        return plain.same_tensors(got, theirs().state_dict())

    def ours() -> Any:
        return from_pretrained(folder, threads=track.threads)

    tools = {OURS: ours, "transformers": theirs}
    contenders = [track.contender(_WORK, tool, partial(_in_memory, build), is_right) for tool, build in tools.items()]
    return track.race(f"Building {settings.model} {track}, and reading a byte of each page", contenders)
