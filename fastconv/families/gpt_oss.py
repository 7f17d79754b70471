"""gpt-oss: attention sinks, and stacked experts with biases, whose gate and up channels alternate."""

from __future__ import annotations

from fastconv.families.blocks import Block, Dialect, attention, experts, norms
from fastconv.families.blocks.attention import ATTENTION, layer_types
from fastconv.families.blocks.block import LAYER
from fastconv.families.blocks.mlp import EXPERTS, MLP, TITAN_EXPERTS, expert_count, transposed_rows
from fastconv.families.decoder import decoder
from fastconv.families.dialects import LOADED, TITAN_ATTENTION, InGguf, InMegatron, InTorchtitan, InVllm, gguf, megatron
from fastconv.io.dtypes import FP32
from fastconv.planning.model import HF, Config
from fastconv.planning.table import Row, linear, rekeyed
from fastconv.settings import known
from fastconv.settings.checks import flag_field, number_field
from fastconv.settings.fields import Field, field, fixed, named
from fastconv.settings.rope import with_rope_default
from fastconv.settings.values import Setting, Settings
from fastconv.settings.windows import SLIDING, stored_window, window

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
_VLLM = InVllm(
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
    router="router",
)  # fmt: skip
_OLDER_TITAN = (
    Row(f"{TITAN_EXPERTS}.inner_experts.mlp1_weight_EGD", "expert_*.weight",    f"expert {_ALTERNATING} dim"),
    Row(f"{TITAN_EXPERTS}.inner_experts.mlp1_bias_EG",    "expert_*.bias",      f"expert {_ALTERNATING}"),
    Row(f"{TITAN_EXPERTS}.inner_experts.mlp2_weight_EDF", "expert_down.weight", "expert dim expert_ffn"),
    Row(f"{TITAN_EXPERTS}.inner_experts.mlp2_bias_ED",    "expert_down.bias",   "expert dim"),
)  # fmt: skip

_LIMIT, _ALPHA = Setting("swiglu_limit", number_field), Setting("swiglu_alpha", number_field, 1.702)
_CLAMPED = "clamped swiglu"
_FIELDS = (
    window(lambda config, layer: layer % 2 == 0),
    fixed(known.NORMALIZED, True),
    fixed(known.ACTIVATION, _CLAMPED),
    *named(_LIMIT, _ALPHA),
    Field("hidden_act experts_per_token initial_context_length"),  # The release has them, and nothing reads them.
)
_ARGS = {"swiglu": False, "quick_geglu": True, "glu_linear_offset": 1.0, "softmax_type": "learnable"}
_MEGATRON_FIELDS = (
    fixed(known.ACTIVATION, _CLAMPED),
    megatron.expected("gpt-oss", _ARGS),
    field("activation_func_clamp_value", _LIMIT),
)


def _gguf_departures(settings: Settings) -> list[str]:
    if (settings[known.ROPE_SCALING] or {}).get("truncate", True):
        return []
    return ["llama.cpp ignores the rope's truncate=false, which shifts a few frequencies slightly."]


_GGUF = InGguf(
    (
        Row(f"{gguf.LAYER}.attn_sinks.weight",  "sinks",            "head"),
        Row(f"{gguf.LAYER}.ffn_gate_inp.bias",  "router.bias",      "route", dtype=FP32),
        Row(f"{gguf.LAYER}.ffn_gate_exps.bias", "expert_gate.bias", "expert expert_ffn", dtype=FP32),
        Row(f"{gguf.LAYER}.ffn_up_exps.bias",   "expert_up.bias",   "expert expert_ffn", dtype=FP32),
        Row(f"{gguf.LAYER}.ffn_down_exps.bias", "expert_down.bias", "expert dim", dtype=FP32),
    ),
    fields=(
        stored_window("attention.sliding_window", period=2),
        fixed(known.ACTIVATION, _CLAMPED),
        fixed(_LIMIT, 7.0),
    ),
    renames=gguf.POST_ATTENTION_NORM,
    name="gpt-oss",
    biases=("q", "k", "v", "attn_out"),
    unstated_rope_details={"truncate": False},
    departures=_gguf_departures,
)  # fmt: skip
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
        Block([_SINKS, _ROUTER_BIAS]),
        experts(config, "intermediate_size"),
        Block(_EXPERT_BIASES, fields=_FIELDS),
    ]


GPT_OSS = decoder(
    "gpt_oss",
    "GptOssForCausalLM",
    _blocks,
    {
        HF: _STORED,
        LOADED: _STORED,
        "vllm": _VLLM,
        "gguf": _GGUF,
        "megatron": InMegatron(fields=_MEGATRON_FIELDS, whole_experts=True),
        "torchtitan": InTorchtitan(
            rekeyed([_SINKS], {ATTENTION: TITAN_ATTENTION}), older_rows=_OLDER_TITAN, rotary="channel"
        ),
    },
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
