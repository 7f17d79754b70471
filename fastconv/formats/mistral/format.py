"""Mistral's own releases: `consolidated.safetensors` and `params.json`, with Meta's names and rotary order."""

from __future__ import annotations

from fastconv.errors import FastconvError, naming
from fastconv.families.llama import MISTRAL
from fastconv.families.mixtral import MIXTRAL
from fastconv.formats.base import Checkpoint, Source, Target
from fastconv.formats.folders import CONFIG, folder_config, read_shard, safetensors_files
from fastconv.formats.hf import WEIGHT_FILES
from fastconv.formats.meta.format import OUTPUT, ROWS, Consolidated, read_ranks, shard_files
from fastconv.formats.meta.params import PARAMS
from fastconv.formats.mistral.params import FIELDS, settings_from, unknown_params
from fastconv.io.json_files import json_bytes, read_json
from fastconv.io.location import Location, is_listed
from fastconv.planning.binding import Shard
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import HEAD
from fastconv.planning.plan import Document, OutputFile
from fastconv.planning.table import Row
from fastconv.settings import known
from fastconv.settings.checks import check_head_count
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


class Mistral(Consolidated):
    name = "mistral"
    summary = "Mistral's own releases: consolidated.safetensors and params.json"
    shards_by_size = True
    own_files = (PARAMS, "*.index.json")
    rows = (*ROWS, Row(OUTPUT, HEAD, "[vocab] dim", unless_tied=True), *_EXPERT_ROWS)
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
        return read_ranks(source.folder)
    return [read_shard(path)]
