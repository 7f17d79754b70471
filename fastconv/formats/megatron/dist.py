"""Megatron-Core's `torch_dist` checkpoints: global tensors, stacked over layers and experts and stored in chunks."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate, product
from math import prod
from typing import Any

from fastconv.errors import FastconvError, listed
from fastconv.families.blocks import megatron as names
from fastconv.formats.base import Checkpoint, Options, Source, Target
from fastconv.formats.folders import inside, torch_file
from fastconv.formats.megatron.args import common_entries
from fastconv.formats.megatron.bridge import RUN_CONFIG
from fastconv.formats.megatron.config import check_vocabulary, read_saved, source_config
from fastconv.formats.megatron.format import NORM_NAMES, VOCAB_OPTIONS, MegatronCore, stored_vocab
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
from fastconv.formats.megatron.rows import (
    LAYERS,
    Spelling,
    layer_rows,
    variant,
)
from fastconv.io.distcp import (
    INDEX,
    Chunk,
    Chunked,
    Index,
    Item,
    check_volume,
    frame_items,
    index_bytes,
    read_chunks,
    read_index,
    read_item,
)
from fastconv.io.dtypes import CASTABLE, FP32, DType
from fastconv.io.json_files import json_bytes, read_json
from fastconv.io.location import Location
from fastconv.io.pickle_reader import mapping_of
from fastconv.io.view import File, Shape
from fastconv.io.weights import read_torch, without_wrappers
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Model
from fastconv.planning.placement import RankMap
from fastconv.planning.plan import Copy, Document, Output, OutputFile, TensorFile
from fastconv.planning.table import Row

_BACKENDS_FILE, _COMMON, _COMMON_ITEM = "metadata.json", "common.pt", "common_state/shard_0_1"
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
# The weights of the modules that have an extra state: all linear layers, and Transformer Engine's norms.
_STATEFUL = re.compile(r"(.*(?:\.linear_\w+|_proj|norm))\.weight(?:\.\w+)?")
_OPTIMIZER = ("optimizer.", "chained_")


class MegatronDist(MegatronCore):
    name = "megatron-dist"
    summary = "Megatron-Core's torch_dist format: .distcp files, which load at any layout"
    own_files = (TRACKER, _BACKENDS_FILE, _COMMON, "*.distcp", RUN_CONFIG)
    options = (
        ITERATION,
        *VOCAB_OPTIONS,
        NORM_NAMES._replace(default=None, help="te or local; matters only with experts or latent attention"),
    )

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        try:
            places = [iteration_folder(folder)]
        except FastconvError:  # Opening reports this, unless the user names another iteration.
            places = []
        if places in ([], [folder]):
            places += iteration_folders(folder)
        return file is None and any(map(_is_distributed, places))

    def open(self, source: Source) -> Checkpoint:
        folder = iteration_folder(source.folder, source.options["iteration"])
        if any(folder.glob("mp_rank_*")) and not (folder / INDEX).exists():
            raise FastconvError(f"{folder}: this checkpoint has a folder for each rank. Pass --from megatron.")
        if (backend := read_json(folder / _BACKENDS_FILE).get("sharded_backend")) != "torch_dist":
            raise FastconvError(
                f"{folder / _BACKENDS_FILE}: the backend is {backend!r}. Save it with --ckpt-format torch_dist."
            )
        path = folder / INDEX
        index = read_index(path)
        weights = {k: t for k, t in index.tensors.items() if not k.startswith(_OPTIMIZER) and "_extra_state" not in k}
        files = _data_files(path, index)
        origin, common = _read_common(folder, index, files)
        saved = read_saved(folder, saved_args(common), origin)
        config, rebuilt_from = source_config(source, saved)
        note_training_state({**common, **{name.split("/")[0]: True for name in index.objects}}, source.notes)
        if any(name.startswith(_OPTIMIZER) for name in index.tensors):
            source.notes.dropped["optimizer"] = OPTIMIZER_STATE
        weights = without_wrappers(weights, path)
        for key, tensor in weights.items():
            check_volume(path, key, tensor)
        chunks = read_chunks(weights, files)
        tensors = {key: Stored(str(path), tensor.shape, chunks[key]) for key, tensor in weights.items()}
        shard = Shard(Rank(), str(path), tensors)
        check_vocabulary(saved.args, config, stored_vocab(shard, 1), None, source.notes)
        return Checkpoint(
            Layout(),
            [shard],
            config,
            saved.origin,
            settings=saved.args,
            settings_origin=saved.origin,
            rebuilt_from=rebuilt_from,
        )

    def spelling(self, model: Model, layout: Layout, options: Options, padded: int) -> Spelling:
        traits, is_local = _traits(model), _layer_spec(model, options) == "local"
        is_uniform = all(len(layers) == model.size("layer") for layers in layer_rows(model).values())
        return Spelling(
            padded,
            [names.DIST] if is_local else [names.DIST, names.TE],
            "stacked" if is_uniform and not traits.numbers_layers else "numbered",
            renames_norms=is_local and not traits.prefers_te,
        )

    def stored_spelling(self, model: Model, checkpoint: Checkpoint) -> Spelling:
        shard = checkpoint.shards[0]
        numbered = any(key.startswith(f"{LAYERS}0.") for key in shard.tensors)
        return Spelling(stored_vocab(shard, 1), [names.DIST], "numbered" if numbered else "stacked")

    def files(self, target: Target) -> list[OutputFile]:
        model, iteration = target.model, target.options["iteration"]
        folder, spec = iteration_name(iteration), _layer_spec(model, target.options)
        if spec == "local" and target.options["norm_names"] is None:
            target.notes.warnings.append(
                "the norm before the experts is named for Megatron's local layer spec. "
                "For Transformer Engine, pass --opt norm_names=te."
            )
        table = self.table(model, target.layout, target.options)
        whole = RankMap(model, table, model.unsharded, Rank())
        files, tensors = _chunk_files(folder, target, whole)
        # Loading insists on every extra state, and ignores those that it has no use for. All share one empty item.
        empty = torch_file(f"{folder}/__0_1.distcp", [], lambda _: [None])
        objects = dict.fromkeys(_extra_state_names(whole), Item("__0_1.distcp", 0, empty.size))
        common = common_entries(target, spec)
        return [
            *files,
            empty,
            torch_file(f"{folder}/{_COMMON}", [], lambda _: common),
            Document(f"{folder}/{INDEX}", index_bytes(tensors, objects)),
            Document(f"{folder}/{_BACKENDS_FILE}", json_bytes(_BACKENDS)),
            tracker_file(iteration),
        ]


def _traits(model: Model) -> names.DistTraits:
    return variant(model, names.DIST).traits(names.DistTraits)


def _layer_spec(model: Model, options: Options) -> str:
    """Unless one is named, experts after plain attention are written for the local spec."""
    usual = "local" if "expert" in model.counts and not _traits(model).prefers_te else "te"
    return str(options["norm_names"] or usual)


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


def _extra_state_names(whole: RankMap) -> Iterator[str]:
    """One for each module, at each of its places along the axes that are stacked."""
    for slot in whole.slots():
        match = _STATEFUL.fullmatch(slot.key)
        if match is None:
            continue
        modules = [match[1]]
        if match[1].endswith(".linear_proj"):  # Transformer Engine's attention has one too, but no weight.
            modules.append(match[1].replace(".linear_proj", ".core_attention"))
        spans = _stacked_spans(whole, slot.row) or [range(1)]
        shape = ".".join(str(len(span)) for span in spans)
        for module, place in product(modules, product(*spans)):
            yield f"{module}._extra_state/shard_{'.'.join(map(str, place))}_{shape}"


def _stacked_spans(rank_map: RankMap, row: Row) -> list[range]:
    return [rank_map.spans[word] for word in row.pattern.split() if word in rank_map.spans]


def _chunk_files(folder: str, target: Target, whole: RankMap) -> tuple[list[OutputFile], dict[str, Chunked]]:
    """A file for each rank, as Megatron saves them. The first rank that holds a chunk stores it."""
    dtypes, table = _global_dtypes(target), whole.table
    rows = {slot.key: slot.row for slot in whole.slots()}
    tensors = {key: Chunked(dtype.torch, whole.shape(rows[key]), []) for key, dtype in dtypes.items()}
    files: list[OutputFile] = []
    stored: set[tuple[str, Shape]] = set()
    for number, (rank, outputs) in enumerate(target.outputs.items()):
        rank_map = RankMap(target.model, table, target.layout, rank)
        held = {
            (output.key, start): chunk._replace(dtype=dtypes[output.key])
            for output in outputs
            for start, chunk in _chunks(rank_map, rows[output.key], output)
            if (output.key, start) not in stored
        }
        stored.update(held)
        if held:
            name = f"__{number}_0.distcp"
            frame, items = frame_items(name, [(chunk.dtype, chunk.shape) for chunk in held.values()])
            files.append(TensorFile(f"{folder}/{name}", frame, list(held.values())))
            for ((key, start), chunk), item in zip(held.items(), items, strict=True):
                tensors[key].chunks.append(Chunk(start, chunk.shape, item))
    return files, tensors


def _global_dtypes(target: Target) -> dict[str, DType]:
    """A stacked tensor has one dtype, even if its layers on different stages do not."""
    found: dict[str, set[DType]] = {}
    for outputs in target.outputs.values():
        for output in outputs:
            if output.size:
                found.setdefault(output.key, set()).add(output.dtype)
    mixed = [key for key, dtypes in found.items() if len(dtypes) > 1]
    if uncastable := [key for key in mixed if not found[key].issubset(CASTABLE)]:
        raise FastconvError(f"{listed(uncastable)} would stack layers whose dtypes no one dtype holds.")
    if mixed:
        target.notes.remarks.append(f"{listed(mixed)} stacks layers of different dtypes, and is written as fp32.")
    return {key: FP32 if key in mixed else dtypes.pop() for key, dtypes in found.items()}


def _chunks(rank_map: RankMap, row: Row, output: Output) -> Iterator[tuple[Shape, Output]]:
    """Cuts a rank's tensor by layer, expert and fused part, because a loader reads each chunk that it touches whole.

    Yields each chunk with its first index in the global tensor. No copy crosses such a cut.
    """
    spans = _stacked_spans(rank_map, row)
    shape = output.shape[len(spans) :]
    parts = [((0,) * len(shape), shape)]
    if blocks := rank_map.blocks(row):
        axis = blocks[0].axis - len(spans)
        parts = [(_with(parts[0][0], axis, block.start), _with(shape, axis, block.size)) for block in blocks]
    boxes = [((*at, *start), (1,) * len(at) + size) for at in product(*spans) for start, size in parts]
    offsets = list(accumulate((prod(size) for _, size in boxes), initial=0))
    copies: list[list[Copy]] = [[] for _ in boxes]
    for copy in output.copies:
        number = bisect_right(offsets, copy.target) - 1
        copies[number].append(copy._replace(target=copy.target - offsets[number]))
    for (start, size), own in zip(boxes, copies, strict=True):
        yield start, output._replace(shape=size, copies=tuple(own))


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])
