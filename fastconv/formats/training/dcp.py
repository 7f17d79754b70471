"""torch's distributed checkpoints of a model's own state dict, as `dcp.save`, accelerate and Trainer write them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from fastconv.errors import FastconvError, listed
from fastconv.formats.base import Option, Source, matching
from fastconv.formats.chunks import joined
from fastconv.formats.folders import inside
from fastconv.formats.megatron.rank_files import OPTIMIZER_STATE, TRAINING_STATE
from fastconv.formats.ranks import check_ranks, names_matching
from fastconv.formats.training.format import RUN_FILES, Saved, TrainingFormat
from fastconv.formats.training.pieces import PIECES_FILE, read_pieces
from fastconv.formats.training.steps import STEP, PathToWeights, find_way
from fastconv.io.distcp import INDEX, Chunked, Index, index_paths, read_chunks, read_index
from fastconv.io.location import Location, for_each
from fastconv.io.view import File
from fastconv.planning.binding import Stored

_RANK_FILE = re.compile(r"__([0-9]{1,6})(?:_[0-9]+\.distcp|\.metadata)")
_MEGATRON_FILES = ("metadata.json", "common.pt")
_OTHER_BACK_END = "metadata.pkl"  # Of torchtitan's torch_checkpointing.
_OPTIMIZER = re.compile(r"opt$|.*optim", re.IGNORECASE)
_AVERAGE = re.compile(r"(.*_)?ema(_.*)?$", re.IGNORECASE)
_NEST_NAME = matching(".*", "keys with dots between them, such as app.model")

Nest = tuple[str, ...]  # The keys that lead to a dict within the saved one.


class Dcp(TrainingFormat):
    name = "dcp"
    summary = "torch's distributed checkpoints, from dcp.save, accelerate or Trainer. Read only"
    own_files = (*RUN_FILES, "*.distcp", f"__*{INDEX}")
    options: Sequence[Option] = (
        Option("weights", None, "which nested dict holds them, such as app.model or ema", _NEST_NAME, writing=False),
    )

    def holds(self, folder: Location) -> bool:
        names = [path.name for path in folder.iterdir()]
        if re.fullmatch(r"iter_[0-9]+|release", folder.name) or any(name in names for name in _MEGATRON_FILES):
            return False
        of_other_back_end = _OTHER_BACK_END in names and STEP.fullmatch(folder.name) is not None
        return INDEX in names or of_other_back_end or any(map(self.is_own_file, names))

    def is_own_file(self, name: str) -> bool:
        return name == INDEX or bool(_RANK_FILE.fullmatch(name) or PIECES_FILE.fullmatch(name))

    def way(self, folder: Location) -> PathToWeights | None:
        """An index is written last, so a step without one is unfinished."""
        finished = find_way(folder, lambda place: self.holds(place) and bool(index_paths(place)))
        return finished or super().way(folder)

    def read_step(self, folder: Location, source: Source) -> Saved:
        if not index_paths(folder) and names_matching(folder, PIECES_FILE):
            return Saved(read_pieces(folder))
        paths = _checked_index_paths(folder)
        indexes = for_each(read_index, paths)
        keys = _weight_keys(indexes, paths[0], source)
        weights = _united(keys, dict(zip(paths, indexes, strict=True)))
        names = dict.fromkeys(chunk.item.file for tensor in weights.values() for chunk in tensor.chunks)
        files = {name: File.at(inside(folder, name, paths[0])) for name in names}
        chunks = read_chunks(weights, files)
        origin = paths[0] if len(paths) == 1 else folder
        tensors: dict[str, Stored] = {key: joined(key, weights[key].shape, chunks[key], origin) for key in weights}
        return Saved(tensors)


def _checked_index_paths(folder: Location) -> list[Location]:
    if (folder / INDEX).exists():
        return [folder / INDEX]
    if (folder / _OTHER_BACK_END).exists():
        raise FastconvError(
            f"{folder / _OTHER_BACK_END}: torchtitan's torch_checkpointing back end is not supported. "
            "Save the step with its default one."
        )
    matches = names_matching(folder, _RANK_FILE)
    found = {int(match[1]) for match in matches if match[0].endswith(INDEX)}
    if not found:
        raise FastconvError(
            f"{folder / INDEX}: this file is missing. Saving did not finish, or a copy left out hidden files."
        )
    count = max(int(match[1]) for match in matches) + 1
    return check_ranks(range(count), found, lambda rank: folder / f"__{rank}{INDEX}", "each rank saved its own index")


def _weight_keys(indexes: Sequence[Index], origin: Location, source: Source) -> dict[str, str]:
    """The index's name for each key of the model's state dict. What lies beside that dict is noted as dropped."""
    dicts: dict[Nest, dict[str, str]] = defaultdict(dict)
    for index in indexes:
        for name in index.tensors:
            *outer, key = _path_of(name, index, origin)
            dicts[tuple(outer)][key] = name
    chosen = _model_among(dicts, origin, source.options["weights"])
    for nest in (nest for nest in dicts if nest != chosen):
        # Named by the first key in which its path parts from the model's.
        depth = next((at for at, key in enumerate(nest) if chosen[at : at + 1] != (key,)), len(nest))
        labels = [".".join(nest[: depth + 1])] if depth < len(nest) else [dicts[nest][key] for key in dicts[nest]]
        why = OPTIMIZER_STATE if any(map(_OPTIMIZER.match, nest)) else TRAINING_STATE
        source.notes.dropped |= dict.fromkeys(labels, why)
    return dicts[chosen]


def _path_of(name: str, index: Index, origin: Location) -> list[str]:
    """Keys hold dots themselves, so the name alone does not show where one ends."""
    path = index.nesting.get(name, (name,))
    is_path = isinstance(path, tuple) and all(type(key) in (str, int) for key in path)
    if not is_path or not path or ".".join(map(str, path)) != name:
        raise FastconvError(f"{origin}: its planner_data does not fit {name}. Save or copy the checkpoint again.")
    return list(map(str, path))


def _model_among(dicts: Mapping[Nest, Collection[str]], origin: Location, named: str | None) -> Nest:
    # An optimizer's keys go on after a weight's name, as in `norm.weight.exp_avg`.
    state_dicts = [nest for nest in dicts if any(key.endswith(".weight") for key in dicts[nest])]
    labels = listed([".".join(nest) or '""' for nest in state_dicts]) or "none"
    if named is not None:
        likely = [nest for nest in state_dicts if ".".join(nest) == named]
    else:
        likely = [nest for nest in state_dicts if not any(_OPTIMIZER.match(key) or _AVERAGE.match(key) for key in nest)]
    if len(likely) > 1:
        likely = [nest for nest in likely if nest[-1:] in ((), ("model",))]
    if len(likely) == 1:
        return likely[0]
    if not state_dicts:
        raise FastconvError(f"{origin}: it holds no model's weights. If this is an optimizer's, pass the folder above.")
    raise FastconvError(f"{origin}: choose the model with --src-opt weights=NAME. These hold weights: {labels}.")


def _united(keys: Mapping[str, str], indexes: Mapping[Location, Index]) -> dict[str, Chunked]:
    """A rank's own index gives a tensor's whole shape, but only that rank's chunks."""
    weights: dict[str, Chunked] = {}
    for path, index in indexes.items():
        for key, name in keys.items():
            if own := index.tensors.get(name):
                whole = weights.setdefault(key, Chunked(own.dtype, own.shape, []))
                if (own.dtype, own.shape) != (whole.dtype, whole.shape):
                    raise FastconvError(
                        f"{path}: {name} is {own.dtype} {list(own.shape)}, but {whole.dtype} {list(whole.shape)} on "
                        "an earlier rank. Check that the files belong together."
                    )
                whole.chunks.extend(own.chunks)
    return weights
