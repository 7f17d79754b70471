"""MindSpeed-MM's video models: Megatron-style rank folders with no config. Each family brings its table."""

from __future__ import annotations

import re

from fastconv.errors import FastconvError
from fastconv.formats.base import Checkpoint, Format, Options, Source, Target
from fastconv.formats.folders import CONFIG, optional_config
from fastconv.formats.megatron.rank_files import (
    CHECKPOINT_VERSION,
    ITERATION,
    RANK_FILE,
    TRACKER,
    first_rank_file,
    iteration_folder,
    rank_files,
    read_rank_file,
    read_ranks,
)
from fastconv.formats.record import read_record
from fastconv.io.location import Location
from fastconv.planning.layout import Layout
from fastconv.planning.model import MINDSPEED_MM, Model
from fastconv.planning.plan import OutputFile
from fastconv.planning.table import Table

ADAPTER_KEY = re.compile(r"(.+)\.lora_([AB])\.default\.weight")

_LANGUAGE_MODEL_KEY = re.compile(r"decoder\.layers\.|word_embeddings\.")


class MindSpeedMM(Format):
    name = MINDSPEED_MM
    summary = "MindSpeed-MM's video models: mp_rank_*/model_optim_rng.pt"
    language_models = False
    family_table = MINDSPEED_MM
    axes = ("tp", "pp", "vpp")
    own_files = (TRACKER, RANK_FILE)
    options = (ITERATION,)

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        """Megatron's folders look the same, so the keys decide."""
        path = first_rank_file(_root(folder, file)) if file is None or file.name == RANK_FILE else None
        if path is None:
            return False
        if (record := read_record(folder)) and record.format == self.name:
            return True
        try:
            keys = [key for chunk in read_rank_file(path)[0] for key in chunk]
        except FastconvError:  # Whichever format opens the folder reports this, unless another iteration is chosen.
            return False
        return bool(keys) and not any(map(_LANGUAGE_MODEL_KEY.search, keys))

    def open(self, source: Source) -> Checkpoint:
        folder = iteration_folder(_root(source.folder, source.file), source.options[ITERATION.name])
        ranks = read_ranks(folder, source.notes)
        for shard in ranks.shards:
            if key := next(filter(ADAPTER_KEY.fullmatch, shard.tensors), None):
                raise FastconvError(
                    f"{shard.origin}: {key} belongs to a LoRA adapter. "
                    "Pass the base model as SRC, and the adapter with --lora."
                )
        return Checkpoint(ranks.layout, ranks.shards, optional_config(source), str(source.folder / CONFIG))

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        table = super().table(model, layout, options)
        if layout.tp > 1 and not any("[" in row.pattern for row in table.rows):
            raise FastconvError(f"MindSpeed-MM has no tensor parallelism for {model.family}: only --tp 1 works.")
        return table

    def files(self, target: Target) -> list[OutputFile]:
        if target.layout.tp > 1 and "channel" in target.model.guessed:
            target.notes.warnings.append(
                f"the number of heads is unknown, and MindSpeed-MM stops unless --tp {target.layout.tp} divides it. "
                "Pass --config to check."
            )
        entries: dict[str, object] = {"checkpoint_version": CHECKPOINT_VERSION} if target.layout.vpp > 1 else {}
        if isinstance(iteration := target.options[ITERATION.name], int):
            entries["iteration"] = iteration
        return rank_files(target, entries)


def _root(folder: Location, file: Location | None) -> Location:
    """One rank's file stands for its whole iteration."""
    return folder if file is None else folder.resolve().parent
