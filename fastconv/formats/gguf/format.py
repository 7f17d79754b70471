"""The `gguf` format: `model.gguf`, which llama.cpp and the programs built on it serve."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fastconv.errors import TargetMismatch
from fastconv.formats.base import (
    Checkpoint,
    Format,
    Option,
    Options,
    Source,
    Target,
    check_derived_head_size,
    flag,
    positive,
)
from fastconv.formats.gguf import projector, rope
from fastconv.formats.gguf.architecture import NAME, architecture_of, is_tower, table_for
from fastconv.formats.gguf.config import (
    ARCHITECTURE,
    CONTEXT,
    FIELDS,
    gguf_fields,
    language_config,
    own_entries,
    stored_values,
)
from fastconv.formats.gguf.importance import IMATRIX_FILE
from fastconv.formats.gguf.mixes import MIXES
from fastconv.formats.gguf.parts import Metadata, gguf_files, is_projector, metadata_in, model_parts, settings_file
from fastconv.formats.gguf.pooling import MODULES, pooling_entries, pooling_files
from fastconv.formats.gguf.reading import open_gguf
from fastconv.formats.gguf.serving import departures, limiting, serve_command
from fastconv.formats.gguf.tensors import file_type, stored_tensors
from fastconv.formats.gguf.tokenizer.packing import TOKENIZER_OPTIONS, tokenizer_settings
from fastconv.formats.gguf.tokenizer.unpacking import with_embedded
from fastconv.formats.hf import weights_file
from fastconv.io.gguf import SUFFIX
from fastconv.io.location import Location
from fastconv.notes import Notes
from fastconv.planning.inputs import input_files
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Model
from fastconv.planning.plan import Document, OutputFile
from fastconv.planning.table import Table
from fastconv.settings import known
from fastconv.settings.compare import Difference
from fastconv.settings.fields import Fields, read, written
from fastconv.settings.values import Settings

_MMPROJ = "mmproj"
_QUANTIZATION_VERSION = 2


class Gguf(Format):
    name = NAME
    summary = "llama.cpp: model.gguf, with the tokenizer inside"
    mixes = tuple(MIXES)
    moved_methods = ("mxfp4",)
    serves_embeddings = True
    owns_config = False
    shards_by_size = True
    fields = FIELDS
    options = (
        *TOKENIZER_OPTIONS,
        Option(CONTEXT, None, "to limit the model to fewer tokens than its config", positive, reading=False),
        Option(_MMPROJ, True, "write a vision tower, into a file of its own", flag, reading=False),
    )

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        if file is not None:
            return file.suffix == SUFFIX
        # A repository may offer GGUF files beside the weights that they were made from.
        return bool(gguf_files(folder)) and weights_file(folder) is None

    def open(self, source: Source) -> Checkpoint:
        return open_gguf(source)

    def side_files_within(
        self, files: Collection[Location], beside: Mapping[str, Document], needs_vocabulary: bool, notes: Notes
    ) -> dict[str, Document]:
        first = settings_file(files)
        stored = metadata_in(first)
        if first is not None:
            beside = with_embedded(first, stored, beside, needs_vocabulary, notes)
        return _with_inner_files(stored, files, beside)

    def fields_for(self, model: Model) -> Fields:
        return gguf_fields(model)

    def stated_settings(self, stored: Options, model: Model) -> Settings:
        """An option may have set the context, so that is the model's."""
        likeliest = {**model.settings.shown(), known.ROPE_SCALING: model.settings[known.ROPE_SCALING]}
        return read(gguf_fields(model), stored, likeliest) | {known.CONTEXT: model.settings.values.get(known.CONTEXT)}

    def check_settings(self, target: Target) -> None:
        target = replace(target, model=_within_context(target))
        super().check_settings(target)
        target.notes.warnings += departures(target.model)

    def advice_on(self, lost: Sequence[Difference], model: Model) -> str:
        window = model.settings[known.WINDOW]
        if window and [difference.setting for difference in lost] == [known.WINDOW]:
            return limiting(window)
        return super().advice_on(lost, model)

    def check(self, model: Model) -> None:
        super().check(model)
        architecture = architecture_of(model)
        if not architecture.name:
            raise TargetMismatch(f"{NAME} does not hold {model.family} models. `fastconv formats` lists those that do.")
        if architecture.derives_head_size:
            check_derived_head_size(model, f"llama.cpp's {architecture.name}")

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        return table_for(architecture_of(model), options.get(_MMPROJ, True))

    def stored_table(self, model: Model, layout: Layout, options: Options, checkpoint: Checkpoint) -> Table:
        """llama-quantize drops a leading axis of length one."""
        table, tensors = self.table(model, layout, options), checkpoint.shards[0].tensors
        flat = {re.sub(r"^blk\.[0-9]+", "blk.{layer}", name) for name in tensors if len(tensors[name].shape) == 1}
        rows = [replace(row, pattern=row.pattern.removeprefix("1 ")) if row.key in flat else row for row in table.rows]
        return replace(table, rows=rows)

    def files(self, target: Target) -> list[OutputFile]:
        architecture, model = architecture_of(target.model), _within_context(target)
        config = language_config(replace(target.model, config=target.config))
        inputs = input_files(target.outputs[Rank()])
        stored = metadata_in(settings_file(inputs))  # Empty unless the source is a GGUF file too.
        beside = _with_inner_files(stored, inputs, {file.name: file for file in target.side_files})
        own = written(gguf_fields(model), model.settings) | pooling_entries(beside, target.notes)
        vectors = {name: own.pop(name) for name in rope.VECTORS if name in own}
        table = self.table(target.model, target.layout, target.options)
        _note_left_out(target, table)
        tower = [output for output in target.outputs[Rank()] if is_tower(output.key)]
        target = replace(target, outputs={Rank(): [one for one in target.outputs[Rank()] if not is_tower(one.key)]})
        tensors = stored_tensors(target, table, vectors, architecture.is_70b(model.settings))
        metadata: Metadata = {
            ARCHITECTURE: architecture.name,
            "general.type": "model",
            "general.file_type": file_type(target),
            "general.quantization_version": _QUANTIZATION_VERSION,
            **({IMATRIX_FILE: target.imatrix.name} if target.imatrix else {}),
            **stored_values(architecture.name, own),
            **tokenizer_settings(target, config, architecture, stored),
        }
        files: list[OutputFile] = [*model_parts(metadata, tensors, target.max_shard_size)]
        return [*files, projector.projector_file(architecture, tower, beside, target.notes)] if tower else files

    def usage(self, folder: str, layout: Layout, options: Options) -> str:
        return serve_command(Path(folder))


def _with_inner_files(
    stored: Metadata, files: Collection[Location], beside: Mapping[str, Document]
) -> dict[str, Document]:
    """Adds the side files, other than a tokenizer's, that a GGUF source stands for. Those `beside` it say more."""
    made = [] if MODULES in beside else pooling_files(own_entries(stored))
    if not any(name in beside for name in projector.PROCESSORS):
        tower = next((path for path in files if path.suffix == SUFFIX and is_projector(path)), None)
        made += projector.processor_files(stored, tower)
    return {file.name: file for file in made} | dict(beside)


def _note_left_out(target: Target, table: Table) -> None:
    model = target.model
    for drop in table.drops:
        parts = {name for name, part in model.parts.items() if drop.matches(part.row.key)}
        target.notes.dropped |= {model.key_of(id): drop.why for id in model.tensor_ids() if id.part in parts}
        if parts:
            target.notes.warnings.append(f"{drop.key} is left out: {drop.why}.")


def _within_context(target: Target) -> Model:
    model, context = target.model, target.options[CONTEXT]
    return replace(model, beyond_config={**model.beyond_config, known.CONTEXT: context}) if context else model
