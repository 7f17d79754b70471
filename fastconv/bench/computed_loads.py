"""Loads onto a GPU that quantize, merge or dequantize on the way, beside a pinned upload."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fastconv import api, loading
from fastconv.bench import models, plain, system
from fastconv.bench.loads import LoadTrack, pinned_upload
from fastconv.bench.plain import Tensors
from fastconv.bench.timing import OURS, Contender, Section
from fastconv.bench.workload import BenchOptions, Workload
from fastconv.errors import FastconvError


def _contender(track: LoadTrack, work: str, source: Workload, **keywords: Any) -> Contender:
    """It must give the CPU's bits. Its rate counts the source's bytes, which are what crosses the bus."""
    load = partial(loading.load, source.path, "vllm", threads=track.threads, **keywords)

    def is_right(got: Tensors) -> bool:
        return plain.same_tensors(got, load(device="cpu"))

    system.preload(source.files)
    return track.contender(work, OURS, partial(load, device=track.device), is_right)._replace(size=source.size)


def _contenders(track: LoadTrack, model: Workload, folder: Path) -> Iterator[Contender]:
    """The adapters and the quantized sources are made in `folder`."""
    yield _contender(track, "to fp8", model, quant="fp8")
    shapes = {output.key: output.shape for file in api.plan(model.path, "hf").tensor_files for output in file.outputs}
    for rank in (16, 64):
        models.write_adapter(folder / f"rank-{rank}", shapes, rank)
        yield _contender(track, f"merge rank {rank}", model, lora=folder / f"rank-{rank}")
    for scheme in ("fp8-block", "nvfp4"):
        api.convert(model.path, folder / scheme, "hf", quant=scheme)
        yield _contender(track, f"from {scheme}", Workload.at(folder / scheme, scheme), dtype="bf16")


def gpu_computed_loads(settings: BenchOptions) -> Section:
    model, track = settings.model, LoadTrack(settings, on_gpu=True)
    title = f"Computing while {model} is loaded onto {torch.cuda.get_device_name()}, with GB/s of the source"
    settings.need_space(2 * model.size)
    with tempfile.TemporaryDirectory(dir=settings.scratch) as folder:
        contenders = [pinned_upload(track, settings)]
        try:
            for contender in _contenders(track, model, Path(folder)):
                contenders.append(contender)
        except FastconvError as error:  # Such as for a model that is quantized already.
            track.notes.append(f"Left out the remaining rows: {str(error).splitlines()[0]}")
        return track.race(title, contenders)
