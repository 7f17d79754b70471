"""nanotron: `model_config.json`, and under `model/` a file for each parameter and tensor-parallel rank."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families import describe
from fastconv.formats.base import Checkpoint, Format, Option, Options, Source, Target, flag
from fastconv.formats.folders import safetensors_file
from fastconv.formats.megatron.rank_files import note_training_state
from fastconv.formats.nanotron.config import (
    FIELDS,
    MODEL_CONFIG,
    config_from,
    model_config_for,
    read_model_config,
    unknown_fields,
)
from fastconv.formats.nanotron.files import (
    TENSOR,
    ParameterFile,
    ShardName,
    check_metadata,
    file_name,
    read_parameters,
    shard_metadata,
)
from fastconv.formats.record import RECORD
from fastconv.io.json_files import json_bytes, read_marker
from fastconv.io.location import Location
from fastconv.notes import Risk
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import EMBED, HEAD, Config, Model
from fastconv.planning.pattern import Indivisible
from fastconv.planning.placement import RankMap
from fastconv.planning.plan import Document, OutputFile
from fastconv.planning.table import Row, Table
from fastconv.settings.checks import check_head_count

_LATEST = "latest.txt"
_EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"
_LAYER = "model.decoder.{layer}.pp_block"
_NUMBERED = re.compile(r"model\.decoder\.([0-9]{1,6})\.")


def _table(interleaved: bool) -> Table:
    rotary = "freq pair" if interleaved else "channel"
    qkv = f"(q: [head] {rotary} | k: [kv_head] {rotary} | v: [kv_head] channel)"
    return Table((
        Row(_EMBEDDING,                                  EMBED,               "[vocab] dim", "first"),
        Row(f"{_LAYER}.input_layernorm.weight",          "attn_norm.weight",  "dim"),
        Row(f"{_LAYER}.attn.qkv_proj.weight",            "*.weight",          f"{qkv} dim"),
        Row(f"{_LAYER}.attn.qkv_proj.bias",              "*.bias",            qkv),
        Row(f"{_LAYER}.attn.o_proj.weight",              "attn_out.weight",   "dim ([head] channel)"),
        Row(f"{_LAYER}.post_attention_layernorm.weight", "mlp_norm.weight",   "dim"),
        Row(f"{_LAYER}.mlp.gate_up_proj.weight",         "*.weight",          "(gate: [ffn] | up: [ffn]) dim"),
        Row(f"{_LAYER}.mlp.down_proj.weight",            "down.weight",       "dim [ffn]"),
        Row("model.final_layer_norm.pp_block.weight",    "final_norm.weight", "dim", "last"),
        Row("model.lm_head.pp_block.weight",             HEAD,                "[vocab] dim", "last", unless_tied=True),
    ))  # fmt: skip


class Nanotron(Format):
    name = "nanotron"
    summary = "nanotron: model_config.json, and a safetensors file per parameter and rank"
    axes = ("tp", "pp")
    own_files = (MODEL_CONFIG, _LATEST, "config.yaml", "checkpoint_metadata.json")
    owns_config = False
    derives_head_size = True
    fields = FIELDS
    options = (
        Option("rope_interleaved", None, f"false when writing; {MODEL_CONFIG}'s when reading", flag, recalled=False),
    )

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        own = (folder / "model/model").is_dir() or ((folder / MODEL_CONFIG).exists() and (folder / "model").is_dir())
        return file is None and (own or ((folder / _LATEST).exists() and any(folder.glob("*/model/model"))))

    def open(self, source: Source) -> Checkpoint:
        folder = _step_folder(source.folder)
        layout, parameters = read_parameters(folder)
        path, config, interleaved = folder / MODEL_CONFIG, source.config, source.options["rope_interleaved"]
        if not path.exists() and (config is None or interleaved is None):
            raise FastconvError(
                f"{path}: this file is missing. Restore it, or pass --config and --src-opt rope_interleaved=true|false."
            )
        stored = read_model_config(path) if path.exists() else {}
        source.warn_of_unknown(path, unknown_fields(stored))
        if config is None:
            config = config_from(stored, any(key.endswith("qkv_proj.bias") for key in parameters), source.notes)
        elif stored:
            check_head_count(config, stored["num_attention_heads"], f"{path}: num_attention_heads")
        if interleaved is None:
            _check_rotary_order(folder, stored, source)
        options = {"rope_interleaved": stored["rope_interleaved"] if interleaved is None else interleaved}
        if (folder / "optimizer").is_dir():
            note_training_state({"optimizer": True}, source.notes)

        model = describe(config, path if source.config is None else "the given config")
        self.check(model)
        layout = replace(layout, layers=_count_layers(folder, parameters, layout, model.size("layer")))
        shards = _shards(folder, parameters, model, layout, self.table(model, layout, options))
        return Checkpoint(layout, shards, config, str(path), options, stored)

    def needed_options(self, model: Model, layout: Layout) -> dict[str, str]:
        return {"rope_interleaved": "the tensors do not show whether rope_interleaved is on. Say so with --src-opt."}

    def arrange(self, model: Model, layout: Layout) -> Layout:
        return replace(layout, layers=layout.layers or _own_placement(model, layout.pp)[0]).fitted(model.counts)

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        return self.dialect(model).applied(_table(bool(options["rope_interleaved"])))

    def files(self, target: Target) -> list[OutputFile]:
        model, layout = target.model, target.layout
        table = self.table(model, layout, target.options)
        layers, head_stage = _own_placement(model, layout.pp)
        files: list[OutputFile] = []
        for rank, outputs in target.outputs.items():
            rank_map = RankMap(model, table, layout, rank)
            rows = {slot.key: slot.row for slot in rank_map.slots()}
            for output in outputs:
                row, data = rows[output.key], [output._replace(key=TENSOR)]
                if blocks := rank_map.blocks(row):
                    stage = head_stage if row.part == HEAD and layout.layers == layers else rank.pp
                    name = file_name(output.key, ShardName(stage, layout.pp, rank.tp, layout.tp))
                    files.append(safetensors_file(name, data, shard_metadata(output.shape, blocks, layout.tp)))
                elif rank.tp == 0:
                    files.append(safetensors_file(file_name(output.key, None), data, {}))
        return [*files, Document(MODEL_CONFIG, json_bytes(model_config_for(target, self.fields_for(model))))]


def _check_rotary_order(folder: Location, stored: Config, source: Source) -> None:
    """A trainer's files say what it computed with. Those of an importer that wrote Llama's class may not."""
    imported = not any((folder / name).exists() for name in (RECORD, "checkpoint_metadata.json", "config.yaml"))
    if imported and stored.get("is_llama_config") and not stored["rope_interleaved"]:
        source.notes.refuse_unless_accepted(
            Risk.GUESSES,
            f"{folder / MODEL_CONFIG}: rope_interleaved is false, but from September 2024 to March 2025 nanotron's "
            "importer wrote that for interleaved weights. Pass --src-opt rope_interleaved=true if it made this folder "
            "then, and otherwise false.",
        )


def _own_placement(model: Model, stages: int) -> tuple[tuple[int, ...], int]:
    """The layers of each stage and the head's stage, as nanotron balances them by its estimate of their cost."""
    dim, layers = model.size("dim"), model.size("layer")
    width = model.size("ffn") if "ffn" in model.sizes else 0  # Without a dense MLP, the table refuses it.
    cost = 4 * dim * dim + 3 * width * dim
    total = layers * cost + model.size("vocab") * dim
    counts, stage = [0] * stages, 0
    for layer in range(layers):
        counts[stage] += 1
        stage += (layer + 1) * cost > total * ((stage + 1) / stages)
    stage += layers * cost > total * ((stage + 1) / stages)  # The final norm costs nothing, but may move on again.
    return tuple(counts), stage


def _step_folder(folder: Location) -> Location:
    if (folder / "model").is_dir() or not (folder / _LATEST).exists():
        return folder
    step = read_marker(folder / _LATEST)
    if not re.fullmatch(r"[0-9]+", step) or not (folder / step).is_dir():
        raise FastconvError(f"{folder / _LATEST}: it names the step {step!r}, which is not here. Pass a step's folder.")
    return folder / step


def _count_layers(
    folder: Location, parameters: dict[str, list[ParameterFile]], layout: Layout, total: int
) -> tuple[int, ...]:
    stages = {}
    for key, (first, *_) in parameters.items():
        if match := _NUMBERED.match(key):
            if int(match[1]) >= total:
                raise FastconvError(
                    f"{first.path}: the config has {total} layers, so this one is left over. "
                    "Check that the config belongs to these weights."
                )
            if first.place or int(match[1]) not in stages:
                stages[int(match[1])] = first.place.stage if first.place else 0
    if (missing := next((layer for layer in range(total) if layer not in stages), None)) is not None:
        raise FastconvError(
            f"{folder / 'model/model/decoder' / str(missing)}: the config has {total} layers, but this one is missing. "
            "Check that the checkpoint is complete and that the config belongs to it."
        )
    return tuple(list(stages.values()).count(stage) for stage in range(layout.pp))


def _shards(
    folder: Location, parameters: dict[str, list[ParameterFile]], model: Model, layout: Layout, table: Table
) -> list[Shard]:
    """Layer numbers are global, so each rank takes its keys whatever stage their names give."""
    held: dict[Rank, dict[str, Stored]] = {rank: {} for rank in layout.ranks()}
    unused = dict(parameters)
    for rank, tensors in held.items():
        rank_map = RankMap(model, table, layout, rank)
        for slot in rank_map.slots():
            if files := parameters.get(slot.key):
                unused.pop(slot.key, None)
                file = files[rank.tp % len(files)]
                tensors[slot.key] = Stored.whole(file.path, file.view)
                with suppress(Indivisible):  # Binding explains a shape that does not fit.
                    if file.view.shape == rank_map.shape(slot.row) and (blocks := rank_map.blocks(slot.row)):
                        check_metadata(file, blocks, layout.tp)
    held[Rank()] |= {key: Stored.whole(files[0].path, files[0].view) for key, files in unused.items()}
    return [Shard(rank, str(folder / "model"), tensors) for rank, tensors in held.items()]
