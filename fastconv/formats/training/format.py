"""What the formats of training runs share: all but the files of one step."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.families import class_of
from fastconv.formats.base import Checkpoint, Format, InnerAdapter, Source
from fastconv.formats.folders import CONFIG
from fastconv.formats.hf import WEIGHT_FILES
from fastconv.formats.spellings import with_base_prefix
from fastconv.formats.training.adapters import split_off_adapter
from fastconv.formats.training.steps import BESIDE_WEIGHTS, TRACKERS, PathToWeights, find_way, side_folder
from fastconv.formats.training.untabled import as_saved_by_transformers
from fastconv.io.json_files import read_json
from fastconv.io.location import Location, is_listed
from fastconv.io.weights import without_wrappers
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import HF, Config, Model

RUN_FILES = (*TRACKERS, BESIDE_WEIGHTS)


class Saved(NamedTuple):
    """One step's tensors, under the names of the model in memory. `absent`: see `Checkpoint`."""

    tensors: Mapping[str, Stored]
    absent: Sequence[str] = ()


class TrainingFormat(Format):
    family_table = HF
    writable = False

    @abstractmethod
    def is_own_file(self, name: str) -> bool:
        """Whether a file that is named as the source stands for all those of its step."""

    @abstractmethod
    def read_step(self, folder: Location, source: Source) -> Saved: ...

    def holds(self, folder: Location) -> bool:
        """Whether the files of a step lie right here, even if some are missing."""
        return any(self.is_own_file(path.name) for path in folder.iterdir())

    def way(self, folder: Location) -> PathToWeights | None:
        return find_way(folder, self.holds)

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        if file is not None and not self.is_own_file(file.name):
            return False
        return self.holds(folder) and (file is not None or self.recognizes_run(folder))

    def recognizes_run(self, folder: Location) -> bool:
        """Whether a step lies here, or below."""
        # Trainer may save whole weights beside the shards. They are what transformers loads from that folder.
        has_whole_weights = any(is_listed(folder / name) for name in WEIGHT_FILES)
        return not has_whole_weights and self.way(folder) is not None

    def open(self, source: Source) -> Checkpoint:
        way, saved, adapter = self._read(source)
        folder = way.folders[-1]
        if adapter is not None and not saved.tensors:
            raise FastconvError(
                f"{folder}: it holds an adapter without its base. Pass the base model as SRC, and this as --lora."
            )
        beside = side_folder(way, look_above=source.config is None)
        return Checkpoint(
            Layout(),
            [Shard(Rank(), str(folder), saved.tensors)],
            _config_in(beside, source) if source.config is None else source.config,
            str(beside / CONFIG),
            side_folder=beside,
            adapter=adapter,
            absent=saved.absent,
        )

    def open_adapter(self, source: Source) -> InnerAdapter:
        """For a run that saved nothing else."""
        way, saved, adapter = self._read(source)
        if adapter is None or saved.tensors:
            raise FastconvError(f"{way.folders[-1]}: it holds a whole model. Pass it as SRC, not as --lora.")
        return adapter

    def _read(self, source: Source) -> tuple[PathToWeights, Saved, InnerAdapter | None]:
        way = self.way(source.folder)
        if way is None:
            raise FastconvError(f"{source.folder}: there is no {self.name} checkpoint here. Try without --from.")
        folder = way.followed(source.notes)
        saved = self.read_step(folder, source)
        tensors, adapter = split_off_adapter(without_wrappers(saved.tensors, folder), way, source)
        return way, saved._replace(tensors=tensors), adapter

    def canonical_keys(self, model: Model, keys: Collection[str]) -> Mapping[str, str]:
        return with_base_prefix(model, keys)

    def without_table(self, model: Model, checkpoint: Checkpoint, source: Source) -> Checkpoint:
        return as_saved_by_transformers(model, checkpoint, source)


def _config_in(folder: Location, source: Source) -> Config:
    if not (folder / CONFIG).is_file():
        raise FastconvError(f"{source.folder}: this run saved no {CONFIG}. Pass the model's with --config.")
    config = read_json(folder / CONFIG)
    if class_of(config) is None:  # Training scripts keep their own settings under this name too.
        raise FastconvError(f"{folder / CONFIG}: it has no model_type. Pass the model's config with --config.")
    return config
