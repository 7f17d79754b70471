"""From what a training run saved to `hf`, beside `cp` and accelerate's merger."""

from __future__ import annotations

import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from fastconv.arguments import Origin
from fastconv.bench.conversions import Case, track_in_memory
from fastconv.bench.plain import same_bits
from fastconv.bench.timing import Section
from fastconv.bench.workload import BenchOptions
from fastconv.io.distcp import INDEX, Chunk, Chunked, Item, index_bytes
from fastconv.io.json_files import json_bytes
from fastconv.loading import load
from fastconv.run.to_files.local.disk import flush

_RANKS = 4
_WORK = f"dcp of {_RANKS} ranks to hf"


def training_conversions(settings: BenchOptions) -> Section:
    original = settings.model
    settings.need_space(original.size)
    with tempfile.TemporaryDirectory(dir=settings.scratch) as saved:
        _write_dcp(original.path, Path(saved))
        own = replace(settings, source=saved)
        with track_in_memory(own) as track:
            merger = (sys.executable, "-m", "fastconv.bench.scripts", "accelerate", saved, track.out)
            is_right = partial(_is_merged, track.out, original.path)
            peer = track.contender(_WORK, "accelerate", own.model, merger, is_right)._replace(needs="accelerate")
            ours = track.entries(Case(_WORK, {"to": "hf"}), with_peers=False)
            return track.race(f"{original} as FSDP saves it", [track.copy(), *ours, peer])


def _write_dcp(source: Path, folder: Path) -> None:
    """As `dcp.save` lays it out: a file for each rank, with a `torch.save` of its rows of each tensor."""
    names = [f"__{rank}_0.distcp" for rank in range(_RANKS)]
    index = {}
    with ExitStack() as stack:
        streams = [stack.enter_context((folder / name).open("wb")) for name in names]
        for key, tensor in load(source).items():
            index[key] = Chunked(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), [])
            pieces = tensor.chunk(_RANKS) if tensor.ndim else [tensor]
            for rank, piece in enumerate(pieces):
                stream, offset = streams[rank], streams[rank].tell()
                torch.save(piece.clone(), stream)
                start = tuple(0 if axis else rank * len(pieces[0]) for axis in range(tensor.ndim))
                index[key].chunks.append(
                    Chunk(start, tuple(piece.shape), Item(names[rank], offset, stream.tell() - offset))
                )
    (folder / INDEX).write_bytes(index_bytes(index, {}))
    (folder / "config.json").write_bytes(json_bytes(Origin(source).open(None, None).weights.model.config))
    for name in names:
        flush(folder / name)  # Or writing it back would take a core from some contender.


def _is_merged(out: Path, original: Path) -> bool:
    got, want = load_file(out / "model.safetensors"), load(original)
    return got.keys() == want.keys() and all(same_bits(got[key], want[key]) for key in want)
