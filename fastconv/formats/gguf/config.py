"""The config that a GGUF file's settings stand for, for files that come without one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastconv.errors import FastconvError, listed
from fastconv.families import each_family
from fastconv.families.base import Family
from fastconv.formats.gguf import rope
from fastconv.formats.gguf.architecture import EMBEDDING, NAME, OUTPUT, Architecture
from fastconv.formats.gguf.rope import GLOBAL, LOCAL, ORIGINAL, Vectors, as_fp32
from fastconv.formats.gguf.settings import COUNTS, REALS
from fastconv.io.gguf import Entry, Value
from fastconv.limits import MAX_LAYERS
from fastconv.planning.model import Config
from fastconv.settings.checks import number_field, size_field
from fastconv.settings.rope import LLAMA3_ROPE

ARCHITECTURE = "general.architecture"
_DEFAULT_THETA = 10000.0  # llama.cpp's, whatever the family.
_BIASES = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_up.bias"}
_TOKENS = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "pad_token_id": "padding_token_id"}
_ADVICE = "Pass the model's config.json with --config."


def own_settings(settings: Mapping[str, Value]) -> dict[str, Any]:
    """Those of the file's architecture, without its name in front."""
    prefix = f"{settings.get(ARCHITECTURE)}."
    return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}


def family_for(settings: Mapping[str, Value]) -> tuple[Family, Architecture]:
    """The first that llama.cpp knows by the file's name, and that has experts if the file does."""
    name, has_experts = settings.get(ARCHITECTURE), bool(own_settings(settings).get("expert_count"))
    for family, architecture in _architectures():
        if architecture.name == name and ("expert_count" in architecture.counts) == has_experts:
            return family, architecture
    known = ", ".join(dict.fromkeys(architecture.name for _, architecture in _architectures()))
    raise FastconvError(f"{ARCHITECTURE} is {name!r}, and fastconv reads only {known}.")


def _architectures() -> Iterator[tuple[Family, Architecture]]:
    for family in each_family():
        if NAME in family.dialects:
            yield family, Architecture(**family.dialects[NAME].settings)


def config_from(
    settings: Mapping[str, Value], entries: Mapping[str, Entry], vectors: Vectors
) -> tuple[Config, dict[str, Any]]:
    """Also the settings that no field of it holds."""
    family, architecture = family_for(settings)
    left = own_settings(settings)  # What is understood is taken out.
    config: Config = {"model_type": family.model_types[0]}
    for key, field in {**COUNTS, **architecture.counts}.items():
        if key in left and config.get(field, left[key]) == left[key]:
            config[field] = left.pop(key) or None
    for key, field in {**REALS, **architecture.reals}.items():
        if key in left:
            config[field] = _real(left, key)
    config |= _revealed(entries)
    for field, key in _TOKENS.items():
        token = settings.get(f"tokenizer.ggml.{key}")
        config[field] = token if type(token) is int else None
    size_field(config, "num_hidden_layers", MAX_LAYERS)
    config.setdefault("head_dim", size_field(config, "hidden_size") // size_field(config, "num_attention_heads"))
    config.setdefault("num_key_value_heads", None)
    config |= _rope_fields(left, config, vectors, architecture) | architecture.assumed(config)
    return config, left


def _revealed(entries: Mapping[str, Entry]) -> Config:
    """What only the tensors tell."""
    if EMBEDDING not in entries:
        raise FastconvError(f"{EMBEDDING} is missing. Check that this file holds a whole language model.")
    config: Config = {"vocab_size": entries[EMBEDDING].shape[0], "tie_word_embeddings": OUTPUT not in entries}
    if dtype := entries[EMBEDDING].type.dtype:
        config["dtype"] = dtype.torch
    return config | {field: True for field, name in _BIASES.items() if name in entries}


def _real(left: dict[str, Any], key: str, default: float | None = None) -> float:
    """The shortest number that is the stored one in fp32, so that 1e-06 comes back as that."""
    stored = number_field({key: left.pop(key, default)}, key)
    rounded = (float(f"{stored:.{digits}g}") for digits in range(1, 10))
    return next((number for number in rounded if as_fp32(number) == stored), stored)


def _rope_fields(left: dict[str, Any], config: Config, vectors: Vectors, architecture: Architecture) -> Config:
    head_dim = size_field(config, "head_dim")
    channels = size_field({"rope.dimension_count": left.pop("rope.dimension_count", head_dim)}, "rope.dimension_count")
    if any(len(values) != channels // 2 for values in vectors.values()):
        raise FastconvError(f"{listed(list(vectors))} should have {channels // 2} values. The file is damaged.")
    own: Config = {"rope_type": "default", "rope_theta": _real(left, "rope.freq_base", _DEFAULT_THETA)}
    if channels != head_dim:
        own["partial_rotary_factor"] = channels / head_dim
    fields: Config = {}
    if original := left.pop("rope.scaling.original_context_length", None):
        fields[ORIGINAL] = original
    kind = left.pop("rope.scaling.type", "linear")
    if rope.FREQUENCIES in vectors:
        own |= _llama3_scaling(own["rope_theta"], vectors[rope.FREQUENCIES])
    elif vectors:
        own |= _longrope_scaling(left, config | fields, vectors)
    elif kind in ("linear", "yarn") and left.get("rope.scaling.factor"):
        own |= {"rope_type": kind, "factor": _real(left, "rope.scaling.factor")}
        own |= {ORIGINAL: fields.pop(ORIGINAL, config.get("max_position_embeddings"))} if kind == "yarn" else {}
    if not architecture.applies_window:
        return fields | {"rope_parameters": own}
    local = {"rope_type": "default", "rope_theta": _real(left, "rope.freq_base_swa", _DEFAULT_THETA)}
    return fields | {"rope_parameters": {GLOBAL: own, LOCAL: local}}


def _llama3_scaling(theta: float, divisors: Sequence[float]) -> Config:
    """The file has only the result, so the usual settings are tried, with each original context."""
    factor = _real({rope.FREQUENCIES: max(divisors, default=0)}, rope.FREQUENCIES)
    for original in (LLAMA3_ROPE[ORIGINAL], *(2**power for power in range(4, 21))):
        scaling = LLAMA3_ROPE | {"factor": factor, ORIGINAL: original}
        expected = rope.llama3_divisors(scaling | {"rope_theta": theta}, 2 * len(divisors))
        if all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(expected, divisors, strict=True)):
            return scaling
    raise FastconvError(f"{rope.FREQUENCIES} follows from none of Llama 3's usual rope settings. {_ADVICE}")


def _longrope_scaling(left: dict[str, Any], config: Config, vectors: Vectors) -> Config:
    if vectors.keys() != {rope.LONG, rope.SHORT}:
        raise FastconvError(f"{rope.LONG} and {rope.SHORT} belong together, but one is missing. The file is damaged.")
    original = size_field(config, ORIGINAL)
    scaling = {"rope_type": "longrope", ORIGINAL: original}
    scaling |= {"long_factor": list(vectors[rope.LONG]), "short_factor": list(vectors[rope.SHORT])}
    stated = _real(left, "rope.scaling.attn_factor", 1.0)
    usual = rope.longrope_attention(size_field(config, "max_position_embeddings") / original, original)
    return scaling if as_fp32(stated) == as_fp32(usual) else scaling | {"attention_factor": stated}
