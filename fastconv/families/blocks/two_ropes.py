"""What Gemma 3 and 4 share in Megatron: a GELU gate, and sliding layers with a rope of their own."""

from __future__ import annotations

from fastconv.planning.model import Config, Model
from fastconv.settings import known
from fastconv.settings.checks import Entries
from fastconv.settings.fields import Field
from fastconv.settings.rope import scaling_of
from fastconv.settings.values import Settings, Values
from fastconv.settings.windows import FULL, SLIDING

_FACTOR = "rotary_seq_len_interpolation_factor"  # For the global layers alone.


def _read_activation(args: Entries, settings: Settings) -> Values:
    return {known.ACTIVATION: "gelu_pytorch_tanh" if args["geglu"] and not args["swiglu"] else "silu"}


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


GEGLU = Field("swiglu geglu", _read_activation, lambda _: {"swiglu": False, "geglu": True}, [known.ACTIVATION])
TWO_ROPES = Field(
    f"rotary_base rotary_base_local {_FACTOR}", _read_ropes, _write_ropes, (known.ROPE_BASE, known.ROPE_SCALING)
)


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
