"""The Mamba-2 mixer.

Its heads come in groups, each of which shares the rows of B and of C. `x` is what the state space is fed, `z` gates
its output, and `dt` is each head's step.
"""

from __future__ import annotations

from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families.blocks.block import LAYER, Block, projection
from fastconv.io.dtypes import FP32
from fastconv.planning.dialect import Dialect
from fastconv.planning.model import Config
from fastconv.planning.table import Row
from fastconv.planning.transforms import NEGATED_EXP
from fastconv.settings import known
from fastconv.settings.checks import any_field, flag_field, size_field
from fastconv.settings.fields import named
from fastconv.settings.values import Setting

MIXER = f"{LAYER}.mixer"

MAMBA = Setting("layers with a Mamba mixer", flag_field, False, per_layer=True)
HEADS, HEAD_SIZE, GROUPS = known.size("mamba_num_heads"), known.size("mamba_head_dim"), known.size("n_groups")
STATE_SIZE, KERNEL_SIZE = known.size("ssm_state_size"), known.size("conv_kernel")
BIAS, CONV_BIAS = known.switch("use_bias"), known.switch("use_conv_bias")
ACTIVATION = Setting("mamba_hidden_act", any_field, "silu")

_INNER = "[ssm_head] ssm_channel"
_DECAY = Row(f"{MIXER}.A_log", "ssm_decay", "[ssm_head]")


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
    out, *out_bias = projection(f"{MIXER}.out_proj", "ssm_out", "dim", f"({_INNER})", bias)
    common = [
        *projection(f"{MIXER}.in_proj", "ssm_*", f"(z: {_INNER} | {convolved} | dt: [ssm_head])", "dim", bias),
        *projection(f"{MIXER}.conv1d", "ssm_conv_*", f"({convolved})", "1 ssm_width", conv_bias),
        Row(f"{MIXER}.dt_bias", "ssm_step", "[ssm_head]"),
        Row(f"{MIXER}.D", "ssm_skip", "[ssm_head]"),
        Row(f"{MIXER}.norm.weight", "ssm_norm.weight", f"({_INNER})"),
        replace(out, read_directly=True),
        *out_bias,
    ]
    in_vllm = replace(_DECAY, key=f"{MIXER}.A", dtype=FP32, transform=NEGATED_EXP)
    return Block(
        [*common, _DECAY],
        sizes,
        {"vllm": Dialect([*common, in_vllm])},
        full_precision=[_DECAY.part],
        fields=named(HEADS, HEAD_SIZE, GROUPS, STATE_SIZE, KERNEL_SIZE, BIAS, CONV_BIAS, ACTIVATION),
        settings={MAMBA: True},
    )
