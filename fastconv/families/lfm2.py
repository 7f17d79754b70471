"""LFM2: most layers mix tokens with a short gated convolution, and the others with attention."""

from __future__ import annotations

from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families.blocks import Block, Dialect, attention, mlp
from fastconv.families.blocks.attention import ATTENTION, layer_types, norm
from fastconv.families.blocks.block import LAYER
from fastconv.families.blocks.mlp import MLP
from fastconv.families.decoder import decoder
from fastconv.families.dialects import LOADED, InGguf, gguf
from fastconv.io.dtypes import FP32
from fastconv.planning.model import HF, Config
from fastconv.planning.table import Row
from fastconv.settings import known
from fastconv.settings.checks import Entries, flag_field, layers_field, number_field, size_field
from fastconv.settings.fields import Field, field, fixed, named, write_only
from fastconv.settings.values import Setting, Settings, Values, by_layer
from fastconv.settings.windows import FULL

_CONV = "conv"
_CONVOLVES = Setting("layers with a convolution", flag_field, False, per_layer=True)
_KERNEL_SIZE = known.size("conv_L_cache")
_KV_HEADS = "attention.head_count_kv"

_ROWS = (
    Row(f"{LAYER}.conv.in_proj.weight",  "conv_in.weight",  "(conv_input conv_channel) dim"),
    Row(f"{LAYER}.conv.conv.weight",     "conv.weight",     "conv_channel 1 conv_width"),
    Row(f"{LAYER}.conv.out_proj.weight", "conv_out.weight", "dim conv_channel"),
)  # fmt: skip
_NAMES = Dialect(
    renames={
        f"{ATTENTION}.o_proj.": f"{ATTENTION}.out_proj.",
        f"{ATTENTION}.q_norm.": f"{ATTENTION}.q_layernorm.",
        f"{ATTENTION}.k_norm.": f"{ATTENTION}.k_layernorm.",
        f"{MLP}.gate_proj.": f"{LAYER}.feed_forward.w1.",
        f"{MLP}.up_proj.": f"{LAYER}.feed_forward.w3.",
        f"{MLP}.down_proj.": f"{LAYER}.feed_forward.w2.",
        "model.norm.": "model.embedding_norm.",
    }
)


def _mlp_width(config: Entries) -> int:
    width = size_field(config, "block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.get("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    config = {"block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256, **config}
    if config["block_ffn_dim_multiplier"] is None:
        return width
    width = int(number_field(config, "block_ffn_dim_multiplier") * width)
    return width + -width % size_field(config, "block_multiple_of")


_FIELDS = (
    Field(
        "intermediate_size block_ff_dim block_auto_adjust_ff_dim block_ffn_dim_multiplier block_multiple_of",
        lambda config, settings: {known.MLP_WIDTH: _mlp_width(config)},
        lambda settings: {"intermediate_size": settings[known.MLP_WIDTH], "block_auto_adjust_ff_dim": False},
        [known.MLP_WIDTH],
    ),
    field("norm_eps", known.EPSILON),
    fixed(known.ACTIVATION, "silu"),
    *named(_KERNEL_SIZE),
    write_only("layer_types", lambda settings: [_CONV if has else FULL for has in settings.each(_CONVOLVES)]),
    # The releases have these, and they repeat other entries or served to initialize the model.
    Field("full_attn_idxs tie_embedding num_heads use_pos_enc conv_dim conv_dim_out conv_use_xavier_init"),
    Field("block_dim block_norm_eps block_use_swiglu block_use_xavier_init block_mlp_init_scale block_out_init_scale"),
)


def _blocks(config: Config) -> list[Block]:
    if flag_field(config, "conv_bias"):
        raise FastconvError("fastconv has no table for an LFM2 with conv_bias=true.")
    if "tie_embedding" in config:
        config["tie_word_embeddings"] = flag_field(config, "tie_embedding")
    if config.get("layer_types") is None and config.get("full_attn_idxs") is not None:
        full, layers = layers_field(config, "full_attn_idxs"), range(size_field(config, "num_hidden_layers"))
        config["layer_types"] = [FULL if layer in full else _CONV for layer in layers]
    kinds = layer_types(config, _CONV, 1)
    sizes = {"conv_input": 3, "conv_channel": config["hidden_size"], "conv_width": size_field(config, "conv_L_cache")}
    return [
        norm("attn_norm", "operator_norm", "attn_norm"),
        attention(config, qk_norm=True).on(layer for layer, kind in enumerate(kinds) if kind == FULL),
        Block(_ROWS, sizes, settings={_CONVOLVES: True}).on(layer for layer, kind in enumerate(kinds) if kind != FULL),
        norm("mlp_norm", "ffn_norm", "ffn_norm"),
        mlp({"intermediate_size": _mlp_width(config)}),
    ]


def _read_layers(entries: Entries, settings: Settings) -> Values:
    heads = gguf.in_each_layer(entries, _KV_HEADS, settings)
    return {known.KV_HEADS: max(heads), _CONVOLVES: by_layer(count == 0 for count in heads)}


def _write_layers(settings: Settings) -> Entries:
    return {_KV_HEADS: [0 if convolves else settings[known.KV_HEADS] for convolves in settings.each(_CONVOLVES)]}


_GGUF = InGguf(
    (
        replace(_ROWS[0], key=f"{gguf.LAYER}.shortconv.in_proj.weight"),
        Row(f"{gguf.LAYER}.shortconv.conv.weight", "conv.weight", "conv_channel conv_width", dtype=FP32),
        replace(_ROWS[2], key=f"{gguf.LAYER}.shortconv.out_proj.weight"),
    ),
    renames={"output_norm.": "token_embd_norm."},
    name="lfm2",
    derives_head_size=True,
    fields=(Field(_KV_HEADS, _read_layers, _write_layers, [known.KV_HEADS]), field("shortconv.l_cache", _KERNEL_SIZE)),
)

LFM2 = decoder(
    "lfm2",
    "Lfm2ForCausalLM",
    _blocks,
    {HF: _NAMES, LOADED: _NAMES, "gguf": _GGUF},
    fields=_FIELDS,
    sample={"full_attn_idxs": [2, 5]},
    asks_transformers=True,
    theta=1e6,
    norm_eps=1e-5,
    max_position_embeddings=128000,
    num_key_value_heads=8,
    conv_L_cache=3,
    tie_word_embeddings=True,
)
