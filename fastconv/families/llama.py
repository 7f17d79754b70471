"""Llama and the decoders that differ from it only in biases, norms and fusion.

A query head is (kv_head, group). A head's channels are (pair, freq): transformers keeps the first members
of all rotary pairs ahead of the second ones.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from fastconv.errors import FastconvError
from fastconv.families.config import (
    flag_field,
    number_field,
    size_field,
    with_both_rope_spellings,
    with_defaults,
)
from fastconv.limits import MAX_HIDDEN_SIZE, MAX_LAYERS
from fastconv.planning.model import Config, Family, Model
from fastconv.planning.table import Drop, Row, Table, linear

EMBED, HEAD = "embed.weight", "head.weight"
LAYER = "model.layers.{layer}"
_DROPS = (Drop("*.rotary_emb.inv_freq", "follows from the rope settings"),)

LayerRows = Callable[[Config], list[Row]]
MlpSizes = Callable[[Config], dict[str, int]]


def _projection(key: str, part: str, rows: str, columns: str, bias: bool) -> tuple[Row, ...]:
    return linear(f"{LAYER}.{key}", part, rows, columns)[: 1 + bias]


def attention(qkv_bias: bool = False, out_bias: bool = False, qk_norm: bool = False) -> list[Row]:
    norms = [Row(f"{LAYER}.self_attn.{name}.weight", f"{name}.weight", "channel") for name in ("q_norm", "k_norm")]
    return [
        *_projection("self_attn.q_proj", "q", "(head channel)", "dim", qkv_bias),
        *_projection("self_attn.k_proj", "k", "(kv_head channel)", "dim", qkv_bias),
        *_projection("self_attn.v_proj", "v", "(kv_head channel)", "dim", qkv_bias),
        *_projection("self_attn.o_proj", "attn_out", "dim", "(head channel)", out_bias),
        *(norms if qk_norm else []),
    ]


def _mlp(bias: bool = False) -> list[Row]:
    return [
        *_projection("mlp.gate_proj", "gate", "ffn", "dim", bias),
        *_projection("mlp.up_proj", "up", "ffn", "dim", bias),
        *_projection("mlp.down_proj", "down", "dim", "ffn", bias),
    ]


def _llama(config: Config) -> list[Row]:
    bias = flag_field(config, "attention_bias")
    return attention(bias, bias) + _mlp(flag_field(config, "mlp_bias"))


def _qwen3(config: Config) -> list[Row]:
    bias = flag_field(config, "attention_bias")
    return attention(bias, bias, qk_norm=True) + _mlp()


def _phi3(_: Config) -> list[Row]:
    qkv = "(q: head channel | k: kv_head channel | v: kv_head channel) dim"
    return [
        Row(f"{LAYER}.self_attn.qkv_proj.weight", "*.weight", qkv),
        Row(f"{LAYER}.self_attn.o_proj.weight", "attn_out.weight", "dim (head channel)"),
        Row(f"{LAYER}.mlp.gate_up_proj.weight", "*.weight", "(gate: ffn | up: ffn) dim"),
        Row(f"{LAYER}.mlp.down_proj.weight", "down.weight", "dim ffn"),
    ]


def head_sizes(heads: int, kv_heads: int, head_dim: int) -> dict[str, int | str]:
    if heads % kv_heads:
        raise FastconvError(f"{heads} attention heads cannot share {kv_heads} key-value heads.")
    pair = 1 if head_dim % 2 else 2
    sizes = {"kv_head": kv_heads, "group": heads // kv_heads, "pair": pair, "freq": head_dim // pair}
    return {**sizes, "head": "kv_head group", "channel": "pair freq"}


def check_derived_head_size(model: Model, format_name: str) -> None:
    """For formats that have no setting for the head size."""
    dim, heads, head_dim = model.size("dim"), model.size("head"), model.size("channel")
    if heads * head_dim != dim or head_dim % 2:
        raise FastconvError(
            f"{format_name} cannot hold head_dim={head_dim}: it derives an even head size from hidden_size={dim} "
            f"and {heads} heads. Choose another format."
        )


def _dense_sizes(config: Config) -> dict[str, int]:
    return {"ffn": size_field(config, "intermediate_size")}


def _describe(
    name: str, defaults: Mapping[str, Any], layer: LayerRows, mlp_sizes: MlpSizes, theta: float, config: Config
) -> Model:
    config = with_both_rope_spellings(with_defaults(config, defaults), theta)
    dim, heads = size_field(config, "hidden_size", MAX_HIDDEN_SIZE), size_field(config, "num_attention_heads")
    for field, derived in (("num_key_value_heads", heads), ("head_dim", dim // heads)):
        if config.get(field) is None:
            config[field] = derived
    number_field(config, "rms_norm_eps")
    sizes = {
        "layer": size_field(config, "num_hidden_layers", MAX_LAYERS),
        "vocab": size_field(config, "vocab_size"),
        "dim": dim,
        **mlp_sizes(config),
        **head_sizes(heads, size_field(config, "num_key_value_heads"), size_field(config, "head_dim")),
    }
    rows = [
        Row("model.embed_tokens.weight", EMBED, "vocab dim"),
        Row(f"{LAYER}.input_layernorm.weight", "attn_norm.weight", "dim"),
        Row(f"{LAYER}.post_attention_layernorm.weight", "mlp_norm.weight", "dim"),
        *layer(config),
        Row("model.norm.weight", "final_norm.weight", "dim"),
        Row("lm_head.weight", HEAD, "vocab dim", unless_tied=True),
    ]
    ties = {HEAD: EMBED} if flag_field(config, "tie_word_embeddings") else {}
    return Model(name, config, sizes, Table(rows, _DROPS), ties, prefix="model.")


def decoder(
    name: str,
    architecture: str,
    layer: LayerRows,
    mlp_sizes: MlpSizes = _dense_sizes,
    theta: float = 1e4,
    unsupported_reason: Callable[[Config], str] | None = None,
    **defaults: Any,
) -> Family:
    """`theta` and `defaults` are those of the family's config class in transformers."""
    common = {"architectures": [architecture], "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
    return Family(
        name, (name,), partial(_describe, name, common | defaults, layer, mlp_sizes, theta), unsupported_reason
    )


_QWEN: Config = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "use_sliding_window": False}

FAMILIES = (
    decoder("llama", "LlamaForCausalLM", _llama, max_position_embeddings=2048, attention_bias=False, mlp_bias=False),
    decoder(
        "mistral",
        "MistralForCausalLM",
        lambda _: attention() + _mlp(),
        max_position_embeddings=131072,
        num_key_value_heads=8,
        sliding_window=4096,
    ),
    decoder("qwen2", "Qwen2ForCausalLM", lambda _: attention(qkv_bias=True) + _mlp(), **_QWEN),
    decoder("qwen3", "Qwen3ForCausalLM", _qwen3, **_QWEN, head_dim=128, attention_bias=False),
    decoder("phi3", "Phi3ForCausalLM", _phi3, max_position_embeddings=4096, rms_norm_eps=1e-5),
)
