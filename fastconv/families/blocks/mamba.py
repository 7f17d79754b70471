"""The Mamba-2 mixer.

Its heads come in groups, each of which shares the rows of B and of C. `x` is what the state space is fed, `z` gates
its output, and `dt` is each head's step.
"""

from __future__ import annotations

from dataclasses import replace
from math import inf

from fastconv.errors import FastconvError
from fastconv.families.blocks.block import LAYER, Block, projection
from fastconv.families.dialects import InGguf, InMegatron, gguf, megatron
from fastconv.io.dtypes import FP32
from fastconv.planning.dialect import Dialect
from fastconv.planning.table import Row, rekeyed
from fastconv.planning.transforms import NEGATED_EXP
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, any_field, flag_field, size_field
from fastconv.settings.fields import Field, field, named
from fastconv.settings.values import Setting, Settings, Values, by_layer

MIXER = f"{LAYER}.mixer"

MAMBA = Setting("layers with a Mamba mixer", flag_field, False, per_layer=True)
HEADS, HEAD_SIZE, GROUPS = known.size("mamba_num_heads"), known.size("mamba_head_dim"), known.size("n_groups")
STATE_SIZE, KERNEL_SIZE = known.size("ssm_state_size"), known.size("conv_kernel")
BIAS, CONV_BIAS = known.switch("use_bias"), known.switch("use_conv_bias")
ACTIVATION = Setting("mamba_hidden_act", any_field, "silu")

_STEP_LIMITS = Setting("time_step_limit", any_field)


def _read_limits(config: Entries, settings: Settings) -> Values:
    limits = config.get(_STEP_LIMITS.name)
    return {} if limits in ([0, inf], [0, {"__float__": "Infinity"}]) else {_STEP_LIMITS: limits}


_LIMITS = Field(_STEP_LIMITS.name, _read_limits)
_INNER = "[ssm_head] ssm_channel"
_DECAY = Row(f"{MIXER}.A_log", "ssm_decay", "[ssm_head]")
_COMMON = (
    Row(f"{MIXER}.dt_bias",         "ssm_step",        "[ssm_head]"),
    Row(f"{MIXER}.D",               "ssm_skip",        "[ssm_head]"),
    Row(f"{MIXER}.norm.weight",     "ssm_norm.weight", f"({_INNER})"),
    Row(f"{MIXER}.out_proj.weight", "ssm_out.weight",  f"dim ({_INNER})", read_directly=True),
)  # fmt: skip

_ALL_CONVOLVED = "x: ssm_head ssm_channel | B: ssm_group ssm_state | C: ssm_group ssm_state"
_ALL_PROJECTED = f"z: ssm_head ssm_channel | {_ALL_CONVOLVED} | dt: ssm_head"
_GGUF_ROWS = (
    Row(f"{gguf.LAYER}.ssm_in.weight",     "ssm_*.weight",      f"({_ALL_PROJECTED}) dim"),
    Row(f"{gguf.LAYER}.ssm_conv1d.weight", "ssm_conv_*.weight", f"({_ALL_CONVOLVED}) ssm_width", dtype=FP32),
    Row(f"{gguf.LAYER}.ssm_conv1d.bias",   "ssm_conv_*.bias",   f"({_ALL_CONVOLVED})", dtype=FP32),
    Row(f"{gguf.LAYER}.ssm_dt.bias",       "ssm_step",          "ssm_head"),
    Row(f"{gguf.LAYER}.ssm_a",             "ssm_decay",         "ssm_head 1", dtype=FP32, transform=NEGATED_EXP),
    Row(f"{gguf.LAYER}.ssm_d",             "ssm_skip",          "ssm_head 1", dtype=FP32),
    Row(f"{gguf.LAYER}.ssm_norm.weight",   "ssm_norm.weight",   "ssm_group (ssm_member ssm_channel)", dtype=FP32),
    Row(f"{gguf.LAYER}.ssm_out.weight",    "ssm_out.weight",    "dim (ssm_head ssm_channel)"),
)  # fmt: skip


def _read_width(entries: Entries, settings: Settings) -> Values:
    return {HEAD_SIZE: size_field(entries, "ssm.inner_size") // settings[HEADS]}


def _gguf_departures(settings: Settings) -> list[str]:
    if settings[HEADS] * settings[HEAD_SIZE] % settings[STATE_SIZE] == 0:
        return []
    return [f"llama.cpp does not run a Mamba mixer whose {STATE_SIZE.name} does not divide its width."]


_GGUF_FIELDS = (
    field("ssm.conv_kernel", KERNEL_SIZE),
    field("ssm.state_size", STATE_SIZE),
    field("ssm.group_count", GROUPS),
    field("ssm.time_step_rank", HEADS),
    Field("ssm.inner_size", _read_width, lambda settings: {"ssm.inner_size": settings[HEADS] * settings[HEAD_SIZE]}),
    gguf.has_tensor(CONV_BIAS, "ssm_conv1d.bias"),
)
_GGUF = InGguf(_GGUF_ROWS, fields=_GGUF_FIELDS, departures=_gguf_departures)

_MIXER, _STATE = f"{megatron.LAYER}.mixer", "[ssm_group] ssm_state"
_CONVOLVED = {"x": ("x", _INNER), "B": ("B", _STATE), "C": ("C", _STATE)}
_PROJECTED = {"z": ("z", _INNER), **_CONVOLVED, "dt": ("dt", "[ssm_head]")}
_IN, _IN_APART = megatron.pieces(f"{_MIXER}.in_proj.weight", "ssm_*.weight", _PROJECTED, "dim")
_CONV, _CONV_APART = megatron.pieces(f"{_MIXER}.conv1d.weight", "ssm_conv_*.weight", _CONVOLVED, "1 ssm_width")
_OFFSET, _OFFSET_APART = megatron.pieces(f"{_MIXER}.conv1d.bias", "ssm_conv_*.bias", _CONVOLVED)
_MEGATRON = InMegatron(
    rekeyed([_IN, _CONV, _OFFSET, _DECAY, *_COMMON], {MIXER: _MIXER, ".conv1d.": ".conv1d_"}),
    fields=(
        *named(HEADS, HEAD_SIZE),
        field("mamba_num_groups", GROUPS),
        field("mamba_state_dim", STATE_SIZE),
        Field(read=lambda args, _: {MAMBA: by_layer(letter == "M" for letter in args["hybrid_layer_pattern"] or "")}),
    ),
    dist_rows=[*_IN_APART, *_CONV_APART, *_OFFSET_APART],
    fused_norms={"mixer.in_proj": "norm"},
    older_names={f".mixer.conv1d_{name}": f".mixer.conv1d.{name}" for name in ("weight", "bias")},
)
_FIXED_CONVOLUTION = "Megatron's Mamba mixer has conv_kernel=4 and use_conv_bias=true built in. Choose another format."


def mamba(config: Config) -> Block:
    heads, groups = size_field(config, HEADS.name), size_field(config, GROUPS.name)
    if heads % groups:
        raise FastconvError(f"{heads} Mamba heads cannot form {groups} groups.")
    sizes: dict[str, int | str] = {
        "ssm_group": groups,
        "ssm_member": heads // groups,
        "ssm_head": "ssm_group ssm_member",
        "ssm_channel": size_field(config, HEAD_SIZE.name),
        "ssm_state": size_field(config, STATE_SIZE.name),
        "ssm_width": size_field(config, KERNEL_SIZE.name),
    }
    # Every rank holds all of a single group.
    state = "[ssm_group] ssm_state" if groups > 1 else "ssm_group ssm_state"
    convolved = f"x: {_INNER} | B: {state} | C: {state}"
    bias, conv_bias = flag_field(config, BIAS.name), flag_field(config, CONV_BIAS.name)
    common = [
        *projection(f"{MIXER}.in_proj", "ssm_*", f"(z: {_INNER} | {convolved} | dt: [ssm_head])", "dim", bias),
        *projection(f"{MIXER}.conv1d", "ssm_conv_*", f"({convolved})", "1 ssm_width", conv_bias),
        *_COMMON,
    ]
    if bias:
        common.append(Row(f"{MIXER}.out_proj.bias", "ssm_out.bias", "dim"))
    in_vllm = replace(_DECAY, key=f"{MIXER}.A", dtype=FP32, transform=NEGATED_EXP)
    is_usual = conv_bias and sizes["ssm_width"] == 4
    in_megatron = _MEGATRON if is_usual else replace(_MEGATRON, refusal=_FIXED_CONVOLUTION)
    return Block(
        [*common, _DECAY],
        sizes,
        {"vllm": Dialect([*common, in_vllm]), "gguf": _GGUF, "megatron": in_megatron},
        full_precision=[_DECAY.part],
        fields=[*named(HEADS, HEAD_SIZE, GROUPS, STATE_SIZE, KERNEL_SIZE, BIAS, CONV_BIAS, ACTIVATION), _LIMITS],
        settings={MAMBA: True},
    )
