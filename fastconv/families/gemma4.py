"""Gemma 4: layers with a window, and global ones whose heads have another size. Its norms store their weight as it is.

The last layers may reuse the keys and values of earlier ones. The small models give each layer an embedding of its own,
and one model has experts beside the MLP of every layer.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families import gemma4_settings as own
from fastconv.families.blocks import Block, Dialect, attention, experts, mlp, sandwich_norms, towers
from fastconv.families.blocks.attention import head_sizes, layer_types, norm
from fastconv.families.blocks.block import LAYER, joined
from fastconv.families.blocks.mlp import MLP
from fastconv.families.decoder import decoder
from fastconv.families.dialects import LOADED
from fastconv.families.gemma import SCALED_EMBEDDING
from fastconv.families.gemma4_gguf import GGUF
from fastconv.families.gemma4_megatron import in_megatron
from fastconv.families.multimodal import INSIDE, Multimodal
from fastconv.planning.model import HF, Config
from fastconv.planning.table import Kind, Row, rekeyed
from fastconv.settings import known
from fastconv.settings.checks import Entries, any_field, count_field, flag_field, number_field, size_field
from fastconv.settings.fields import Field, field, fixed, named
from fastconv.settings.rope import normalized, with_two_ropes
from fastconv.settings.values import Role, Setting, Settings, Values
from fastconv.settings.windows import FULL, SLIDING, window

_BIDIRECTIONAL = Setting("use_bidirectional_attention", any_field, role=Role.ADVISORY)

_PROPORTIONAL = "proportional"
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": _PROPORTIONAL, "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _global_heads(config: Entries) -> tuple[int, int]:
    """Their size, and how many have keys. transformers saves those for each layer."""
    usual = {"head_dim": config["head_dim"], "num_key_value_heads": config["num_key_value_heads"]}
    stated = config.get("per_layer_config")
    if stated is None:
        sizes = usual | {"head_dim": config.get("global_head_dim", 512)}
        if config.get("attention_k_eq_v") and config.get(own.GLOBAL_KV_HEADS.name):
            sizes["num_key_value_heads"] = config[own.GLOBAL_KV_HEADS.name]
        return size_field(sizes, "head_dim"), size_field(sizes, "num_key_value_heads")
    if not isinstance(stated, dict) or not all(str(n).isdecimal() and isinstance(stated[n], dict) for n in stated):
        raise FastconvError("per_layer_config must give an object for each layer number.")
    numbered = {int(layer): usual | entries for layer, entries in stated.items()}
    sizes = numbered.get(len(config["layer_types"]) - 1, usual)
    expected = [sizes if kind == FULL else usual for kind in config["layer_types"]]
    if sizes.keys() != usual.keys() or any(numbered.get(layer, usual) != one for layer, one in enumerate(expected)):
        raise FastconvError("fastconv has no table for a per_layer_config that does more than size the global heads.")
    return size_field(sizes, "head_dim"), size_field(sizes, "num_key_value_heads")


def _read_global_heads(config: Entries, settings: Settings) -> Values:
    size, count = _global_heads(config)
    return {own.GLOBAL_HEAD_SIZE: size, own.GLOBAL_KV_HEADS: count}


def _write_global_heads(settings: Settings) -> Entries:
    return {setting.name: settings[setting] for setting in (own.GLOBAL_HEAD_SIZE, own.GLOBAL_KV_HEADS)}


def _read_ropes(config: Entries, settings: Settings) -> Values:
    ropes = with_two_ropes({"rope_parameters": config["rope_parameters"] or _ROPES}, 1e6)["rope_parameters"]
    full, local, context = ropes[FULL], ropes[SLIDING], settings.values.get(known.CONTEXT)
    share = 1.0
    if full["rope_type"] == _PROPORTIONAL:
        share = number_field({"partial_rotary_factor": 1.0} | full, "partial_rotary_factor")
        full = full | {"rope_type": "default" if full.get("factor", 1) == 1 else "linear"}
    return {
        known.ROPE_BASE: number_field(full, "rope_theta"),
        known.ROPE_SCALING: normalized(full, context),
        known.LOCAL_ROPE_BASE: number_field(local, "rope_theta"),
        known.LOCAL_ROPE_SCALING: normalized(local, context),
        own.GLOBAL_ROTARY_SHARE: share,
    }


def _write_ropes(settings: Settings) -> Entries:
    full = {"rope_type": "default", "rope_theta": settings[known.ROPE_BASE]} | (settings[known.ROPE_SCALING] or {})
    if settings[own.GLOBAL_ROTARY_SHARE] != 1:
        full |= {"rope_type": _PROPORTIONAL, "partial_rotary_factor": settings[own.GLOBAL_ROTARY_SHARE]}
    local = {"rope_type": "default", "rope_theta": settings[known.LOCAL_ROPE_BASE] or 1e4}
    return {"rope_parameters": {FULL: full, SLIDING: local | (settings[known.LOCAL_ROPE_SCALING] or {})}}


def _read_causal(config: Entries, settings: Settings) -> Values:
    return {known.CAUSAL: settings[_BIDIRECTIONAL] != "all"}


_FIELDS = (
    *named(known.HEADS, known.KV_HEADS, known.HEAD_SIZE, known.LOGIT_CAP, _BIDIRECTIONAL),
    *named(
        own.KEYS_AS_VALUES, own.DOUBLE_WIDE, own.HAS_EXPERTS, own.SHARING_LAYERS, own.LAYER_INPUT, own.LAYER_VOCABULARY
    ),
    field("hidden_activation", known.ACTIVATION),
    window(lambda _, layer: (layer + 1) % 6 > 0),
    Field(
        f"per_layer_config {own.GLOBAL_HEAD_SIZE.name} {own.GLOBAL_KV_HEADS.name}",
        _read_global_heads,
        _write_global_heads,
        (own.GLOBAL_HEAD_SIZE, own.GLOBAL_KV_HEADS),
    ),
    Field("rope_parameters", _read_ropes, _write_ropes, (known.ROPE_BASE, known.ROPE_SCALING)),
    SCALED_EMBEDDING,
    Field("is_causal", _read_causal),
    Field("num_experts top_k_experts moe_intermediate_size expert_intermediate_size"),  # Idle without experts.
)


def _attention(block: Block, layers: Collection[int], first_sharing: int, has_values: bool = True) -> Block:
    """From `first_sharing` on, a layer has no use for keys and values of its own."""
    queries = [row for row in block.rows if ".q_" in row.key or ".o_" in row.key]
    keys = Block([row for row in block.rows if ".k_" in row.key or (".v_" in row.key and has_values)])
    unused = replace(keys.prefixed(own.UNUSED), optional={own.UNUSED: "keys that nothing uses"})
    return joined(
        [
            Block(queries, dialects={"gguf": block.dialects["gguf"]}).on(layers),
            keys.on(layer for layer in layers if layer < first_sharing),
            unused.on(layer for layer in layers if layer >= first_sharing),
        ]
    )


def _attentions(config: Config, first_sharing: int) -> list[Block]:
    if flag_field(config, "attention_bias"):
        raise FastconvError("fastconv has no table for Gemma 4 with attention_bias=true.")
    kinds = layer_types(config, SLIDING, 6)
    kinds = config["layer_types"] = [*kinds[:-1], FULL]  # As transformers has it, whatever the config says.
    usual = attention(config, qk_norm=True)
    size, count = _global_heads(config)
    heads = head_sizes(size_field(config, "num_attention_heads"), count, size)
    sizes = {**usual.sizes, "global_kv_head": count, "global_group": heads["group"], "global_channel": size}
    local, full = ([layer for layer, kind in enumerate(kinds) if kind == wanted] for wanted in (SLIDING, FULL))
    has_values = not flag_field(config, own.KEYS_AS_VALUES.name)
    return [
        Block(sizes=sizes | {"global_head": "global_kv_head global_group"}, settings={known.QK_NORM: True}),
        _attention(usual, local, first_sharing),
        _attention(usual.prefixed("global_", "head", "kv_head", "channel"), full, first_sharing, has_values),
    ]


def _mlps(config: Config, first_sharing: int) -> list[Block]:
    """The layers that save on keys and values may spend it on an MLP of twice the width."""
    usual = mlp(config)
    if not flag_field(config, own.DOUBLE_WIDE.name):
        return [usual]
    wide = replace(usual.prefixed("wide_", "ffn"), sizes={"wide_ffn": 2 * size_field(config, "intermediate_size")})
    return [usual.on(range(first_sharing)), wide.on(range(first_sharing, config["num_hidden_layers"]))]


def _experts(config: Config) -> list[Block]:
    size_field(config, "top_k_experts")
    usual = experts(config | {"num_experts_per_tok": config["top_k_experts"]})
    names = {".mlp.gate.": ".mlp.router.proj.", MLP: LAYER}
    stacked = Dialect(rekeyed(usual.dialects[LOADED].rows, names))
    scales = [
        Row(f"{LAYER}.router.scale", "router_input_scale", "dim"),
        Row(f"{LAYER}.router.per_expert_scale", "expert_scale", "route"),
    ]
    return [
        replace(usual, rows=rekeyed(usual.rows, names), dialects={**usual.dialects, HF: stacked, LOADED: stacked}),
        Block(scales, fields=[field("top_k_experts", known.EXPERTS_PER_TOKEN), fixed(known.NORMALIZED, True)]),
        norm("dense_post_norm",  "post_feedforward_layernorm_1", "post_ffw_norm_1"),
        norm("expert_norm",      "pre_feedforward_layernorm_2",  "pre_ffw_norm_2"),
        norm("expert_post_norm", "post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ]  # fmt: skip


def _layer_inputs(config: Config) -> list[Block]:
    inputs = "(input_layer layer_input)"
    rows = (
        Row("model.embed_tokens_per_layer.weight", "layer_embed.weight", f"layer_vocab {inputs}", kind=Kind.EMBEDDING),
        Row("model.per_layer_model_projection.weight", "layer_inputs.weight",      f"{inputs} dim"),
        Row("model.per_layer_projection_norm.weight",  "layer_inputs_norm.weight", "layer_input"),
        Row(f"{LAYER}.per_layer_input_gate.weight",    "input_gate.weight",        "layer_input dim"),
        Row(f"{LAYER}.per_layer_projection.weight",    "input_out.weight",         "dim layer_input"),
    )  # fmt: skip
    sizes = {
        "layer_vocab": size_field(config, own.LAYER_VOCABULARY.name),
        "layer_input": size_field(config, own.LAYER_INPUT.name),
        "input_layer": size_field(config, "num_hidden_layers"),
    }
    return [Block(rows, sizes), norm("input_post_norm", "post_per_layer_input_norm", "post_norm")]


def _blocks(config: Config) -> list[Block]:
    first_sharing = size_field(config, "num_hidden_layers") - count_field(config, own.SHARING_LAYERS.name)
    if first_sharing < 1:
        raise FastconvError("fastconv has no table for a Gemma 4 in which no layer has keys of its own.")
    blocks = [sandwich_norms(), *_attentions(config, first_sharing), *_mlps(config, first_sharing)]
    if flag_field(config, own.HAS_EXPERTS.name):
        blocks += _experts(config)
    if count_field(config, own.LAYER_INPUT.name):
        blocks += _layer_inputs(config)
    return [*blocks, Block([Row(f"{LAYER}.layer_scalar", "layer_scale", "1")], {}, {"megatron": in_megatron(config)})]


GEMMA4_TEXT = decoder(
    "gemma4_text",
    "Gemma4ForCausalLM",
    _blocks,
    {"megatron": Dialect(), "gguf": GGUF},
    fields=_FIELDS,
    others=[INSIDE],
    asks_transformers=True,
    vocab_size=262144,
    hidden_size=2304,
    intermediate_size=9216,
    num_hidden_layers=30,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    hidden_activation="gelu_pytorch_tanh",
    max_position_embeddings=131072,
    rms_norm_eps=1e-6,
    rope_parameters=_ROPES,
    sliding_window=512,
    vocab_size_per_layer_input=262144,
    hidden_size_per_layer_input=256,
    tie_word_embeddings=True,
)
_TOWERS = towers.Carried(("vision_tower.", "embed_vision.", "audio_tower.", "embed_audio."))
_ALL_INSIDE = {**INSIDE, **_TOWERS.inside}
GEMMA4 = Multimodal("gemma4", [GEMMA4_TEXT], _TOWERS, released=_ALL_INSIDE, loaded=_ALL_INSIDE)
