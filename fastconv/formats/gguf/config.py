"""The settings of a GGUF file, and the family and config that they stand for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from fastconv.errors import FastconvError
from fastconv.families import describe, each_family, family_named
from fastconv.families.base import Family
from fastconv.families.dialects import InGguf
from fastconv.formats.gguf.architecture import EMBEDDING, OUTPUT, architecture_of
from fastconv.formats.gguf.rope import rope_field, shortest
from fastconv.io.gguf import Array, Entry, Value
from fastconv.limits import MAX_LAYERS
from fastconv.planning.model import Config, Model
from fastconv.settings import known
from fastconv.settings.checks import Entries, count_field, size_field
from fastconv.settings.fields import Field, Fields, field, names_in, read
from fastconv.settings.values import Settings, Values

ARCHITECTURE, CONTEXT = "general.architecture", "context_length"
_PREDICTING = "nextn_predict_layers"
_SHARED_ENDINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "dtype")
_OF_A_WRAPPER = ("architectures", "vision_config", "auto_map", "quantization_config")
_TOKENS = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "pad_token_id": "padding_token_id"}


def _derived_sizes(entries: Entries, settings: Settings) -> Values:
    heads = settings[known.HEADS]
    return {known.KV_HEADS: heads, known.HEAD_SIZE: settings[known.WIDTH] // heads}


def _read_layers(entries: Entries, settings: Settings) -> Values:
    """The count includes any layers for multi-token prediction, which follow the others."""
    count = known.LAYERS.check(entries, "block_count") - count_field(entries, _PREDICTING)
    return {known.LAYERS: size_field({"block_count": count}, "block_count")}


def _write_mlp_width(settings: Settings) -> Entries:
    """A model with experts in every layer may have none."""
    return {"feed_forward_length": settings.values.get(known.MLP_WIDTH)}


_LAYERS = field("block_count", known.LAYERS)._replace(names=f"block_count {_PREDICTING}", read=_read_layers)
_MLP_WIDTH = field("feed_forward_length", known.MLP_WIDTH)._replace(write=_write_mlp_width)

# Those that every architecture has, without its name in front.
FIELDS = (
    _LAYERS,
    field(CONTEXT,                                       known.CONTEXT),
    field("embedding_length",                            known.WIDTH),
    _MLP_WIDTH,
    field("attention.head_count",                        known.HEADS),
    Field(read=_derived_sizes),
    field("attention.head_count_kv",                     known.KV_HEADS),
    field("attention.key_length attention.value_length", known.HEAD_SIZE),
    field("vocab_size",                                  known.VOCABULARY),
    field("attention.layer_norm_rms_epsilon",            known.EPSILON),
)  # fmt: skip


def gguf_fields(model: Model) -> Fields:
    architecture = architecture_of(model)
    return (*FIELDS, *([rope_field(architecture)] if architecture.rope else []), *architecture.fields)


def stored_values(architecture: str, entries: Entries) -> dict[str, Value]:
    """The inverse of `own_entries`. llama.cpp keeps a few of a model's sizes among the tokenizer's settings."""
    names = {key: key if key.startswith("tokenizer.") else f"{architecture}.{key}" for key in entries}
    present = {names[key]: value for key, value in entries.items() if value is not None}
    return {key: _array(value) if isinstance(value, list) else value for key, value in present.items()}


def _array(values: list[Any]) -> Array:
    if all(isinstance(value, bool) for value in values):
        return Array.of_flags(values)
    return Array.of_floats(values) if isinstance(values[0], float) else Array.of_integers(values)


def own_entries(metadata: Mapping[str, Value]) -> dict[str, Any]:
    """Those of the file's architecture, without its name in front."""
    prefix = f"{metadata.get(ARCHITECTURE)}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return {key: _numbers(key, value) if isinstance(value, Array) else shortest(value) for key, value in own.items()}


def _numbers(key: str, array: Array) -> list[Any]:
    if array.length > MAX_LAYERS:
        raise FastconvError(f"{key} has {array.length:,} values, more than the limit of {MAX_LAYERS:,}.")
    return list(map(shortest, array.numbers()))


def prediction_tensors(stored: Entries, names: Iterable[str]) -> list[str]:
    if not stored.get(_PREDICTING):
        return []
    first = _read_layers(stored, Settings({}))[known.LAYERS]
    starts = tuple(f"blk.{layer}." for layer in range(first, stored["block_count"]))
    return [name for name in names if name.startswith(starts)]


def family_for(metadata: Mapping[str, Value]) -> Family:
    """The first that llama.cpp knows by the file's name, and that has experts if the file does."""
    name, has_experts = metadata.get(ARCHITECTURE), bool(own_entries(metadata).get("expert_count"))
    for family, own_name in _architectures():
        if own_name == name:
            changes = architecture_of(family.sample_model).samples.get(has_experts, {})
            family = replace(family, sample=(family.sample or {}) | changes)
            if ("expert_count" in names_in(gguf_fields(family.sample_model))) == has_experts:
                return family
    names = ", ".join(dict.fromkeys(own_name for _, own_name in _architectures()))
    raise FastconvError(f"{ARCHITECTURE} is {name!r}, and fastconv reads only {names}.")


def wrapper_for(metadata: Mapping[str, Value], clip: Entries) -> Family | None:
    """The family that has both this language model and the tower that `clip` describes."""
    if not clip:
        return None
    wanted = metadata.get(ARCHITECTURE), clip.get("projector_type")
    for family in each_family():
        if "text_config" in (family.sample or {}):
            architecture = architecture_of(family.sample_model)
            if architecture.projector and (architecture.name, architecture.projector["projector_type"]) == wanted:
                return family
    return None


def _architectures() -> Iterator[tuple[Family, str]]:
    for family in each_family():
        architecture = InGguf.among(family.dialects)
        yield from ((family, name) for name in (architecture.name, *architecture.also_reads) if name)


def settings_from(family: Family, stored: Entries, tensors: Mapping[str, Entry]) -> Settings:
    """With what only the tensors tell."""
    if EMBEDDING not in tensors:
        raise FastconvError(f"{EMBEDDING} is missing. Check that this file holds a whole language model.")
    shapes = {name: entry.shape for name, entry in tensors.items()}
    return read(gguf_fields(family.sample_model), {**shapes, **stored}) | {
        known.VOCABULARY: tensors[EMBEDDING].shape[0],
        known.TIED: OUTPUT not in tensors,
        known.OUT_BIAS: "blk.0.attn_output.bias" in tensors,
        known.MLP_BIAS: "blk.0.ffn_up.bias" in tensors,
    }


def labels_from(metadata: Mapping[str, Value], embedding: Entry) -> Config:
    """The token ids and the dtype, for a config."""
    tokens = {name: metadata.get(f"tokenizer.ggml.{key}") for name, key in _TOKENS.items()}
    config: Config = {name: token if type(token) is int else None for name, token in tokens.items()}
    if dtype := embedding.type.dtype:
        config["dtype"] = dtype.torch
    return config


def language_config(model: Model) -> Config:
    """That of the language model alone, if there is also a tower."""
    architecture = architecture_of(model)
    if not architecture.tower:
        return model.config
    outer = {name: value for name, value in model.config.items() if value is not None}
    shared = {name: value for name, value in outer.items() if name.endswith(_SHARED_ENDINGS)}
    text = {name: value for name, value in model.statement.config.items() if name not in _OF_A_WRAPPER}
    if architecture.sections and not family_named(model.statement.config.get("model_type")):
        text = _without_sections(text)
    return describe(text | shared | {"model_type": architecture.text_family}, "text_config").config


def _without_sections(config: Config) -> Config:
    """Text has the same position on every axis, so they change nothing."""
    rope = {name: value for name, value in config["rope_parameters"].items() if "mrope" not in f"{name} {value}"}
    return config | {"rope_scaling": None, "rope_parameters": rope}
