"""SmolLM3: a Llama's tensors, with no rope in every few layers."""

from __future__ import annotations

from fastconv.families.blocks import Block
from fastconv.families.decoder import decoder
from fastconv.families.llama import llama_blocks
from fastconv.planning.model import Config


def _blocks(config: Config) -> list[Block]:
    return [*llama_blocks(config), Block(features=["layers_without_rope"])]


SMOLLM3 = decoder(
    "smollm3",
    "SmolLM3ForCausalLM",
    _blocks,
    theta=2e6,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    max_position_embeddings=32768,
    num_key_value_heads=4,
    tie_word_embeddings=True,
)
