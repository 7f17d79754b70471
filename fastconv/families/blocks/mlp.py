"""Gated MLPs: dense, or a mixture of experts.

`expert` is an index axis, which expert parallelism divides. The router's rows are `route`, which it does not.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families.blocks.block import LAYER, Block, joined, projection
from fastconv.families.dialects import LOADED, TITAN_MLP, InMegatron, InTorchtitan, gguf, megatron
from fastconv.io.dtypes import FP32
from fastconv.limits import MAX_EXPERTS
from fastconv.planning.dialect import Dialect
from fastconv.planning.table import Kind, Row, linear
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, any_field, size_field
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


def _apart(key: str, kind: str, bias: bool = False, names: Sequence[str] = ("gate", "up", "down")) -> list[Row]:
    """`key` has a `*` for each of the `names`. `kind` is what the names of its parts and of its width begin with."""
    gate, up, down = (key.replace("*", name) for name in names)
    return [
        *projection(gate, f"{kind}gate", f"{kind}ffn", "dim", bias),
        *projection(up, f"{kind}up", f"{kind}ffn", "dim", bias),
        *projection(down, f"{kind}down", "dim", f"{kind}ffn", bias),
    ]


def fused_mlp(gate_up: str, down: str, kind: str, bias: bool = True) -> list[Row]:
    """As Megatron and vLLM hold it: each rank has its share of the gate, and then its share of up."""
    return [
        *projection(gate_up, f"{kind}*", f"(gate: [{kind}ffn] | up: [{kind}ffn])", "dim", bias),
        *projection(down, f"{kind}down", "dim", f"[{kind}ffn]", bias),
    ]


def megatron_mlp(module: str, kind: str) -> list[Row]:
    return fused_mlp(f"{module}.linear_fc1", f"{module}.linear_fc2", kind)


def vllm_shared_rows(module: str) -> list[Row]:
    return fused_mlp(f"{module}.gate_up_proj", f"{module}.down_proj", "shared_", bias=False)


def _in_titan(module: str, kind: str) -> Dialect:
    gate, up, down = _apart(f"{module}.*", kind, names=("w1", "w3", "w2"))
    fused = Row(f"{module}.w13.weight", f"{kind}*.weight", f"(gate: 1 | up: 1) {kind}ffn dim")
    return InTorchtitan([fused, down], older_rows=[gate, up])


_GGUF_SPARSE = (
    Row(f"{gguf.LAYER}.ffn_gate_inp.weight",  "router.weight",      "route dim", dtype=FP32),
    Row(f"{gguf.LAYER}.ffn_gate_exps.weight", "expert_gate.weight", "expert expert_ffn dim"),
    Row(f"{gguf.LAYER}.ffn_up_exps.weight",   "expert_up.weight",   "expert expert_ffn dim"),
    Row(f"{gguf.LAYER}.ffn_down_exps.weight", "expert_down.weight", "expert dim expert_ffn"),
)  # fmt: skip
_GGUF_EXPERTS = (
    field("expert_count", known.EXPERTS),
    field("expert_used_count", known.EXPERTS_PER_TOKEN),
    field("expert_feed_forward_length", known.EXPERT_WIDTH),
    fixed(known.SPARSE, True),
)
MEGATRON_EXPERT = f"{megatron.MLP}.experts.{megatron.ONE_EXPERT}"
_MEGATRON_ROUTER = linear(f"{megatron.MLP}.router", "router", "route", "dim")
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
    "megatron": InMegatron(megatron_mlp(megatron.MLP, ""), fused_norms={"mlp.linear_fc1": "pre_mlp_layernorm"}),
    "gguf": Dialect(_apart(f"{gguf.LAYER}.ffn_*", "", bias=True)),
    "torchtitan": _in_titan(TITAN_MLP, ""),
}
_SPARSE = {
    LOADED: Dialect(STACKED),
    "megatron": Dialect([*_MEGATRON_ROUTER, *megatron_mlp(MEGATRON_EXPERT, "expert_")]),
    "gguf": Dialect(_GGUF_SPARSE, fields=_GGUF_EXPERTS),
    "torchtitan": InTorchtitan(_TITAN_SPARSE, older_rows=_OLDER_TITAN_SPARSE),
}


def mlp(config: Config, width: str = "intermediate_size", bias: bool = False) -> Block:
    """`width` names the config's field."""
    rows = _apart(f"{MLP}.*_proj", "", bias)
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
    router = Row(f"{MLP}.gate.weight", "router.weight", "route dim", kind=Kind.ROUTER)
    rows = [router, *_apart(f"{EXPERTS}.{{expert}}.*", "expert_", names=names)]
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
_GGUF_ROUTER = (
    Field("expert_gating_func", _read_gating, lambda _: {"expert_gating_func": _SIGMOID}),
    field("expert_weights_scale", known.ROUTER_SCALE),
    field("expert_weights_norm", known.NORMALIZED, default=False),
    field("expert_group_count", known.GROUPS),
    field("expert_group_used_count", known.CHOSEN_GROUPS),
    Field(read=_read_groups),
)


def corrected_router(key: str = "gate.e_score_correction_bias") -> Block:
    """Scores are sigmoids, and a bias steers which experts are chosen. Rounding that bias changes the choice."""
    row = Row(f"{MLP}.{key}", "router_correction", "route")
    return Block(
        [row],
        dialects={
            "vllm": Dialect([replace(row, key=f"{EXPERTS}.gate.e_score_correction_bias", dtype=FP32)]),
            "megatron": Dialect([replace(row, key=f"{megatron.MLP}.router.expert_bias")]),
            "gguf": Dialect([replace(row, key=f"{gguf.LAYER}.exp_probs_b.bias")], fields=_GGUF_ROUTER),
            "torchtitan": Dialect([replace(row, key=f"{TITAN_MLP}.expert_bias_E")]),
        },
        full_precision=["router_correction", "router.weight"],
        fields=[
            field("scoring_func", known.SCORING, "sigmoid"),
            *named(known.ROUTER_SCALE, known.GROUPS, known.CHOSEN_GROUPS, _CHOICE),
            Field(read=_read_groups),
        ],
        settings={known.CORRECTED: True},
    )


_GGUF_SHARED_WIDTH = field("expert_shared_feed_forward_length", known.SHARED_WIDTH)
_SHARED = {
    "vllm": Dialect(vllm_shared_rows(VLLM_SHARED)),
    "megatron": Dialect(megatron_mlp(f"{megatron.MLP}.shared_experts", "shared_")),
    "gguf": Dialect(_apart(f"{gguf.LAYER}.ffn_*_shexp", "shared_"), fields=[_GGUF_SHARED_WIDTH]),
    "torchtitan": _in_titan(f"{TITAN_MLP}.shared_experts", "shared_"),
}
_GATE = Row(f"{MLP}.shared_expert_gate.weight", "shared_router.weight", "1 dim", kind=Kind.ROUTER)
_GATE_DIALECTS = {
    "vllm": Dialect([replace(_GATE, key=f"{VLLM_SHARED}.expert_gate.weight")]),
    "megatron": Dialect([replace(_GATE, key=f"{megatron.MLP}.shared_experts.gate_weight")]),
    "gguf": Dialect([replace(_GATE, key=f"{gguf.LAYER}.ffn_gate_inp_shexp.weight", dtype=FP32)]),
    "torchtitan": Dialect([replace(_GATE, key=f"{TITAN_MLP}.shared_experts.gate.weight")]),
}


def shared_expert(width: int, name: str = "shared_experts", gated: bool = False) -> Block:
    """An MLP that every token passes through. `gated`: its output is scaled by a router of its own."""
    rows = _apart(f"{MLP}.{name}.*_proj", "shared_")
    block = Block(rows, {"shared_ffn": width}, _SHARED, settings={known.SHARED_WIDTH: width, known.SHARED_GATE: gated})
    return block.amended([*rows, _GATE], _GATE_DIALECTS) if gated else block


def mixed_mlps(
    config: Config, sparse: Iterable[int], blocks: Sequence[Block], width: str = "intermediate_size"
) -> Block:
    """`blocks` in the `sparse` layers, and a dense MLP in any others."""
    layers = set(range(size_field(config, "num_hidden_layers")))
    dense = layers.difference(sparse)
    if not dense:
        return joined(blocks)
    return joined([mlp(config, width).on(dense), joined(blocks).on(layers - dense)])
