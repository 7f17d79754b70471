"""nanotron's `model/` folder: a safetensors file for each parameter and rank, which says what slice it holds."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.base import Target
from fastconv.formats.folders import safetensors_file
from fastconv.formats.ranks import check_ranks
from fastconv.io.location import Location
from fastconv.io.view import Shape, View
from fastconv.io.weights import read_with_metadata
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import HEAD, Model
from fastconv.planning.pattern import Indivisible, Stretch
from fastconv.planning.placement import RankMap
from fastconv.planning.plan import TensorFile
from fastconv.planning.table import Table

_TENSOR = "data"
_VERSION = "1.4"  # The same layout as 1.5, which releases before it refuse.
_SLICES = "local_global_slices_pairs"
_OPEN = "None,None,None"
_NUMBERED = re.compile(r"model\.decoder\.([0-9]{1,6})\.")
# Version 0.5 doubled the prefix and the suffix of sharded files.
_NAME = re.compile(
    r"(?:model_){1,2}(?P<leaf>\w+?)(?:(?:\.safetensors)?"
    r"_pp-rank-(?P<p>[0-9]{1,5})-of-(?P<pp>[0-9]{1,5})_tp-rank-(?P<t>[0-9]{1,5})-of-(?P<tp>[0-9]{1,5})"
    r"(?:_exp-rank-0-of-1)?)?\.safetensors"
)


class ShardName(NamedTuple):
    """What a sharded file's name says."""

    stage: int
    pp: int
    rank: int
    tp: int


class ParameterFile(NamedTuple):
    path: Location
    place: ShardName | None  # None if every rank shares the file.
    view: View
    metadata: Mapping[str, str]


def _file_name(key: str, place: ShardName | None) -> str:
    *modules, leaf = key.split(".")
    suffix = f"_pp-rank-{place.stage}-of-{place.pp}_tp-rank-{place.rank}-of-{place.tp}" if place else ""
    return "/".join(["model", *modules, f"model_{leaf}{suffix}.safetensors"])


def _shard_metadata(shape: Shape, blocks: Sequence[Stretch], tp: int) -> dict[str, str]:
    """nanotron reshards by these three entries, and fails on any other."""

    def box(axis: int | None, start: int, size: int) -> str:
        return "|".join(f"{start},{start + size},None" if n == axis else _OPEN for n in range(len(shape)))

    pairs = (
        f"{box(b.axis if len(blocks) > 1 else None, b.local, b.size)}#{box(b.axis, b.start, b.size)}" for b in blocks
    )
    whole = tuple(size * tp if axis == blocks[0].axis else size for axis, size in enumerate(shape))
    return {"version": _VERSION, "unsharded_shape": str(whole), _SLICES: ";".join(pairs)}


def parameter_files(target: Target, table: Table, head_stage: int) -> list[TensorFile]:
    layout, files = target.layout, []
    for rank, outputs in target.outputs.items():
        rank_map = RankMap(target.model, table, layout, rank)
        rows = {slot.key: slot.row for slot in rank_map.slots()}
        for output in outputs:
            row, data = rows[output.key], [output._replace(key=_TENSOR)]
            if blocks := rank_map.blocks(row):
                place = ShardName(head_stage if row.part == HEAD else rank.pp, layout.pp, rank.tp, layout.tp)
                metadata = _shard_metadata(output.shape, blocks, layout.tp)
                files.append(safetensors_file(_file_name(output.key, place), data, metadata))
            elif rank.tp == 0:
                files.append(safetensors_file(_file_name(output.key, None), data, {}))
    return files


def _check_metadata(parameter: ParameterFile, blocks: Sequence[Stretch], tp: int) -> None:
    """A file must hold the slices that its name stands for."""
    expected = _shard_metadata(parameter.view.shape, blocks, tp)
    for name in ("unsharded_shape", _SLICES):
        found = re.sub(r"np\.int64\(([0-9]+)\)", r"\1", parameter.metadata.get(name, expected[name]))
        if found.replace(" ", "") != expected[name].replace(" ", ""):
            raise FastconvError(
                f"{parameter.path}: its {name} is {found[:200]}\n  expected {expected[name]}, from its name and the "
                "config.\n  The shards would overlap or leave gaps. Check that the files belong together."
            )


def read_parameters(folder: Location) -> tuple[Layout, dict[str, list[ParameterFile]]]:
    """Each parameter's one shared file, or its files in rank order. nanotron itself never checks for gaps."""
    parameters: dict[str, list[ParameterFile]] = {}
    for path in sorted((folder / "model").rglob("*.safetensors")):
        if not path.name.startswith("."):
            leaf, parameter = _read_parameter(path)
            modules = path.parent.parts[len(folder.parts) + 1 :]
            parameters.setdefault(".".join([*modules, leaf]), []).append(parameter)
    if not parameters:
        raise FastconvError(
            f"{folder / 'model'}: there are no weights here. Pass the folder of one nanotron checkpoint."
        )
    sizes = Counter((p.place.tp, p.place.pp) for files in parameters.values() for p in files if p.place)
    layout = Layout(*max(sizes, key=sizes.__getitem__, default=()))
    return layout, {key: _in_rank_order(folder, key, files, layout) for key, files in parameters.items()}


def _read_parameter(path: Location) -> tuple[str, ParameterFile]:
    name = _NAME.fullmatch(path.name)
    place = ShardName(*map(int, name.group("p", "pp", "t", "tp"))) if name and name["p"] else None
    if name is None or (place and not (place.stage < place.pp and place.rank < place.tp)):
        fault = "is an expert-parallel shard, which is not supported" if "_exp-rank" in path.name else "is left over"
        raise FastconvError(f"{path}: no rank of a dense model saves this name, so the file {fault}.")
    views, metadata = read_with_metadata(path)
    if list(views) != [_TENSOR]:
        raise FastconvError(f"{path}: expected one tensor named {_TENSOR}. The file was not written by nanotron.")
    return name["leaf"], ParameterFile(path, place, views[_TENSOR], metadata)


def _in_rank_order(folder: Location, key: str, files: list[ParameterFile], layout: Layout) -> list[ParameterFile]:
    if len(files) == 1 and files[0].place is None:
        return files
    by_rank: dict[int, ParameterFile] = {}
    stage = 0
    for file in files:
        if file.place is None or (file.place.tp, file.place.pp) != (layout.tp, layout.pp):
            raise FastconvError(f"{file.path}: the checkpoint is {layout}, so this shard is left over. Remove it.")
        if (other := by_rank.setdefault(file.place.rank, file)) is not file:
            raise FastconvError(f"{file.path}: {other.path.name} holds the same shard, so one is left over. Remove it.")
        stage = file.place.stage
    if len(by_rank) < layout.tp:
        paths = [folder / _file_name(key, ShardName(stage, layout.pp, rank, layout.tp)) for rank in range(layout.tp)]
        check_ranks(range(layout.tp), by_rank, paths.__getitem__, f"the checkpoint is {layout}")
    return [by_rank[rank] for rank in range(layout.tp)]


def count_layers(
    folder: Location, parameters: dict[str, list[ParameterFile]], layout: Layout, total: int
) -> tuple[int, ...]:
    stages = {}
    for key, (first, *_) in parameters.items():
        if match := _NUMBERED.match(key):
            if int(match[1]) >= total:
                raise FastconvError(
                    f"{first.path}: the config has {total} layers, so this one is left over. "
                    "Check that the config belongs to these weights."
                )
            if first.place or int(match[1]) not in stages:
                stages[int(match[1])] = first.place.stage if first.place else 0
    if (missing := next((layer for layer in range(total) if layer not in stages), None)) is not None:
        raise FastconvError(
            f"{folder / 'model/model/decoder' / str(missing)}: the config has {total} layers, but this one is missing. "
            "Check that the checkpoint is complete and that the config belongs to it."
        )
    return tuple(list(stages.values()).count(stage) for stage in range(layout.pp))


def as_shards(
    folder: Location, parameters: dict[str, list[ParameterFile]], model: Model, layout: Layout, table: Table
) -> list[Shard]:
    """Layer numbers are global, so each rank takes its keys whatever stage their names give."""
    held: dict[Rank, dict[str, Stored]] = {rank: {} for rank in layout.ranks()}
    unused = dict(parameters)
    for rank, tensors in held.items():
        rank_map = RankMap(model, table, layout, rank)
        for slot in rank_map.slots():
            if files := parameters.get(slot.key):
                unused.pop(slot.key, None)
                file = files[rank.tp % len(files)]
                tensors[slot.key] = Stored.whole(file.path, file.view)
                with suppress(Indivisible):  # Binding explains a shape that does not fit.
                    if file.view.shape == rank_map.shape(slot.row) and (blocks := rank_map.blocks(slot.row)):
                        _check_metadata(file, blocks, layout.tp)
    held[Rank()] |= {key: Stored.whole(files[0].path, files[0].view) for key, files in unused.items()}
    return [Shard(rank, str(folder / "model"), tensors) for rank, tensors in held.items()]
