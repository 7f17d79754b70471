"""DeepSeek's latent attention: q, k and v are made through narrow bottlenecks, which every rank holds whole.

`channel` is the size of a value head. No format reorders the rotary rows, so they have no axis of their own.
"""

from __future__ import annotations

from fastconv.families.blocks.attention import ATTENTION, head_sizes
from fastconv.families.blocks.block import Block
from fastconv.families.config import size_field
from fastconv.planning.dialect import Dialect
from fastconv.planning.model import Config
from fastconv.planning.table import Row

_INNER = f"{ATTENTION}.mla_attn"

_KV = (
    Row(f"{ATTENTION}.kv_a_proj_with_mqa.weight", "kv_down.weight",      "kv_latent dim"),
    Row(f"{ATTENTION}.kv_a_layernorm.weight",     "kv_down_norm.weight", "kv_rank"),
    Row(f"{ATTENTION}.kv_b_proj.weight",          "kv_up.weight",        "([head] kv_channel) kv_rank"),
)  # fmt: skip
_OUT = Row(f"{ATTENTION}.o_proj.weight", "attn_out.weight", "dim (head channel)")
_VLLM_OUT = Row(f"{_INNER}.o_proj.weight", "attn_out.weight", "dim ([head] channel)")

_DIRECT_Q = Row(f"{ATTENTION}.q_proj.weight", "q_direct.weight", "(head qk_channel) dim")
_VLLM_DIRECT_Q = Row(f"{_INNER}.q_proj.weight", "q_direct.weight", "([head] qk_channel) dim")

_LATENT_Q = (
    Row(f"{ATTENTION}.q_a_proj.weight",      "q_down.weight",      "q_rank dim"),
    Row(f"{ATTENTION}.q_a_layernorm.weight", "q_down_norm.weight", "q_rank"),
    Row(f"{ATTENTION}.q_b_proj.weight",      "q_up.weight",        "(head qk_channel) q_rank"),
)  # fmt: skip
_VLLM_LATENT_Q = (
    Row(f"{ATTENTION}.fused_qkv_a_proj.weight", "*_down.weight",      "(q: q_rank | kv: kv_latent) dim"),
    Row(f"{_INNER}.q_a_layernorm.weight",       "q_down_norm.weight", "q_rank"),
    Row(f"{_INNER}.q_b_proj.weight",            "q_up.weight",        "([head] qk_channel) q_rank"),
)  # fmt: skip

_HALVES = "vLLM ignores rope_interleave=false, and would pair the rotary channels wrongly."
_TITAN_HALVES = "torchtitan trains with interleaved rotary channels. Set rope_interleave to true in the config."


def latent_attention(config: Config) -> Block:
    """Without a `q_lora_rank`, q has no bottleneck."""
    heads, kv_rank = size_field(config, "num_attention_heads"), size_field(config, "kv_lora_rank")
    plain, rotary = size_field(config, "qk_nope_head_dim"), size_field(config, "qk_rope_head_dim")
    value = size_field(config, "v_head_dim")
    sizes = head_sizes(heads, heads, value)
    sizes |= {"kv_rank": kv_rank, "kv_latent": kv_rank + rotary}
    sizes |= {"qk_channel": plain + rotary, "kv_channel": plain + value}
    vllm = Dialect(
        [*_KV, _VLLM_OUT],
        settings={"kernel": "mla_attn.mla_attn"},
        refusal="" if config.get("rope_interleave", True) else _HALVES,
    )
    titan = Dialect(
        settings={"rotary": "channel"}, refusal="" if config.get("rope_interleave", True) else _TITAN_HALVES
    )
    if config.get("q_lora_rank") is None:
        return Block([_DIRECT_Q, *_KV, _OUT], sizes, {"torchtitan": titan, "vllm": vllm | Dialect([_VLLM_DIRECT_Q])})
    sizes["q_rank"] = size_field(config, "q_lora_rank")
    return Block([*_LATENT_Q, *_KV, _OUT], sizes, {"torchtitan": titan, "vllm": vllm | Dialect(_VLLM_LATENT_Q)})
