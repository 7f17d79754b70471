"""Conversions to GGUF, beside `cp` and llama.cpp's own quantizer."""

from __future__ import annotations

import json
import shutil
from dataclasses import replace
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

from fastconv import api
from fastconv.bench.conversions import Case, CommandTrack, track_in_memory
from fastconv.bench.timing import Contender, Section
from fastconv.bench.workload import BenchOptions, Workload
from fastconv.io.gguf import read_gguf
from fastconv.io.json_files import read_json
from fastconv.io.view import File
from fastconv.pipeline.target import Plan
from fastconv.run.cores import own_cores

_PEER, _FILE = "llama-quantize", "model.gguf"
_FURTHER_MIXES = ("q2_k", "q3_k_m", "iq4_xs", "iq4_nl", "q4_0", "q4_k_s", "q5_k_m", "q6_k")


def gguf_conversions(settings: BenchOptions) -> Section:
    model = settings.model
    target: dict[str, Any] = {"to": "gguf"}
    if not settings.source:
        target["tokenizer"] = _write_tokenizer(settings.scratch / "tokenizer", model)
    # Every tool gets the threads that K-quants take by default.
    own = replace(settings, source=str(model.path), threads=settings.asked_threads or own_cores())
    with track_in_memory(own) as track:
        contenders = [track.copy()]
        for mix in ("q8_0", "q4_k_m", *(_FURTHER_MIXES if settings.full else ())):
            ours = list(track.entries(Case(f"to gguf, {mix}", target | {"quant": mix}), with_peers=False))
            contenders += ours
            if ours and shutil.which(_PEER) and (settings.full or mix == "q4_k_m"):
                contenders.append(_peer(own, track, ours[0].work, target, mix))
        if not shutil.which(_PEER):
            track.notes.append(f"Not on PATH: {_PEER}.")
        return track.race(f"{model} to GGUF", contenders)


def _peer(settings: BenchOptions, track: CommandTrack, work: str, target: dict[str, Any], mix: str) -> Contender:
    """It is spared its converter: it starts from an unquantized GGUF file, which is made beforehand."""
    model, plain = settings.model, settings.scratch / "as-gguf"
    if not plain.exists():
        settings.need_space(2 * model.size)
        api.convert(model.path, plain, **target)
    script = 'mkdir "$0" && exec "$@"'
    command = ("sh", "-c", script, track.out, _PEER, plain / _FILE, track.out / _FILE, mix, settings.threads)
    is_right = partial(_has_our_tensors, track.out / _FILE, api.plan(model.path, quant=mix, **target))
    return track.contender(work, _PEER, model, command, is_right)


def _has_our_tensors(path: Path, planned: Plan) -> bool:
    """Their bytes are not compared, since those depend on how llama.cpp was compiled."""
    ours = {output.key: output.size for output in planned.tensor_files[0].outputs}
    return ours == {entry.name: entry.size for entry in read_gguf(File.at(path)).tensors}


def _write_tokenizer(folder: Path, model: Workload) -> Path:
    """Byte-level BPE of the model's size, since reading and writing that is part of the work."""
    size = read_json(model.path / "config.json")["vocab_size"]
    letters = [chr(0x100 + byte) for byte in range(256)]
    merges = list(islice(product(letters, repeat=2), size - len(letters)))
    vocab = {token: id for id, token in enumerate([*letters, *map("".join, merges)])}
    tokenizer = {"pre_tokenizer": {"type": "ByteLevel"}, "model": {"type": "BPE", "vocab": vocab, "merges": merges}}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, indent=2))
    return folder
