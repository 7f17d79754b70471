"""Granite: a Llama's tensors, with multipliers for its embedding, attention, residuals and logits."""

from __future__ import annotations

from fastconv.families.blocks import Block
from fastconv.families.decoder import decoder
from fastconv.families.llama import llama_blocks
from fastconv.planning.model import Config


def _blocks(config: Config) -> list[Block]:
    return [*llama_blocks(config), Block(features=["multipliers"])]


GRANITE = decoder(
    "granite",
    "GraniteForCausalLM",
    _blocks,
    theta=1e4,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    max_position_embeddings=2048,
)
