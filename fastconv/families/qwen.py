"""Qwen2 and Qwen3, dense or with experts."""

from __future__ import annotations

from fastconv.families.blocks import Block, Dialect, attention, experts, mlp, norms
from fastconv.families.blocks.mlp import expert_count
from fastconv.families.config import flag_field, layers_field, size_field
from fastconv.families.decoder import decoder
from fastconv.planning.model import Config

_DEFAULTS: Config = {"max_position_embeddings": 32768, "use_sliding_window": False}
_DENSE = {
    "torchtune": Dialect(settings={"interleaved": False, "scales_rope": False}),
    "rtp-llm": Dialect(settings={"scales_rope": False}),
}
_IGNORED_BIASES = {
    "vllm": Dialect(
        refusal="vLLM's Qwen3 has no self_attn.o_proj.bias, so with attention_bias=true it computes another model."
    ),
    "rtp-llm": Dialect(
        refusal="RTP-LLM's Qwen3 drops self_attn.q_proj.bias and the other biases of attention_bias=true."
    ),
}


def _qwen3_attention(config: Config) -> list[Block]:
    bias = flag_field(config, "attention_bias")
    return [attention(config, bias, bias, qk_norm=True), Block(dialects=_IGNORED_BIASES if bias else {})]


def mixed_mlps(config: Config, *sparse_blocks: Block) -> list[Block]:
    """The given blocks in the layers that have experts, and a dense MLP in the others."""
    layers, step = range(size_field(config, "num_hidden_layers")), config.get("decoder_sparse_step", 1)
    step = size_field({"decoder_sparse_step": step}, "decoder_sparse_step")
    dense = {layer for layer in layers if (layer + 1) % step} | set(layers_field(config, "mlp_only_layers"))
    dense &= set(layers)
    if not dense:
        return list(sparse_blocks)
    sparse = [block.on(set(layers) - dense) for block in sparse_blocks]
    return [mlp(config).on(dense), *sparse, Block(features=["mixed_layers"])]


def _qwen2(config: Config) -> list[Block]:
    return [norms(), attention(config, qkv_bias=True), mlp(config)]


def _qwen3(config: Config) -> list[Block]:
    return [norms(), *_qwen3_attention(config), mlp(config)]


def _qwen3_moe(config: Config) -> list[Block]:
    # transformers 4 knows only the second name.
    config["num_local_experts"] = config["num_experts"] = expert_count(config, 128)
    return [norms(), *_qwen3_attention(config), *mixed_mlps(config, experts(config))]


QWEN2 = decoder("qwen2", "Qwen2ForCausalLM", _qwen2, _DENSE, exhaustive=True, **_DEFAULTS, num_key_value_heads=32)
QWEN3 = decoder(
    "qwen3",
    "Qwen3ForCausalLM",
    _qwen3,
    _DENSE,
    exhaustive=True,
    **_DEFAULTS,
    num_key_value_heads=32,
    head_dim=128,
    attention_bias=False,
)
QWEN3_MOE = decoder(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    _qwen3_moe,
    exhaustive=True,
    **_DEFAULTS,
    num_key_value_heads=4,
    intermediate_size=6144,
    moe_intermediate_size=768,
    num_experts_per_tok=8,
    norm_topk_prob=False,
    attention_bias=False,
)
