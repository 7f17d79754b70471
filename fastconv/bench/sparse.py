"""Checkpoints of any size and format that take no room: true headers, and holes where the weights would be."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastconv.api import plan
from fastconv.families import describe
from fastconv.formats.folders import config_file, in_shards, safetensors_file
from fastconv.formats.hf import DEFAULT_SHARD_SIZE
from fastconv.io.dtypes import BF16
from fastconv.io.json_files import json_bytes
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Config
from fastconv.planning.placement import RankMap
from fastconv.planning.plan import Document, Output, OutputFile

LLAMA_405B: Config = {
    "model_type": "llama",
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def write_sparse(folder: Path, config: Config, to: str = "hf", **keywords: Any) -> None:
    """Writes a bf16 language model whose weights are all zero. `keywords` are those of `fastconv.plan`."""
    with tempfile.TemporaryDirectory(prefix="fastconv-") as scratch:
        _write_frames(Path(scratch), _hf_files(config))
        _write_frames(folder, plan(scratch, to, **keywords).files)


def _hf_files(config: Config) -> list[OutputFile]:
    model = describe(config, "the config")
    rank_map = RankMap(model, model.table, Layout().fitted(model.counts), Rank())
    outputs = [Output(s.key, BF16, rank_map.shape(s.row), ()) for s in rank_map.slots() if s.row.part not in model.ties]
    groups = enumerate(in_shards(outputs, DEFAULT_SHARD_SIZE))
    files = [safetensors_file(f"{number}.safetensors", group, None) for number, group in groups]
    index = {"weight_map": {output.key: file.name for file in files for output in file.outputs}}
    return [*files, Document("model.safetensors.index.json", json_bytes(index)), config_file(config)]


def _write_frames(folder: Path, files: Iterable[OutputFile]) -> None:
    for file in files:
        path = folder / file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(file, Document):
            path.write_bytes(file.read_bytes())
            continue
        with path.open("wb") as stream:
            stream.truncate(file.size)
            for offset, data in file.frame.records([0] * len(file.outputs)):  # A checksum of 0 is one not recorded.
                stream.seek(offset)
                stream.write(data)
