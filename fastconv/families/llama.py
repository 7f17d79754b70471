"""Llama and Mistral, for which each format's own rows and settings are written."""

from __future__ import annotations

from fastconv.families import megatron_args as args
from fastconv.families.blocks import Block, Dialect, attention, mlp, norms
from fastconv.families.decoder import decoder
from fastconv.families.windows import WindowRule
from fastconv.planning.model import Config
from fastconv.settings.checks import flag_field

_WINDOW = WindowRule()  # With layer_types, transformers builds a Ministral from the config.


def _is_70b(config: Config) -> bool:
    return bool(config["num_hidden_layers"] == 80 and config["num_key_value_heads"] != config["num_attention_heads"])


GGUF_LLAMA = Dialect(
    settings={
        "name": "llama",
        "interleaved": True,
        "rope_types": ("linear", "yarn", "llama3"),
        "biases": ("q", "k", "v", "attn_out", "gate", "up", "down"),
        "is_70b": _is_70b,
    }
)


def llama_blocks(config: Config) -> list[Block]:
    bias = flag_field(config, "attention_bias")
    return [norms(), attention(config, bias, bias), mlp(config, bias=flag_field(config, "mlp_bias"))]


def _mistral(config: Config) -> list[Block]:
    return [norms(), attention(config), mlp(config)]


LLAMA = decoder(
    "llama",
    "LlamaForCausalLM",
    llama_blocks,
    {
        "megatron": args.dialect(args.shown(attention_bias="add_bias_linear", mlp_bias="add_bias_linear")),
        "gguf": GGUF_LLAMA,
        "torchtitan": Dialect(settings={"rotary": "freq pair", "llama3_rope": True}),
    },
    exhaustive=True,
    theta=1e4,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    max_position_embeddings=2048,
    attention_bias=False,
    mlp_bias=False,
)
MISTRAL = decoder(
    "mistral",
    "MistralForCausalLM",
    _mistral,
    {
        "torchtune": Dialect(settings={"scales_rope": False, "ties": False}),
        "megatron": args.dialect(args.window(_WINDOW)),
        "mistral": Dialect(settings={"window": _WINDOW}),
        "gguf": GGUF_LLAMA,
    },
    exhaustive=True,
    theta=1e4,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    max_position_embeddings=131072,
    num_key_value_heads=8,
    sliding_window=4096,
)
