"""vLLM's parameters for one rank, as its releases name and cut them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fastconv.consumers.server import RankFiles
from fastconv.families.blocks.attention import ATTENTION
from fastconv.families.blocks.block import LAYER
from fastconv.families.blocks.mlp import MLP
from fastconv.families.dialects import InVllm
from fastconv.io.dtypes import FP32
from fastconv.planning.layout import Layout
from fastconv.planning.model import EMBED, HEAD, Model
from fastconv.planning.table import Row, Stage, Table, linear

ROUTED = ".experts.routed_experts."
_VOCAB, _VOCAB_MULTIPLE = "[vocab | _: padding] dim", 64

# With more ranks than KV heads, `kv_copy` repeats each head on neighbouring ranks.
_QKV = "(q: [head] channel | k: [kv_head kv_copy] channel | v: [kv_head kv_copy] channel)"
_LAYER_ROWS = (
    Row(f"{LAYER}.input_layernorm.weight",          "attn_norm.weight", "dim"),
    *linear(f"{ATTENTION}.qkv_proj",                "*",                _QKV, "dim"),
    Row(f"{ATTENTION}.q_norm.weight",               "q_norm.weight",    "channel"),
    Row(f"{ATTENTION}.k_norm.weight",               "k_norm.weight",    "channel"),
    *linear(f"{ATTENTION}.o_proj",                  "attn_out",         "dim", "([head] channel)"),
    Row(f"{LAYER}.post_attention_layernorm.weight", "mlp_norm.weight",  "dim"),
    *linear(f"{MLP}.down_proj",                     "down",             "dim", "[ffn]"),
)  # fmt: skip
_EXPERT_GATE_UP = "(gate: [expert_ffn] | up: [expert_ffn])"
_EXPERT_ROWS = (
    Row(f"{MLP}{ROUTED}w13_weight", "expert_*.weight",    f"expert {_EXPERT_GATE_UP} dim"),
    Row(f"{MLP}{ROUTED}w2_weight",  "expert_down.weight", "expert dim [expert_ffn]"),
)  # fmt: skip


class Variant(NamedTuple):
    """Which of vLLM's layouts: chosen by options when writing, and found in the tensors when reading."""

    cuts: RankFiles
    names: RankFiles
    expert_parallel: bool = False
    tied_embedding_stored: bool = False  # A live model has it under both names.


def table_for(model: Model, layout: Layout, variant: Variant) -> Table:
    dialect = InVllm.among(model.dialects)
    whole = dialect.has_whole_gate_up(variant.cuts.vllm_release)
    gate_up = "[gate: ffn | up: ffn]" if whole else "(gate: [ffn] | up: [ffn])"
    router = dialect.router if variant.names.routed_experts else "gate"
    embedding, *last = _outer_rows(model, layout, dialect)
    rows = [
        *_LAYER_ROWS,
        *linear(f"{MLP}.gate_up_proj", "*", gate_up, "dim"),
        Row(f"{MLP}.{router}.weight", "router.weight", "route dim"),
        *_EXPERT_ROWS,
        *(_scales(model, dialect.kernel) if variant.names.cache_scales else ()),
        *last,
    ]
    beside_head = layout.pp == 1 or "head" in dialect.on_every_stage
    if model.tied and dialect.has_head and beside_head and not variant.tied_embedding_stored:
        rows[-1] = replace(rows[-1], part=EMBED)
    else:
        rows.insert(0, embedding)
    sizes = {
        "padding": -model.size("vocab") % _VOCAB_MULTIPLE,
        "kv_copy": max(layout.tp // model.size("kv_head"), 1),
        "other_ranks": layout.tp - 1,
    }
    table = dialect.applied(Table(rows, sizes=sizes))
    return replace(table, rows=[_in_variant(row, variant) for row in table.rows])


def _outer_rows(model: Model, layout: Layout, dialect: InVllm) -> list[Row]:
    def stage(name: str, usual: Stage) -> Stage | None:
        return None if name in dialect.on_every_stage else usual

    rows = [
        Row("model.embed_tokens.weight", EMBED, _VOCAB, stage("embed", "first")),
        Row("model.norm.weight", "final_norm.weight", "dim", stage("norm", "last")),
    ]
    if dialect.has_head:
        rows.append(Row("lm_head.weight", HEAD, _VOCAB, stage("head", "last")))
    return rows


def _scales(model: Model, kernel: str) -> list[Row]:
    attention = model.parts.get("attn_out.weight")
    if attention is None:
        return []
    keys = [f"{ATTENTION}.{kernel}._{name}_scale" for name in ("q", "k", "v", "prob")]
    return [Row(key, "scale", "", dtype=FP32, values=[1.0], layers=attention.row.layers) for key in keys]


def _in_variant(row: Row, variant: Variant) -> Row:
    if ROUTED not in row.key:
        return row
    if variant.expert_parallel and row.pattern.startswith("expert "):
        # Each rank holds whole experts, and their biases.
        within = row.pattern.removeprefix("expert ").replace("[", "(").replace("]", ")")
        row = replace(row, pattern="[expert] " + within.replace(" | _: other_ranks dim", ""))
    if not variant.names.routed_experts:
        row = replace(row, key=row.key.replace(ROUTED, ".experts."))
    return row
