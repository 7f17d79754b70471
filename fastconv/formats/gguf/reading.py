"""Opens a GGUF file, with the tower's file beside it, as a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping

from fastconv.errors import FastconvError
from fastconv.families import describe
from fastconv.formats.base import Checkpoint, Source
from fastconv.formats.gguf import rope
from fastconv.formats.gguf.architecture import EMBEDDING, architecture_of
from fastconv.formats.gguf.config import (
    ARCHITECTURE,
    family_for,
    gguf_fields,
    labels_from,
    language_config,
    own_entries,
    prediction_tensors,
    settings_from,
    wrapper_for,
)
from fastconv.formats.gguf.files import gguf_files, is_projector, model_files, read_model, read_vector, whole_name
from fastconv.formats.gguf.importance import IMATRIX_FILE
from fastconv.formats.gguf.pooling import POOLING
from fastconv.io.gguf import Entry, GgufFile, Value
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Config, Model
from fastconv.quant.ggml import dequantized, packing_of
from fastconv.settings.checks import Entries, check_head_count
from fastconv.settings.fields import names_in
from fastconv.settings.unknown import switched_on
from fastconv.settings.values import Settings


def open_gguf(source: Source) -> Checkpoint:
    paths = model_files(source.folder, source.file)
    metadata, views = read_model(paths)
    origin, tower = str(paths[0]), tower_beside(source)
    vectors = {entry.name: read_vector(entry, view) for entry, view in views.items() if entry.name in rope.VECTORS}
    source.notes.dropped |= dict.fromkeys(vectors, "follows from the rope settings")
    try:
        stored = own_entries(metadata) | vectors
        _drop_prediction(source, prediction_tensors(stored, (entry.name for entry in views)))
        views = {entry: view for entry, view in views.items() if entry.name not in source.notes.dropped}
        if source.config is None:
            config, stated = _rebuilt(source, origin, metadata, stored, {entry.name: entry for entry in views}, tower)
        else:
            config, stated = _given(source.config, metadata, tower), None
    except FastconvError as error:
        raise FastconvError(f"{origin}: {str(error).removeprefix('the config: ')}") from None
    if tower and "vision_config" in config:
        views |= tower.tensors
    elif tower:
        source.notes.warnings.append(f"{origin}: fastconv does not read the tower in the mmproj file beside it.")
    packing = packing_of(views, config, source.dtype, weighted=IMATRIX_FILE in metadata)
    tensors = {entry.name: Stored.whole(origin, dequantized(entry, view, packing)) for entry, view in views.items()}
    shards = [Shard(Rank(), origin, tensors)]
    return Checkpoint(Layout(), shards, config, origin, settings=stored, rebuilt_from=stated, packing=packing)


def tower_beside(source: Source) -> GgufFile | None:
    """The only mmproj file of a folder, or the one that is named after the file that the user named."""
    found = [path for path in gguf_files(source.folder) if is_projector(path)]
    if source.file:
        found = [path for path in found if path.name == f"mmproj-{whole_name(source.file)}"]
    return read_model(found) if len(found) == 1 else None


def _drop_prediction(source: Source, names: list[str]) -> None:
    source.notes.dropped |= dict.fromkeys(names, "multi-token prediction")
    if names:
        source.notes.remarks.append(
            "the layer for multi-token prediction is not read. The model computes the same without it."
        )


def _rebuilt(
    source: Source,
    origin: str,
    metadata: Mapping[str, Value],
    stored: Entries,
    entries: Mapping[str, Entry],
    tower: GgufFile | None,
) -> tuple[Config, Settings]:
    """A config made of the files' settings, and those settings."""
    clip = own_entries(tower.settings) if tower else {}
    wrapper = wrapper_for(metadata, clip)
    family = wrapper or family_for(metadata)
    stated = settings_from(family, stored, entries)
    config = family.config_for(stated) | labels_from(metadata, entries[EMBEDDING])
    source.warn_of_unknown(origin, switched_on(stored, names_in(gguf_fields(family.sample_model)), [POOLING]))
    if wrapper is None:
        return config, stated
    outer = {name: config[name] for name in ("model_type", "tie_word_embeddings", "dtype") if name in config}
    text = config | {"model_type": f"{wrapper.name}_text"}
    return outer | {"text_config": text} | architecture_of(wrapper.sample_model).tower_config(clip), stated


def _given(config: Config, metadata: Mapping[str, Value], tower: GgufFile | None) -> Config:
    model = describe(config, "the config")
    _check_belongs(model, metadata)
    return config if tower and architecture_of(model).projector else language_config(model)


def _check_belongs(model: Model, metadata: Mapping[str, Value]) -> None:
    """Shapes reveal neither the order of rotary channels nor the number of heads."""
    architecture, name = architecture_of(model), metadata.get(ARCHITECTURE)
    if name not in (architecture.name, *architecture.also_reads):
        raise FastconvError(f"{ARCHITECTURE} is {name!r}, but the config is a {model.family} model's.")
    heads = own_entries(metadata).get("attention.head_count")
    check_head_count(dict(model.statement.config), heads, "attention.head_count")
