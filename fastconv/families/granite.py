"""Granite: a Llama's tensors, with multipliers for its embedding, attention, residuals and logits."""

from __future__ import annotations

from fastconv.families.blocks import Block
from fastconv.families.decoder import decoder
from fastconv.families.llama import llama_blocks
from fastconv.planning.model import Config
from fastconv.settings import known
from fastconv.settings.checks import number_field
from fastconv.settings.fields import field, named
from fastconv.settings.values import Setting

_MULTIPLIERS = [Setting(name, number_field, 1.0) for name in ("residual_multiplier", "logits_scaling")]
# It replaces the usual division by the root of the head size.
_ATTENTION_SCALE = field("attention_multiplier", Setting("attention_multiplier", number_field), 1.0)


def _blocks(config: Config) -> list[Block]:
    return [*llama_blocks(config), Block(fields=[*named(known.EMBEDDING_SCALE, *_MULTIPLIERS), _ATTENTION_SCALE])]


GRANITE = decoder(
    "granite",
    "GraniteForCausalLM",
    _blocks,
    theta=1e4,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    max_position_embeddings=2048,
)
