"""The `gguf` format: `model.gguf`, which llama.cpp and the programs built on it serve."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fastconv.errors import FastconvError, TargetMismatch
from fastconv.families import describe
from fastconv.formats.base import Checkpoint, Format, Option, Options, Source, Target, check_derived_head_size, positive
from fastconv.formats.gguf import rope
from fastconv.formats.gguf.architecture import EMBEDDING, NAME, Architecture, table_for
from fastconv.formats.gguf.config import (
    ARCHITECTURE,
    CONTEXT,
    FIELDS,
    family_for,
    gguf_fields,
    labels_from,
    own_entries,
    settings_from,
)
from fastconv.formats.gguf.files import SUFFIX, gguf_files, model_files, read_model, read_vector
from fastconv.formats.gguf.mixes import MIXES
from fastconv.formats.gguf.parts import model_parts, served_files
from fastconv.formats.gguf.tensors import file_type, stored_tensors
from fastconv.formats.gguf.tokenizer.source import TOKENIZER_OPTIONS, tokenizer_settings
from fastconv.formats.hf import WEIGHT_FILES
from fastconv.io.gguf import Value
from fastconv.io.location import Location
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Config, Model
from fastconv.planning.plan import OutputFile
from fastconv.planning.table import Table
from fastconv.quant.ggml import dequantized, packing_of
from fastconv.settings import known
from fastconv.settings.checks import (
    check_head_count,
)
from fastconv.settings.compare import Difference
from fastconv.settings.fields import Fields, names_in, read, written
from fastconv.settings.rope import ORIGINAL, scaling_of
from fastconv.settings.unknown import switched_on
from fastconv.settings.values import Settings

_QUANTIZATION_VERSION = 2


class Gguf(Format):
    name = NAME
    summary = "llama.cpp: model.gguf, with the tokenizer inside"
    mixes = tuple(MIXES)
    owns_config = False
    shards_by_size = True
    fields = FIELDS
    traits = Architecture
    options = (
        *TOKENIZER_OPTIONS,
        Option(CONTEXT, None, "to limit the model to fewer tokens than its config", positive, reading=False),
    )

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        if file is not None:
            return file.suffix == SUFFIX
        # A repository may offer GGUF files beside the weights that they were made from.
        return bool(gguf_files(folder)) and not any((folder / name).exists() for name in WEIGHT_FILES)

    def open(self, source: Source) -> Checkpoint:
        paths = model_files(source.folder, source.file)
        metadata, views = read_model(paths)
        origin = str(paths[0])
        vectors = {entry.name: read_vector(entry, view) for entry, view in views.items() if entry.name in rope.VECTORS}
        source.notes.dropped |= dict.fromkeys(vectors, "follows from the rope settings")
        entries = {entry.name: entry for entry in views if entry.name not in vectors}
        stored, stated = own_entries(metadata) | vectors, None
        try:
            if source.config is None:
                family = family_for(metadata)
                stated = settings_from(family, stored, entries)
                config = family.config_for(stated) | labels_from(metadata, entries[EMBEDDING])
                source.warn_of_unknown(origin, switched_on(stored, names_in(gguf_fields(family.sample_model))))
            else:
                config = _language_config(source.config)
                self._check_belongs(describe(config, "the config"), metadata)
        except FastconvError as error:
            raise FastconvError(f"{origin}: {str(error).removeprefix('the config: ')}") from None
        packing = packing_of(entries.values(), config, source.dtype)
        tensors = {
            name: Stored.whole(origin, dequantized(entry, views[entry], packing)) for name, entry in entries.items()
        }
        return Checkpoint(
            Layout(),
            [Shard(Rank(), origin, tensors)],
            config,
            origin,
            settings=stored,
            rebuilt_from=stated,
            packing=packing,
        )

    def _check_belongs(self, model: Model, metadata: Mapping[str, Value]) -> None:
        """Shapes reveal neither the order of rotary channels nor the number of heads."""
        if metadata.get(ARCHITECTURE) != self._architecture(model).name:
            raise FastconvError(
                f"{ARCHITECTURE} is {metadata.get(ARCHITECTURE)!r}, but the config is a {model.family} model's."
            )
        check_head_count(model.config, own_entries(metadata).get("attention.head_count"), "attention.head_count")

    def fields_for(self, model: Model) -> Fields:
        return gguf_fields(model)

    def stated_settings(self, stored: Options, model: Model) -> Settings:
        """An option may have set the context, so that is the model's."""
        likeliest = {**model.settings.shown(), known.ROPE_SCALING: model.settings[known.ROPE_SCALING]}
        return read(gguf_fields(model), stored, likeliest) | {known.CONTEXT: model.settings.values.get(known.CONTEXT)}

    def check_settings(self, target: Target) -> None:
        target = replace(target, model=_within_context(target))
        super().check_settings(target)
        settings, name = target.model.settings, self._architecture(target.model).name
        context, window = settings[known.CONTEXT], settings[known.WINDOW]
        if self._architecture(target.model).ignores_window and window and window < context:
            target.notes.warnings.append(
                f"llama.cpp's {name} ignores sliding_window={window}, and computes another model beyond it. "
                + _limiting(window)
            )
        if (scaling := scaling_of(settings, "longrope")) and context > scaling[ORIGINAL]:
            target.notes.warnings.append(
                f"with a context of more than {scaling[ORIGINAL]} tokens, llama.cpp uses longrope's long factors "
                "even for a short text, and transformers does not."
            )

    def advice_on(self, lost: Sequence[Difference], model: Model) -> str:
        window = model.settings[known.WINDOW]
        if window and [difference.setting for difference in lost] == [known.WINDOW]:
            return _limiting(window)
        return super().advice_on(lost, model)

    def _architecture(self, model: Model) -> Architecture:
        return self.dialect(model).traits(Architecture)

    def check(self, model: Model) -> None:
        super().check(model)
        architecture = self._architecture(model)
        if not architecture.name:
            raise TargetMismatch(f"{NAME} does not hold {model.family} models. `fastconv formats` lists those that do.")
        if architecture.derives_head_size:
            check_derived_head_size(model, f"llama.cpp's {architecture.name}")

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        return table_for(self.dialect(model))

    def files(self, target: Target) -> list[OutputFile]:
        architecture, config = self._architecture(target.model), _language_config(target.config)
        model = _within_context(target)
        own = written(gguf_fields(model), model.settings)
        vectors = {name: own.pop(name) for name in rope.VECTORS if name in own}
        table = self.table(target.model, target.layout, target.options)
        _note_left_out(target, table)
        tensors = stored_tensors(target, table, vectors, architecture.is_70b(model.settings))
        metadata: dict[str, Value] = {
            ARCHITECTURE: architecture.name,
            "general.type": "model",
            "general.file_type": file_type(target),
            "general.quantization_version": _QUANTIZATION_VERSION,
            **{f"{architecture.name}.{key}": value for key, value in own.items()},
            **tokenizer_settings(target, config, architecture),
        }
        return [*model_parts(metadata, tensors, target.max_shard_size)]

    def usage(self, folder: str, layout: Layout, options: Options) -> str:
        return shlex.join(["llama-server", "-m", str(served_files(Path(folder))[0])])


def _language_config(config: Config) -> Config:
    """A GGUF file holds only the language model of one that also has a tower."""
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        return config
    shared = {name: value for name, value in config.items() if name.endswith(("_token_id", "_embeddings", "dtype"))}
    return describe({"model_type": f"{config.get('model_type')}_text"} | nested | shared, "text_config").config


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


def _limiting(window: int) -> str:
    return f"Pass --opt {CONTEXT}={window} to limit the model to its window."
