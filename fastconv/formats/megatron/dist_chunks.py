"""Cuts a model into the items of a `torch_dist` checkpoint."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, product
from math import prod

from fastconv.errors import FastconvError, listed
from fastconv.formats.base import Target
from fastconv.formats.megatron.attention_kinds import LayerPlace, Places
from fastconv.formats.megatron.rows import HYBRID_NORM, WRAPPED, has_tower
from fastconv.io.distcp import Chunk, Chunked, frame_items
from fastconv.io.dtypes import CASTABLE, FP32, DType
from fastconv.io.view import Shape, with_axis
from fastconv.planning.placement import RankMap
from fastconv.planning.plan import Copy, Output, OutputFile, TensorFile
from fastconv.planning.table import Row

# The weights of the modules that have an extra state: all linear layers, and Transformer Engine's norms.
_STATEFUL = re.compile(r"(.*(?:\.linear_\w+|proj|norm))\.weight(?:\.\w+)?")


def extra_state_names(whole: RankMap) -> Iterator[str]:
    """One for each module, at each of its places along the axes that are stacked."""
    place_of = Places(whole.model)
    if any(row.key.endswith(HYBRID_NORM) for row in whole.rows):  # Even if its weight is tied.
        yield f"{WRAPPED * has_tower(whole.model)}output_layer._extra_state/shard_0_1"
    for slot in whole.slots():
        key, index, count = place_of(slot.key)
        match = _STATEFUL.fullmatch(key)
        if match is None:
            continue
        modules = [match[1]]
        if match[1].endswith(".linear_proj"):  # Transformer Engine's attention has one too, but no weight.
            modules.append(match[1].replace(".linear_proj", ".core_attention"))
        spans = _stacked_spans(whole, slot.row)
        shape = _dotted((*count, *map(len, spans)) or (1,))
        for module, place in product(modules, product(*spans)):
            yield f"{module}._extra_state/shard_{_dotted((*index, *place) or (0,))}_{shape}"


def _dotted(numbers: Shape) -> str:
    return ".".join(map(str, numbers))


def _stacked_spans(rank_map: RankMap, row: Row) -> list[range]:
    return [rank_map.spans[word] for word in row.pattern.split() if word in rank_map.spans]


def chunk_files(
    folder: str, target: Target, whole: RankMap, second_name: Callable[[str], str]
) -> tuple[list[OutputFile], dict[str, Chunked]]:
    """A file for each rank, as Megatron saves them. The first rank that holds a chunk stores it.

    second_name: Gives the key under which a tensor is stored again, or else its own.
    """
    rows, place_of = {slot.key: slot.row for slot in whole.slots()}, Places(target.model)
    places = {key: place_of(key) for key in rows}
    dtypes = _global_dtypes(target, places)
    tensors = {
        place.key: Chunked(dtypes[place.key].torch, (*place.length, *whole.shape(rows[key])), [])
        for key, place in places.items()
        if place.key in dtypes
    }
    tensors |= {second_name(key): tensor._replace(chunks=[]) for key, tensor in tensors.items()}
    files: list[OutputFile] = []
    stored: set[tuple[str, Shape]] = set()
    for number, (rank, outputs) in enumerate(target.outputs.items()):
        rank_map = RankMap(target.model, whole.table, target.layout, rank)
        held = {}
        for output in outputs:
            key, index, _ = places[output.key]
            for start, chunk in _chunks(rank_map, rows[output.key], output):
                if (key, index + start) not in stored:
                    held[key, index + start] = chunk._replace(dtype=dtypes[key], shape=(1,) * len(index) + chunk.shape)
        stored.update(held)
        held |= {(second_name(key), start): chunk for (key, start), chunk in held.items()}
        if held:
            name = f"__{number}_0.distcp"
            frame, items = frame_items(name, [(chunk.dtype, chunk.shape) for chunk in held.values()])
            files.append(TensorFile(f"{folder}/{name}", frame, list(held.values())))
            for ((key, start), chunk), item in zip(held.items(), items, strict=True):
                tensors[key].chunks.append(Chunk(start, chunk.shape, item))
    return files, tensors


def _global_dtypes(target: Target, places: Mapping[str, LayerPlace]) -> dict[str, DType]:
    """A stacked tensor has one dtype, even if its layers on different stages do not."""
    found: dict[str, set[DType]] = {}
    for outputs in target.outputs.values():
        for output in outputs:
            if output.size:
                found.setdefault(places[output.key].key, set()).add(output.dtype)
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
        parts = [(with_axis(parts[0][0], axis, block.start), with_axis(shape, axis, block.size)) for block in blocks]
    boxes = [((*at, *start), (1,) * len(at) + size) for at in product(*spans) for start, size in parts]
    offsets = list(accumulate((prod(size) for _, size in boxes), initial=0))
    copies: list[list[Copy]] = [[] for _ in boxes]
    for copy in output.copies:
        number = bisect_right(offsets, copy.target) - 1
        copies[number].append(copy._replace(target=copy.target - offsets[number]))
    for (start, size), own in zip(boxes, copies, strict=True):
        yield start, output._replace(shape=size, copies=tuple(own))
