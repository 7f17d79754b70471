"""Gemma 4 in GGUF. A key without `_swa` describes the global layers."""

from __future__ import annotations

from fastconv.errors import FastconvError
from fastconv.families import gemma4_settings as own
from fastconv.families.dialects import InGguf, gguf
from fastconv.families.gemma import SCALED_EMBEDDING
from fastconv.io.dtypes import FP32
from fastconv.planning.table import Row
from fastconv.settings import known
from fastconv.settings.checks import Entries, count_field, size_field
from fastconv.settings.fields import Field, field, fixed
from fastconv.settings.values import Settings, Values, by_layer

_PATTERN, _WINDOW = "attention.sliding_window_pattern", "attention.sliding_window"
_KV_HEADS, _WIDTHS, _DIVISORS = "attention.head_count_kv", "feed_forward_length", "rope_freqs.weight"
_UNROTATED = 1e30  # A frequency that is divided by this turns nothing.


_GATE_UP = "expert (gate: expert_ffn | up: expert_ffn) dim"
_ROWS = (
    Row(f"{gguf.LAYER}.ffn_gate_inp.scale",        "router_input_scale",       "dim"),
    Row(f"{gguf.LAYER}.ffn_gate_up_exps.weight",   "expert_*.weight",          _GATE_UP),
    Row(f"{gguf.LAYER}.ffn_down_exps.scale",       "expert_scale",             "route"),
    Row(f"{gguf.LAYER}.inp_gate.weight",           "input_gate.weight",        "layer_input dim"),
    Row(f"{gguf.LAYER}.proj.weight",               "input_out.weight",         "dim layer_input"),
    Row(f"{gguf.LAYER}.layer_output_scale.weight", "layer_scale",              "1", dtype=FP32),
    Row("per_layer_token_embd.weight",             "layer_embed.weight",       "layer_vocab (input_layer layer_input)"),
    Row("per_layer_model_proj.weight",             "layer_inputs.weight",      "(input_layer layer_input) dim"),
    Row("per_layer_proj_norm.weight",              "layer_inputs_norm.weight", "layer_input"),
)  # fmt: skip


def _write_layers(settings: Settings) -> Entries:
    local = [size is not None for size in settings.each(known.WINDOW)]
    first_sharing, width = settings[known.LAYERS] - settings[own.SHARING_LAYERS], settings[known.MLP_WIDTH]
    if settings[own.SHARING_LAYERS] and local[max(first_sharing - 2, 0) : first_sharing] != [True, False]:
        raise FastconvError(
            "llama.cpp shares the keys of the last two layers that have any, and takes the first of those for a "
            "sliding one and the second for a global one. Choose another format."
        )
    widths = [width] * first_sharing + [2 * width] * settings[own.SHARING_LAYERS]
    return {
        _PATTERN: local,
        _WINDOW: settings[known.WINDOW] or settings[known.CONTEXT],
        _KV_HEADS: [settings[known.KV_HEADS if is_local else own.GLOBAL_KV_HEADS] for is_local in local],
        _WIDTHS: widths if settings[own.DOUBLE_WIDE] else width,
    }


def _read_layers(entries: Entries, settings: Settings) -> Values:
    local, heads, widths = (gguf.in_each_layer(entries, name, settings) for name in (_PATTERN, _KV_HEADS, _WIDTHS))
    window = size_field(entries, _WINDOW)
    return {
        known.WINDOW: by_layer(window if is_local else None for is_local in local),
        known.KV_HEADS: heads[0],
        own.GLOBAL_KV_HEADS: heads[-1],
        known.MLP_WIDTH: widths[0],
        own.DOUBLE_WIDE: widths[-1] != widths[0],
        own.HAS_EXPERTS: count_field(entries, "expert_count") > 0,
    }


def _write_divisors(settings: Settings) -> Entries:
    pairs = settings[own.GLOBAL_HEAD_SIZE] // 2
    rotated = int(settings[own.GLOBAL_ROTARY_SHARE] * pairs)
    return {_DIVISORS: [1.0] * rotated + [_UNROTATED] * (pairs - rotated)}


def _read_divisors(entries: Entries, settings: Settings) -> Values:
    divisors = list(entries.get(_DIVISORS) or ())
    rotated = divisors.count(1.0)
    if not rotated or not all(divisor > _UNROTATED / 2 for divisor in divisors[rotated:]):
        raise FastconvError(f"{_DIVISORS} should be ones, followed by {_UNROTATED}. The file is damaged.")
    return {own.GLOBAL_ROTARY_SHARE: rotated / len(divisors)}


def _lacks_values(shapes: Entries) -> bool:
    return any(name.replace("attn_k", "attn_v") not in shapes for name in shapes if name.endswith("attn_k.weight"))


_SIZES = "attention.key_length{0} attention.value_length{0} rope.dimension_count{0}"
_WITH_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64}
GGUF = InGguf(
    _ROWS,
    name="gemma4",
    rope=False,
    samples={True: _WITH_EXPERTS},
    fields=(
        Field(
            f"{_PATTERN} {_WINDOW} {_KV_HEADS} {_WIDTHS}",
            _read_layers,
            _write_layers,
            (known.WINDOW, known.KV_HEADS, known.MLP_WIDTH),
        ),
        field(_SIZES.format("_swa"), known.HEAD_SIZE),
        field(_SIZES.format(""), own.GLOBAL_HEAD_SIZE),
        field("rope.freq_base", known.ROPE_BASE),
        field("rope.freq_base_swa", known.LOCAL_ROPE_BASE, 1e4),
        Field(_DIVISORS, _read_divisors, _write_divisors),
        field("attention.shared_kv_layers", own.SHARING_LAYERS),
        field("embedding_length_per_layer_input", own.LAYER_INPUT),
        Field(read=lambda entries, settings: {own.LAYER_VOCABULARY: settings.values.get(known.VOCABULARY)}),
        field("final_logit_softcapping", known.LOGIT_CAP, quiet=True),
        fixed(known.ACTIVATION, "gelu_pytorch_tanh"),
        SCALED_EMBEDDING,
        gguf.shown(own.KEYS_AS_VALUES, _lacks_values),
    ),
)
