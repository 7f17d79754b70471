"""The settings of a GGUF file, and the family and config that they stand for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from fastconv.errors import FastconvError
from fastconv.families import each_family
from fastconv.families.base import Family
from fastconv.formats.gguf.architecture import EMBEDDING, NAME, OUTPUT, Architecture
from fastconv.formats.gguf.rope import rope_field, shortest
from fastconv.io.gguf import Entry, Value
from fastconv.planning.model import Config, Model
from fastconv.settings import known
from fastconv.settings.checks import Entries
from fastconv.settings.fields import Field, Fields, field, names_in, read
from fastconv.settings.values import Settings, Values

ARCHITECTURE, CONTEXT = "general.architecture", "context_length"
_TOKENS = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "pad_token_id": "padding_token_id"}


def _derived_sizes(entries: Entries, settings: Settings) -> Values:
    heads = settings[known.HEADS]
    return {known.KV_HEADS: heads, known.HEAD_SIZE: settings[known.WIDTH] // heads}


# Those that every architecture has, without its name in front.
FIELDS = (
    field("block_count",                                 known.LAYERS),
    field(CONTEXT,                                       known.CONTEXT),
    field("embedding_length",                            known.WIDTH),
    field("feed_forward_length",                         known.MLP_WIDTH),
    field("attention.head_count",                        known.HEADS),
    Field(read=_derived_sizes),
    field("attention.head_count_kv",                     known.KV_HEADS),
    field("attention.key_length attention.value_length", known.HEAD_SIZE),
    field("vocab_size",                                  known.VOCABULARY),
    field("attention.layer_norm_rms_epsilon",            known.EPSILON),
)  # fmt: skip


def gguf_fields(model: Model) -> Fields:
    dialect = model.dialects[NAME]
    return (*FIELDS, rope_field(dialect.traits(Architecture)), *dialect.fields)


def own_entries(metadata: Mapping[str, Value]) -> dict[str, Any]:
    """Those of the file's architecture, without its name in front."""
    prefix = f"{metadata.get(ARCHITECTURE)}."
    return {key.removeprefix(prefix): shortest(value) for key, value in metadata.items() if key.startswith(prefix)}


def family_for(metadata: Mapping[str, Value]) -> Family:
    """The first that llama.cpp knows by the file's name, and that has experts if the file does."""
    name, has_experts = metadata.get(ARCHITECTURE), bool(own_entries(metadata).get("expert_count"))
    for family, own_name in _architectures():
        if own_name == name and ("expert_count" in names_in(gguf_fields(family.sample_model))) == has_experts:
            return family
    names = ", ".join(dict.fromkeys(own_name for _, own_name in _architectures()))
    raise FastconvError(f"{ARCHITECTURE} is {name!r}, and fastconv reads only {names}.")


def _architectures() -> Iterator[tuple[Family, str]]:
    for family in each_family():
        if NAME in family.dialects:
            yield family, family.dialects[NAME].traits(Architecture).name


def settings_from(family: Family, stored: Entries, tensors: Mapping[str, Entry]) -> Settings:
    """With what only the tensors tell."""
    if EMBEDDING not in tensors:
        raise FastconvError(f"{EMBEDDING} is missing. Check that this file holds a whole language model.")
    return read(gguf_fields(family.sample_model), stored) | {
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
