"""Llama 4: stacked experts beside a shared one, q and k in Meta's rotary order, and perhaps a vision tower."""

from __future__ import annotations

from dataclasses import replace

from fastconv.families.blocks import Block, Dialect, attention, experts, mixed_mlps, norms, shared_expert, towers
from fastconv.families.blocks.block import LAYER
from fastconv.families.blocks.mlp import MLP, expert_count, transposed_rows
from fastconv.families.decoder import decoder
from fastconv.families.dialects import LOADED, InGguf, InVllm
from fastconv.families.multimodal import OUTSIDE, Multimodal
from fastconv.families.smollm3 import GGUF_ROPE_LAYERS, ROPE_LAYERS
from fastconv.planning.model import HF, Config
from fastconv.settings import known
from fastconv.settings.checks import Entries, flag_field, layers_field, number_field, size_field, with_defaults
from fastconv.settings.fields import Field, field, named, write_only
from fastconv.settings.values import Setting, Settings, Values, by_layer

_FEED_FORWARD = {f"{MLP}.gate.": f"{MLP}.router.", f"{MLP}.": f"{LAYER}.feed_forward."}

_CHUNK: Setting[int | None] = Setting("attention_chunk_size", size_field)
_CHUNKED = Setting("layers that attend within chunks", flag_field, False, per_layer=True)
_UNIT_QK = Setting("use_qk_norm", flag_field, False)  # Such a norm has no weight.
_TEMPERED = Setting("attn_temperature_tuning", lambda config, name: bool(config[name]), False)  # Or a number.
_TEMPER_STEP, _TEMPER_SCALE = Setting("floor_scale", number_field, 8192.0), Setting("attn_scale", number_field, 0.1)
_SCALED_INPUTS = Setting("a router that scales the inputs of its experts", flag_field, False)
_USUAL_CHUNK = 8192


def _chunked_with_rope(settings: Settings) -> Values:
    return {_CHUNKED: by_layer(base is not None for base in settings.each(known.ROPE_BASE))}


def _read_chunks(config: Entries, settings: Settings) -> Values:
    if config.get(_CHUNK.name, _USUAL_CHUNK) is None:
        return {}
    found: Values = {_CHUNK: size_field({_CHUNK.name: _USUAL_CHUNK, **config}, _CHUNK.name)}
    if isinstance(kinds := config.get("layer_types"), list):
        return {**found, _CHUNKED: by_layer(kind == "chunked_attention" for kind in kinds)}
    return {**found, **_chunked_with_rope(settings)}


def _expert_layers(settings: Settings) -> list[int]:
    return [layer for layer, has_experts in enumerate(settings.each(known.SPARSE)) if has_experts]


_FIELDS = (
    field("intermediate_size_mlp", known.MLP_WIDTH),
    write_only("moe_layers", _expert_layers),
    Field("interleave_moe_layer_step for_llm_compressor"),
    ROPE_LAYERS,
    Field(f"{_CHUNK.name} layer_types", _read_chunks),
    field(_UNIT_QK.name, _UNIT_QK, True),
    field(_TEMPERED.name, _TEMPERED, True),
    *named(_TEMPER_STEP, _TEMPER_SCALE, quiet=True),
)


def _built_into_llama_cpp(entries: Entries, settings: Settings) -> Values:
    step = size_field(entries, "interleave_moe_layer_step")
    return {
        known.SPARSE: by_layer((layer + 1) % step == 0 for layer in range(settings[known.LAYERS])),
        _CHUNK: _USUAL_CHUNK,
        _UNIT_QK: settings[known.EXPERTS] != 128,
        _TEMPERED: True,
        _SCALED_INPUTS: True,
        **_chunked_with_rope(settings),
    }


def _write_step(settings: Settings) -> Entries:
    return {"interleave_moe_layer_step": min(_expert_layers(settings), default=settings[known.LAYERS]) + 1}


_GGUF = InGguf(
    name="llama4",
    interleaved=True,
    rope_types=["llama3"],
    fields=(GGUF_ROPE_LAYERS, Field("interleave_moe_layer_step", _built_into_llama_cpp, _write_step)),
)


def _interleaved_attention(config: Config) -> Block:
    bias = flag_field(config, "attention_bias")
    block = attention(config, bias, bias)
    rotary = ("q.weight", "q.bias", "k.weight", "k.bias")
    rows = [
        replace(row, pattern=row.pattern.replace("channel", "freq pair")) if row.part in rotary else row
        for row in block.rows
    ]
    refusal = "vLLM's Llama 4 drops the biases of attention_bias=true, so it computes another model." if bias else ""
    return replace(block, rows=rows, dialects={"vllm": Dialect(refusal=refusal), "gguf": block.dialects["gguf"]})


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
        Block(fields=_FIELDS, settings={_SCALED_INPUTS: True}),
    ]


LLAMA4_TEXT = decoder(
    "llama4_text",
    "Llama4ForCausalLM",
    _blocks,
    {
        HF: Dialect(transposed_rows(), _FEED_FORWARD),
        LOADED: Dialect(transposed_rows(), _FEED_FORWARD),
        "vllm": InVllm(renames=_FEED_FORWARD, router="router"),
        "gguf": _GGUF,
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
    in_gguf = InGguf(tower=("vision_model.*", "multi_modal_projector.*"))
    return [towers.alike_in_vllm(rows, sizes, gguf=in_gguf), towers.separate_qkv(f"{_LAYER}.self_attn", bias=True)]


LLAMA4 = Multimodal("llama4", [LLAMA4_TEXT], _tower, released=OUTSIDE, loaded=OUTSIDE)
