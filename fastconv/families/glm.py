"""GLM-4.5: DeepSeek-V3's layers, with grouped-query attention in which only part of each head is rotary.

GLM-5 is a DeepSeek-V3.2 in which layers may share an indexer.
"""

from __future__ import annotations

from fastconv.families.blocks import Block, Dialect, attention
from fastconv.families.blocks.indexer import TOKENS, indexed_layers
from fastconv.families.blocks.latent import gguf_departures
from fastconv.families.blocks.mlp import EXPERTS, MLP
from fastconv.families.decoder import decoder
from fastconv.families.deepseek import DEEPSEEK_DEFAULTS, indexed_mixture_layers, mixture_layers
from fastconv.families.dialects import InGguf, InVllm, gguf
from fastconv.io.dtypes import FP32
from fastconv.planning.table import Row
from fastconv.settings import known
from fastconv.settings.checks import Config, flag_field
from fastconv.settings.fields import field, named
from fastconv.settings.values import Settings

_VLLM_ROUTER = (
    Row(f"{MLP}.gate.weight", "router.weight", "route dim", dtype=FP32),
    Row(f"{EXPERTS}.routed_experts.e_score_correction_bias", "router_correction", "route", dtype=FP32),
)
_GGUF = InGguf(
    name="glm4moe",
    partial_rotary=True,
    biases=("q", "k", "v"),
    renames=gguf.POST_ATTENTION_NORM,
    fields=(gguf.has_tensor(known.QKV_BIAS, "attn_q.bias"), gguf.has_tensor(known.QK_NORM, "attn_q_norm.weight")),
)


def _blocks(config: Config) -> list[Block]:
    bias, qk_norm = flag_field(config, "attention_bias"), flag_field(config, "use_qk_norm")
    return mixture_layers(config, attention(config, qkv_bias=bias, qk_norm=qk_norm))


GLM4_MOE = decoder(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    _blocks,
    {"vllm": InVllm(_VLLM_ROUTER, router="gate"), "megatron": Dialect(), "gguf": _GGUF},
    fields=(field("attention_bias", known.QKV_BIAS), *named(known.QK_NORM, known.ROTARY_SHARE)),
    sample={"n_routed_experts": 8},
    max_position_embeddings=131072,
    theta=1e4,
    hidden_act="silu",
    rms_norm_eps=1e-5,
    num_key_value_heads=8,
    attention_bias=False,
    use_qk_norm=False,
    partial_rotary_factor=0.5,
    first_k_dense_replace=1,
    moe_intermediate_size=1408,
    n_shared_experts=1,
    num_experts_per_tok=8,
    n_group=1,
    topk_group=1,
    norm_topk_prob=True,
    routed_scaling_factor=1.0,
)


def _glm5(config: Config) -> list[Block]:
    return indexed_mixture_layers(config, indexed_layers(config), interleaved=True)


def _departures(settings: Settings) -> list[str]:
    found, tokens = gguf_departures(settings), settings[TOKENS]
    if tokens and tokens < settings[known.CONTEXT]:
        found.append(
            f"llama.cpp b9222 ignores the indexer, and computes another model beyond index_topk={tokens} tokens."
        )
    return found


_GLM5_DEFAULTS: Config = DEEPSEEK_DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,  # transformers has it built in, and vLLM reads it.
}
GLM_MOE_DSA = decoder(
    "glm_moe_dsa",
    "GlmMoeDsaForCausalLM",
    _glm5,
    {"megatron": Dialect(), "gguf": InGguf(name="glm-dsa", departures=_departures)},
    sample={"n_routed_experts": 8},
    asks_transformers=True,
    **_GLM5_DEFAULTS,
)
