"""Qwen2 and Qwen3, dense or with experts."""

from __future__ import annotations

from fastconv.families import megatron_args as args
from fastconv.families.blocks import Block, Dialect, attention, experts, mixed_mlps, mlp, norms, shared_expert
from fastconv.families.blocks.mlp import VLLM_SHARED, expert_count, vllm_shared_rows
from fastconv.families.decoder import decoder
from fastconv.families.mixtral import GGUF_EXPERTS
from fastconv.families.windows import WindowRule
from fastconv.planning.model import Config
from fastconv.planning.table import Row
from fastconv.settings.checks import count_field, flag_field, layers_field, size_field

QWEN_DEFAULTS: Config = {"theta": 1e4, "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 32768}
_DEFAULTS: Config = QWEN_DEFAULTS | {"use_sliding_window": False}
_DENSE = {
    "torchtune": Dialect(settings={"interleaved": False, "scales_rope": False}),
    "rtp-llm": Dialect(settings={"scales_rope": False}),
}
_TITAN = {"torchtitan": Dialect(settings={"rotary": "channel"})}
_GGUF_QWEN2 = {
    "name": "qwen2",
    "biases": ("q", "k", "v"),
    "derives_head_size": True,
    "is_70b": lambda config: config["num_hidden_layers"] == 80,
}
_GGUF_QWEN3_MOE = {
    "name": "qwen3moe",
    "counts": GGUF_EXPERTS | {"expert_feed_forward_length": "moe_intermediate_size"},
    "assumed": lambda _: {"hidden_act": "silu", "norm_topk_prob": True},
}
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


def _first_window_layer(config: Config) -> int:
    return count_field({"max_window_layers": 28} | config, "max_window_layers")


# Which layers have the window: the last ones, every other one of the first, or all.
_LAST = args.window(WindowRule(lambda config, layer: layer >= _first_window_layer(config), needs_switch=True))
_FIRST = args.window(
    WindowRule(lambda config, layer: layer % 2 == 0 and layer < _first_window_layer(config), needs_switch=True)
)
_ALL = args.window(WindowRule(reads_layer_types=False, needs_switch=True))
_MIXTURE_ARGS = (
    args.experts("num_experts"),
    args.SOFTMAX_ROUTER,
    args.Translation(
        lambda given: {"decoder_sparse_step": 1, "mlp_only_layers": args.dense_layers(given)},
        respelled=("decoder_sparse_step", "mlp_only_layers"),
    ),
)
GATED_MIXTURE_ARGS = (*_MIXTURE_ARGS, args.shown(shared_expert_intermediate_size="moe_shared_expert_intermediate_size"))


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
    return [experts(config), shared_expert(width, "shared_expert", gated=True)]


def _qwen2(config: Config) -> list[Block]:
    return [norms(), attention(config, qkv_bias=True), mlp(config)]


def _qwen3(config: Config) -> list[Block]:
    return [norms(), *_qwen3_attention(config), mlp(config)]


def _qwen2_moe(config: Config) -> list[Block]:
    mlps = mixed_mlps(config, sparse_layers(config), gated_mixture(config, 60))
    return [norms(), attention(config, qkv_bias=flag_field(config, "qkv_bias")), mlps]


def qwen3_moe_blocks(config: Config) -> list[Block]:
    # transformers 4 knows only the second name.
    config["num_local_experts"] = config["num_experts"] = expert_count(config, 128)
    return [norms(), *_qwen3_attention(config), mixed_mlps(config, sparse_layers(config), [experts(config)])]


QWEN2 = decoder(
    "qwen2",
    "Qwen2ForCausalLM",
    _qwen2,
    _DENSE | {"megatron": args.dialect(_LAST), "gguf": Dialect(settings=_GGUF_QWEN2)},
    exhaustive=True,
    **_DEFAULTS,
    num_key_value_heads=32,
)
QWEN3 = decoder(
    "qwen3",
    "Qwen3ForCausalLM",
    _qwen3,
    _DENSE | _TITAN | {"megatron": args.dialect(_LAST), "gguf": Dialect(settings={"name": "qwen3"})},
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
    {
        "vllm": Dialect(_VLLM_QWEN2_SHARED),
        "megatron": args.dialect(*GATED_MIXTURE_ARGS, _FIRST, args.shown(qkv_bias="add_qkv_bias")),
    },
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
    _TITAN | {"megatron": args.dialect(*_MIXTURE_ARGS, _ALL), "gguf": Dialect(settings=_GGUF_QWEN3_MOE)},
    exhaustive=True,
    **_DEFAULTS,
    num_key_value_heads=4,
    intermediate_size=6144,
    moe_intermediate_size=768,
    num_experts_per_tok=8,
    norm_topk_prob=False,
    attention_bias=False,
)
