"""Megatron-style folders: a tracker file, and `mp_rank_*/model_optim_rng.pt` for each rank.

Nothing here knows a model's keys, so it serves every framework that saves this way.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, TypeGuard

from fastconv.errors import FastconvError
from fastconv.formats.base import Option, Target
from fastconv.formats.folders import torch_file
from fastconv.formats.ranks import check_ranks, names_matching
from fastconv.io.json_files import read_marker
from fastconv.io.location import Location, is_listed
from fastconv.io.pickle_reader import Instance, mapping_of
from fastconv.io.weights import read_torch, without_wrappers
from fastconv.notes import Notes
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.plan import Document, OutputFile

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
RANK_FILE = "model_optim_rng.pt"
CHECKPOINT_VERSION = 3.0
OPTIMIZER_STATE = "optimizer state, which is not converted"
TRAINING_STATE = "training state, which is not converted"

_BRIDGE_TRACKER = "latest_train_state.pt"  # Early releases of Megatron-Bridge save only this.
_TRAINING_KEYS = re.compile(r"optimizer.*|opt_param_scheduler|rng_state|rerun_state_machine")
_RANK_NAME = re.compile(r"mp_rank_[0-9]{2,5}(_[0-9]{3,5}){0,2}")


def _parse_iteration(value: Any) -> int | str:
    if value != RELEASE and not re.fullmatch(r"[0-9]{1,18}", str(value)):
        raise ValueError(f"a whole number or {RELEASE}")
    return RELEASE if value == RELEASE else int(value)


ITERATION = Option(
    "iteration", None, "a number or release; reads the latest, writes release", _parse_iteration, recalled=False
)


class Ranks(NamedTuple):
    """One iteration's rank files. There is a shard for each model chunk, in the order of `layout.ranks()`."""

    layout: Layout
    shards: list[Shard]
    args: dict[str, Any] | None  # The first rank's training arguments, as inert data.
    args_file: Location


class RankFile(NamedTuple):
    chunks: list[dict[str, Stored]]  # Without their `_extra_state`.
    entries: Mapping[Any, Any]  # All that the file holds at its top level.
    path: Location


def iteration_name(iteration: int | str | None) -> str:
    return f"iter_{iteration:07d}" if isinstance(iteration, int) else RELEASE


def tracker_file(iteration: int | str | None) -> Document:
    return Document(TRACKER, str(RELEASE if iteration is None else iteration).encode())


def iteration_folder(folder: Location, iteration: int | str | None = None) -> Location:
    """`folder` is a run's folder, or one iteration's own."""
    if iteration is None and (folder / TRACKER).exists():
        text = read_marker(folder / TRACKER)
        try:
            iteration = _parse_iteration(text)
        except ValueError as error:
            raise FastconvError(f"{folder / TRACKER}: expected {error}, found {text!r}.") from None
    if iteration is None and (folder / _BRIDGE_TRACKER).exists():
        if len(present := iteration_folders(folder)) != 1:
            raise _no_iteration(folder, f"{folder}: there is no {TRACKER}")
        return present[0]
    if iteration is None or (folder.name == iteration_name(iteration) and not (folder / TRACKER).exists()):
        return folder
    chosen = folder / iteration_name(iteration)
    if not chosen.is_dir():
        raise _no_iteration(folder, f"{chosen}: this folder is missing")
    return chosen


def _no_iteration(folder: Location, fault: str) -> FastconvError:
    present = ", ".join(path.name for path in iteration_folders(folder)) or "none"
    return FastconvError(f"{fault}. Choose one with --src-opt iteration=N. Present: {present}.")


def iteration_folders(folder: Location) -> list[Location]:
    return sorted(path for path in folder.iterdir() if re.fullmatch(rf"{RELEASE}|iter_[0-9]+", path.name))


def first_rank_file(folder: Location) -> Location | None:
    """For detection: a rank's file in `folder` or in its latest iteration, if there is one."""
    try:
        places = [iteration_folder(folder), *iteration_folders(folder)]
    except FastconvError:  # Opening reports this, unless the user names another iteration.
        places = iteration_folders(folder)
    paths = (rank / RANK_FILE for place in places for rank in sorted(place.glob("mp_rank_*")))
    return next(filter(is_listed, paths), None)


def saved_args(entries: Mapping[Any, Any]) -> dict[str, Any] | None:
    args = entries.get("args")
    return mapping_of(args.state if isinstance(args, Instance) and args.state is not None else args) or None


def note_training_state(entries: Mapping[Any, Any], notes: Notes) -> None:
    for key, value in entries.items():
        if isinstance(key, str) and _TRAINING_KEYS.fullmatch(key) and value is not None:
            notes.dropped[key] = OPTIMIZER_STATE if key.startswith("opt") else TRAINING_STATE


def read_rank_file(path: Location) -> RankFile:
    file = read_torch(path)
    entries = mapping_of(file.root) or {}
    numbered = [key for key in entries if isinstance(key, str) and re.fullmatch(r"model[0-9]+", key)]
    names = [f"model{n}" for n in range(len(numbered))] or ["model"]
    chunks = []
    for name in names:
        items = mapping_of(entries.get(name))
        if items is None or (numbered and "model" in entries):
            raise FastconvError(f"{path}: expected its weights under model, or under model0, model1 and so on.")
        if "language_model" in items:
            raise FastconvError(f"{path}: this is a legacy Megatron model. Save it as a Megatron-Core model first.")
        views = file.views({key: value for key, value in items.items() if "_extra_state" not in str(key)})
        chunks.append({key: Stored.whole(path, view) for key, view in without_wrappers(views, path).items()})
    return RankFile(chunks, entries, path)


def read_ranks(folder: Location, notes: Notes, expert_key: str | None = None) -> Ranks:
    """Opens an iteration's folder, once it is known to hold every rank and no other.

    expert_key: Text that only the keys of experts have, if the framework has expert parallelism.
    """
    names = [match[0] for match in names_matching(folder, _RANK_NAME)]
    if not names:
        raise FastconvError(f"{folder}: there is no mp_rank_* folder. Pass the folder that holds {TRACKER}.")
    files = {name: read_rank_file(folder / name / RANK_FILE) for name in names}
    leader = _leader(list(files.values()))
    layout = replace(_stated_layout(leader) or _layout_from_names(files, expert_key), vpp=len(leader.chunks))
    expected = (rank_name(layout, rank) for rank in layout.ranks())
    check_ranks(expected, names, lambda name: folder / name / RANK_FILE, f"the checkpoint is {layout}")
    for file in files.values():
        _check_saved_together(file, leader)
        note_training_state(file.entries, notes)
        if file.path.with_name("distrib_optim.pt").exists():
            notes.dropped["optimizer"] = OPTIMIZER_STATE
    shards = []
    for rank in layout.ranks():
        file = files[rank_name(layout, rank)]
        shards.append(Shard(rank, str(file.path), file.chunks[rank.vpp]))
    return Ranks(layout, shards, saved_args(leader.entries), leader.path)


def _stated_layout(file: RankFile) -> Layout | None:
    args = saved_args(file.entries) or {}
    tp, pp, ep = (args.get(f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline", "expert"))
    if not _is_count(tp) or not _is_count(pp):
        return None
    return Layout(tp, pp, ep=ep if _is_count(ep) else 1)


def _is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and value > 0


def _leader(files: Sequence[RankFile]) -> RankFile:
    """The first file that states the layout which most state. One left over from another layout must not decide."""
    stated = [_stated_layout(file) for file in files]
    [(commonest, _)] = Counter(stated).most_common(1)
    return files[stated.index(commonest)]


def _layout_from_names(files: Mapping[str, RankFile], expert_key: str | None) -> Layout:
    """For files without `args`. A name with two numbers may give a pipeline rank or an expert rank."""
    numbers = [map(int, re.findall("[0-9]+", name)) for name in files]
    counts = [max(column) + 1 for column in zip(*numbers, strict=False)]
    if len(counts) == 2 and expert_key and _differ_in_experts_only(list(files.values()), expert_key):
        return Layout(tp=counts[0], ep=counts[1])
    tp, pp, ep = (*counts, 1, 1)[:3]
    return Layout(tp, pp, ep=ep)


def _differ_in_experts_only(files: Sequence[RankFile], expert_key: str) -> bool:
    """Expert ranks hold the same keys. The first two stages never do, since only one has the embedding."""
    keys = files[0].chunks[0].keys()
    return len(files) > 1 and keys == files[1].chunks[0].keys() and any(expert_key in key for key in keys)


def _check_saved_together(file: RankFile, leader: RankFile) -> None:
    if len(file.chunks) != len(leader.chunks):
        raise FastconvError(
            f"{file.path}: it holds {len(file.chunks)} model chunks, and the first rank {len(leader.chunks)}. "
            "Check that the files belong together."
        )
    iteration = file.entries.get("iteration")
    if type(iteration) is int and iteration != leader.entries.get("iteration"):
        raise FastconvError(f"{file.path}: saved at another iteration than the first rank's file.")


def rank_name(layout: Layout, rank: Rank) -> str:
    name = f"mp_rank_{rank.tp:02d}"
    return name + (f"_{rank.pp:03d}" if layout.pp > 1 else "") + (f"_{rank.ep:03d}" if layout.ep > 1 else "")


def with_counted_layers(ranks: Ranks, prefix: str, total: int | None = None, halves: bool = False) -> Layout:
    """The layout with each chunk's layer count, from keys that are `prefix`, a number and a dot.

    total: What the config says that the counts add up to.
    halves: Whether the keys count two for each layer.
    """
    numbered = re.compile(re.escape(prefix) + r"([0-9]{1,6})\.")
    leaders = [shard for shard in ranks.shards if shard.rank.tp == shard.rank.ep == 0]
    counts = [max((int(m[1]) + 1 for m in map(numbered.match, shard.tensors) if m), default=0) for shard in leaders]
    if halves:
        if cut := [shard for shard, count in zip(leaders, counts, strict=True) if count % 2]:
            raise FastconvError(
                f"{cut[0].origin}: this stage ends between an attention and its MLP. "
                "Save the checkpoint with --ckpt-format torch_dist, which can be read."
            )
        counts = [count // 2 for count in counts]
    if total is not None and sum(counts) != total:
        held = "".join(f"\n  {shard.origin}: {count}" for shard, count in zip(leaders, counts, strict=True))
        raise FastconvError(
            f"the config has {total} layers, but the pipeline chunks hold {sum(counts)}:{held}\n"
            "  Check that no stage is missing or left over, and that the config belongs to these weights."
        )
    return replace(ranks.layout, layers=tuple(counts))


def rank_files(
    target: Target, entries: Mapping[str, object], keys_for: Callable[[str], Iterable[str]] = lambda key: [key]
) -> list[OutputFile]:
    """Every rank's file, with `entries` beside its model chunks, and the tracker.

    keys_for: The names under which a tensor is stored, if there are several.
    """

    def root(chunks: Sequence[Mapping[str, object]]) -> object:
        chunks = [{own: tensor for key, tensor in chunk.items() for own in keys_for(key)} for chunk in chunks]
        return {**dict(zip(names, chunks, strict=True)), **entries}

    layout, iteration = target.layout, target.options[ITERATION.name]
    names = [f"model{n}" for n in range(layout.vpp)] if layout.vpp > 1 else ["model"]
    files: list[OutputFile] = [
        torch_file(
            f"{iteration_name(iteration)}/{rank_name(layout, Rank(tp, pp, 0, ep))}/{RANK_FILE}",
            [target.outputs[Rank(tp, pp, vpp, ep)] for vpp in range(layout.vpp)],
            root,
        )
        for tp, pp, ep in product(range(layout.tp), range(layout.pp), range(layout.ep))
    ]
    return [*files, tracker_file(iteration)]
