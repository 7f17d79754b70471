"""Rotary embeddings in GGUF: a few settings, and for two kinds of scaling a vector that divides the frequencies."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.gguf import Value
from fastconv.planning.model import Config
from fastconv.settings.checks import number_field, size_field
from fastconv.settings.rope import LLAMA3_ROPE

FREQUENCIES, LONG, SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
VECTORS = (FREQUENCIES, LONG, SHORT)
GLOBAL, LOCAL = "full_attention", "sliding_attention"  # Where each kind of layer has rope settings of its own.
ORIGINAL = "original_max_position_embeddings"

# The values that llama.cpp has built in. It reads no others.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}

Vectors = Mapping[str, Sequence[float]]


def as_fp32(value: float) -> float:
    return float(struct.unpack("<f", struct.pack("<f", value))[0])


class Rope(NamedTuple):
    """A config's rope settings: for all layers or the global ones, and for any local ones."""

    config: Config
    own: Mapping[str, Any]
    local: Mapping[str, Any] | None

    @classmethod
    def of(cls, config: Config) -> Rope:
        stated = config["rope_parameters"]
        return cls(config, stated.get(GLOBAL, stated), stated.get(LOCAL))

    @property
    def kind(self) -> object:
        return self.own.get("rope_type", "default")

    @property
    def channels(self) -> int:
        """How many of a head's are rotated."""
        share = number_field({"partial_rotary_factor": 1, **self.own}, "partial_rotary_factor")
        return int(self.config["head_dim"] * share)

    @property
    def original_context(self) -> int:
        stated = self.config.get(ORIGINAL) or self.own.get(ORIGINAL) or self.config["max_position_embeddings"]
        return size_field({ORIGINAL: stated}, ORIGINAL)

    @property
    def factor(self) -> float:
        if self.own.get("factor") is None and self.kind in ("yarn", "longrope"):
            return size_field(self.config, "max_position_embeddings") / self.original_context
        return float(number_field(self.own, "factor"))

    def unsupported(self, kinds: Sequence[str]) -> list[str]:
        """The settings that llama.cpp would ignore."""
        found = [] if self.kind in ("default", *kinds) else [f"rope scaling {self.kind}"]
        if self.local and self.local.get("rope_type", "default") != "default":
            found.append("rope scaling in sliding layers")
        if self.kind == "yarn":
            stated = {name: self.own[name] for name in _YARN if self.own.get(name) is not None}
            found += [f"yarn with {name}={value}" for name, value in stated.items() if value != _YARN[name]]
        return found

    def settings(self) -> dict[str, Value]:
        settings: dict[str, Value] = {
            "rope.dimension_count": self.channels,
            "rope.freq_base": float(number_field(self.own, "rope_theta")),
        }
        if self.local:
            settings["rope.freq_base_swa"] = float(number_field(self.local, "rope_theta"))
        if self.kind in ("linear", "yarn"):
            settings |= {"rope.scaling.type": str(self.kind), "rope.scaling.factor": self.factor}
        if self.kind in ("yarn", "longrope") or self.config.get(ORIGINAL):
            settings["rope.scaling.original_context_length"] = self.original_context
        if self.kind == "longrope":
            settings["rope.scaling.attn_factor"] = self._attention_factor()
        return settings

    def _attention_factor(self) -> float:
        if self.own.get("attention_factor") is not None:
            return float(number_field(self.own, "attention_factor"))
        return longrope_attention(self.factor, self.original_context)

    def vectors(self) -> Vectors:
        if self.kind == "longrope":
            return {LONG: self._factors("long_factor"), SHORT: self._factors("short_factor")}
        if self.kind == "llama3":
            return {FREQUENCIES: llama3_divisors({**LLAMA3_ROPE, **self.own}, self.channels)}
        return {}

    def _factors(self, name: str) -> list[float]:
        factors = self.own.get(name)
        if not isinstance(factors, list) or len(factors) != self.channels // 2:
            raise FastconvError(f"the rope's {name} must be a list of {self.channels // 2} numbers. Check the config.")
        return [as_fp32(number_field({name: factor}, name)) for factor in factors]


def longrope_attention(factor: float, original_context: int) -> float:
    if factor <= 1 or original_context == 1:
        return 1.0
    return math.sqrt(1 + math.log(factor) / math.log(original_context))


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
