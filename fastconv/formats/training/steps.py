"""Finds the way from a run's folder, or a step's, to the weights; and the config, which trainers leave along it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.folders import CONFIG
from fastconv.formats.megatron.rank_files import TRACKER
from fastconv.io.json_files import read_marker
from fastconv.io.location import Location
from fastconv.notes import Notes, Risk

Holds = Callable[[Location], bool]

STEP = re.compile(r"(?:checkpoint|step|global_step)[-_]?([0-9]{1,18})")
# A file that names the latest step, and what comes before its text in that folder's name: DeepSpeed's, and verl's.
TRACKERS = {"latest": "", TRACKER: "global_step_"}
BESIDE_WEIGHTS = "huggingface"  # verl's folder for the config and the tokenizer.
# Folders on the way that are no steps: those of Trainer, accelerate, verl and torchtitan.
_PASSAGES = ("pytorch_model_fsdp_0", "pytorch_model", "actor", "checkpoint", "checkpoints")
_LONGEST_WAY = 4


class PathToWeights(NamedTuple):
    """folders: From the one that the user named to the one with the weights.

    passed_over: A step that is later than the chosen one, although no tracker chose.
    misleading: A tracker that leads to no weights.
    """

    folders: tuple[Location, ...]
    passed_over: Location | None = None
    misleading: Location | None = None

    def followed(self, notes: Notes) -> Location:
        """The folder with the weights."""
        weights = self.folders[-1]
        if self.misleading is not None:
            raise FastconvError(
                f"{self.misleading}: it names {read_marker(self.misleading)!r}, which is missing or holds no weights. "
                f"Pass a step's own folder as SRC, such as {weights}."
            )
        if self.passed_over is not None:
            notes.refuse_unless_accepted(
                Risk.GUESSES,
                f"{self.passed_over} is unfinished or in another format, so an earlier step stands in for it. "
                f"To read that one, pass {weights} itself.",
            )
        elif len(self.folders) > 1:
            notes.remarks.append(f"{weights} is read.")
        return weights

    def places(self, look_above: bool) -> Iterator[Location]:
        """Where the config and the tokenizer may lie, the nearest to the weights first."""
        yield self.folders[-1] / BESIDE_WEIGHTS
        yield from reversed(self.folders)
        folder = self.folders[0].resolve()
        while look_above and _is_within_run(folder):
            folder = folder.parent
            yield folder


def find_way(
    folder: Location, holds: Holds, own: Sequence[str] = (), steps_left: int = _LONGEST_WAY
) -> PathToWeights | None:
    """It raises nothing for a damaged run, since detection must go on to other formats.

    own: Further folders that a format has on the way.
    """
    if holds(folder):
        return PathToWeights((folder,))
    if not steps_left:
        return None
    inner = {path.name: path for path in folder.iterdir()}
    tracker = next((inner[name] for name in TRACKERS if name in inner and inner[name].is_file()), None)
    tracked = tracker and inner.get(TRACKERS[tracker.name] + read_marker(tracker))
    numbers = {path: int(match[1]) for name, path in inner.items() if (match := STEP.fullmatch(name))}
    steps = sorted(numbers, key=numbers.__getitem__, reverse=True)
    passages = [inner[name] for name in (*_PASSAGES, *own) if name in inner]
    for path in filter(None, (tracked, *passages, *steps)):
        way = find_way(path, holds, own, steps_left - 1) if path.is_dir() else None
        if way is None:
            continue
        if tracker is not None and path != tracked:
            way = way._replace(misleading=tracker)
        elif tracker is None and path in steps[1:]:
            way = way._replace(passed_over=steps[0])
        return way._replace(folders=(folder, *way.folders))
    return None


def _is_within_run(folder: Location) -> bool:
    return folder.name in _PASSAGES or STEP.fullmatch(folder.name) is not None


def first_with(name: str, places: Iterator[Location]) -> Location | None:
    return next((place for place in places if (place / name).is_file()), None)


def side_folder(way: PathToWeights, look_above: bool) -> Location:
    """The folder with the config, else that with the tokenizer."""
    with_config = first_with(CONFIG, way.places(look_above))
    return with_config or first_with("tokenizer_config.json", way.places(look_above)) or way.folders[0]
