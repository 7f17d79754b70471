"""Rope scaling, to and from Megatron's arguments."""

from __future__ import annotations

from typing import Any

from fastconv.families.megatron_args import Args
from fastconv.planning.model import Config
from fastconv.settings.checks import number_field
from fastconv.settings.rope import LLAMA3_ROPE, spelled_scaling

_LINEAR = "rotary_seq_len_interpolation_factor"


def scaling_from(args: Args) -> Config | None:
    if args["use_rope_scaling"]:
        return {**LLAMA3_ROPE, "factor": float(args["rope_scaling_factor"])}
    if args[_LINEAR]:
        return {"rope_type": "linear", "factor": float(args[_LINEAR])}
    if args["position_embedding_type"] != "yarn":
        return None
    scaling = {
        "rope_type": "yarn",
        "factor": float(args["rotary_scaling_factor"]),
        "truncate": args["correction_range_round_to_int"],
        **{name: args[name] for name in ("original_max_position_embeddings", "beta_fast", "beta_slow")},
    }
    if args["mscale_all_dim"]:  # transformers ignores either of them without the other.
        scaling |= {"mscale": args["mscale"], "mscale_all_dim": args["mscale_all_dim"]}
    return scaling


def rope_args(config: Config, latent: bool) -> dict[str, Any]:
    """As much of the config's rope as they can say. Latent attention has arguments of its own."""
    theta, scaling = config["rope_theta"], spelled_scaling(config)
    args = {
        "position_embedding_type": "rope",
        "rotary_base": int(theta) if theta == int(theta) else theta,
        "rotary_percent": 1.0,
        "use_rope_scaling": False,
    }
    if scaling and scaling["rope_type"] == "yarn":
        return args | _yarn_args(scaling, latent)
    if latent:
        return args | {"rope_type": "rope", "rotary_scaling_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0}
    if scaling and scaling["rope_type"] == "linear":
        return args | {_LINEAR: number_field(scaling, "factor")}
    if scaling and scaling == {**LLAMA3_ROPE, "factor": scaling.get("factor")}:
        return args | {"use_rope_scaling": True, "rope_scaling_factor": number_field(scaling, "factor")}
    return args


def _yarn_args(scaling: Config, latent: bool) -> dict[str, Any]:
    args: dict[str, Any] = {"rotary_scaling_factor": number_field(scaling, "factor"), "mscale": 1.0}
    args["mscale_all_dim"] = 0.0
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        args |= {name: number_field(scaling, name) for name in ("mscale", "mscale_all_dim")}
    ramp = {
        name: number_field(scaling, name) for name in ("original_max_position_embeddings", "beta_fast", "beta_slow")
    }
    if latent:
        return args | ramp | {"rope_type": "yarn"}
    ramp["correction_range_round_to_int"] = bool(scaling["truncate"])
    return args | {f"yarn_{name}": value for name, value in ramp.items()} | {"position_embedding_type": "yarn"}
