"""Megatron-Core's `torch_dist` checkpoints: global tensors, stacked over layers and experts and stored in chunks."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate, product
from math import prod
from typing import Any

from fastconv.errors import FastconvError, listed
from fastconv.formats.base import Checkpoint, Options, Source, Target
from fastconv.formats.folders import inside, torch_file
from fastconv.formats.megatron.args import common_entries, source_config
from fastconv.formats.megatron.format import (
    ATTENTION_NORM,
    LAYERS,
    MLP_NORM,
    NORM_NAMES,
    VOCAB_OPTIONS,
    MegatronCore,
    Naming,
    stored_vocab,
)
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
from fastconv.io.distcp import (
    INDEX,
    Chunk,
    Chunked,
    Index,
    Item,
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
from fastconv.planning.table import Row, Table

_BACKENDS_FILE, _COMMON, _COMMON_ITEM = "metadata.json", "common.pt", "common_state/shard_0_1"
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_EXPERTS = "mlp.experts.experts."
_OPTIMIZER = ("optimizer.", "chained_")


class MegatronDist(MegatronCore):
    name = "megatron-dist"
    summary = "Megatron-Core's torch_dist format: .distcp files, which load at any layout"
    own_files = (TRACKER, _BACKENDS_FILE, _COMMON, "*.distcp")
    options = (
        ITERATION,
        *VOCAB_OPTIONS,
        NORM_NAMES._replace(default=None, help="te or local; matters only with experts"),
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
        args = saved_args(common) or {}
        config = source_config(source, args, origin)
        note_training_state({**common, **{name.split("/")[0]: True for name in index.objects}}, source.notes)
        if any(name.startswith(_OPTIMIZER) for name in index.tensors):
            source.notes.dropped["optimizer"] = OPTIMIZER_STATE
        tensors = {
            key: Stored(str(path), t.shape, read_chunks(path, key, t, files))
            for key, t in without_wrappers(weights, path).items()
        }
        options = {
            "stored_vocab": stored_vocab(tensors, 1),
            "numbered_layers": any(re.match(re.escape(LAYERS) + "[0-9]", key) for key in tensors),
        }
        return Checkpoint(Layout(), [Shard(Rank(), str(path), tensors)], config, f"{origin}: args", options, args)

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        # Saving gives every norm its fused name, except that Transformer Engine has none before a mixture of experts.
        writing = "stored_vocab" not in options
        unfused = "expert" in model.counts and options.get("norm_names") == "te"
        norms = ATTENTION_NORM[writing], MLP_NORM[writing and not unfused]
        layer, axis = (LAYERS + "{layer}.", "") if options.get("numbered_layers") else (LAYERS, "layer")
        return self.named_table(model, layout, options, Naming(layer, _EXPERTS, *norms, axis, "expert"), False)

    def files(self, target: Target) -> list[OutputFile]:
        model, iteration = target.model, target.options["iteration"]
        folder = iteration_name(iteration)
        if "expert" in model.counts and target.options["norm_names"] is None:
            target.notes.warnings.append(
                "the norm before the experts is named for Megatron's local layer spec. "
                "For Transformer Engine, pass --opt norm_names=te."
            )
        files, tensors = _chunk_files(folder, target, self.table(model, target.layout, target.options))
        # Loading insists on an extra state for each linear layer. All are empty, so they share one item.
        empty = torch_file(f"{folder}/__0_1.distcp", [], lambda _: [None])
        objects = dict.fromkeys(_extra_state_names(model), Item("__0_1.distcp", 0, empty.size))
        common = common_entries(target)
        return [
            *files,
            empty,
            torch_file(f"{folder}/{_COMMON}", [], lambda _: common),
            Document(f"{folder}/{INDEX}", index_bytes(tensors, objects)),
            Document(f"{folder}/{_BACKENDS_FILE}", json_bytes(_BACKENDS)),
            tracker_file(iteration),
        ]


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


def _extra_state_names(model: Model) -> Iterator[str]:
    layers, experts = model.size("layer"), model.counts.get("expert")
    for layer in range(layers):
        modules = ["self_attention.linear_qkv", "self_attention.linear_proj"]
        modules += [] if experts else ["mlp.linear_fc1", "mlp.linear_fc2"]
        yield from (f"{LAYERS}{module}._extra_state/shard_{layer}_{layers}" for module in modules)
        for expert, module in product(range(experts or 0), ("linear_fc1", "linear_fc2")):
            yield f"{LAYERS}{_EXPERTS}{module}._extra_state/shard_{layer}.{expert}_{layers}.{experts}"


def _chunk_files(folder: str, target: Target, table: Table) -> tuple[list[OutputFile], dict[str, Chunked]]:
    """A file for each rank, as Megatron saves them. The first rank that holds a chunk stores it."""
    dtypes = _global_dtypes(target)
    whole = RankMap(target.model, table, Layout().fitted(target.model.counts), Rank())
    rows = {row.key: row for row in whole.rows}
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
        target.notes.warnings.append(f"{listed(mixed)} stacks layers of different dtypes, and is written as fp32.")
    return {key: FP32 if key in mixed else dtypes.pop() for key, dtypes in found.items()}


def _chunks(rank_map: RankMap, row: Row, output: Output) -> Iterator[tuple[Shape, Output]]:
    """Cuts a rank's tensor by layer, expert and fused part, because a loader reads each chunk that it touches whole.

    Yields each chunk with its first index in the global tensor. No copy crosses such a cut.
    """
    spans = [rank_map.spans[word] for word in row.pattern.split() if word in rank_map.spans]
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
