"""Reading settings from a Hugging Face config, in the spellings of transformers 4 and 5."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from fastconv.errors import FastconvError
from fastconv.limits import MAX_SIZE
from fastconv.planning.model import Config, Model

_COUNT = re.compile(r"^(?:num|n)_|_(?:size|dim|token_id|embeddings|window)$")
# Llama 3.1's scaling, less its factor. Frameworks other than transformers have these values built in.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}


def size_field(config: Mapping[str, Any], name: str, most: int = MAX_SIZE) -> int:
    value = config.get(name)
    if name not in config:
        raise FastconvError(f"{name} is missing. Add it, or pass a complete config with --config.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not 1 <= value <= most:
        raise FastconvError(f"{name} is {value!r}, but must be a whole number from 1 to {most:,}.")
    return value


def number_field(config: Mapping[str, Any], name: str) -> float:
    value = config.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
        raise FastconvError(f"{name} is {value!r}, but must be a positive number.")
    return value


def flag_field(config: Mapping[str, Any], name: str) -> bool:
    value = config.get(name)
    if value not in (None, True, False):
        raise FastconvError(f"{name} is {value!r}, but must be true or false.")
    return bool(value)


def count_field(config: Mapping[str, Any], name: str) -> int:
    """As `size_field`, but it may be zero or left out."""
    return size_field(config, name) if config.get(name) else 0


def layers_field(config: Mapping[str, Any], name: str) -> list[int]:
    """A list of layer numbers, which may be left out."""
    value = config.get(name) or []
    if not isinstance(value, list | tuple) or not all(type(layer) is int for layer in value):
        raise FastconvError(f"{name} is {value!r}, but must be a list of layer numbers.")
    return list(value)


def check_derived_head_size(model: Model, format_name: str) -> None:
    """For formats that have no setting for the head size."""
    dim, heads, head_dim = model.size("dim"), model.size("head"), model.size("channel")
    if heads * head_dim != dim or head_dim % 2:
        raise FastconvError(
            f"{format_name} cannot hold head_dim={head_dim}: it derives an even head size from hidden_size={dim} "
            f"and {heads} heads. Choose another format."
        )


def check_head_count(config: Config, heads: object, stated_by: object) -> None:
    """Shapes cannot reveal the head count, and a wrong one would scramble whatever is ordered by head."""
    if heads != config.get("num_attention_heads"):
        raise FastconvError(
            f"{stated_by} is {heads}, but the config has {config.get('num_attention_heads')}. Correct one of them."
        )


def with_defaults(config: Config, defaults: Mapping[str, Any]) -> Config:
    """Also spells counts as integers: some tools write 12 as 12.0, which no framework takes for a size."""
    floats = {name: value for name, value in config.items() if isinstance(value, float) and value.is_integer()}
    counts = {name: int(value) for name, value in floats.items() if _COUNT.search(str(name))}
    return config | counts | {name: value for name, value in defaults.items() if name not in config}


def with_both_rope_spellings(config: Config, default_theta: float = 10000.0) -> Config:
    """transformers 4 ignores `rope_parameters`, and would silently fall back to a theta of 10000.

    Where the spellings disagree, they are resolved as transformers 5 resolves them.
    """
    old = config.get("rope_scaling")
    given = old or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise FastconvError(f"the rope settings must be an object, not {given!r}.")
    shared = {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if config.get(name) is not None}
    newer = config.get("rope_parameters")
    theta = newer.get("rope_theta", default_theta) if isinstance(newer, dict) else default_theta
    rope = {"rope_type": given.get("type", "default"), "rope_theta": theta, **shared, **given}
    number_field(rope, "rope_theta")
    top = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if not old and rope["rope_type"] != "default":
        old = {name: value for name, value in rope.items() if name not in top}
    return config | top | {"rope_scaling": old or None, "rope_parameters": rope}


def with_rope_default(scaling: Mapping[str, Any]) -> Callable[[Config, float], Config]:
    """As `with_both_rope_spellings`, for a family that scales its rope unless the config says otherwise."""

    def spelled_out(config: Config, theta: float) -> Config:
        stated = config.get("rope_scaling") or config.get("rope_parameters") is not None
        return with_both_rope_spellings(config if stated else config | {"rope_parameters": dict(scaling)}, theta)

    return spelled_out


def rope_scaling(config: Config) -> dict[str, Any] | None:
    """The scaling's own settings with its `rope_type`, or None. The config must have both spellings."""
    rope: Config = config.get("rope_parameters") or {"rope_type": "default"}
    rope = rope.get("full_attention", rope)  # Where kinds of layer have a rope each, only this one is scaled.
    if rope["rope_type"] == "default":
        return None
    return {name: value for name, value in rope.items() if name not in ("rope_theta", "partial_rotary_factor", "type")}


def spelled_scaling(config: Config) -> dict[str, Any] | None:
    """As `rope_scaling`, with the defaults of YaRN filled in."""
    scaling = rope_scaling(config)
    if scaling is None or scaling["rope_type"] != "yarn":
        return scaling
    given = {name: value for name, value in scaling.items() if value is not None}
    return {**_YARN_DEFAULTS, "original_max_position_embeddings": config.get("max_position_embeddings"), **given}


def describe_scaling(scaling: Mapping[str, Any]) -> str:
    return f"rope scaling {scaling['rope_type']} with factor {scaling.get('factor')}"
