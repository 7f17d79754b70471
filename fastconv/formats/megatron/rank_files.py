"""Megatron-style folders: a tracker file, and `mp_rank_*/model_optim_rng.pt` for each rank.

Nothing here knows a model's keys, so it serves every framework that saves this way.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.base import Notes, Option, Target
from fastconv.formats.folders import torch_file
from fastconv.io.json_files import read_marker
from fastconv.io.pickle_reader import Instance, mapping_of
from fastconv.io.weights import read_torch, without_wrappers
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.plan import Document, OutputFile

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
RANK_FILE = "model_optim_rng.pt"
CHECKPOINT_VERSION = 3.0
OPTIMIZER_STATE = "optimizer state, which is not converted"
TRAINING_STATE = "training state, which is not converted"

_TRAINING_KEYS = re.compile(r"optimizer.*|opt_param_scheduler|rng_state|rerun_state_machine")
_RANK_NAME = re.compile(r"mp_rank_([0-9]{2,5})(?:_([0-9]{3,5}))?(?:_([0-9]{3,5}))?")
_SIZE_ARGS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
}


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
    entries: Mapping[Any, Any]  # All top-level entries of the first rank's file.


def iteration_name(iteration: int | str | None) -> str:
    return f"iter_{iteration:07d}" if isinstance(iteration, int) else RELEASE


def tracker_file(iteration: int | str | None) -> Document:
    return Document(TRACKER, str(RELEASE if iteration is None else iteration).encode())


def iteration_folder(folder: Path, iteration: int | str | None = None) -> Path:
    """`folder` is a run's folder, or one iteration's own."""
    if iteration is None and (folder / TRACKER).exists():
        text = read_marker(folder / TRACKER)
        try:
            iteration = _parse_iteration(text)
        except ValueError as error:
            raise FastconvError(f"{folder / TRACKER}: expected {error}, found {text!r}.") from None
    if iteration is None or (folder.name == iteration_name(iteration) and not (folder / TRACKER).exists()):
        return folder
    chosen = folder / iteration_name(iteration)
    if not chosen.is_dir():
        present = ", ".join(path.name for path in iteration_folders(folder)) or "none"
        raise FastconvError(
            f"{chosen}: this folder is missing. Choose another with --src-opt iteration=N. Present: {present}."
        )
    return chosen


def iteration_folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if re.fullmatch(rf"{RELEASE}|iter_[0-9]+", path.name))


def first_rank_file(folder: Path) -> Path | None:
    """For detection: a rank's file in `folder` or in its latest iteration, if there is one."""
    try:
        places = [iteration_folder(folder), *iteration_folders(folder)]
    except FastconvError:  # Opening reports this, unless the user names another iteration.
        places = iteration_folders(folder)
    paths = (rank / RANK_FILE for place in places for rank in sorted(place.glob("mp_rank_*")))
    return next(filter(os.path.lexists, paths), None)


def saved_args(entries: Mapping[Any, Any]) -> dict[str, Any] | None:
    args = entries.get("args")
    return mapping_of(args.state if isinstance(args, Instance) and args.state is not None else args) or None


def note_training_state(entries: Mapping[Any, Any], notes: Notes) -> None:
    for key, value in entries.items():
        if isinstance(key, str) and _TRAINING_KEYS.fullmatch(key) and value is not None:
            notes.dropped[key] = OPTIMIZER_STATE if key.startswith("opt") else TRAINING_STATE


def read_rank_file(path: Path) -> tuple[list[dict[str, Stored]], Mapping[Any, Any]]:
    """The model chunks without their `_extra_state`, and all top-level entries."""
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
    return chunks, entries


def read_ranks(folder: Path, notes: Notes, expert_key: str | None = None) -> Ranks:
    """Opens an iteration's folder, once it is known to hold every rank and no other.

    expert_key: Without `args`, a second number in the names is a pipeline rank, unless the first two ranks
        hold the same keys and one of them has this text in it. Then it is an expert rank.
    """
    names = {path.name: match for path in sorted(folder.iterdir()) if (match := _RANK_NAME.fullmatch(path.name))}
    if not names:
        raise FastconvError(f"{folder}: there is no mp_rank_* folder. Pass the folder that holds {TRACKER}.")
    files = {name: read_rank_file(folder / name / RANK_FILE) for name in names}
    # Files left over from another layout must not be the ones that say what the layout is.
    stated = {name: _stated_sizes(saved) for name, (_, saved) in files.items()}
    votes = Counter(stated.values())
    first = max(names, key=lambda name: votes[stated[name]])
    first_chunks, entries = files[first]
    if all(stated[first][:2]):
        sizes = {axis: size or 1 for axis, size in zip(_SIZE_ARGS, stated[first], strict=True)}
    else:
        numbers = [[int(n) for n in match.groups() if n] for match in names.values()]
        keys = [set(chunks[0]) for chunks, _ in files.values()]
        experts = expert_key and keys[:1] == keys[1:2] and any(expert_key in key for key in keys[0])
        axes = ("tp", "ep") if experts and len(numbers[0]) == 2 else ("tp", "pp", "ep")
        sizes = {axis: max(column) + 1 for axis, column in zip(axes, zip(*numbers, strict=False), strict=False)}
    layout = Layout(sizes["tp"], sizes.get("pp", 1), len(first_chunks), sizes.get("ep", 1))
    _check_complete(folder, layout, list(names))

    shards = []
    for rank in layout.ranks():
        path, chunks = folder / rank_name(layout, rank) / RANK_FILE, files[rank_name(layout, rank)][0]
        if len(chunks) != layout.vpp:
            raise FastconvError(
                f"{path}: it holds {len(chunks)} model chunks, and the first rank {layout.vpp}. "
                "Check that the files belong together."
            )
        shards.append(Shard(rank, str(path), chunks[rank.vpp]))
    for name, (_, saved) in files.items():
        if type(saved.get("iteration")) is int and saved["iteration"] != entries.get("iteration"):
            raise FastconvError(f"{folder / name / RANK_FILE}: saved at another iteration than the first rank's file.")
        note_training_state(saved, notes)
        if (folder / name / "distrib_optim.pt").exists():
            note_training_state({"optimizer": True}, notes)
    return Ranks(layout, shards, saved_args(entries), entries)


def _stated_sizes(entries: Mapping[Any, Any]) -> tuple[int, ...]:
    """Zero for each size that `args` does not give."""
    sizes = map((saved_args(entries) or {}).get, _SIZE_ARGS.values())
    return tuple(size if type(size) is int and size > 0 else 0 for size in sizes)


def rank_name(layout: Layout, rank: Rank) -> str:
    name = f"mp_rank_{rank.tp:02d}"
    return name + (f"_{rank.pp:03d}" if layout.pp > 1 else "") + (f"_{rank.ep:03d}" if layout.ep > 1 else "")


def _check_complete(folder: Path, layout: Layout, names: Sequence[str]) -> None:
    expected = dict.fromkeys(rank_name(layout, rank) for rank in layout.ranks())
    if missing := next((name for name in expected if name not in names), None):
        raise FastconvError(
            f"{folder / missing / RANK_FILE}: this shard of a checkpoint with {layout} is missing. Copy it again."
        )
    if extra := next((name for name in names if name not in expected), None):
        raise FastconvError(
            f"{folder / extra / RANK_FILE}: the checkpoint is {layout}, so this shard is left over. Remove it."
        )


def with_counted_layers(ranks: Ranks, prefix: str, total: int | None = None) -> Layout:
    """The layout with each chunk's layer count, from keys that are `prefix`, a number and a dot.

    total: What the config says that the counts add up to.
    """
    numbered = re.compile(re.escape(prefix) + r"([0-9]{1,6})\.")
    leaders = [shard for shard in ranks.shards if shard.rank.tp == shard.rank.ep == 0]
    counts = [max((int(m[1]) + 1 for m in map(numbered.match, shard.tensors) if m), default=0) for shard in leaders]
    if total is not None and sum(counts) != total:
        held = "".join(f"\n  {shard.origin}: {count}" for shard, count in zip(leaders, counts, strict=True))
        raise FastconvError(
            f"the config has {total} layers, but the pipeline chunks hold {sum(counts)}:{held}\n"
            "  Check that no stage is missing or left over, and that the config belongs to these weights."
        )
    return replace(ranks.layout, layers=tuple(counts))


def rank_files(target: Target, entries: Mapping[str, object]) -> list[OutputFile]:
    """Every rank's file, with `entries` beside its model chunks, and the tracker."""
    layout, iteration = target.layout, target.options[ITERATION.name]
    names = [f"model{n}" for n in range(layout.vpp)] if layout.vpp > 1 else ["model"]
    files: list[OutputFile] = [
        torch_file(
            f"{iteration_name(iteration)}/{rank_name(layout, Rank(tp, pp, 0, ep))}/{RANK_FILE}",
            [target.outputs[Rank(tp, pp, vpp, ep)] for vpp in range(layout.vpp)],
            lambda chunks: {**dict(zip(names, chunks, strict=True)), **entries},
        )
        for tp, pp, ep in product(range(layout.tp), range(layout.pp), range(layout.ep))
    ]
    return [*files, tracker_file(iteration)]
