"""The files of one DeepSpeed step, as checked data."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastconv.errors import FastconvError, malformed_as
from fastconv.formats.ranks import check_ranks, names_matching
from fastconv.io.location import Location, for_each, is_listed
from fastconv.io.pickle_reader import mapping_of
from fastconv.io.torch_files import TorchFile, is_tensor, shape_of
from fastconv.io.view import Shape, View
from fastconv.io.weights import read_torch

MODEL_FILE = "mp_rank_00_model_states.pt"  # Of ZeRO 1 and 2. In ZeRO 3, each rank has one.
_MASTERS_FILE = re.compile(r"((?:bf16_)?)zero_pp_rank_(0|[1-9][0-9]{0,5})_mp_rank_00_optim_states\.pt")
# The files of what is not supported, and what that is.
_REFUSED = {
    re.compile(r"layer_[0-9]+-.*model_states\.pt"): "pipeline parallelism",
    re.compile(r".*expert_[0-9]+_.*_states\.pt|expp_rank_.*_states\.pt"): "expert parallelism",
    re.compile(r".*mp_rank_0*[1-9][0-9]*_(model|optim)_states\.pt"): "model parallelism",
}


class ModelFile(NamedTuple):
    """module: The model's state dict. In ZeRO 3, its parameters are empty.

    groups: The shapes of the trained weights, in the order of their masters. None without ZeRO.
    frozen, fragments: The shapes of the other weights, and this rank's pieces of them.
    aliases: Second names of tied weights, and the first.
    """

    path: Location
    step: object
    module: Mapping[str, View]
    groups: Sequence[Mapping[str, Shape]] | None
    frozen: Mapping[str, Shape]
    fragments: Mapping[str, View]
    buffers: Sequence[str]
    aliases: Mapping[str, str]

    @property
    def is_partitioned(self) -> bool:
        """Whether it is of ZeRO 3."""
        return self.path.name != MODEL_FILE

    def fragment(self, name: str, length: int) -> View:
        view = self.fragments.get(name)
        if view is None or view.shape != (length,):
            raise FastconvError(
                f"{self.path}: its {length:,} elements of the frozen {name} are missing. "
                "Check that the files belong together."
            )
        return view


class Masters(NamedTuple):
    """One rank's master weights: a vector for each group. `paddings` follow the tensors of each group, if any do."""

    path: Location
    ranks: int
    vectors: Sequence[View]
    paddings: Sequence[Sequence[int]]

    def gaps(self, group: int, count: int) -> Sequence[int]:
        if not self.paddings:
            return [0] * count
        if group >= len(self.paddings) or len(self.paddings[group]) != count:
            raise FastconvError(f"{self.path}: its param_alignment_paddings do not fit the model. The file is damaged.")
        return self.paddings[group]


def _named(value: object) -> dict[str, Any]:
    items = mapping_of(value)
    if items is None or not all(isinstance(key, str) for key in items):
        raise TypeError("expected a dict with names for keys")
    return items


def _list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError("expected a list")
    return value


def _shapes(value: object) -> dict[str, Shape]:
    return {name: shape_of(shape) for name, shape in _named(value).items()}


def _partitioned_path(folder: Location, rank: int) -> Location:
    return folder / f"zero_pp_rank_{rank}_{MODEL_FILE}"


def _unsupported(path: Location, feature: str) -> FastconvError:
    return FastconvError(
        f"{path}: this run used {feature}, and fastconv reads only DeepSpeed's data parallelism. "
        "Save the whole model from the training code."
    )


def read_model_file(folder: Location) -> ModelFile:
    """That of the first rank."""
    paths = sorted(folder.iterdir())
    for pattern, feature in _REFUSED.items():
        if path := next((path for path in paths if pattern.fullmatch(path.name)), None):
            raise _unsupported(path, feature)
    if not any(path.name.endswith(f"_{MODEL_FILE}") for path in paths):
        model = _read_model(folder / MODEL_FILE)
    elif is_listed(folder / MODEL_FILE):
        raise FastconvError(f"{folder / MODEL_FILE}: it lies among the files of ZeRO 3. Remove those of one save.")
    else:
        model = _read_model(_partitioned_path(folder, 0))
    if model.groups is None and (model.is_partitioned or any(_MASTERS_FILE.fullmatch(path.name) for path in paths)):
        raise FastconvError(f"{model.path}: it has no param_shapes, which locate the weights. Use its zero_to_fp32.py.")
    return model


def read_model_files(folder: Location, first: ModelFile, count: int) -> list[ModelFile]:
    """Those of all ranks, in ZeRO 3."""
    files = [first, *for_each(_read_model, [_partitioned_path(folder, rank) for rank in range(1, count)])]
    for file in files:
        if file.step != first.step:
            raise FastconvError(f"{file.path}: it is from another step than the first rank's file.")
    return files


def _read_model(path: Location) -> ModelFile:
    file = read_torch(path)
    with malformed_as(f"{path}: its structure is not that of DeepSpeed's files", "Save or copy it again."):
        entries = _named(file.root)
        if any("autoep" in name and value for name, value in entries.items()):
            raise _unsupported(path, "expert parallelism")
        if entries.get("mp_world_size", 1) != 1:
            raise _unsupported(path, "model parallelism")
        groups, step = entries.get("param_shapes"), entries.get("global_steps")
        aliases = mapping_of(entries.get("shared_params")) or {}
        return ModelFile(
            path,
            step if isinstance(step, int) else None,
            _views(file, entries["module"]),
            None if groups is None else [_shapes(group) for group in _list(groups)],
            _shapes(entries.get("frozen_param_shapes") or {}),
            _views(file, entries.get("frozen_param_fragments") or {}),
            [name for name in _list(entries.get("buffer_names", [])) if isinstance(name, str)],
            {name: owner for name, owner in aliases.items() if isinstance(owner, str)},
        )


def _views(file: TorchFile, value: object) -> dict[str, View]:
    return file.views({name: item for name, item in _named(value).items() if not name.endswith("_extra_state")})


def read_masters(folder: Location, model: ModelFile) -> list[Masters]:
    """Of every rank, in their order. The optimizer's moments lie in the same files, and are not read."""
    matches = names_matching(folder, _MASTERS_FILE)
    if not matches:
        advice = "Copy them again." if model.is_partitioned else f"For the rounded weights, pass {model.path} as SRC."
        raise FastconvError(
            f"{folder}: zero_pp_rank_0_mp_rank_00_optim_states.pt and the others, which hold the master weights, "
            f"are missing. {advice}"
        )
    prefix = matches[0][1]
    if other := next((match for match in matches if match[1] != prefix), None):
        raise FastconvError(f"{folder}: {matches[0][0]} and {other[0]} are from different saves. Remove those of one.")

    def path_of(rank: int) -> Location:
        return folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"

    found = dict.fromkeys(sorted(int(match[2]) for match in matches))
    ranks = for_each(_read_masters, [path_of(rank) for rank in found])
    check_ranks(range(ranks[0].ranks), found, path_of, f"the run had {ranks[0].ranks} ranks")
    for rank in ranks:
        if (rank.ranks, rank.paddings) != (ranks[0].ranks, ranks[0].paddings):
            raise FastconvError(f"{rank.path}: it is from another run than the first rank's file.")
    return ranks


def _read_masters(path: Location) -> Masters:
    file = read_torch(path)
    with malformed_as(f"{path}: its structure is not that of DeepSpeed's files", "Save or copy it again."):
        state = _named(_named(file.root)["optimizer_state_dict"])
        counts = state["partition_count"]
        distinct = {shape_of([count])[0] for count in (counts if isinstance(counts, list) else [counts])}
        if len(distinct) > 1:
            raise _unsupported(path, "expert parallelism")
        groups = _list(state.get("single_partition_of_fp32_groups", state.get("fp32_flat_groups")))
        if not all(map(is_tensor, groups)):
            raise FastconvError(f"{path}: its master weights are not in it, as when they are offloaded to NVMe.")
        vectors = [file.view("a group of master weights", group) for group in groups]
        paddings = [
            [shape_of([n])[0] for n in _list(own)] for own in _list(state.get("param_alignment_paddings") or [])
        ]
        if any(len(vector.shape) != 1 for vector in vectors):
            raise ValueError("expected flat master weights")
        return Masters(path, distinct.pop(), vectors, paddings)
