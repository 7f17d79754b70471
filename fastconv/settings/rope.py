"""A config's rope, in the spellings of transformers 4 and 5."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from fastconv.errors import FastconvError
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, number_field, size_field
from fastconv.settings.fields import Field, fixed
from fastconv.settings.values import Settings, Values
from fastconv.settings.windows import FULL, SLIDING

ORIGINAL = "original_max_position_embeddings"
# Llama 3.1's scaling, less its factor. Frameworks other than transformers have these values built in.
LLAMA3_ROPE: Config = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
BASICS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
DETAILS = (
    "factor", ORIGINAL, "attention_factor", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "truncate",
    "mscale", "mscale_all_dim", "short_factor", "long_factor", "short_mscale", "long_mscale", "llama_4_scaling_beta",
    "mrope_section", "mrope_interleaved",
)  # fmt: skip
_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}
USUAL_BASE = 1e4  # That of transformers, for a config class without one of its own.


def with_both_rope_spellings(config: Config, default_theta: float) -> Config:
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


def with_two_ropes(config: Config, theta: float) -> Config:
    """As `with_both_rope_spellings`, where sliding and full layers have a rope each."""
    given, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    by_kind = isinstance(given, dict) and all(kind in (FULL, SLIDING) for kind in given)
    if not by_kind or not all(isinstance(rope or {}, dict) for rope in (scaling, *given.values())):
        raise FastconvError(f"rope_parameters must give an object for {FULL} and one for {SLIDING}.")
    full = {"rope_type": "default", "rope_theta": config.get("rope_theta", theta)} | (given.get(FULL) or {}) | scaling
    sliding = {"rope_type": "default", "rope_theta": config.get("rope_local_base_freq", USUAL_BASE)}
    sliding |= given.get(SLIDING) or {}
    if not scaling and full["rope_type"] != "default":
        scaling = {name: value for name, value in full.items() if name != "rope_theta"}
    return config | {
        "rope_theta": number_field(full, "rope_theta"),
        "rope_local_base_freq": number_field(sliding, "rope_theta"),
        "rope_scaling": scaling or None,
        "rope_parameters": {FULL: full, SLIDING: sliding},
    }


def normalized(rope: Entries, context: int | None = None) -> Config | None:
    """A rope's scaling under the names of transformers, spelled so that two which compute the same are equal."""
    kind = rope.get("rope_type", "default")
    if kind == "mrope":  # Its sections say all that sets it apart.
        kind = "default"
    scaling = {"rope_type": kind} | {name: rope[name] for name in DETAILS if rope.get(name) is not None}
    if kind == "default":
        scaling = {name: value for name, value in scaling.items() if name not in ("factor", ORIGINAL)}
        return scaling if len(scaling) > 1 else None
    if kind in ("yarn", "longrope"):
        scaling[ORIGINAL] = size_field({ORIGINAL: context} | scaling, ORIGINAL)
        scaling.setdefault("factor", (context or scaling[ORIGINAL]) / scaling[ORIGINAL])
    if kind in ("linear", "yarn", "longrope", "llama3"):
        scaling["factor"] = number_field(scaling, "factor")
    if kind in ("linear", "dynamic"):
        scaling.pop(ORIGINAL, None)
    if kind == "yarn":
        ignored = () if scaling.get("mscale_all_dim") else ("mscale", "mscale_all_dim")
        if ignored and _is_usual_attention(scaling):
            del scaling["attention_factor"]
        return {name: value for name, value in (_YARN_DEFAULTS | scaling).items() if name not in ignored}
    if kind == "longrope":  # Its factor serves only to scale the attention.
        scaling.setdefault("attention_factor", longrope_attention(scaling["factor"], scaling[ORIGINAL]))
        del scaling["factor"]
    return scaling


def _is_usual_attention(yarn: Entries) -> bool:
    stated = yarn.get("attention_factor")
    return isinstance(stated, float) and math.isclose(stated, 1 + 0.1 * math.log(yarn["factor"]), rel_tol=1e-7)


def longrope_attention(factor: float, original_context: int) -> float:
    if factor <= 1 or original_context == 1:
        return 1.0
    return math.sqrt(1 + math.log(factor) / math.log(original_context))


def llama3_scaling(factor: float) -> Config:
    return LLAMA3_ROPE | {"factor": factor}


def scaling_of(settings: Settings, *kinds: str) -> Config:
    """The model's scaling, if it is of one of these kinds. Otherwise nothing."""
    scaling = settings[known.ROPE_SCALING] or {}
    return scaling if scaling.get("rope_type") in kinds else {}


def _read(config: Entries, settings: Settings) -> Values:
    context, stated = settings.values.get(known.CONTEXT), config.get("rope_parameters")
    values: dict[Any, Any] = {}
    if isinstance(stated, dict) and SLIDING in stated:
        ropes = with_two_ropes(dict(config), USUAL_BASE)["rope_parameters"]
        rope, local = ropes[FULL], ropes[SLIDING]
        values = {known.LOCAL_ROPE_BASE: local["rope_theta"], known.LOCAL_ROPE_SCALING: normalized(local, context)}
    else:
        rope = with_both_rope_spellings(dict(config), USUAL_BASE)["rope_parameters"]
    if config.get(ORIGINAL):
        rope = rope | {ORIGINAL: config[ORIGINAL]}
    return values | {known.ROPE_BASE: number_field(rope, "rope_theta"), known.ROPE_SCALING: normalized(rope, context)}


def _write(settings: Settings) -> Entries:
    """In both spellings, so that it also replaces whichever a config has."""
    base, scaling = settings[known.ROPE_BASE], settings[known.ROPE_SCALING]
    entries: Config = {}
    if scaling and scaling["rope_type"] == "longrope":
        entries[ORIGINAL] = scaling[ORIGINAL]
        usual = longrope_attention(settings[known.CONTEXT] / scaling[ORIGINAL], scaling[ORIGINAL])
        if math.isclose(scaling["attention_factor"], usual, rel_tol=1e-6):  # transformers 4 takes no such field.
            scaling = {name: value for name, value in scaling.items() if name != "attention_factor"}
    rope = {"rope_type": "default", "rope_theta": base} | (scaling or {})
    if local_base := settings[known.LOCAL_ROPE_BASE]:
        local = {"rope_type": "default", "rope_theta": local_base} | (settings[known.LOCAL_ROPE_SCALING] or {})
        entries["rope_local_base_freq"], rope = local_base, {FULL: rope, SLIDING: local}
    return entries | {"rope_theta": base, "rope_scaling": scaling, "rope_parameters": rope}


ROPE = Field(
    f"rope_theta rope_scaling rope_parameters rope_local_base_freq {ORIGINAL}",
    _read,
    _write,
    (known.ROPE_BASE, known.ROPE_SCALING),
)
UNSCALED_ROPE = fixed(known.ROPE_SCALING, None)  # For a consumer that scales the rope of other families only.
