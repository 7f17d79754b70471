"""Gated MLPs: dense, or a mixture of experts.

`expert` is an index axis, which expert parallelism divides. The router's rows are `route`, which it does not.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families.blocks import megatron
from fastconv.families.blocks.block import (
    GGUF_LAYER,
    LAYER,
    LOADED,
    OLDER_TITAN,
    TITAN,
    TITAN_MLP,
    Block,
    joined,
    projection,
)
from fastconv.io.dtypes import FP32
from fastconv.limits import MAX_EXPERTS
from fastconv.planning.dialect import Dialect
from fastconv.planning.model import Config
from fastconv.planning.table import Kind, Row, linear
from fastconv.settings import known
from fastconv.settings.checks import Entries, any_field, size_field
from fastconv.settings.fields import Field, field, fixed, named
from fastconv.settings.values import Setting, Settings, Values

MLP = f"{LAYER}.mlp"
EXPERTS = f"{MLP}.experts"
VLLM_SHARED = f"{EXPERTS}._shared_experts._layer"

# transformers takes any of these for the number of experts, and saves one or another.
_COUNT_NAMES = ("num_local_experts", "num_experts", "n_routed_experts")
_CHOICE = Setting("topk_method", any_field, "noaux_tc")
STACKED = (
    Row(f"{EXPERTS}.gate_up_proj", "expert_*.weight", "expert (gate: expert_ffn | up: expert_ffn) dim"),
    Row(f"{EXPERTS}.down_proj", "expert_down.weight", "expert dim expert_ffn"),
)


def megatron_mlp(module: str, kind: str) -> list[Row]:
    """`kind` is what the names of its parts and of its width begin with."""
    return [
        *linear(f"{module}.linear_fc1", f"{kind}*", f"(gate: [{kind}ffn] | up: [{kind}ffn])", "dim"),
        *linear(f"{module}.linear_fc2", f"{kind}down", "dim", f"[{kind}ffn]"),
    ]


def _in_titan(module: str, kind: str) -> dict[str, Dialect]:
    down = Row(f"{module}.w2.weight", f"{kind}down.weight", f"dim {kind}ffn")
    fused = Row(f"{module}.w13.weight", f"{kind}*.weight", f"(gate: 1 | up: 1) {kind}ffn dim")
    gate = Row(f"{module}.w1.weight", f"{kind}gate.weight", f"{kind}ffn dim")
    up = Row(f"{module}.w3.weight", f"{kind}up.weight", f"{kind}ffn dim")
    return {TITAN: Dialect([fused, down]), OLDER_TITAN: Dialect([gate, up])}


_GGUF_DENSE = (
    *linear(f"{GGUF_LAYER}.ffn_gate", "gate", "ffn", "dim"),
    *linear(f"{GGUF_LAYER}.ffn_up",   "up",   "ffn", "dim"),
    *linear(f"{GGUF_LAYER}.ffn_down", "down", "dim", "ffn"),
)  # fmt: skip
_GGUF_SPARSE = (
    Row(f"{GGUF_LAYER}.ffn_gate_inp.weight",  "router.weight",      "route dim", dtype=FP32),
    Row(f"{GGUF_LAYER}.ffn_gate_exps.weight", "expert_gate.weight", "expert expert_ffn dim"),
    Row(f"{GGUF_LAYER}.ffn_up_exps.weight",   "expert_up.weight",   "expert expert_ffn dim"),
    Row(f"{GGUF_LAYER}.ffn_down_exps.weight", "expert_down.weight", "expert dim expert_ffn"),
)  # fmt: skip
GGUF_EXPERTS = (
    field("expert_count", known.EXPERTS),
    field("expert_used_count", known.EXPERTS_PER_TOKEN),
    field("expert_feed_forward_length", known.EXPERT_WIDTH),
    fixed(known.SPARSE, True),
)
_GGUF_SHARED = (
    Row(f"{GGUF_LAYER}.ffn_gate_shexp.weight",     "shared_gate.weight",   "shared_ffn dim"),
    Row(f"{GGUF_LAYER}.ffn_up_shexp.weight",       "shared_up.weight",     "shared_ffn dim"),
    Row(f"{GGUF_LAYER}.ffn_down_shexp.weight",     "shared_down.weight",   "dim shared_ffn"),
    Row(f"{GGUF_LAYER}.ffn_gate_inp_shexp.weight", "shared_router.weight", "1 dim", dtype=FP32),
)  # fmt: skip
GGUF_SHARED = Dialect(_GGUF_SHARED, fields=[field("expert_shared_feed_forward_length", known.SHARED_WIDTH)])
_MEGATRON_SPARSE = (
    *linear(f"{megatron.MLP}.router", "router", "route", "dim"),
    *megatron_mlp(f"{megatron.MLP}.experts.{megatron.ONE_EXPERT}", "expert_"),
)
TITAN_EXPERTS = f"{TITAN_MLP}.routed_experts"
_TITAN_SPARSE = (
    *linear(f"{TITAN_MLP}.router.gate", "router",      "route", "dim"),
    *linear(f"{TITAN_EXPERTS}.w13",     "expert_*",    "expert (gate: 1 | up: 1) expert_ffn", "dim"),
    *linear(f"{TITAN_EXPERTS}.w2",      "expert_down", "expert dim", "expert_ffn"),
)  # fmt: skip
_OLDER_TITAN_SPARSE = (
    Row(f"{TITAN_EXPERTS}.inner_experts.w1_EFD", "expert_gate.weight", "expert expert_ffn dim"),
    Row(f"{TITAN_EXPERTS}.inner_experts.w3_EFD", "expert_up.weight",   "expert expert_ffn dim"),
    Row(f"{TITAN_EXPERTS}.inner_experts.w2_EDF", "expert_down.weight", "expert dim expert_ffn"),
)  # fmt: skip
_DENSE = {
    "megatron": Dialect(megatron_mlp(megatron.MLP, "")),
    megatron.TE: megatron.fused_norms({"mlp.linear_fc1": "pre_mlp_layernorm"}),
    "gguf": Dialect(_GGUF_DENSE),
    **_in_titan(TITAN_MLP, ""),
}
_SPARSE = {
    LOADED: Dialect(STACKED),
    "megatron": Dialect(_MEGATRON_SPARSE),
    "gguf": Dialect(_GGUF_SPARSE, fields=GGUF_EXPERTS),
    TITAN: Dialect(_TITAN_SPARSE),
    OLDER_TITAN: Dialect(_OLDER_TITAN_SPARSE),
}


def mlp(config: Config, width: str = "intermediate_size", bias: bool = False) -> Block:
    """`width` names the config's field."""
    rows = [
        *projection(f"{MLP}.gate_proj", "gate", "ffn", "dim", bias),
        *projection(f"{MLP}.up_proj", "up", "ffn", "dim", bias),
        *projection(f"{MLP}.down_proj", "down", "dim", "ffn", bias),
    ]
    fields = [field(width, known.MLP_WIDTH), *named(known.ACTIVATION)]
    return Block(rows, {"ffn": size_field(config, width)}, _DENSE, fields=fields, settings={known.MLP_BIAS: bias})


def expert_count(config: Config, default: int | None = None) -> int:
    stated = [name for name in _COUNT_NAMES if config.get(name) is not None]
    counts = {size_field(config, name, MAX_EXPERTS) for name in stated}
    if len(counts) > 1:
        raise FastconvError(f"{' and '.join(stated)} differ. Keep one.")
    if not counts and default is not None:
        return default
    return counts.pop() if counts else size_field(config, "num_experts")


def experts(
    config: Config,
    width: str = "moe_intermediate_size",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Block:
    """A router, and experts that files keep apart under `names` and a loaded model keeps stacked."""
    count = expert_count(config)
    size_field(config, "num_experts_per_tok", count)
    gate, up, down = (f"{EXPERTS}.{{expert}}.{name}.weight" for name in names)
    rows = [
        Row(f"{MLP}.gate.weight", "router.weight", "route dim", kind=Kind.ROUTER),
        Row(gate, "expert_gate.weight", "expert_ffn dim"),
        Row(up, "expert_up.weight", "expert_ffn dim"),
        Row(down, "expert_down.weight", "dim expert_ffn"),
    ]
    sizes = {"expert_ffn": size_field(config, width), "expert": count, "route": count}
    fields = [
        field(" ".join(name for name in _COUNT_NAMES if name in config), known.EXPERTS),
        field(width, known.EXPERT_WIDTH),
        *named(known.EXPERTS_PER_TOKEN, known.NORMALIZED, known.ACTIVATION),
    ]
    return Block(rows, sizes, _SPARSE, fields=fields, settings={known.SPARSE: True})


def transposed_rows(gate_up: str = "(gate: expert_ffn | up: expert_ffn)") -> list[Row]:
    """Experts that are stacked, and stored [in, out]."""
    return [
        Row(f"{EXPERTS}.gate_up_proj", "expert_*.weight", f"expert dim {gate_up}"),
        Row(f"{EXPERTS}.down_proj", "expert_down.weight", "expert expert_ffn dim"),
    ]


def _read_groups(config: Entries, settings: Settings) -> Values:
    """Groups matter only if some are left out. transformers ranks each by its two best scores."""
    if settings[known.CHOSEN_GROUPS] >= settings[known.GROUPS]:
        return {known.GROUPS: 1, known.CHOSEN_GROUPS: 1}
    return {known.GROUP_SCORES: 2}


def _read_gating(entries: Entries, settings: Settings) -> Values:
    return {known.SCORING: "sigmoid" if entries.get("expert_gating_func", _SIGMOID) == _SIGMOID else "softmax"}


_SIGMOID = 2
GGUF_CORRECTED = Dialect(
    [Row(f"{GGUF_LAYER}.exp_probs_b.bias", "router_correction", "route")],
    fields=(
        Field("expert_gating_func", _read_gating, lambda _: {"expert_gating_func": _SIGMOID}),
        field("expert_weights_scale", known.ROUTER_SCALE),
        field("expert_weights_norm", known.NORMALIZED, default=False),
        field("expert_group_count", known.GROUPS),
        field("expert_group_used_count", known.CHOSEN_GROUPS),
        Field(read=_read_groups),
    ),
)


def corrected_router(key: str = "gate.e_score_correction_bias") -> Block:
    """Scores are sigmoids, and a bias steers which experts are chosen. Rounding that bias changes the choice."""
    row = Row(f"{MLP}.{key}", "router_correction", "route")
    return Block(
        [row],
        dialects={
            "vllm": Dialect([replace(row, key=f"{EXPERTS}.gate.e_score_correction_bias", dtype=FP32)]),
            "megatron": Dialect([replace(row, key=f"{megatron.MLP}.router.expert_bias")]),
            "gguf": GGUF_CORRECTED,
            TITAN: Dialect([replace(row, key=f"{TITAN_MLP}.expert_bias_E")]),
        },
        full_precision=["router_correction", "router.weight"],
        fields=[
            field("scoring_func", known.SCORING, "sigmoid"),
            *named(known.ROUTER_SCALE, known.GROUPS, known.CHOSEN_GROUPS, _CHOICE),
            Field(read=_read_groups),
        ],
        settings={known.CORRECTED: True},
    )


def vllm_shared_rows(module: str) -> list[Row]:
    return [
        Row(f"{module}.gate_up_proj.weight", "shared_*.weight", "(gate: [shared_ffn] | up: [shared_ffn]) dim"),
        Row(f"{module}.down_proj.weight", "shared_down.weight", "dim [shared_ffn]"),
    ]


_SHARED = {
    "vllm": Dialect(vllm_shared_rows(VLLM_SHARED)),
    "megatron": Dialect(megatron_mlp(f"{megatron.MLP}.shared_experts", "shared_")),
    "gguf": GGUF_SHARED,
    **_in_titan(f"{TITAN_MLP}.shared_experts", "shared_"),
}
_SHARED_GATE = Block(
    [Row(f"{MLP}.shared_expert_gate.weight", "shared_router.weight", "1 dim", kind=Kind.ROUTER)],
    dialects={
        "vllm":     Dialect([Row(f"{VLLM_SHARED}.expert_gate.weight",          "shared_router.weight", "1 dim")]),
        "megatron": Dialect([Row(f"{megatron.MLP}.shared_experts.gate_weight", "shared_router.weight", "1 dim")]),
        TITAN:      Dialect([Row(f"{TITAN_MLP}.shared_experts.gate.weight",    "shared_router.weight", "1 dim")]),
    },
)  # fmt: skip


def shared_expert(width: int, name: str = "shared_experts", gated: bool = False) -> Block:
    """An MLP that every token passes through. `gated`: its output is scaled by a router of its own."""
    rows = [
        Row(f"{MLP}.{name}.gate_proj.weight", "shared_gate.weight", "shared_ffn dim"),
        Row(f"{MLP}.{name}.up_proj.weight", "shared_up.weight", "shared_ffn dim"),
        Row(f"{MLP}.{name}.down_proj.weight", "shared_down.weight", "dim shared_ffn"),
    ]
    block = Block(rows, {"shared_ffn": width}, _SHARED, settings={known.SHARED_WIDTH: width, known.SHARED_GATE: gated})
    return joined([block, _SHARED_GATE]) if gated else block


def mixed_mlps(
    config: Config, sparse: Iterable[int], blocks: Sequence[Block], width: str = "intermediate_size"
) -> Block:
    """`blocks` in the `sparse` layers, and a dense MLP in any others."""
    layers = set(range(size_field(config, "num_hidden_layers")))
    dense = layers.difference(sparse)
    if not dense:
        return joined(blocks)
    return joined([mlp(config, width).on(dense), joined(blocks).on(layers - dense)])
