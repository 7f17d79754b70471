"""Mistral's own releases: `consolidated.safetensors` and `params.json`, with Meta's names and rotary order."""

from __future__ import annotations

from dataclasses import replace

from fastconv.errors import FastconvError, naming
from fastconv.families.llama import MISTRAL
from fastconv.families.mixtral import MIXTRAL
from fastconv.formats.base import Checkpoint, Format, Options, Source, Target
from fastconv.formats.folders import CONFIG, folder_config, read_indexed, read_stored, safetensors_files
from fastconv.formats.hf import WEIGHT_FILES
from fastconv.formats.meta.format import as_shards, meta_table, read_ranks, shard_files, stored_embedding_split
from fastconv.formats.meta.params import PARAMS
from fastconv.formats.mistral.params import FIELDS, settings_from, unknown_params
from fastconv.io.json_files import json_bytes, read_json
from fastconv.io.location import Location, is_listed
from fastconv.io.weights import without_wrappers
from fastconv.planning.binding import Shard
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import HEAD, Model
from fastconv.planning.plan import Document, OutputFile
from fastconv.planning.table import Row, Table
from fastconv.settings import known
from fastconv.settings.checks import (
    check_head_count,
)
from fastconv.settings.fields import written

_STEM = "consolidated"
_WEIGHT_FILES = (f"{_STEM}.safetensors", f"{_STEM}.safetensors.index.json")

_MLP = "layers.{layer}.feed_forward"
_EXPERT_ROWS = (
    Row(f"{_MLP}.gate.weight",                  "router.weight",      "route dim"),
    Row(f"{_MLP}.experts.{{expert}}.w1.weight", "expert_gate.weight", "[expert_ffn] dim"),
    Row(f"{_MLP}.experts.{{expert}}.w2.weight", "expert_down.weight", "dim [expert_ffn]"),
    Row(f"{_MLP}.experts.{{expert}}.w3.weight", "expert_up.weight",   "[expert_ffn] dim"),
)  # fmt: skip


class Mistral(Format):
    name = "mistral"
    summary = "Mistral's own releases: consolidated.safetensors and params.json"
    shards_by_size = True
    own_files = (PARAMS, "*.index.json")
    owns_config = False
    fields = FIELDS

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        if file is not None and file.name in _WEIGHT_FILES:
            return True
        # Mistral's repositories hold both formats. The config of the other says more.
        if file is None and any(is_listed(folder / name) for name in _WEIGHT_FILES):
            return not any(is_listed(folder / name) for name in WEIGHT_FILES)
        shards = shard_files(folder).values()
        return bool(shards) and (file is None or file in shards) and _has_own_params(folder)

    def open(self, source: Source) -> Checkpoint:
        shards, path = _read_shards(source), source.folder / PARAMS
        layout = Layout(tp=len(shards))
        if not is_listed(path):
            if source.config is None and not is_listed(source.folder / CONFIG):
                raise FastconvError(f"{path}: this file is missing. Restore it, or pass a config with --config.")
            return Checkpoint(layout, shards, folder_config(source), str(source.folder / CONFIG), settings={})
        params, config, stated = read_json(path), source.config, None
        with naming(path):
            source.warn_of_unknown(path, unknown_params(params))
            if not config:
                stated = settings_from(params, source.notes)
                config = (MIXTRAL if stated[known.SPARSE] else MISTRAL).config_for(stated)
        check_head_count(config, params.get("n_heads"), f"{path}: n_heads")
        return Checkpoint(layout, shards, config, str(path), settings=params, rebuilt_from=stated)

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        return self._table(model, layout, "vocab")

    def stored_table(self, model: Model, layout: Layout, options: Options, checkpoint: Checkpoint) -> Table:
        return self._table(model, layout, stored_embedding_split(checkpoint))

    def _table(self, model: Model, layout: Layout, embedding_split: str) -> Table:
        table = meta_table(model, layout, embedding_split)
        rows = [replace(row, unless_tied=True) if row.part == HEAD else row for row in table.rows]
        return self.dialect(model).applied(replace(table, rows=[*rows, *_EXPERT_ROWS]))

    def files(self, target: Target) -> list[OutputFile]:
        params = written(self.fields_for(target.model), target.model.settings)
        weights = safetensors_files(_STEM, target.outputs[Rank()], target.max_shard_size)
        return [*weights, Document(PARAMS, json_bytes(params))]


def _has_own_params(folder: Location) -> bool:
    """The first releases have Meta's file names. Mistral states the MLP's width, and Meta derives it."""
    try:
        params = read_json(folder / PARAMS)
    except FastconvError:  # Opening it as Meta's reports this.
        return False
    return "hidden_dim" in params and "multiple_of" not in params


def _read_shards(source: Source) -> list[Shard]:
    candidates = [source.file] if source.file else [source.folder / name for name in _WEIGHT_FILES]
    path = next(filter(is_listed, candidates), candidates[0])
    if path.suffix == ".pth" or (not is_listed(path) and shard_files(source.folder)):
        return as_shards(*read_ranks(source.folder))
    tensors = read_indexed(path, read_json(path)) if path.suffix == ".json" else read_stored(path)
    return [Shard(Rank(), str(path), without_wrappers(tensors, path))]
