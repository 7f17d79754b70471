"""The tensors of Megatron-Core's GPT model, module by module. Both kinds of checkpoint are spellings of these."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, takewhile
from typing import NamedTuple

from fastconv.planning.model import EMBED, HEAD, Model
from fastconv.planning.table import Row, Table

LAYERS = "decoder.layers."
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
KV_DOWN = "self_attention.linear_kv_down_proj.weight"
STACKED_EXPERTS = "mlp.experts.experts."

_A = "self_attention."
_VOCAB = "[vocab | _: padding] dim"
# Each KV head follows its own queries. Ranks cut this order evenly, even through a head.
_QKV = "[kv_head (q: group channel | k: channel | v: channel)]"
_GATED_QKV = "[kv_head (q: group channel | q_gate: group channel | k: channel | v: channel)]"
_KEY, _VALUE = "[delta_head] key_channel", "[delta_head] delta_group value_channel"
_PER_HEAD = "[delta_head] delta_group"

_ATTENTION = (
    Row(f"{_A}q_layernorm.weight",            "q_norm.weight",        "channel"),
    Row(f"{_A}k_layernorm.weight",            "k_norm.weight",        "channel"),
    Row(f"{_A}core_attention.softmax_offset", "sinks",                "[head]"),
    Row(f"{_A}linear_q_proj.weight",          "q_direct.weight",      "([head] qk_channel) dim"),
    Row(f"{_A}linear_q_up_proj.weight",       "q_up.weight",          "([head] qk_channel) q_rank"),
    Row(f"{_A}linear_kv_up_proj.weight",      "kv_up.weight",         "([head] kv_channel) kv_rank"),
    Row(f"{_A}linear_proj.weight",            "attn_out.weight",      "dim ([head] channel)"),
    Row(f"{_A}linear_proj.bias",              "attn_out.bias",        "dim"),
    Row(f"{_A}dt_bias",                       "delta_step",           f"({_PER_HEAD})"),
    Row(f"{_A}A_log",                         "delta_decay",          f"({_PER_HEAD})"),
    # Megatron centres every norm on zero or none. transformers centres all but this one.
    Row(f"{_A}out_norm.weight",               "delta_norm.weight",    "value_channel", shift=-1.0),
    Row(f"{_A}out_proj.weight",               "delta_out.weight",     f"dim ({_VALUE})"),
)  # fmt: skip
_ROUTERS = (
    Row("mlp.router.weight",                  "router.weight",        "route dim"),
    Row("mlp.router.bias",                    "router.bias",          "route"),
    Row("mlp.router.expert_bias",             "router_correction",    "route"),
    Row("mlp.shared_experts.gate_weight",     "shared_router.weight", "1 dim"),
)  # fmt: skip
_PREDICTION = (
    Row("enorm.weight",                       "embed_norm.weight",    "dim"),
    Row("hnorm.weight",                       "hidden_norm.weight",   "dim"),
    Row("eh_proj.weight",                     "join.weight",          "[dim] (mtp_input hidden)"),
    Row("final_layernorm.weight",             "final_norm.weight",    "dim"),
)  # fmt: skip
# The pieces of the delta net's fused tensors: the name in `torch_dist`, the part's label and the rows.
_CONVOLVED = (("query", "q", _KEY), ("key", "k", _KEY), ("value", "v", _VALUE))
_PROJECTED = (*_CONVOLVED, ("z", "z", _VALUE), ("beta", "b", _PER_HEAD), ("alpha", "a", _PER_HEAD))

_ATTENTION_NORM = Row("input_layernorm.weight", "attn_norm.weight", "dim")
_MLP_NORM = Row("pre_mlp_layernorm.weight", "mlp_norm.weight", "dim")
_Q_NORM = Row(f"{_A}q_layernorm.weight", "q_down_norm.weight", "q_rank")
_KV_NORM = Row(f"{_A}kv_layernorm.weight", "kv_down_norm.weight", "kv_rank")


class Fusion(NamedTuple):
    """A norm that is kept inside the linear layer after it, in the layers that have the part `host`."""

    norm: Row
    host: str
    key: str


TE_FUSIONS = (
    Fusion(_ATTENTION_NORM, "q.weight", f"{_A}linear_qkv.layer_norm_weight"),
    Fusion(_ATTENTION_NORM, "delta_q.weight", f"{_A}in_proj.layer_norm_weight"),
    Fusion(_Q_NORM, "q_up.weight", f"{_A}linear_q_up_proj.layer_norm_weight"),
    Fusion(_KV_NORM, "kv_up.weight", f"{_A}linear_kv_up_proj.layer_norm_weight"),
    Fusion(_MLP_NORM, "up.weight", "mlp.linear_fc1.layer_norm_weight"),
)
# The local spec takes those names for `torch_dist`, even before experts, unless the attention is latent.
LOCAL_DIST_FUSIONS = (*TE_FUSIONS, Fusion(_MLP_NORM, "router.weight", "mlp.linear_fc1.layer_norm_weight"))


class Spelling(NamedTuple):
    """What varies among the checkpoints of one model. A writer chooses it, and a reader finds it in the tensors.

    padded_vocab: The embedding's rows on all ranks together.
    layer: What the keys of a layer begin with. Without a field in it, layers are stacked.
    fusions: Empty for reading, which renames the stored keys to the unfused ones.
    cuts_latents: Whether ranks share the rows of the two down projections, rather than each holding all.
    is_global: As in `torch_dist`: experts are stacked, and the delta net's fused tensors are kept apart.
    copies_head: Whether the last stage keeps a tied embedding again, as its head.
    copies_embedding: Whether the last stage keeps the embedding again, for its prediction layers.
    """

    padded_vocab: int
    layer: str
    fusions: tuple[Fusion, ...] = ()
    cuts_latents: bool = False
    is_global: bool = False
    copies_head: bool = False
    copies_embedding: bool = False


def is_latent(model: Model) -> bool:
    return "kv_down.weight" in model.parts


def layers_with(model: Model, part: str) -> frozenset[int]:
    """A part of a prediction layer counts as being in layer 0."""
    if part not in model.parts:
        return frozenset()
    row = model.parts[part].row
    return frozenset(row.within("layer", range(model.size("layer"))) if "layer" in row.fields else [0])


def irregular_parts(model: Model) -> list[str]:
    """Megatron's layers differ only in having experts or an MLP, and a delta net or attention. These differ more."""
    every = frozenset(range(model.size("layer")))
    sparse, linear = layers_with(model, "router.weight"), layers_with(model, "delta_q.weight")

    def expected(part: str) -> frozenset[int]:
        if part.startswith(("router", "expert_", "shared_")):
            return sparse
        if part.startswith(("gate.", "up.", "down.")):
            return every - sparse
        if part.startswith(("delta_", "conv_")):
            return linear
        return every if part in (_ATTENTION_NORM.part, _MLP_NORM.part) else every - linear

    layered = [name for name, part in model.parts.items() if "layer" in part.row.fields]
    return [name for name in layered if layers_with(model, name) != expected(name)]


def prediction_layers(model: Model) -> list[str]:
    """What the parts of each begin with."""
    return list(takewhile(lambda start: f"{start}join.weight" in model.parts, (f"mtp.{n}." for n in count())))


def predicts_like_last_layer(model: Model) -> bool:
    last = model.size("layer") - 1
    return all(
        (last in layers_with(model, part)) == (start + part in model.parts)
        for start in prediction_layers(model)
        for part in ("router.weight", "delta_q.weight")
    )


def gpt_table(model: Model, spelling: Spelling) -> Table:
    rows = [Row(EMBEDDING, EMBED, _VOCAB, "first")]
    stacking = "" if "{" in spelling.layer else "layer "
    for row in _layer(model, "", spelling):
        rows.append(replace(row, key=spelling.layer + row.key, pattern=stacking + row.pattern))
    rows.append(Row("decoder.final_layernorm.weight", "final_norm.weight", "dim", "last"))
    for number, start in enumerate(prediction_layers(model)):
        inner = [replace(row, key=f"transformer_layer.{row.key}") for row in _layer(model, start, spelling)]
        for row in (*_PREDICTION, *inner):
            key = f"mtp.layers.{number}.{row.key}"
            rows.append(replace(row, key=key, part=start + row.part, stage="last", layers=None))
    if spelling.copies_embedding and f"mtp.0.{EMBED}" in model.ties:
        rows.append(Row(EMBEDDING, f"mtp.0.{EMBED}", _VOCAB, "last"))
    copy = spelling.copies_head and model.tied
    rows.append(Row(OUTPUT, EMBED if copy else HEAD, _VOCAB, "last", unless_tied=not copy))
    return Table(rows, sizes={"padding": max(spelling.padded_vocab - model.size("vocab"), 0)})


def _layer(model: Model, start: str, spelling: Spelling) -> Iterator[Row]:
    """One layer's rows, with keys that lack the layer's name. `start` is what its parts begin with."""
    qkv = _GATED_QKV if f"{start}q_gate.weight" in model.parts else _QKV
    down = "[{}] dim" if spelling.cuts_latents else "{} dim"
    for norm in (_ATTENTION_NORM, _Q_NORM, _KV_NORM):
        yield from _norm(model, start, norm, spelling)
    yield Row(f"{_A}linear_qkv.weight", "*.weight", f"{qkv} dim")
    yield Row(f"{_A}linear_qkv.bias", "*.bias", qkv)
    yield Row(f"{_A}linear_q_down_proj.weight", "q_down.weight", down.format("q_rank"))
    yield Row(KV_DOWN, "kv_down.weight", down.format("kv_latent"))
    yield from _fused(f"{_A}in_proj.weight", "delta_*.weight", _PROJECTED, "dim", spelling.is_global)
    yield from _fused(f"{_A}conv1d.weight", "conv_*.weight", _CONVOLVED, "1 conv_width", spelling.is_global)
    yield from _ATTENTION
    yield from _norm(model, start, _MLP_NORM, spelling)
    yield from _mlp("mlp.", "")
    yield from _ROUTERS
    yield from _mlp("mlp.shared_experts.", "shared_")
    if spelling.is_global:
        yield from (replace(row, pattern=f"expert {row.pattern}") for row in _mlp(STACKED_EXPERTS, "expert_"))
    else:
        yield from _mlp("mlp.experts.local_experts.{local_expert}.", "expert_")


def _norm(model: Model, start: str, norm: Row, spelling: Spelling) -> Iterator[Row]:
    unfused = layers_with(model, start + norm.part)
    for fusion in spelling.fusions:
        layers = unfused & layers_with(model, start + fusion.host)
        if fusion.norm is norm and layers:
            unfused -= layers
            yield replace(norm, key=fusion.key, layers=layers)
    if unfused:
        yield replace(norm, layers=unfused)


def _fused(key: str, part: str, pieces: tuple[tuple[str, str, str], ...], columns: str, apart: bool) -> list[Row]:
    if apart:
        return [Row(f"{key}.{name}", part.replace("*", label), f"({rows}) {columns}") for name, label, rows in pieces]
    joined = " | ".join(f"{label}: {rows}" for _, label, rows in pieces)
    return [Row(key, part, f"({joined}) {columns}")]


def _mlp(module: str, kind: str) -> list[Row]:
    """`kind` is what the names of its parts and of its width begin with."""
    gate_up = f"(gate: [{kind}ffn] | up: [{kind}ffn])"
    return [
        Row(f"{module}linear_fc1.weight", f"{kind}*.weight", f"{gate_up} dim"),
        Row(f"{module}linear_fc1.bias", f"{kind}*.bias", gate_up),
        Row(f"{module}linear_fc2.weight", f"{kind}down.weight", f"dim [{kind}ffn]"),
        Row(f"{module}linear_fc2.bias", f"{kind}down.bias", "dim"),
    ]


def canonical_key(key: str) -> str:
    """The name that a table for reading has for a stored tensor."""
    if key.endswith(".layer_norm_weight"):
        for fusion in TE_FUSIONS:
            key = key.replace(fusion.key, fusion.norm.key)
    key = key.replace(".mtp_model_layer.", ".transformer_layer.")
    # Grouped GEMM numbers its experts at the end of the key.
    return re.sub(r"\.experts\.(linear_fc[12]\.(?:weight|bias))([0-9]+)$", r".experts.local_experts.\2.\1", key)
