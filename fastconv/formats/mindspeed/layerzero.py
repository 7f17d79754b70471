"""MindSpeed's layerzero training state: each data-parallel rank saves a range of every flattened tensor.

The tensors are named as in MindSpeed-MM, behind a prefix. fastconv only reads this format.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.base import Checkpoint, Format, Option, Source, flag, matching
from fastconv.formats.chunks import flat_chunks
from fastconv.formats.folders import CONFIG, optional_config
from fastconv.formats.megatron.rank_files import ITERATION, TRACKER, iteration_folder, note_training_state
from fastconv.formats.ranks import check_ranks, names_matching
from fastconv.io.location import Location
from fastconv.io.pickle_reader import Instance, mapping_of
from fastconv.io.torch_files import TorchFile
from fastconv.io.view import Shape, View, is_shape
from fastconv.io.weights import read_torch
from fastconv.notes import Notes
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import MINDSPEED_MM

_RANK_FILE = re.compile(r"model_[0-9]+\.pt")
_WRAPPERS = re.compile(r"_(?:zero3|checkpoint)_wrapped_module\.")


class _RankFile(NamedTuple):
    file: TorchFile
    entries: Mapping[Any, Any]
    rank: int
    ranks: int

    def refusal(self, fault: str) -> FastconvError:
        return FastconvError(f"{self.file.file.path}: {fault}")

    def named(self, entry: str, prefix: str) -> dict[str, Any]:
        """An entry's items under their MindSpeed-MM names. Some versions leave the prefix off some entries."""
        items = mapping_of(self.entries.get(entry))
        if not items or not all(isinstance(key, str) for key in items):
            advice = "Leave out --src-opt ema=true." if entry == "ema_model" else "Check that it is layerzero's."
            raise self.refusal(f"it has no {entry}. {advice}")
        named = {_WRAPPERS.sub("", key).removeprefix(f"{prefix}."): value for key, value in items.items()}
        if len(named) < len(items):
            raise self.refusal(f"two keys of {entry} differ only in their wrappers or in the prefix {prefix}.")
        return named


class LayerZero(Format):
    name = "layerzero"
    summary = "MindSpeed's ZeRO-sharded training state: iter_*/model_N.pt. Read only"
    language_models = False
    family_table = MINDSPEED_MM
    writable = False
    own_files = (TRACKER,)
    options = (
        ITERATION._replace(help="a number; by default the highest", writing=False),
        Option("prefix", "predictor", "what the model's keys begin with", matching(".*", "text"), writing=False),
        Option("ema", False, "read the moving average of the weights", flag, writing=False),
    )

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        if file is not None:
            return _RANK_FILE.fullmatch(file.name) is not None and _is_iteration(folder.resolve())
        places = _iterations(folder) or [folder]
        return any(names_matching(place, _RANK_FILE) for place in places if _is_iteration(place.resolve()))

    def open(self, source: Source) -> Checkpoint:
        iteration = source.options[ITERATION.name]
        latest = (_iterations(source.folder) or [source.folder])[-1]
        folder = latest if iteration is None else iteration_folder(source.folder, iteration)
        prefix = source.options["prefix"].rstrip(".")
        tensors = _joined(_read_ranks(folder, source.notes), prefix, source.options["ema"], folder)
        shards = [Shard(Rank(), str(folder), tensors)]
        return Checkpoint(Layout(), shards, optional_config(source), str(source.folder / CONFIG))


def _is_iteration(folder: Location) -> bool:
    return re.fullmatch(r"iter_[0-9]+", folder.name) is not None and folder.is_dir()


def _iterations(folder: Location) -> list[Location]:
    return sorted(filter(_is_iteration, folder.iterdir()), key=lambda path: int(path.name.removeprefix("iter_")))


def _read_rank(path: Location) -> _RankFile:
    file = read_torch(path)
    entries = mapping_of(file.root) or {}
    state = mapping_of(entries.get("parallel_state")) or {}
    rank, dp, tp, pp = numbers = [
        state.get(name, -1) for name in ("global_rank", "dp_degree", "tp_degree", "pp_degree")
    ]
    if not is_shape(numbers):
        raise FastconvError(f"{path}: its parallel_state is missing or malformed. Check that it is layerzero's.")
    if tp > 1 or pp > 1:
        raise FastconvError(
            f"{path}: it was saved with tp_degree {tp} and pp_degree {pp}; layerzero is read only if both are 1."
        )
    return _RankFile(file, entries, rank, dp)


def _read_ranks(folder: Location, notes: Notes) -> list[_RankFile]:
    files = [_read_rank(folder / match[0]) for match in names_matching(folder, _RANK_FILE)]
    files.sort(key=lambda file: file.rank)
    found = {file.rank for file in files}
    count = max(len(found), files[0].ranks if files else 1)  # Context parallelism makes more ranks than dp_degree.
    check_ranks(range(count), found, lambda rank: folder / f"model_{rank}.pt", f"the run had {count} ranks")
    for rank, file in enumerate(files):
        if file.rank < rank:
            raise file.refusal(f"another file also holds rank {file.rank}. Remove one.")
        if (file.ranks, file.entries.get("iteration")) != (files[0].ranks, files[0].entries.get("iteration")):
            raise file.refusal("it is from another run or iteration than the first rank's file.")
        note_training_state(file.entries, notes)
    return files


def _joined(files: list[_RankFile], prefix: str, ema: bool, folder: Location) -> dict[str, Stored]:
    """Binding checks that the ranges cover each tensor, and that those which several ranks hold are equal."""
    shapes: dict[str, Shape] = {}
    chunks: dict[str, list[tuple[Shape, View]]] = {}
    for file in files:
        ranges, pieces = file.named("shard_state_dict", prefix), file.named("model", prefix)
        if ema:  # Buffers are not averaged.
            buffers = {name: piece for name, piece in pieces.items() if name not in ranges}
            pieces = buffers | file.named("ema_model", prefix)
        for name, piece in pieces.items():
            view = file.file.view(name, piece)
            if name in ranges:
                shape, begin = _range(file, name, ranges[name], view)
                held = list(flat_chunks(shape, begin, view))
            else:
                shape, held = view.shape, [((0,) * len(view.shape), view)]
            if shapes.setdefault(name, shape) != shape:
                raise file.refusal(f"{name} has shape {list(shape)}, but {list(shapes[name])} on an earlier rank.")
            chunks.setdefault(name, []).extend(held)
    return {name: Stored(str(folder), shape, chunks[name]) for name, shape in shapes.items()}


def _range(file: _RankFile, name: str, info: object, piece: View) -> tuple[Shape, int]:
    """The whole tensor's shape, and where in its flattened elements the piece begins."""
    state = mapping_of(info.state if isinstance(info, Instance) else info) or {}
    shape: Any = state.get("shape")
    shape = shape.args[0] if isinstance(shape, Instance) and shape.args else shape  # A torch.Size.
    if not is_shape(shape):
        raise file.refusal(f"the shard_state_dict entry of {name} has no shape. The file is damaged.")
    if not state.get("in_shard") and not prod(piece.shape):
        return tuple(shape), 0
    first, last = bounds = [state.get(f"intra_param_{end}_idx", -1) for end in ("start", "end")]
    if not is_shape(bounds) or last >= prod(shape) or piece.shape != (last - first + 1,):
        raise file.refusal(f"the piece of {name} does not fit the range in shard_state_dict. The file is damaged.")
    return tuple(shape), first
