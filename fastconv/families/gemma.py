"""Gemma 2 and 3: four norms in a layer, all of which store their weight less one."""

from __future__ import annotations

from functools import partial
from math import isclose

from fastconv.families.blocks import Block, attention, mlp, sandwich_norms
from fastconv.families.blocks.attention import layer_types
from fastconv.families.decoder import decoder
from fastconv.families.dialects import InGguf, InMegatron, InVllm, megatron
from fastconv.planning.model import Config, Model
from fastconv.planning.table import Row
from fastconv.settings import known
from fastconv.settings.checks import Entries, flag_field, number_field, size_field
from fastconv.settings.fields import Field, field, fixed, named
from fastconv.settings.rope import ROPE, scaling_of, with_two_ropes
from fastconv.settings.values import Setting, Settings, Values
from fastconv.settings.windows import FULL, SLIDING, stored_window, window

GELU = "gelu_pytorch_tanh"
_QUERY_SCALAR = Setting("query_pre_attn_scalar", number_field)
_BIDIRECTIONAL = Setting("use_bidirectional_attention", flag_field, False)
_FACTOR = "rotary_seq_len_interpolation_factor"  # For the global layers alone.
SCALED_EMBEDDING = Field(read=lambda _, settings: {known.EMBEDDING_SCALE: settings[known.WIDTH] ** 0.5})
_BUILT_IN = (SCALED_EMBEDDING, fixed(known.CENTERED_NORMS, True))
_DEFAULTS: Config = {
    "rms_norm_eps": 1e-6,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_act": GELU,
    "hidden_activation": GELU,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def _layers(config: Config, period: int, qk_norm: bool) -> list[Block]:
    layer_types(config, SLIDING, period)
    bias = flag_field(config, "attention_bias")
    fields = [
        *_BUILT_IN,
        Field("sliding_window_pattern"),
        window(lambda _, layer: (layer + 1) % period > 0),
        field("hidden_activation hidden_act", known.ACTIVATION),
        *named(_QUERY_SCALAR, _BIDIRECTIONAL, known.SCORE_CAP, known.LOGIT_CAP),
    ]
    return [sandwich_norms(), attention(config, bias, bias, qk_norm), mlp(config), Block(fields=fields)]


def _gemma3(config: Config) -> list[Block]:
    period = size_field({"sliding_window_pattern": 6, **config}, "sliding_window_pattern")
    return _layers(config, period, qk_norm=True)


def _scalar_in_llama_cpp(layers_of_27b: int, entries: Entries, settings: Settings) -> Values:
    """It knows the 27B model, which scales its queries differently, by its layers."""
    if settings[known.LAYERS] == layers_of_27b:
        return {_QUERY_SCALAR: settings[known.WIDTH] // settings[known.HEADS]}
    return {_QUERY_SCALAR: settings[known.HEAD_SIZE]}


_GGUF_FIELDS = (*_BUILT_IN, fixed(known.ACTIVATION, GELU))
_GGUF_2 = InGguf(
    fields=(
        *_GGUF_FIELDS,
        Field(read=partial(_scalar_in_llama_cpp, 46)),
        stored_window("attention.sliding_window", period=2),
        field("attn_logit_softcapping", known.SCORE_CAP, 50.0),
        field("final_logit_softcapping", known.LOGIT_CAP, 30.0),
    ),
    name="gemma2",
    rope_types=(),
    norm_shift=1.0,
)
_GGUF_3 = InGguf(
    fields=(
        *_GGUF_FIELDS,
        Field(read=partial(_scalar_in_llama_cpp, 62)),
        stored_window("attention.sliding_window", period=6),
        field("rope.freq_base_swa", known.LOCAL_ROPE_BASE, 1e4),
        field("final_logit_softcapping", known.LOGIT_CAP, quiet=True),
    ),
    name="gemma3",
    rope_types=["linear"],
    norm_shift=1.0,
)


def _read_scale(args: Entries, settings: Settings) -> Values:
    scalar = args["softmax_scale"] ** -2 if args["softmax_scale"] else settings[known.HEAD_SIZE]
    return {_QUERY_SCALAR: round(scalar) if isclose(scalar, round(scalar)) else scalar}


def _read_activation(args: Entries, settings: Settings) -> Values:
    return {known.ACTIVATION: GELU if args["geglu"] and not args["swiglu"] else "silu"}


def _read_ropes(args: Entries, settings: Settings) -> Values:
    scaling = {"rope_type": "linear", "factor": args[_FACTOR]} if args[_FACTOR] else None
    bases = {known.ROPE_BASE: args["rotary_base"], known.LOCAL_ROPE_BASE: args["rotary_base_local"]}
    return {**bases, known.ROPE_SCALING: scaling}


def _write_ropes(settings: Settings) -> Entries:
    return {
        "position_embedding_type": "rope",
        "rotary_base": settings[known.ROPE_BASE],
        "rotary_base_local": settings[known.LOCAL_ROPE_BASE],
        _FACTOR: scaling_of(settings, "linear").get("factor"),
    }


def bridge_entries(model: Model, args: Entries) -> Config:
    """Megatron-Bridge has words of its own for these."""
    windows = model.settings.each(known.WINDOW)
    return {
        "rotary_base": [args["rotary_base_local"], args["rotary_base"]],
        "rope_scaling_factor": args.get(_FACTOR) or 1.0,
        "seq_len_interpolation_factor": None,
        "window_size": model.settings[known.WINDOW] or args["max_position_embeddings"],
        "window_attn_skip_freq": None,
        "interleaved_attn_pattern": [SLIDING if size else FULL for size in windows],
    }


GEGLU = Field("swiglu geglu", _read_activation, lambda _: {"swiglu": False, "geglu": True}, [known.ACTIVATION])
_MEGATRON_NORMS = {
    "attn_norm": "input_layernorm",
    "attn_post_norm": "self_attention.linear_proj.post_layernorm",
    "mlp_norm": "pre_mlp_layernorm",
    "mlp_post_norm": "mlp.linear_fc2.post_layernorm",
}
BRIDGE = megatron.Bridge(
    provider="gemma.gemma3_provider.Gemma3ModelProvider",
    spec="gemma.gemma3_provider.gemma3_layer_spec",
    entries=bridge_entries,
)
_MEGATRON = InMegatron(
    [Row(f"{megatron.LAYER}.{name}.weight", f"{part}.weight", "dim") for part, name in _MEGATRON_NORMS.items()],
    needs_te=True,
    sole_class=True,
    bridge=BRIDGE,
    fields=(
        SCALED_EMBEDDING,
        field("layernorm_zero_centered_gamma apply_layernorm_1p", known.CENTERED_NORMS),
        Field("softmax_scale", _read_scale, lambda settings: {"softmax_scale": settings[_QUERY_SCALAR] ** -0.5}),
        GEGLU,
        Field(f"rotary_base rotary_base_local {_FACTOR}", _read_ropes, _write_ropes, ROPE.holds),
    ),
)

GEMMA2 = decoder(
    "gemma2",
    "Gemma2ForCausalLM",
    partial(_layers, period=2, qk_norm=False),
    {"vllm": InVllm(has_head=False, on_every_stage=("embed", "norm")), "gguf": _GGUF_2},
    **_DEFAULTS,
    theta=1e4,
    vocab_size=256000,
    max_position_embeddings=8192,
    attn_logit_softcapping=50.0,
    final_logit_softcapping=30.0,
)
GEMMA3_TEXT = decoder(
    "gemma3_text",
    "Gemma3ForCausalLM",
    _gemma3,
    {"gguf": _GGUF_3, "megatron": _MEGATRON},
    theta=1e6,
    rope=with_two_ropes,
    **_DEFAULTS,
    vocab_size=262208,
    max_position_embeddings=131072,
)
