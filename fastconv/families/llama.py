"""Llama and Mistral, for which each format's own rows and settings are written."""

from __future__ import annotations

from fastconv.families.blocks import Block, Dialect, attention, mlp, norms
from fastconv.families.decoder import decoder
from fastconv.families.dialects import InGguf, InTorchtitan, InTorchtune
from fastconv.settings import known
from fastconv.settings.checks import Config, flag_field
from fastconv.settings.fields import named
from fastconv.settings.values import Settings
from fastconv.settings.windows import window


def _is_70b(settings: Settings) -> bool:
    return settings[known.LAYERS] == 80 and settings[known.KV_HEADS] != settings[known.HEADS]


GGUF_LLAMA = InGguf(
    name="llama",
    interleaved=True,
    rope_types=("linear", "yarn", "llama3"),
    biases=("q", "k", "v", "attn_out", "gate", "up", "down"),
    is_70b=_is_70b,
)


def llama_blocks(config: Config) -> list[Block]:
    bias = flag_field(config, "attention_bias")
    switches = Block(fields=named(known.OUT_BIAS, known.MLP_BIAS))
    return [norms(), attention(config, bias, bias), mlp(config, bias=flag_field(config, "mlp_bias")), switches]


def mistral_blocks(config: Config) -> list[Block]:
    return [norms(), attention(config), mlp(config)]


LLAMA = decoder(
    "llama",
    "LlamaForCausalLM",
    llama_blocks,
    {"megatron": Dialect(), "gguf": GGUF_LLAMA, "torchtitan": InTorchtitan(rotary="freq pair", llama3_rope=True)},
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
    mistral_blocks,
    {"megatron": Dialect(), "gguf": GGUF_LLAMA, "torchtune": InTorchtune(ties=False, scales_rope=False)},
    fields=[window()],  # With layer_types, transformers builds a Ministral from the config.
    exhaustive=True,
    theta=1e4,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    sample={"sliding_window": None},
    max_position_embeddings=131072,
    num_key_value_heads=8,
    sliding_window=4096,
)
