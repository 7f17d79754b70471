"""Qwen2 and Qwen3, dense or with experts."""

from __future__ import annotations

from fastconv.families.blocks import Block, Dialect, attention, experts, mixed_mlps, mlp, norms, shared_expert
from fastconv.families.blocks.mlp import VLLM_SHARED, expert_count, vllm_shared_rows
from fastconv.families.decoder import decoder
from fastconv.families.dialects import InGguf, InRtpLlm, InTorchtitan, InTorchtune, gguf
from fastconv.planning.table import Row
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, count_field, flag_field, layers_field, size_field
from fastconv.settings.fields import Field, fixed, named
from fastconv.settings.values import Settings
from fastconv.settings.windows import window

QWEN_DEFAULTS: Config = {"theta": 1e4, "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 32768}
_DEFAULTS: Config = QWEN_DEFAULTS | {"use_sliding_window": False}
_DENSE = {
    "torchtune": InTorchtune(interleaved=False, scales_rope=False),
    "rtp-llm": InRtpLlm(scales_rope=False),
}
IN_TITAN = {"torchtitan": InTorchtitan(rotary="channel")}
_GGUF_QWEN2 = InGguf(
    name="qwen2",
    also_reads=["qwen2vl"],
    biases=("q", "k", "v"),
    derives_head_size=True,
    is_70b=lambda settings: settings[known.LAYERS] == 80,
)
_GGUF_QWEN2_MOE = InGguf(
    name="qwen2moe",
    biases=("q", "k", "v"),
    derives_head_size=True,
    fields=(fixed(known.NORMALIZED, False), gguf.has_tensor(known.QKV_BIAS, "attn_q.bias")),
)
_IGNORED_BIASES = {
    "vllm": Dialect(
        refusal="vLLM's Qwen3 has no self_attn.o_proj.bias, so with attention_bias=true it computes another model."
    ),
    "rtp-llm": Dialect(
        refusal="RTP-LLM's Qwen3 drops self_attn.q_proj.bias and the other biases of attention_bias=true."
    ),
}
_VLLM_QWEN2_SHARED = (
    *vllm_shared_rows(f"{VLLM_SHARED}.shared_experts"),
    Row(f"{VLLM_SHARED}.gate.weight", "shared_router.weight", "1 dim"),
)


def _first_window_layer(config: Entries) -> int:
    return count_field({"max_window_layers": 28, **config}, "max_window_layers")


def _write_dense_layers(settings: Settings) -> Entries:
    dense = [layer for layer, has_experts in enumerate(settings.each(known.SPARSE)) if not has_experts]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


# Which layers have the window: the last ones, every other one of the first, or all.
_LAST = window(lambda config, layer: layer >= _first_window_layer(config), needs_switch=True)
_FIRST = window(lambda config, layer: layer % 2 == 0 and layer < _first_window_layer(config), needs_switch=True)
_ALL = window(reads_layer_types=False, needs_switch=True)
DENSE_LAYERS = Field("decoder_sparse_step mlp_only_layers", write=_write_dense_layers)


def _qwen3_attention(config: Config) -> list[Block]:
    bias = flag_field(config, "attention_bias")
    return [attention(config, bias, bias, qk_norm=True), Block(dialects=_IGNORED_BIASES if bias else {})]


def sparse_layers(config: Config) -> list[int]:
    """Those that have experts."""
    step = size_field({"decoder_sparse_step": 1, **config}, "decoder_sparse_step")
    dense = layers_field(config, "mlp_only_layers")
    return [layer for layer in range(step - 1, size_field(config, "num_hidden_layers"), step) if layer not in dense]


def gated_mixture(config: Config, default_count: int) -> list[Block]:
    """Routed experts, and a shared one with a gate."""
    config["num_experts"] = expert_count(config, default_count)
    width = size_field(config, "shared_expert_intermediate_size")
    return [experts(config), shared_expert(width, "shared_expert", gated=True), Block(fields=named(known.SHARED_WIDTH))]


def _qwen2(config: Config) -> list[Block]:
    return [norms(), attention(config, qkv_bias=True), mlp(config), Block(fields=[_LAST])]


def _qwen3(config: Config) -> list[Block]:
    return [norms(), *_qwen3_attention(config), mlp(config), Block(fields=[_LAST])]


def _qwen2_moe(config: Config) -> list[Block]:
    mlps = mixed_mlps(config, sparse_layers(config), gated_mixture(config, 60))
    return [norms(), attention(config, qkv_bias=flag_field(config, "qkv_bias")), mlps]


def qwen3_moe_blocks(config: Config) -> list[Block]:
    # transformers 4 knows only the second name.
    config["num_local_experts"] = config["num_experts"] = expert_count(config, 128)
    mlps = mixed_mlps(config, sparse_layers(config), [experts(config)])
    return [norms(), *_qwen3_attention(config), mlps, Block(fields=[_ALL, DENSE_LAYERS])]


QWEN2 = decoder(
    "qwen2",
    "Qwen2ForCausalLM",
    _qwen2,
    _DENSE | {"megatron": Dialect(), "gguf": _GGUF_QWEN2},
    exhaustive=True,
    **_DEFAULTS,
    num_key_value_heads=32,
)
QWEN3 = decoder(
    "qwen3",
    "Qwen3ForCausalLM",
    _qwen3,
    _DENSE | IN_TITAN | {"megatron": Dialect(), "gguf": InGguf(name="qwen3", also_reads=["qwen3vl"])},
    exhaustive=True,
    **_DEFAULTS,
    num_key_value_heads=32,
    head_dim=128,
    attention_bias=False,
)
QWEN2_MOE = decoder(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    _qwen2_moe,
    {"vllm": Dialect(_VLLM_QWEN2_SHARED), "gguf": _GGUF_QWEN2_MOE, "megatron": Dialect()},
    fields=[_FIRST, DENSE_LAYERS, *named(known.QKV_BIAS)],
    **_DEFAULTS,
    num_key_value_heads=16,
    qkv_bias=True,
    moe_intermediate_size=1408,
    shared_expert_intermediate_size=5632,
    num_experts_per_tok=4,
    norm_topk_prob=False,
)
QWEN3_MOE = decoder(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    qwen3_moe_blocks,
    IN_TITAN | {"megatron": Dialect(), "gguf": InGguf(name="qwen3moe", also_reads=["qwen3vlmoe"])},
    sample={"norm_topk_prob": True},  # As in every release.
    exhaustive=True,
    **_DEFAULTS,
    num_key_value_heads=4,
    intermediate_size=6144,
    moe_intermediate_size=768,
    num_experts_per_tok=8,
    norm_topk_prob=False,
    attention_bias=False,
)
