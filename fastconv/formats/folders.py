"""Files that several formats share: indexed safetensors, torch state dicts, the config and side files."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from math import prod
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from fastconv._native import acyclic
from fastconv.errors import FastconvError
from fastconv.formats.base import Source
from fastconv.io.json_files import json_bytes, read_json
from fastconv.io.location import Location, for_each
from fastconv.io.pickle_reader import Instance
from fastconv.io.safetensors import frame_safetensors
from fastconv.io.torch_files import frame_torch
from fastconv.io.weights import read_weights, without_wrappers
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Rank
from fastconv.planning.model import Config
from fastconv.planning.plan import Document, Output, OutputFile, TensorFile

CONFIG = "config.json"
_FROM_TORCH = {"format": "pt"}
_SIDE_SUFFIX = re.compile(r"(?<=\.weight)[._].*")


def folder_config(source: Source) -> Config:
    if source.config is not None:
        return source.config
    if not (source.folder / CONFIG).exists():
        raise FastconvError(f"{source.folder}: there is no {CONFIG}. Pass the model's with --config.")
    return read_json(source.folder / CONFIG)


def optional_config(source: Source) -> Config:
    """Empty if there is none: some families are known by their tensors alone."""
    return folder_config(source) if source.config is not None or (source.folder / CONFIG).exists() else {}


def config_file(config: Config) -> Document:
    return Document(CONFIG, json_bytes(dict(sorted(config.items()))))


def read_stored(path: Location) -> dict[str, Stored]:
    origin = str(path)
    return {key: acyclic(Stored, origin, view.shape, view) for key, view in read_weights(path).items()}


def renamed(tensors: Mapping[str, Stored], names: Mapping[str, str]) -> dict[str, Stored]:
    """With new `names` for some keys. Tensors that then share a name become one, whose copies must agree."""
    if not names:
        return dict(tensors)
    found: dict[str, Stored] = {}
    for key, stored in tensors.items():
        name = names.get(key, key)
        twin = found.setdefault(name, stored)  # A file may hold one tensor under two names.
        if twin.shape != stored.shape:
            raise FastconvError(f"{stored.origin}: {key} and another key both stand for {name}. Keep one.")
        if twin != stored:  # Saving it again has made two copies, which binding then compares.
            found[name] = twin._replace(content=[*twin.chunks, *stored.chunks])
    return found


def inside(folder: Location, name: object, named_by: object) -> Location:
    """Judged by its text: in a hub cache, every honest file is a link that leaves the folder."""
    if not isinstance(name, str) or not name or not name.isprintable():
        raise FastconvError(f"{named_by}: {name!r} is not a file name.")
    if any(path.anchor or ".." in path.parts for path in (PurePosixPath(name), PureWindowsPath(name))):
        raise FastconvError(f"{named_by}: {name} lies outside the checkpoint's folder, so it is not read.")
    return folder / name


def read_indexed(path: Location, index: Mapping[str, Any]) -> dict[str, Stored]:
    """Each tensor comes from the file that the index names; a stale copy elsewhere is ignored."""
    places = index.get("weight_map")
    if not isinstance(places, dict) or set(map(type, places.values())) != {str}:
        raise FastconvError(f"{path}: it needs a weight_map from tensor names to file names.")
    names = list(dict.fromkeys(places.values()))
    paths = [inside(path.parent, name, path) for name in names]
    files = dict(zip(names, for_each(read_stored, paths), strict=True))
    try:
        listed = {key: files[name][key] for key, name in places.items()}
    except KeyError as error:
        (key,) = error.args
        raise FastconvError(
            f"{path.parent / places[key]}: {key} is missing, although {path.name} places it here."
        ) from None
    if len(listed) == sum(map(len, files.values())):
        return listed
    # What the index forgot is still there, and must be used or refused like any other tensor.
    unlisted: dict[str, Stored] = {}
    for key, stored in (item for tensors in files.values() for item in tensors.items() if item[0] not in places):
        if (first := unlisted.setdefault(key, stored)) is not stored:
            raise FastconvError(f"{path}: it does not say whether {key} is in {first.origin} or {stored.origin}.")
    return listed | unlisted


def read_shard(path: Location, tp: int = 0) -> Shard:
    """The tensors in one file, or in those that an index names, under the keys of the bare model."""
    tensors = read_indexed(path, read_json(path)) if path.suffix == ".json" else read_stored(path)
    return Shard(Rank(tp), str(path), without_wrappers(tensors, path))


def in_shards(outputs: Sequence[Output], limit: int) -> list[list[Output]]:
    """Groups of at most `limit` bytes, unless one tensor alone is larger. A weight keeps its scales with it."""
    groups: list[list[Output]] = [[]]
    size = 0
    for _, together in groupby(outputs, key=lambda output: _SIDE_SUFFIX.sub("", output.key)):
        unit = list(together)
        if groups[-1] and size + sum(output.size for output in unit) > limit:
            groups.append([])
            size = 0
        groups[-1] += unit
        size += sum(output.size for output in unit)
    return groups


def safetensors_file(name: str, outputs: Sequence[Output], metadata: Mapping[str, str] | None) -> TensorFile:
    return TensorFile(
        name, frame_safetensors([(output.key, output.dtype, output.shape) for output in outputs], metadata), outputs
    )


def with_variant(name: str, variant: str | None) -> str:
    """As transformers and diffusers name it: before the last suffix."""
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.{variant}.{suffix}" if variant else name


def safetensors_files(
    stem: str, outputs: Sequence[Output], limit: int | None, variant: str | None = None
) -> list[OutputFile]:
    """One file, or shards of at most `limit` bytes and their index."""
    groups = in_shards(outputs, limit) if limit else [outputs]
    index_name = with_variant(f"{stem}.safetensors.index.json", variant)
    stem = f"{stem}.{variant}" if variant else stem
    if len(groups) == 1:
        return [safetensors_file(f"{stem}.safetensors", outputs, _FROM_TORCH)]
    shards = [
        safetensors_file(f"{stem}-{number:05d}-of-{len(groups):05d}.safetensors", group, _FROM_TORCH)
        for number, group in enumerate(groups, start=1)
    ]
    totals = {"total_parameters": sum(prod(o.shape) for o in outputs), "total_size": sum(o.size for o in outputs)}
    places = {output.key: shard.name for shard in shards for output in shard.outputs}
    index = {"metadata": totals, "weight_map": dict(sorted(places.items()))}
    return [*shards, Document(index_name, json_bytes(index))]


def torch_file(
    name: str, state_dicts: Sequence[Sequence[Output]], root: Callable[[list[dict[str, Instance]]], object]
) -> TensorFile:
    """`root` builds the saved object from the state dicts. Tensors with the same contents share a storage."""
    distinct = {output.contents: output for outputs in state_dicts for output in outputs}

    def build(stand_ins: list[Instance]) -> object:
        tensors = dict(zip(distinct, stand_ins, strict=True))
        return root([{output.key: tensors[output.contents] for output in outputs} for outputs in state_dicts])

    stored = list(distinct.values())
    return TensorFile(name, frame_torch([(output.dtype, output.shape) for output in stored], build), stored)
