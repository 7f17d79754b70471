"""gpt-oss: attention sinks, and stacked experts with biases, whose gate and up channels alternate."""

from __future__ import annotations

from fastconv.families import megatron_args as args
from fastconv.families.blocks import Block, Dialect, attention, experts, norms
from fastconv.families.blocks.attention import ATTENTION, layer_types
from fastconv.families.blocks.block import LAYER, LOADED
from fastconv.families.blocks.mlp import EXPERTS, MLP, expert_count, transposed_rows
from fastconv.families.decoder import decoder
from fastconv.families.windows import WindowRule
from fastconv.planning.model import HF, Config
from fastconv.planning.table import Row, linear
from fastconv.settings.checks import flag_field, number_field
from fastconv.settings.rope import with_rope_default
from fastconv.settings.windows import SLIDING

_ALTERNATING = "([expert_ffn] (gate: 1 | up: 1))"
# vLLM does not repeat this family's KV heads, so it cannot have more ranks than those.
_WHOLE_HEADS = "(q: [head] channel | k: [kv_head] channel | v: [kv_head] channel)"
_ROUTED = f"{EXPERTS}.routed_experts"

_SINKS = Row(f"{ATTENTION}.sinks", "sinks", "[head]")
_ROUTER_BIAS = Row(f"{MLP}.router.bias", "router.bias", "route")
_EXPERT_BIASES = (
    Row(f"{EXPERTS}.{{expert}}.gate_proj.bias", "expert_gate.bias", "expert_ffn"),
    Row(f"{EXPERTS}.{{expert}}.up_proj.bias",   "expert_up.bias",   "expert_ffn"),
    Row(f"{EXPERTS}.{{expert}}.down_proj.bias", "expert_down.bias", "dim"),
)  # fmt: skip
_STORED = Dialect(
    rows=(
        *transposed_rows(_ALTERNATING),
        Row(f"{EXPERTS}.gate_up_proj_bias", "expert_*.bias",    f"expert {_ALTERNATING}"),
        Row(f"{EXPERTS}.down_proj_bias",    "expert_down.bias", "expert dim"),
    ),
    renames={f"{MLP}.gate.": f"{MLP}.router."},
)  # fmt: skip
_VLLM = Dialect(
    rows=(
        *linear(f"{ATTENTION}.qkv_proj", "*", _WHOLE_HEADS, "dim"),
        _SINKS,
        _ROUTER_BIAS,
        Row(f"{_ROUTED}.w13_weight", "expert_*.weight",  f"expert {_ALTERNATING} dim"),
        Row(f"{_ROUTED}.w13_bias",   "expert_*.bias",    f"expert {_ALTERNATING}"),
        # Every rank adds its bias to a sum over ranks, so all but the first hold zeros.
        Row(f"{_ROUTED}.w2_bias",    "expert_down.bias", "expert [dim | _: other_ranks dim]"),
    ),
    renames={f"{ATTENTION}.": f"{LAYER}.attn.", "model.embed_tokens.": "model.embedding."},
    settings={"router": "router"},
)  # fmt: skip
_MEGATRON = args.dialect(
    args.experts("num_local_experts", "intermediate_size"),
    args.window(WindowRule(lambda config, layer: layer % 2 == 0)),
    args.fixed({"swiglu": False, "quick_geglu": True, "glu_linear_offset": 1.0}, {"swiglu_alpha": 1.702}),
    args.Translation(
        lambda given: {"swiglu_limit": given["activation_func_clamp_value"]},
        lambda config: {"activation_func_clamp_value": number_field(config, "swiglu_limit")},
        respelled=["experts_per_token", "initial_context_length"],  # The release repeats two fields as these.
    ),
    features=["clamped_swiglu", "layer_types"],
)
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _blocks(config: Config) -> list[Block]:
    config["num_local_experts"] = expert_count(config, 128)
    layer_types(config, SLIDING, 2)
    bias = flag_field(config, "attention_bias")
    return [
        norms(),
        attention(config, bias, bias),
        Block([_SINKS, _ROUTER_BIAS], features=["clamped_swiglu", "layer_types"]),
        experts(config, "intermediate_size"),
        Block(_EXPERT_BIASES),
    ]


GPT_OSS = decoder(
    "gpt_oss",
    "GptOssForCausalLM",
    _blocks,
    {HF: _STORED, LOADED: _STORED, "vllm": _VLLM, "megatron": _MEGATRON},
    theta=150000.0,
    rope=with_rope_default(_YARN),
    max_position_embeddings=131072,
    hidden_act="silu",
    rms_norm_eps=1e-5,
    num_key_value_heads=8,
    head_dim=64,
    attention_bias=True,
    sliding_window=128,
    num_experts_per_tok=4,
    swiglu_limit=7.0,
)
