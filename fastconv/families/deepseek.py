"""DeepSeek-V3 and Kimi K2: latent attention, dense first layers, then routed and shared experts.

V3.2 adds an indexer to the attention, and Kimi K2.5 a vision tower.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families.blocks import Block, Dialect, corrected_router, experts, latent_attention, mixed_mlps, norms
from fastconv.families.blocks.block import joined
from fastconv.families.blocks.indexer import indexer
from fastconv.families.blocks.latent import EITHER_EPSILON
from fastconv.families.blocks.mlp import expert_count, shared_expert
from fastconv.families.blocks.prediction import prediction_layers
from fastconv.families.blocks.towers import Carried
from fastconv.families.decoder import decoder
from fastconv.families.dialects import InGguf, InMegatron, megatron
from fastconv.families.multimodal import INSIDE, OUTSIDE, Multimodal
from fastconv.planning.model import Config, Model
from fastconv.settings import known
from fastconv.settings.checks import Entries, count_field, flag_field, size_field
from fastconv.settings.fields import Field, write_only
from fastconv.settings.values import Settings, Values, by_layer


def _dense_layers(settings: Settings) -> int:
    return settings.each(known.SPARSE).count(False)


def _shared_experts(settings: Settings) -> int:
    return (settings[known.SHARED_WIDTH] or 0) // (settings[known.EXPERT_WIDTH] or 1)


_MIXTURE_FIELDS = (
    write_only("n_shared_experts", _shared_experts),
    write_only("first_k_dense_replace", _dense_layers),
    write_only("num_nextn_predict_layers", lambda settings: settings[known.PREDICTION_LAYERS]),
)


def _read_gguf_mixture(entries: Entries, settings: Settings) -> Values:
    dense = count_field(entries, "leading_dense_block_count")
    return {
        known.SPARSE: by_layer(layer >= dense for layer in range(settings[known.LAYERS])),
        known.SHARED_WIDTH: count_field(entries, "expert_shared_count") * (settings[known.EXPERT_WIDTH] or 0),
    }


_GGUF_MIXTURE = (
    Field(read=_read_gguf_mixture, holds=(known.SPARSE, known.SHARED_WIDTH)),
    write_only("leading_dense_block_count", _dense_layers),
    write_only("expert_shared_count", _shared_experts),
)


def mixture_layers(config: Config, attention: Block, predicting_attention: Block | None = None) -> list[Block]:
    """DeepSeek's layers around any attention, and those for multi-token prediction, which may have another."""
    config["n_routed_experts"] = expert_count(config)
    mixture = [experts(config), corrected_router()]
    if shared := count_field(config, "n_shared_experts"):
        mixture.append(shared_expert(shared * size_field(config, "moe_intermediate_size")))
    if config.get("moe_layer_freq", 1) != 1:
        raise FastconvError("moe_layer_freq must be 1: transformers and vLLM disagree on any other value.")
    sparse = range(count_field(config, "first_k_dense_replace"), size_field(config, "num_hidden_layers"))
    return [
        norms(),
        attention,
        mixed_mlps(config, sparse, mixture),
        *prediction_layers(config, [norms(), predicting_attention or attention, *mixture]),
        Block(fields=_MIXTURE_FIELDS, dialects={"gguf": Dialect(fields=_GGUF_MIXTURE)}),
    ]


def _attention(config: Config) -> Block:
    if flag_field(config, "attention_bias"):
        raise FastconvError("fastconv has no table for latent attention with attention_bias=true.")
    return latent_attention(config)


def _blocks(config: Config) -> list[Block]:
    return mixture_layers(config, _attention(config))


def indexed_mixture_layers(config: Config, indexed: Iterable[int], interleaved: bool) -> list[Block]:
    """With an `indexer` in these layers. transformers takes the dense layers from `mlp_layer_types`."""
    if kinds := config.get("mlp_layer_types"):
        dense = kinds.count("dense") if isinstance(kinds, list) else 0
        if kinds != ["dense"] * dense + ["sparse"] * (size_field(config, "num_hidden_layers") - dense):
            raise FastconvError("fastconv has no table for mlp_layer_types in which a dense layer follows experts.")
        config["first_k_dense_replace"] = dense
    attention, index = _attention(config), indexer(config, interleaved)
    layers = mixture_layers(config, joined([attention, index.on(indexed)]), joined([attention, index]))
    return [*layers, Block(fields=[Field("mlp_layer_types")])]


def _v32(config: Config) -> list[Block]:
    return indexed_mixture_layers(config, range(size_field(config, "num_hidden_layers")), interleaved=False)


_SPEC = "deepseek.attention.get_deepseek_decoder_block_spec"


def _bridge_entries(model: Model, args: Entries) -> Config:
    """Megatron's stock spec would give a norm to a q without a bottleneck."""
    uses_te = args["transformer_impl"] != "local"
    spec = {"_target_": f"megatron.bridge.models.{_SPEC}", "_partial_": True, "use_transformer_engine": uses_te}
    return {"transformer_layer_spec": spec}


_BRIDGE = megatron.Bridge(spec=_SPEC, entries=_bridge_entries)
_GGUF = InGguf(name="deepseek2")
_DIALECTS = {"megatron": InMegatron(bridge=_BRIDGE, fields=[Field("mtp_layer_spec_transform")]), "gguf": _GGUF}

DEEPSEEK_DEFAULTS: Config = {
    "theta": 1e4,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    # transformers has these two built in. Without the first vLLM fails, and without the second it routes by softmax.
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_SAMPLE = {"n_routed_experts": 8}

DEEPSEEK_V3 = decoder("deepseek_v3", "DeepseekV3ForCausalLM", _blocks, _DIALECTS, sample=_SAMPLE, **DEEPSEEK_DEFAULTS)
KIMI_K2 = decoder("kimi_k2", "DeepseekV3ForCausalLM", _blocks, _DIALECTS, sample=_SAMPLE, **DEEPSEEK_DEFAULTS)
_V32_DEFAULTS: Config = DEEPSEEK_DEFAULTS | {"max_position_embeddings": 163840}
DEEPSEEK_V32 = decoder(
    "deepseek_v32",
    "DeepseekV32ForCausalLM",
    _v32,
    {"megatron": Dialect()},
    sample=_SAMPLE,
    asks_transformers=True,
    **_V32_DEFAULTS,
    index_topk=2048,
    index_head_dim=128,
    index_n_heads=64,
)


def _kimi_entries(model: Model, args: Entries) -> Config:
    vision = megatron.transformers_config("kimi_k25", "Kimi_K25VisionConfig", model.config.get("vision_config"))
    return {"vision_config": vision, **megatron.token_ids(model.config, "bos eos pad image media_placeholder")}


_KIMI_BRIDGE = megatron.Bridge(
    "kimi_vl.kimi_k25_vl_config.KimiK25VLModelConfig",
    "kimi_vl.kimi_k25_vl_builder.KimiK25VLModelBuilder",
    entries=_kimi_entries,
)
_KIMI_MEGATRON = InMegatron(bridge=_KIMI_BRIDGE, fields=[EITHER_EPSILON])
_KIMI_DIALECTS = {"megatron": _KIMI_MEGATRON, "gguf": replace(_GGUF, text_family="deepseek_v3")}
_KIMI_TOWER = Carried(("vision_tower.", "mm_projector."))
KIMI_K25 = Multimodal(
    "kimi_k25",
    [replace(family, asks_transformers=True, dialects=_KIMI_DIALECTS) for family in (DEEPSEEK_V3, KIMI_K2)],
    _KIMI_TOWER,
    released=OUTSIDE,
    loaded={**INSIDE, **_KIMI_TOWER.inside},
    others=[{"model.layers.": "model.blocks.", **OUTSIDE}],  # What transformers 5 saves.
    sample={"text_config": _SAMPLE},
)
