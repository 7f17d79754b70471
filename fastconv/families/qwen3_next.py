"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every few layers.

Every norm but the delta net's stores its weight less one.
"""

from __future__ import annotations

from collections.abc import Sequence

from fastconv.errors import FastconvError
from fastconv.families import megatron_args as args
from fastconv.families.blocks import Block, delta_net, gated_attention, mixed_mlps, mlp, norms
from fastconv.families.blocks.attention import layer_types
from fastconv.families.blocks.block import joined
from fastconv.families.blocks.prediction import prediction_module
from fastconv.families.decoder import decoder
from fastconv.families.multimodal import INSIDE
from fastconv.families.qwen import GATED_MIXTURE_ARGS, QWEN_DEFAULTS, gated_mixture, sparse_layers
from fastconv.planning.model import Config
from fastconv.settings.checks import flag_field, size_field
from fastconv.settings.windows import FULL

_LINEAR = "linear_attention"


def _layers(config: Config, mlps: Block, predicting_mlp: Sequence[Block], by_head: bool) -> list[Block]:
    if flag_field(config, "attention_bias"):
        raise FastconvError("fastconv has no table for gated attention with attention_bias=true.")
    period = size_field({"full_attention_interval": 4, **config}, "full_attention_interval")
    kinds, full = layer_types(config, _LINEAR, period), gated_attention(config)
    return [
        norms(),
        full.on(layer for layer, kind in enumerate(kinds) if kind == FULL),
        delta_net(config, by_head).on(layer for layer, kind in enumerate(kinds) if kind != FULL),
        mlps,
        prediction_module(config, [norms(), full, *predicting_mlp]),
        Block(features=["centered_norms", "partial_rotary"]),
    ]


def _next(config: Config) -> list[Block]:
    mixture = gated_mixture(config, 512)
    return _layers(config, mixed_mlps(config, sparse_layers(config), mixture), mixture, by_head=True)


def _dense(config: Config) -> list[Block]:
    return _layers(config, mlp(config), [mlp(config)], by_head=False)


def _sparse(config: Config) -> list[Block]:
    mixture = gated_mixture(config, 256)
    return _layers(config, joined(mixture), mixture, by_head=False)


def _layer_types(given: args.Args) -> Config:
    flags = given["linear_attention_freq"] or [0] * given["num_layers"]
    return {"layer_types": [_LINEAR if flag else FULL for flag in flags]}


_DELTA_NET = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MEGATRON = args.dialect(
    *GATED_MIXTURE_ARGS,
    args.PARTIAL_ROTARY,
    args.Translation(_layer_types, respelled=["full_attention_interval"]),
    args.shown(**{name: name for name in _DELTA_NET}),
    args.fixed({"layernorm_zero_centered_gamma": True, "apply_layernorm_1p": True}),
    features=["centered_norms", "partial_rotary"],
)
_DEFAULTS: Config = {**QWEN_DEFAULTS, "head_dim": 256, "partial_rotary_factor": 0.25, **_DELTA_NET}
_EXPERTS: Config = {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}

QWEN3_NEXT = decoder(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    _next,
    {"megatron": _MEGATRON},
    **_DEFAULTS,
    **_EXPERTS,
    num_experts_per_tok=10,
    norm_topk_prob=True,
)
# Loaded from a multimodal release and saved again, the language model keeps the keys that it had there.
QWEN3_5_TEXT = decoder(
    "qwen3_5_text", "Qwen3_5ForCausalLM", _dense, others=[INSIDE], **_DEFAULTS, num_key_value_heads=4
)
QWEN3_5_MOE_TEXT = decoder(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    _sparse,
    others=[INSIDE],
    **_DEFAULTS,
    **_EXPERTS,
    num_experts_per_tok=8,
)
