"""Mixtral: a Mistral in which every layer's MLP is a mixture of experts."""

from __future__ import annotations

from fastconv.families.blocks import Block, Dialect, attention, experts, norms
from fastconv.families.blocks.block import LAYER
from fastconv.families.blocks.mlp import MLP, expert_count
from fastconv.families.decoder import decoder
from fastconv.families.dialects import InMegatron, InVllm
from fastconv.families.llama import GGUF_LLAMA
from fastconv.planning.model import HF, Config
from fastconv.settings import known
from fastconv.settings.fields import field, fixed
from fastconv.settings.windows import window

SPARSE_MOE = {f"{MLP}.": f"{LAYER}.block_sparse_moe."}


def _blocks(config: Config) -> list[Block]:
    config["num_local_experts"] = expert_count(config, 8)
    return [norms(), attention(config), experts(config, "intermediate_size", ("w1", "w3", "w2"))]


MIXTRAL = decoder(
    "mixtral",
    "MixtralForCausalLM",
    _blocks,
    {
        HF: Dialect(renames=SPARSE_MOE),
        "megatron": InMegatron(prefers_local=True),
        "gguf": GGUF_LLAMA | Dialect(fields=[field("feed_forward_length", known.EXPERT_WIDTH)]),
        "vllm": InVllm(renames=SPARSE_MOE, router="gate", on_every_stage=("embed", "norm", "head")),
    },
    fields=(window(reads_layer_types=False), fixed(known.NORMALIZED, True)),
    theta=1e6,
    exhaustive=True,
    max_position_embeddings=131072,
    num_key_value_heads=8,
    num_experts_per_tok=2,
    hidden_act="silu",
    rms_norm_eps=1e-5,
    sliding_window=None,
)
