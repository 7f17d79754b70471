"""Rotary embeddings in GGUF: a few settings, and for two kinds of scaling a vector that divides the frequencies."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence, Sized
from functools import partial
from typing import Any

from fastconv.errors import FastconvError, listed
from fastconv.families.dialects import InGguf
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, layers_field, number_field, size_field
from fastconv.settings.fields import Field
from fastconv.settings.rope import LLAMA3_ROPE, ORIGINAL, normalized, scaling_of
from fastconv.settings.values import Settings, Values

FREQUENCIES, LONG, SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
VECTORS = (FREQUENCIES, LONG, SHORT)
_TYPE, _FACTOR, _ATTENTION, _ORIGINAL = (
    f"rope.scaling.{name}" for name in ("type", "factor", "attn_factor", "original_context_length")
)
_CHANNELS, _BASE = "rope.dimension_count", "rope.freq_base"
_SECTIONS, _MSCALE = "rope.dimension_sections", "rope.scaling.yarn_log_multiplier"

Vectors = Mapping[str, Sequence[float]]


def as_fp32(value: float) -> float:
    return float(struct.unpack("<f", struct.pack("<f", value))[0])


def shortest(value: Any) -> Any:
    """The shortest number that is a stored one in fp32, so that 1e-06 comes back as that."""
    if not isinstance(value, float) or not 0 < value < 1e30:
        return value
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((number for number in rounded if as_fp32(number) == value), value)


def rope_field(architecture: InGguf) -> Field:
    """Its entries include the vectors."""
    names = [_CHANNELS, _BASE, _TYPE, _FACTOR, _ATTENTION, _ORIGINAL, *VECTORS, *architecture.rope_details.values()]
    names += [_SECTIONS] if architecture.sections else []
    names += [_MSCALE] if architecture.mscale_unit else []
    holds = (known.ROPE_BASE, known.ROPE_SCALING, known.ROTARY_SHARE)
    return Field(" ".join(names), partial(_read, architecture), partial(_write, architecture), holds)


def _write(architecture: InGguf, settings: Settings) -> Entries:
    head_size, scaling = settings[architecture.rotary_size], scaling_of(settings, *architecture.rope_types)
    channels = int(head_size * settings[known.ROTARY_SHARE]) if architecture.partial_rotary else head_size
    if channels % 2 or not 0 < channels <= head_size:
        raise FastconvError(f"llama.cpp has no heads that rotate {channels} channels. Choose another format.")
    entries: Config = {_CHANNELS: channels, _BASE: settings[known.ROPE_BASE]}
    kind = scaling.get("rope_type")
    if kind in ("linear", "yarn"):
        entries |= {_TYPE: kind, _FACTOR: scaling["factor"]}
    if kind in ("yarn", "longrope"):
        entries[_ORIGINAL] = scaling[ORIGINAL]
    if kind == "longrope":
        entries[_ATTENTION] = number_field(scaling, "attention_factor")
        entries[LONG], entries[SHORT] = (_factors(scaling, f"{size}_factor", channels) for size in ("long", "short"))
    if kind == "llama3":
        entries[FREQUENCIES] = llama3_divisors(LLAMA3_ROPE | scaling | {"rope_theta": entries[_BASE]}, channels)
    whole = settings[known.ROPE_SCALING]
    return entries | _write_details(architecture, whole or {})


def _write_details(architecture: InGguf, scaling: Entries) -> Config:
    entries: Config = {
        key: number_field(scaling, name) for name, key in architecture.rope_details.items() if scaling.get(name)
    }
    if architecture.mscale_unit and scaling.get("mscale_all_dim"):
        entries[_MSCALE] = architecture.mscale_unit * number_field(scaling, "mscale_all_dim")
    if architecture.sections:
        sections = layers_field(scaling, "mrope_section") or architecture.sections
        entries[_SECTIONS] = [*sections, 0, 0, 0][:4]
    return entries


def _read_details(architecture: InGguf, stored: Entries, settings: Settings, kind: str | None) -> Config:
    """What a file leaves open is taken from the model at hand, if `settings` come from one."""
    own = (settings[known.ROPE_SCALING] or {}) if known.ROPE_SCALING in settings else None
    details: Config = {name: stored[key] for name, key in architecture.rope_details.items() if key in stored}
    if architecture.mscale_unit and kind == "yarn":
        details |= _mscales(architecture.mscale_unit, stored)
    if architecture.sections and _SECTIONS in stored:
        sections = layers_field(stored, _SECTIONS)[:3]
        if own is None or "mrope_section" in own or sections != list(architecture.sections):
            details["mrope_section"] = sections
    unstated = architecture.unstated_rope_details
    return details | (dict(unstated) if own is None else {name: own[name] for name in unstated if name in own})


def _mscales(unit: float, stored: Entries) -> Config:
    """With DeepSeek's unit, llama.cpp always scales the whole attention, and takes the two for equal."""
    if not stored.get(_MSCALE) and unit == 1:
        return {}
    all_dim = round(number_field(stored, _MSCALE) / unit, 6) if stored.get(_MSCALE) else 1.0
    return {"mscale": 1.0 if unit == 1 else all_dim, "mscale_all_dim": all_dim}


def _factors(scaling: Entries, name: str, channels: int) -> list[float]:
    factors = scaling.get(name)
    if not isinstance(factors, list) or len(factors) != channels // 2:
        raise FastconvError(f"the rope's {name} must be a list of {channels // 2} numbers. Check the config.")
    return [as_fp32(number_field({name: factor}, name)) for factor in factors]


def _read(architecture: InGguf, stored: Entries, settings: Settings) -> Values:
    head_size = settings.values.get(architecture.rotary_size) or size_field(stored, _CHANNELS)
    context = settings.values.get(known.CONTEXT)
    entries = {_CHANNELS: head_size, _BASE: 1e4, _TYPE: "linear", _ATTENTION: 1.0, **stored}  # llama.cpp's defaults.
    channels, base = size_field(entries, _CHANNELS), number_field(entries, _BASE)
    vectors = [name for name in VECTORS if name in entries]
    if any(not isinstance(entries[name], Sized) or len(entries[name]) != channels // 2 for name in vectors):
        raise FastconvError(f"{listed(vectors)} should have {channels // 2} values. The file is damaged.")
    scaling: Config = {}
    if FREQUENCIES in vectors:
        scaling = _llama3_scaling(base, entries[FREQUENCIES], scaling_of(settings, "llama3"))
    elif vectors == [LONG, SHORT]:
        scaling = {"rope_type": "longrope", "long_factor": list(entries[LONG]), "short_factor": list(entries[SHORT])}
        scaling |= {ORIGINAL: size_field(entries, _ORIGINAL), "attention_factor": number_field(entries, _ATTENTION)}
    elif vectors:
        raise FastconvError(f"{LONG} and {SHORT} belong together, but one is missing. The file is damaged.")
    elif entries[_TYPE] in ("linear", "yarn") and entries.get(_FACTOR):
        scaling = {"rope_type": entries[_TYPE], "factor": entries[_FACTOR], ORIGINAL: entries.get(_ORIGINAL) or None}
    scaling |= _read_details(architecture, stored, settings, scaling.get("rope_type"))
    share = channels / head_size
    return {known.ROPE_BASE: base, known.ROPE_SCALING: normalized(scaling, context), known.ROTARY_SHARE: share}


def _llama3_scaling(theta: float, divisors: Sequence[float], likeliest: Config) -> Config:
    """The file has only the result. So after the `likeliest`, the usual settings are tried with each context."""
    factor = number_field({FREQUENCIES: shortest(max(divisors, default=0))}, FREQUENCIES)
    contexts = (LLAMA3_ROPE[ORIGINAL], *(2**power for power in range(4, 21)))
    candidates = [{"factor": factor, ORIGINAL: context} for context in contexts]
    candidates.append({"factor": factor, "high_freq_factor": 1.0})  # Llama 4 Scout's.
    for scaling in [likeliest, *candidates] if likeliest else candidates:
        expected = llama3_divisors(LLAMA3_ROPE | scaling | {"rope_theta": theta}, 2 * len(divisors))
        if all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(expected, divisors, strict=True)):
            return LLAMA3_ROPE | scaling
    raise FastconvError(
        f"{FREQUENCIES} follows from none of Llama 3's usual rope settings. Pass the model's config.json with --config."
    )


def llama3_divisors(rope: Mapping[str, Any], channels: int) -> list[float]:
    """Each operation is rounded to fp32, in the order in which torch computes them for llama.cpp's converter."""
    names = ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", ORIGINAL)
    theta, factor, low, high, original = numbers = [number_field(rope, name) for name in names]
    if not all(1e-9 < number < 1e12 for number in numbers) or low > high:
        raise FastconvError(f"{', '.join(names)} are {numbers}, which is no rope scaling of Llama 3's kind.")
    divisors = []
    for channel in range(0, channels, 2):
        frequency = _inverse(as_fp32(as_fp32(theta) ** as_fp32(channel / channels)))
        wavelength = as_fp32(_inverse(frequency) * as_fp32(2 * math.pi))
        if wavelength < as_fp32(original / high):
            divisors.append(1.0)
        elif wavelength > as_fp32(original / low) or low == high:
            divisors.append(as_fp32(factor))
        else:
            turns = as_fp32(_inverse(wavelength) * original)
            share = as_fp32(as_fp32(turns - as_fp32(low)) / as_fp32(high - low))
            divisors.append(_inverse(as_fp32(as_fp32(as_fp32(1 - share) / as_fp32(factor)) + share)))
    return divisors


def _inverse(value: float) -> float:
    return as_fp32(1 / value)
