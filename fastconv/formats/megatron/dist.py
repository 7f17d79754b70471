"""Megatron-Core's `torch_dist` checkpoints: global tensors, stacked over layers and experts and stored in chunks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastconv.errors import FastconvError
from fastconv.families import describe
from fastconv.families.dialects import megatron as names
from fastconv.formats.base import Checkpoint, Options, Source, Target
from fastconv.formats.folders import CONFIG, inside, torch_file
from fastconv.formats.megatron.args import common_entries
from fastconv.formats.megatron.attention_kinds import by_layer, names_kinds
from fastconv.formats.megatron.bridge import RUN_CONFIG, read_saved
from fastconv.formats.megatron.dist_chunks import chunk_files, extra_state_names
from fastconv.formats.megatron.format import (
    MODEL_CLASS,
    NORM_NAMES,
    VOCAB_OPTIONS,
    MegatronCore,
    checkpoint_of,
    key_prefix,
    stored_vocab,
)
from fastconv.formats.megatron.fsdp_dtensor import as_torch_dist, saved_common
from fastconv.formats.megatron.other_names import joined_twins
from fastconv.formats.megatron.rank_files import (
    ITERATION,
    OPTIMIZER_STATE,
    TRACKER,
    iteration_folder,
    iteration_folders,
    iteration_name,
    note_training_state,
    saved_args,
    tracker_file,
)
from fastconv.formats.megatron.rows import LAYERS, Spelling, dialect_of, layer_rows, local_dist_name, model_class
from fastconv.formats.megatron.run_config import run_config_files
from fastconv.formats.training.steps import BESIDE_WEIGHTS, PathToWeights, find_way, first_with
from fastconv.io.distcp import INDEX, Index, Item, check_volume, index_bytes, read_chunks, read_index, read_item
from fastconv.io.json_files import json_bytes, read_json
from fastconv.io.location import Location
from fastconv.io.pickle_reader import mapping_of
from fastconv.io.view import File
from fastconv.io.weights import read_torch, without_wrappers
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Model
from fastconv.planning.placement import RankMap
from fastconv.planning.plan import Document, OutputFile

_BACKENDS_FILE, _COMMON, _COMMON_ITEM = "metadata.json", "common.pt", "common_state/shard_0_1"
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_VERL_WEIGHTS = "dist_ckpt"
_OPTIMIZER = ("optimizer.", "chained_")


class MegatronDist(MegatronCore):
    name = "megatron-dist"
    summary = "Megatron-Core's torch_dist format: .distcp files, which load at any layout"
    own_files = (TRACKER, _BACKENDS_FILE, _COMMON, "*.distcp", RUN_CONFIG, BESIDE_WEIGHTS)
    options = (ITERATION, *VOCAB_OPTIONS, NORM_NAMES, MODEL_CLASS)

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        try:
            places = [iteration_folder(folder)]
        except FastconvError:  # Opening reports this, unless the user names another iteration.
            places = []
        if places in ([], [folder]):
            places += iteration_folders(folder)
        return file is None and (any(map(_is_distributed, places)) or _verl_way(folder) is not None)

    def open(self, source: Source) -> Checkpoint:
        folder, beside = _locate(source)
        is_plain = _is_plain_dcp(folder)
        path = folder / INDEX
        index = read_index(path)
        weights = {k: t for k, t in index.tensors.items() if not k.startswith(_OPTIMIZER) and "_extra_state" not in k}
        files = _data_files(path, index)
        origin, common = (path, saved_common(index, files)) if is_plain else _read_common(folder, index, files)
        saved = read_saved(folder, saved_args(common) or {}, origin)
        note_training_state({**common, **{name.split("/")[0]: True for name in index.objects}}, source.notes)
        if any(name.startswith(_OPTIMIZER) for name in index.tensors):
            source.notes.dropped["optimizer"] = OPTIMIZER_STATE
        for key, tensor in weights.items():
            check_volume(path, key, tensor)
        chunks = read_chunks(weights, files)
        tensors = {key: Stored(str(path), tensor.shape, chunks[key]) for key, tensor in weights.items()}
        if is_plain:
            tensors = as_torch_dist(tensors, saved.args, path)
        shard = Shard(Rank(), str(path), joined_twins(without_wrappers(tensors, path)))
        if source.config is None and beside is not None:
            source = replace(source, config=read_json(beside / CONFIG))
        checkpoint = checkpoint_of(source, folder, saved, [shard], None)
        if names_kinds(shard.tensors):
            shard = shard._replace(tensors=by_layer(shard.tensors, describe(checkpoint.config, saved.origin)))
        return replace(checkpoint, shards=[shard], side_folder=beside)

    def spelling(self, model: Model, layout: Layout, options: Options, padded: int) -> Spelling:
        dialect = dialect_of(model)
        is_uniform = all(len(layers) == model.size("layer") for layers in layer_rows(model).values())
        is_numbered = dialect.numbers_layers or dialect.attention_names or model_class(model, options) == names.HYBRID
        is_stacked = is_uniform and not is_numbered
        return Spelling(padded, _layer_spec(model, options), "stacked" if is_stacked else "numbered")

    def stored_spelling(self, model: Model, checkpoint: Checkpoint) -> Spelling:
        shard = checkpoint.shards[0]
        first = f"{key_prefix(shard.tensors)}{LAYERS}0."
        numbered = any(key.startswith(first) for key in shard.tensors)
        return Spelling(stored_vocab(shard, 1), layers="numbered" if numbered else "stacked")

    def files(self, target: Target) -> list[OutputFile]:
        model, dialect, iteration = target.model, dialect_of(target.model), target.options["iteration"]
        folder, spec = iteration_name(iteration), _layer_spec(model, target.options)
        is_told = target.options["norm_names"] is not None
        if spec == "local" and not is_told:
            target.notes.warnings.append(
                "the norm before the experts is named for Megatron's local layer spec. "
                "For Transformer Engine, pass --opt norm_names=te."
            )
        table = self.table(model, target.layout, target.options)
        whole = RankMap(model, table, model.unsharded, Rank())
        # Both specs can load it if they differ in no more than the name of the norm before experts.
        has_local = dialect.has_local_spec and model_class(model, target.options) == names.GPT
        has_both = has_local and not dialect.prefers_te and not is_told
        files, tensors = chunk_files(folder, target, whole, local_dist_name if has_both else str)
        # Loading insists on every extra state, and ignores those that it has no use for. All share one empty item.
        empty = torch_file(f"{folder}/__0_1.distcp", [], lambda _: [None])
        objects = dict.fromkeys(extra_state_names(whole), Item("__0_1.distcp", 0, empty.size))
        common = common_entries(target, spec)
        return [
            *files,
            empty,
            torch_file(f"{folder}/{_COMMON}", [], lambda _: common),
            Document(f"{folder}/{INDEX}", index_bytes(tensors, objects)),
            Document(f"{folder}/{_BACKENDS_FILE}", json_bytes(_BACKENDS)),
            *run_config_files(folder, target, spec),
            tracker_file(iteration),
        ]


def _layer_spec(model: Model, options: Options) -> str:
    is_local = dialect_of(model).prefers_local and model_class(model, options) == names.GPT
    return str(options["norm_names"] or ("local" if is_local else "te"))


def _verl_way(folder: Location) -> PathToWeights | None:
    return find_way(folder, lambda place: place.name == _VERL_WEIGHTS, own=("model", _VERL_WEIGHTS))


def _locate(source: Source) -> tuple[Location, Location | None]:
    """The folder with the index, and the one in which verl keeps the config and the tokenizer."""
    way = _verl_way(source.folder)
    if way is None or iteration_folders(source.folder):
        return iteration_folder(source.folder, source.options["iteration"]), None
    if source.options["iteration"] is not None:
        raise FastconvError(f"{source.folder}: verl has no iterations. Pass the folder of the step that you want.")
    folder = way.followed(source.notes)
    return folder, first_with(CONFIG, (place / BESIDE_WEIGHTS for place in (folder.parent, folder.parent.parent)))


def _is_plain_dcp(folder: Location) -> bool:
    """Whether it is `fsdp_dtensor` or `torch_dcp`, rather than `torch_dist`. Refuses any other kind."""
    if any(folder.glob("mp_rank_*")) and not (folder / INDEX).exists():
        raise FastconvError(f"{folder}: this checkpoint has a folder for each rank. Pass --from megatron.")
    if (folder / INDEX).exists() and not any((folder / name).exists() for name in (_BACKENDS_FILE, _COMMON)):
        return True
    if (backend := read_json(folder / _BACKENDS_FILE).get("sharded_backend")) != "torch_dist":
        raise FastconvError(
            f"{folder / _BACKENDS_FILE}: the backend is {backend!r}. Save it with --ckpt-format torch_dist."
        )
    return False


def _is_distributed(folder: Location) -> bool:
    """True also for a damaged checkpoint or another backend, which opening explains."""
    return any(folder.glob("*.distcp")) or all((folder / name).exists() for name in (_BACKENDS_FILE, _COMMON))


def _data_files(path: Location, index: Index) -> dict[str, File]:
    items = [*index.objects.values(), *(chunk.item for tensor in index.tensors.values() for chunk in tensor.chunks)]
    files = {name: File.at(inside(path.parent, name, path)) for name in dict.fromkeys(item.file for item in items)}
    for other in sorted(path.parent.glob("__*.distcp")):
        if other.name not in files and other.stat().st_size:
            raise FastconvError(f"{other}: {INDEX} does not list it, so this shard is left over. Remove it.")
    return files


def _read_common(folder: Location, index: Index, files: Mapping[str, File]) -> tuple[Location, Mapping[Any, Any]]:
    """The entries that are not sharded, and their file. From version 0.19 they are an item like any other."""
    if item := index.objects.get(_COMMON_ITEM):
        root = read_item(files[item.file], item).root
        return files[item.file].path, mapping_of(root[0] if isinstance(root, list) and root else root) or {}
    path = folder / _COMMON
    return path, (mapping_of(read_torch(path).root) if path.exists() else None) or {}
