"""The gated delta net, a linear attention.

Each of its key heads, `delta_head`, serves a `delta_group` of value heads.
"""

from __future__ import annotations

from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families.blocks.block import LAYER, Block
from fastconv.families.dialects import TITAN_ATTENTION, InGguf, InMegatron, gguf, megatron
from fastconv.io.dtypes import FP32
from fastconv.planning.dialect import Dialect
from fastconv.planning.table import Row, rekeyed
from fastconv.planning.transforms import NEGATED_EXP
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, flag_field, size_field
from fastconv.settings.fields import Field, field, named
from fastconv.settings.values import Setting, Settings, Values, by_layer
from fastconv.settings.windows import as_period

_NET = f"{LAYER}.linear_attn"
_KEYS, _HEADS = "[delta_head] key_channel", "[delta_head] delta_group"
_VALUES = f"{_HEADS} value_channel"
_QKV = f"q: {_KEYS} | k: {_KEYS} | v: {_VALUES}"

_DECAY = Row(f"{_NET}.A_log", "delta_decay", f"({_HEADS})")
_CONVOLUTION = Row(f"{_NET}.conv1d.weight", "conv_*.weight", f"({_QKV}) 1 conv_width")
_STEP = Row(f"{_NET}.dt_bias", "delta_step", f"({_HEADS})")
_NORM = Row(f"{_NET}.norm.weight", "delta_norm.weight", "value_channel")
_OUT = Row(f"{_NET}.out_proj.weight", "delta_out.weight", f"dim ({_VALUES})")
_COMMON = (_STEP, _NORM, _OUT)

# vLLM gives the next two the same names and shapes, but not the same order of rows.
_WITHIN_HEAD = "q: key_channel | k: key_channel | v: delta_group value_channel | z: delta_group value_channel"
_BY_HEAD = (
    Row(f"{_NET}.in_proj_qkvz.weight", "delta_*.weight", f"([delta_head] ({_WITHIN_HEAD})) dim"),
    Row(f"{_NET}.in_proj_ba.weight",   "delta_*.weight", "([delta_head] (b: delta_group | a: delta_group)) dim"),
)  # fmt: skip
_END_TO_END = (
    Row(f"{_NET}.in_proj_qkvz.weight", "delta_*.weight", f"({_QKV} | z: {_VALUES}) dim"),
    Row(f"{_NET}.in_proj_ba.weight",   "delta_*.weight", f"(b: {_HEADS} | a: {_HEADS}) dim"),
)  # fmt: skip
_APART = (
    Row(f"{_NET}.in_proj_qkv.weight", "delta_*.weight", f"({_QKV}) dim"),
    Row(f"{_NET}.in_proj_z.weight",   "delta_z.weight", f"({_VALUES}) dim"),
    Row(f"{_NET}.in_proj_b.weight",   "delta_b.weight", f"({_HEADS}) dim"),
    Row(f"{_NET}.in_proj_a.weight",   "delta_a.weight", f"({_HEADS}) dim"),
)  # fmt: skip

DELTA_NET = Setting("layers with a delta net", flag_field, False, per_layer=True)
KEY_HEADS, VALUE_HEADS = known.size("linear_num_key_heads"), known.size("linear_num_value_heads")
KEY_SIZE, VALUE_SIZE = known.size("linear_key_head_dim"), known.size("linear_value_head_dim")
KERNEL_SIZE = known.size("linear_conv_kernel_dim")
_SIZES = named(KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE, KERNEL_SIZE)


def _read_args(args: Entries, settings: Settings) -> Values:
    return {DELTA_NET: by_layer(map(bool, args["linear_attention_freq"] or ()))}


def _write_args(settings: Settings) -> Entries:
    layers = as_period(settings.each(DELTA_NET))
    return {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": layers}


_CONVOLVED = {"q": ("query", _KEYS), "k": ("key", _KEYS), "v": ("value", _VALUES)}
_PROJECTED = {**_CONVOLVED, "z": ("z", _VALUES), "b": ("beta", _HEADS), "a": ("alpha", _HEADS)}
_IN, _IN_APART = megatron.pieces(f"{megatron.ATTENTION}.in_proj.weight", "delta_*.weight", _PROJECTED, "dim")
_CONV, _CONV_APART = megatron.pieces(f"{megatron.ATTENTION}.conv1d.weight", "conv_*.weight", _CONVOLVED, "1 conv_width")
_MEGATRON = InMegatron(
    [
        _IN,
        _CONV,
        *rekeyed([_STEP, _DECAY], {_NET: megatron.ATTENTION}),
        # Megatron centres every norm on zero or none. transformers centres all but this one.
        replace(_NORM, key=f"{megatron.ATTENTION}.out_norm.weight", shift=-1.0),
        replace(_OUT, key=f"{megatron.ATTENTION}.out_proj.weight"),
    ],
    fields=[*_SIZES, Field("experimental_attention_variant linear_attention_freq", _read_args, _write_args)],
    dist_rows=[*_IN_APART, *_CONV_APART],
    fused_norms={"self_attention.in_proj": "input_layernorm"},
    needs_te=True,
    prefers_te=True,
    numbers_layers=True,
)


def _read_gguf_layers(entries: Entries, settings: Settings) -> Values:
    period = size_field({"full_attention_interval": 4, **entries}, "full_attention_interval")
    return {
        DELTA_NET: by_layer((layer + 1) % period > 0 for layer in range(settings[known.LAYERS])),
        VALUE_SIZE: size_field(entries, "ssm.inner_size") // settings[VALUE_HEADS],
    }


def _write_gguf_layers(settings: Settings) -> Entries:
    period = [*settings.each(DELTA_NET), False].index(False) + 1
    return {"full_attention_interval": period, "ssm.inner_size": settings[VALUE_HEADS] * settings[VALUE_SIZE]}


def _gguf_departures(settings: Settings) -> list[str]:
    if settings[KEY_SIZE] == settings[VALUE_SIZE]:
        return []
    return [f"llama.cpp does not load a delta net whose {KEY_SIZE.name} and {VALUE_SIZE.name} differ."]


_GGUF_FIELDS = (
    field("ssm.conv_kernel", KERNEL_SIZE),
    field("ssm.state_size", KEY_SIZE),
    field("ssm.group_count", KEY_HEADS),
    field("ssm.time_step_rank", VALUE_HEADS),
    Field("full_attention_interval ssm.inner_size", _read_gguf_layers, _write_gguf_layers),
)


def _gguf(by_head: bool) -> Dialect:
    """Where the projections are apart, llama.cpp takes the first value head of every key head, then the second."""
    heads = "delta_head delta_group" if by_head else "delta_group delta_head"
    values = f"{heads} value_channel"
    qkv = f"(q: delta_head key_channel | k: delta_head key_channel | v: {values})"
    rows = [
        Row(f"{gguf.LAYER}.attn_qkv.weight",   "delta_*.weight",    f"{qkv} dim"),
        Row(f"{gguf.LAYER}.attn_gate.weight",  "delta_z.weight",    f"({values}) dim"),
        Row(f"{gguf.LAYER}.ssm_conv1d.weight", "conv_*.weight",     f"{qkv} conv_width", dtype=FP32),
        Row(f"{gguf.LAYER}.ssm_dt.bias",       "delta_step",        f"({heads})"),
        Row(f"{gguf.LAYER}.ssm_a",             "delta_decay",       f"({heads})", transform=NEGATED_EXP),
        Row(f"{gguf.LAYER}.ssm_norm.weight",   "delta_norm.weight", "value_channel", dtype=FP32),
        Row(f"{gguf.LAYER}.ssm_out.weight",    "delta_out.weight",  f"dim ({values})"),
    ]  # fmt: skip
    if by_head:
        rows.append(replace(_BY_HEAD[1], key=f"{gguf.LAYER}.ssm_ba.weight"))
    else:
        rows.append(Row(f"{gguf.LAYER}.ssm_beta.weight", "delta_b.weight", f"({heads}) dim"))
        rows.append(Row(f"{gguf.LAYER}.ssm_alpha.weight", "delta_a.weight", f"({heads}) dim"))
    return InGguf(rows, fields=_GGUF_FIELDS, departures=_gguf_departures)


def _torchtitan() -> Dialect:
    """It has a projection and a convolution for each part."""
    rows = rekeyed([*_COMMON, _DECAY], {_NET: TITAN_ATTENTION})
    for label, (_, axes) in _PROJECTED.items():
        rows.append(Row(f"{TITAN_ATTENTION}.in_proj_{label}.weight", f"delta_{label}.weight", f"({axes}) dim"))
    for label, (_, axes) in _CONVOLVED.items():
        rows.append(Row(f"{TITAN_ATTENTION}.conv_{label}.weight", f"conv_{label}.weight", f"({axes}) 1 conv_width"))
    return Dialect(rows)


def delta_net(config: Config, by_head: bool) -> Block:
    """`by_head`: the input projections are fused, with each key head's rows together."""
    keys, values = size_field(config, "linear_num_key_heads"), size_field(config, "linear_num_value_heads")
    if values % keys:
        raise FastconvError(f"{values} linear value heads cannot share {keys} linear key heads.")
    sizes = {
        "delta_head": keys,
        "delta_group": values // keys,
        "key_channel": size_field(config, "linear_key_head_dim"),
        "value_channel": size_field(config, "linear_value_head_dim"),
        "conv_width": size_field(config, "linear_conv_kernel_dim"),
    }
    vllm = Dialect([*(_BY_HEAD if by_head else _END_TO_END), _CONVOLUTION, *_COMMON, replace(_DECAY, dtype=FP32)])
    rows = [*(_BY_HEAD if by_head else _APART), _CONVOLUTION, *_COMMON, _DECAY]
    dialects = {"vllm": vllm, "gguf": _gguf(by_head), "torchtitan": _torchtitan(), "megatron": _MEGATRON}
    return Block(rows, sizes, dialects, full_precision=[_DECAY.part], fields=_SIZES, settings={DELTA_NET: True})
