"""Opens a GGUF file, with the tower's file beside it, as a checkpoint."""

from __future__ import annotations

import struct
from collections.abc import Mapping

from fastconv.errors import FastconvError, listed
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
from fastconv.formats.gguf.importance import IMATRIX_FILE
from fastconv.formats.gguf.parts import model_files, tower_file
from fastconv.formats.gguf.pooling import POOLING
from fastconv.io.gguf import F32, Entry, GgufFile, Value, read_gguf
from fastconv.io.location import Location
from fastconv.io.view import File, View
from fastconv.limits import MAX_HIDDEN_SIZE
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Config
from fastconv.quant.ggml import dequantized, packing_of
from fastconv.settings.checks import Entries, check_head_count
from fastconv.settings.fields import names_in
from fastconv.settings.unknown import switched_on
from fastconv.settings.values import Settings


def open_gguf(source: Source) -> Checkpoint:
    paths, tower_path = model_files(source.folder, source.file), tower_file(source.folder, source.file)
    metadata, views = _read_parts(paths)
    origin, tower = str(paths[0]), _read_parts([tower_path]) if tower_path else None
    vectors = {entry.name: _read_vector(entry, view) for entry, view in views.items() if entry.name in rope.VECTORS}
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


def _read_parts(paths: list[Location]) -> GgufFile:
    parts = [read_gguf(File.at(path)) for path in paths]
    tensors: dict[Entry, View] = {}
    names: set[str] = set()
    for number, (path, part) in enumerate(zip(paths, parts, strict=True)):
        stated = part.settings.get("split.no", 0), part.settings.get("split.count") or 1
        if stated != (number, len(paths)):
            raise FastconvError(
                f"{path}: its name makes it part {number + 1} of {len(paths)}, and its header does not. "
                "Give the parts the names that llama-gguf-split gave them."
            )
        if repeated := sorted(names & {entry.name for entry in part.tensors}):
            raise FastconvError(f"{path}: an earlier part holds {listed(repeated)} too. They do not belong together.")
        names.update(entry.name for entry in part.tensors)
        tensors |= part.tensors
    return GgufFile(parts[0].settings, tensors)


def _read_vector(entry: Entry, view: View) -> tuple[float, ...]:
    """One of the few short ones that stand for settings."""
    assert isinstance(view.storage, File)
    path = view.storage.path
    if entry.type != F32 or len(entry.shape) != 1 or entry.shape[0] > MAX_HIDDEN_SIZE:
        raise FastconvError(f"{path}: {entry.name} is not a short vector of f32. The file is damaged.")
    with path.open("rb") as stream:
        stream.seek(view.offset)
        return tuple(value for (value,) in struct.iter_unpack("<f", stream.read(entry.size)))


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
    """Shapes reveal neither the order of rotary channels nor the number of heads, so the settings must agree."""
    model = describe(config, "the config")
    architecture, name = architecture_of(model), metadata.get(ARCHITECTURE)
    if name not in (architecture.name, *architecture.also_reads):
        raise FastconvError(f"{ARCHITECTURE} is {name!r}, but the config is a {model.family} model's.")
    heads = own_entries(metadata).get("attention.head_count")
    check_head_count(dict(model.statement.config), heads, "attention.head_count")
    return config if tower and architecture.projector else language_config(model)
