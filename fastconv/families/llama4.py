"""Llama 4: stacked experts beside a shared one, q and k in Meta's rotary order, and perhaps a vision tower."""

from __future__ import annotations

from dataclasses import replace

from fastconv.families.blocks import Block, Dialect, attention, experts, mixed_mlps, norms, shared_expert, towers
from fastconv.families.blocks.block import LAYER, LOADED
from fastconv.families.blocks.mlp import MLP, expert_count, transposed_rows
from fastconv.families.decoder import decoder
from fastconv.families.multimodal import OUTSIDE, Multimodal, decoder_of
from fastconv.planning.model import HF, Config
from fastconv.settings.checks import (
    flag_field,
    layers_field,
    size_field,
    with_defaults,
)

_FEED_FORWARD = {f"{MLP}.gate.": f"{MLP}.router.", f"{MLP}.": f"{LAYER}.feed_forward."}


def _interleaved_attention(config: Config) -> Block:
    bias = flag_field(config, "attention_bias")
    block = attention(config, bias, bias)
    rotary = ("q.weight", "q.bias", "k.weight", "k.bias")
    rows = [
        replace(row, pattern=row.pattern.replace("channel", "freq pair")) if row.part in rotary else row
        for row in block.rows
    ]
    refusal = "vLLM's Llama 4 drops the biases of attention_bias=true, so it computes another model." if bias else ""
    return replace(block, rows=rows, dialects={"vllm": Dialect(refusal=refusal)})


def _blocks(config: Config) -> list[Block]:
    config["num_local_experts"] = expert_count(config, 16)
    if config.get("moe_layers") is None:
        step = size_field(config, "interleave_moe_layer_step")
        config["moe_layers"] = list(range(step - 1, size_field(config, "num_hidden_layers"), step))
    mixture = [
        experts(config, "intermediate_size"),
        shared_expert(size_field(config, "intermediate_size"), "shared_expert"),
    ]
    return [
        norms(),
        _interleaved_attention(config),
        mixed_mlps(config, layers_field(config, "moe_layers"), mixture, "intermediate_size_mlp"),
        Block(features=["layers_without_rope", "scaled_expert_inputs", "layer_types"]),
    ]


LLAMA4_TEXT = decoder(
    "llama4_text",
    "Llama4ForCausalLM",
    _blocks,
    {
        HF: Dialect(transposed_rows(), _FEED_FORWARD),
        LOADED: Dialect(transposed_rows(), _FEED_FORWARD),
        "vllm": Dialect(renames=_FEED_FORWARD, settings={"router": "router"}),
    },
    theta=500000.0,
    max_position_embeddings=131072,
    hidden_act="silu",
    rms_norm_eps=1e-5,
    num_key_value_heads=8,
    head_dim=128,
    intermediate_size_mlp=16384,
    interleave_moe_layer_step=1,
    num_experts_per_tok=1,
)

_LAYER = "vision_model.model.layers.{vision_layer}"
_ADAPTER = "vision_model.vision_adapter.mlp"
_TOWER_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 5632,
    "num_hidden_layers": 34,
    "num_attention_heads": 16,
    "num_channels": 3,
    "image_size": 448,
    "patch_size": 14,
    "projector_input_dim": 4096,
    "projector_output_dim": 4096,
    "vision_output_dim": 7680,
}


def _tower(config: Config, vision: Config) -> list[Block]:
    vision = with_defaults(vision, _TOWER_DEFAULTS)
    side = size_field(vision, "image_size") // size_field(vision, "patch_size")
    sizes = towers.tower_sizes(vision) | {
        "vision_in": size_field(vision, "num_channels"),
        "vision_position": side**2 + 1,
        "vision_adapter_ffn": size_field(vision, "projector_input_dim"),
        "vision_adapter_out": size_field(vision, "projector_output_dim"),
        "vision_out": size_field(vision, "vision_output_dim"),
    }
    patch = "(vision_in vision_patch_h vision_patch_w)"
    rows = [
        towers.tensor("vision_model.patch_embedding.linear.weight", f"[vision_dim] {patch}"),
        towers.tensor("vision_model.class_embedding", "vision_dim"),
        towers.tensor("vision_model.positional_embedding_vlm", "vision_position vision_dim"),
        *towers.module("vision_model.layernorm_pre", "vision_dim"),
        *towers.module("vision_model.layernorm_post", "vision_dim"),
        towers.tensor(f"{_ADAPTER}.fc1.weight", "[vision_adapter_ffn] vision_ffn"),
        towers.tensor(f"{_ADAPTER}.fc2.weight", "vision_adapter_out [vision_adapter_ffn]"),
        towers.tensor("multi_modal_projector.linear_1.weight", "[dim] vision_out"),
        *towers.module(f"{_LAYER}.input_layernorm", "vision_dim"),
        *towers.module(f"{_LAYER}.post_attention_layernorm", "vision_dim"),
        *towers.plain_mlp(f"{_LAYER}.mlp.fc1", f"{_LAYER}.mlp.fc2"),
        *towers.module(f"{_LAYER}.self_attn.o_proj", "vision_dim", f"({towers.HEADS})"),
    ]
    return [towers.alike_in_vllm(rows, sizes), towers.separate_qkv(f"{_LAYER}.self_attn", bias=True)]


LLAMA4 = Multimodal("llama4", [decoder_of(LLAMA4_TEXT)], _tower, released=OUTSIDE, loaded=OUTSIDE).family()
