"""MiniMax-M2: Mixtral's experts behind a corrected router. The norms of q and k span all heads."""

from __future__ import annotations

from fastconv.families.blocks import Block, Dialect, attention, corrected_router, experts, norms
from fastconv.families.blocks.attention import whole_qk_norms
from fastconv.families.blocks.mlp import MLP, expert_count
from fastconv.families.decoder import decoder
from fastconv.families.dialects import InGguf, InMegatron, InVllm, megatron
from fastconv.families.mixtral import SPARSE_MOE
from fastconv.io.dtypes import FP32
from fastconv.planning.model import HF, Config
from fastconv.planning.table import Row
from fastconv.settings import known
from fastconv.settings.checks import Entries, number_field, size_field
from fastconv.settings.fields import Field, field, fixed, write_only
from fastconv.settings.values import Settings, Values

_Q_NORM, _K_NORM = whole_qk_norms().rows
_VLLM_ROWS = (
    _Q_NORM,
    Row(_K_NORM.key, _K_NORM.part, "([kv_head kv_copy] channel)"),
    Row(f"{MLP}.gate.weight", "router.weight", "route dim", dtype=FP32),
    Row(f"{MLP}.e_score_correction_bias", "router_correction", "route", dtype=FP32),
)
_GGUF = InGguf(
    name="minimax-m2", partial_rotary=True, fields=(fixed(known.NORMALIZED, True), fixed(known.ROUTER_SCALE, 1.0))
)


def _read_rotary_share(config: Entries, settings: Settings) -> Values:
    """The releases state only `rotary_dim`."""
    if config.get("partial_rotary_factor") is not None:
        return {known.ROTARY_SHARE: number_field(config, "partial_rotary_factor")}
    return {known.ROTARY_SHARE: size_field(config, "rotary_dim") / settings[known.HEAD_SIZE]}


_ROTARY_SHARE = field("partial_rotary_factor", known.ROTARY_SHARE)._replace(read=_read_rotary_share)
_MEGATRON = InMegatron(
    [
        Row(f"{megatron.ATTENTION}.q_layernorm.weight", _Q_NORM.part, "[head channel]"),
        Row(f"{megatron.ATTENTION}.k_layernorm.weight", _K_NORM.part, "[kv_head channel]"),
    ],
    needs_te=True,
    sole_class=True,
    bridge=megatron.Bridge(spec="minimax_m2.minimax_m2_provider.minimax_m2_layer_spec"),
    fields=[write_only("qk_layernorm", lambda settings: True)],
)


def _blocks(config: Config) -> list[Block]:
    config["num_local_experts"] = expert_count(config, 256)
    heads = attention(config)
    # vLLM insists on this, which transformers leaves out.
    fraction = number_field({"partial_rotary_factor": 1.0, **config}, "partial_rotary_factor")
    config.setdefault("rotary_dim", int(config["head_dim"] * fraction))
    return [
        norms(),
        heads,
        whole_qk_norms(),
        experts(config, "intermediate_size", ("w1", "w3", "w2")),
        corrected_router("e_score_correction_bias"),
    ]


MINIMAX_M2 = decoder(
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    _blocks,
    {
        HF: Dialect(renames=SPARSE_MOE),
        "vllm": InVllm(_VLLM_ROWS, SPARSE_MOE, router="gate"),
        "gguf": _GGUF,
        "megatron": _MEGATRON,
    },
    fields=[_ROTARY_SHARE, fixed(known.NORMALIZED, True), Field("rotary_dim use_routing_bias")],
    theta=5e6,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    max_position_embeddings=196608,
    num_key_value_heads=8,
    head_dim=128,
    num_experts_per_tok=8,
    # transformers has these two built in, and vLLM reads them.
    scoring_func="sigmoid",
    use_routing_bias=True,
)
