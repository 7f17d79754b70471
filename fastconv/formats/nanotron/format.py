"""nanotron: `model_config.json`, and under `model/` a file for each parameter and tensor-parallel rank."""

from __future__ import annotations

import re
from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families import describe
from fastconv.formats.base import Checkpoint, Format, Option, Options, Source, Target, flag
from fastconv.formats.megatron.rank_files import OPTIMIZER_STATE
from fastconv.formats.nanotron.config import FIELDS, MODEL_CONFIG, model_config_for, read_config
from fastconv.formats.nanotron.files import as_shards, count_layers, parameter_files, read_parameters
from fastconv.io.json_files import json_bytes, read_marker
from fastconv.io.location import Location
from fastconv.planning.layout import Layout
from fastconv.planning.model import EMBED, HEAD, Model
from fastconv.planning.plan import Document, OutputFile
from fastconv.planning.table import Row, Table

_LATEST = "latest.txt"
_EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"
_LAYER = "model.decoder.{layer}.pp_block"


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
        path = folder / MODEL_CONFIG
        layout, parameters = read_parameters(folder)
        has_biases = any(key.endswith("qkv_proj.bias") for key in parameters)
        config, stored, options = read_config(folder, source, has_biases)
        if (folder / "optimizer").is_dir():
            source.notes.dropped["optimizer"] = OPTIMIZER_STATE

        model = describe(config, path if source.config is None else "the given config")
        self.check(model)
        layout = replace(layout, layers=count_layers(folder, parameters, layout, model.size("layer")))
        shards = as_shards(folder, parameters, model, layout, self.table(model, layout, options))
        return Checkpoint(layout, shards, config, str(path), options, stored)

    def needed_options(self, model: Model, layout: Layout) -> dict[str, str]:
        return {"rope_interleaved": "the tensors do not show whether rope_interleaved is on. Say so with --src-opt."}

    def arrange(self, model: Model, layout: Layout) -> Layout:
        return replace(layout, layers=layout.layers or _own_placement(model, layout.pp)[0]).fitted(model.counts)

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        return self.dialect(model).applied(_table(bool(options["rope_interleaved"])))

    def files(self, target: Target) -> list[OutputFile]:
        model, layout = target.model, target.layout
        layers, head_stage = _own_placement(model, layout.pp)
        table = self.table(model, layout, target.options)
        files = parameter_files(target, table, head_stage if layout.layers == layers else layout.pp - 1)
        return [*files, Document(MODEL_CONFIG, json_bytes(model_config_for(target, self.fields_for(model))))]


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
