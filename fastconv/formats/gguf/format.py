"""The `gguf` format: `model.gguf`, which llama.cpp and the programs built on it serve."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from typing import Any

from fastconv.errors import FastconvError, TargetMismatch
from fastconv.families import describe
from fastconv.formats.base import Checkpoint, Format, Option, Options, Source, Target, check_derived_head_size, positive
from fastconv.formats.gguf import rope
from fastconv.formats.gguf.architecture import NAME, Architecture, table_for
from fastconv.formats.gguf.config import ARCHITECTURE, config_from, own_settings
from fastconv.formats.gguf.files import SUFFIX, gguf_files, model_files, read_model, read_vector
from fastconv.formats.gguf.mixes import MIXES
from fastconv.formats.gguf.settings import CONTEXT, check_computation, model_settings, unknown_settings
from fastconv.formats.gguf.tensors import file_type, stored_tensors
from fastconv.formats.gguf.tokenizer_source import TOKENIZER_OPTIONS, tokenizer_settings
from fastconv.formats.hf import WEIGHT_FILES
from fastconv.io.gguf import Value, frame_gguf
from fastconv.io.location import Location
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Config, Model
from fastconv.planning.plan import OutputFile, TensorFile
from fastconv.planning.table import Table
from fastconv.quant.ggml import dequantized, packing_of
from fastconv.settings.checks import check_head_count
from fastconv.settings.unknown import switched_on

_FILE = f"model{SUFFIX}"
_QUANTIZATION_VERSION = 2


class Gguf(Format):
    name = NAME
    summary = "llama.cpp: model.gguf, with the tokenizer inside"
    mixes = tuple(MIXES)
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
        settings, views = read_model(paths)
        origin = str(paths[0])
        vectors = {entry.name: read_vector(entry, view) for entry, view in views.items() if entry.name in rope.VECTORS}
        source.notes.dropped |= dict.fromkeys(vectors, "follows from the rope settings")
        entries = {entry.name: entry for entry in views if entry.name not in vectors}
        try:
            if source.config is None:
                config, unknown = config_from(settings, entries, vectors)
                source.warn_of_unknown(origin, switched_on(unknown))
            else:
                config = _language_config(source.config)
                self._check_belongs(describe(config, "the config"), settings)
        except FastconvError as error:
            raise FastconvError(f"{origin}: {str(error).removeprefix('the config: ')}") from None
        packing = packing_of(entries.values(), config, source.dtype)
        tensors = {
            name: Stored.whole(origin, dequantized(entry, views[entry], packing)) for name, entry in entries.items()
        }
        stored = own_settings(settings) | vectors
        return Checkpoint(Layout(), [Shard(Rank(), origin, tensors)], config, origin, settings=stored, packing=packing)

    def _check_belongs(self, model: Model, settings: Mapping[str, Value]) -> None:
        """Shapes reveal neither the order of rotary channels nor the number of heads."""
        if settings.get(ARCHITECTURE) != self._architecture(model).name:
            raise FastconvError(
                f"{ARCHITECTURE} is {settings.get(ARCHITECTURE)!r}, but the config is a {model.family} model's."
            )
        check_head_count(model.config, own_settings(settings).get("attention.head_count"), "attention.head_count")

    def comparable_settings(self, stored: Options, target: Target) -> tuple[Config, Config]:
        config = _language_config(target.model.config)
        written = {**model_settings(config, self._architecture(target.model)), **rope.Rope.of(config).vectors()}
        # An option may have set the context. A size that a file leaves out follows from others; a scaling does not.
        keys = sorted((stored.keys() | (written.keys() & {"rope.scaling.factor", *rope.VECTORS})) - {CONTEXT})
        return {key: _as_stored(stored.get(key)) for key in keys}, {key: _as_stored(written.get(key)) for key in keys}

    def _architecture(self, model: Model) -> Architecture:
        return Architecture(**self.dialect(model).settings)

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
        own = model_settings(config, architecture)
        context = own[CONTEXT] = target.options[CONTEXT] or config["max_position_embeddings"]
        target.notes.warnings += check_computation(config, architecture, context)
        target.warn_of_lost(NAME, unknown_settings(config, architecture))
        table = self.table(target.model, target.layout, target.options)
        _note_left_out(target, table)
        tensors = stored_tensors(target, table, rope.Rope.of(config).vectors(), architecture.is_70b(config))
        settings: dict[str, Value] = {
            ARCHITECTURE: architecture.name,
            "general.type": "model",
            "general.file_type": file_type(target),
            "general.quantization_version": _QUANTIZATION_VERSION,
            **{f"{architecture.name}.{key}": value for key, value in own.items()},
            **tokenizer_settings(target, config, architecture.literal_tokens),
        }
        return [TensorFile(_FILE, frame_gguf(settings, list(tensors)), list(tensors.values()))]

    def usage(self, folder: str, layout: Layout, options: Options) -> str:
        return shlex.join(["llama-server", "-m", os.path.join(folder, _FILE)])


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


def _as_stored(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_stored(item) for item in value]
    return rope.as_fp32(value) if isinstance(value, float) and abs(value) < 1e38 else value
