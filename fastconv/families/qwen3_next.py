"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every few layers.

Every norm but the delta net's stores its weight less one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families.blocks import Block, Dialect, delta_net, gated_attention, mixed_mlps, mlp, norms
from fastconv.families.blocks.attention import layer_types
from fastconv.families.blocks.block import joined
from fastconv.families.blocks.delta_net import DELTA_NET
from fastconv.families.blocks.prediction import prediction_module
from fastconv.families.decoder import decoder
from fastconv.families.dialects import InGguf, InMegatron, gguf, megatron
from fastconv.families.multimodal import INSIDE
from fastconv.families.qwen import DENSE_LAYERS, IN_TITAN, QWEN_DEFAULTS, gated_mixture, sparse_layers
from fastconv.settings import known
from fastconv.settings.checks import Config, flag_field, size_field
from fastconv.settings.fields import Field, field, fixed, named, write_only
from fastconv.settings.windows import FULL

_LINEAR = "linear_attention"
_FIELDS = (
    *named(known.ROTARY_SHARE),
    DENSE_LAYERS,
    write_only("layer_types", lambda settings: [_LINEAR if has else FULL for has in settings.each(DELTA_NET)]),
    Field("full_attention_interval mtp_num_hidden_layers mtp_use_dedicated_embeddings attn_output_gate"),
)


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
        Block(fields=_FIELDS, settings={known.CENTERED_NORMS: True}),
    ]


def _next(config: Config) -> list[Block]:
    mixture = gated_mixture(config, 512)
    return _layers(config, mixed_mlps(config, sparse_layers(config), mixture), mixture, by_head=True)


def _dense(config: Config) -> list[Block]:
    return _layers(config, mlp(config), [mlp(config)], by_head=False)


def _sparse(config: Config) -> list[Block]:
    mixture = gated_mixture(config, 256)
    return _layers(config, joined(mixture), mixture, by_head=False)


_GGUF = InGguf(
    renames=gguf.POST_ATTENTION_NORM, fields=[fixed(known.CENTERED_NORMS, True)], norm_shift=1.0, partial_rotary=True
)
MROPE = {"mrope_interleaved": True}
_GGUF_MROPE = replace(_GGUF, sections=(11, 11, 10), unstated_rope_details=MROPE)
_NET_SIZES = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MEGATRON = Dialect(fields=[field("layernorm_zero_centered_gamma apply_layernorm_1p", known.CENTERED_NORMS)])
_HYBRID = "qwen.modeling_qwen35"
_BRIDGE = megatron.Bridge(
    f"{_HYBRID}.model_config.Qwen35HybridModelConfig",
    f"{_HYBRID}.model_config.Qwen35HybridModelBuilder",
    spec=f"{_HYBRID}.hybrid.qwen35_hybrid_stack_spec",
)
_AS_HYBRID = InMegatron(
    model_class=megatron.HYBRID,
    bridge=_BRIDGE,
    config=lambda args: {"mtp_num_hidden_layers": args["mtp_num_layers"] or 0},
)
_QWEN3_5 = {"megatron": _MEGATRON | _AS_HYBRID, **IN_TITAN}
_DEFAULTS: Config = {**QWEN_DEFAULTS, "head_dim": 256, "partial_rotary_factor": 0.25, **_NET_SIZES}
_EXPERTS: Config = {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}

QWEN3_NEXT = decoder(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    _next,
    {"megatron": _MEGATRON, "gguf": replace(_GGUF, name="qwen3next")},
    **_DEFAULTS,
    **_EXPERTS,
    num_experts_per_tok=10,
    norm_topk_prob=True,
)
# Loaded from a multimodal release and saved again, the language model keeps the keys that it had there.
QWEN3_5_TEXT = decoder(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    _dense,
    _QWEN3_5 | {"gguf": replace(_GGUF_MROPE, name="qwen35")},
    others=[INSIDE],
    **_DEFAULTS,
    num_key_value_heads=4,
)
QWEN3_5_MOE_TEXT = decoder(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    _sparse,
    _QWEN3_5 | {"gguf": replace(_GGUF_MROPE, name="qwen35moe")},
    others=[INSIDE],
    **_DEFAULTS,
    **_EXPERTS,
    num_experts_per_tok=8,
)
