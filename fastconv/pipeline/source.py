"""Opens a checkpoint of any format as a logical model."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fastconv.errors import Misfit
from fastconv.families import class_of, describe, families_named_by, family_named, may_not_fit, untabled
from fastconv.formats import detect, format_named
from fastconv.formats.base import Checkpoint, Compare, Format, InnerAdapter, Options, Source
from fastconv.formats.folders import renamed
from fastconv.formats.record import RECORD, Record, read_record
from fastconv.formats.spellings import as_stored
from fastconv.io.dtypes import BF16, FP16, FP32, DType
from fastconv.io.json_files import read_json
from fastconv.io.location import Location, for_each
from fastconv.io.remote.path import RemotePath, expect, local_file
from fastconv.notes import Notes, Risk
from fastconv.pipeline.edited_settings import check_given_config, with_own_settings, with_unsaid_settings
from fastconv.planning.binding import Shard, Weights, bind, is_computed
from fastconv.planning.compose import logical_output
from fastconv.planning.infer_sizes import Headers, layer_counts
from fastconv.planning.layout import Layout
from fastconv.planning.model import HEAD, HF, Config, Model, TensorId
from fastconv.planning.table import Table
from fastconv.quant.packed import idle_biases
from fastconv.quant.quantization_config import find_settings
from fastconv.quant.stored import StoredQuantization, unpacked

_READ_FIRST = ("config.json", RECORD, "model.safetensors", "model.safetensors.index.json")  # Of most sources.
_GIVEN_CONFIG = "the given config"
_ACTIVATION_SCALE = "a scale of activations, which plain weights do not use"


@dataclass(frozen=True)
class Opened:
    """`packing` describes the weights that are stored quantized. In `weights` they appear dequantized.

    root: The folder that the user named, unless it was a file. `folder`, which holds the model, may lie inside it.
    shards: The tensors as they are stored.
    adapters: The folders of the PEFT adapters that are merged into `weights`, and `adapter_files` their tensors.
    compare: Reads weights to compare them. None if only headers may be read.
    unmerged: An adapter that lay among the stored tensors, until it is merged.
    moved: Whether its weights were dequantized only to be moved into a type of the target's that holds them exactly.
    """

    folder: Location | None
    format: Format
    layout: Layout
    weights: Weights
    notes: Notes
    packing: StoredQuantization | None
    root: Location | None = None
    adapters: Sequence[Location] = ()
    adapter_files: Sequence[Location] = ()
    shards: Sequence[Shard] = ()
    compare: Compare | None = None
    unmerged: InnerAdapter | None = None
    moved: bool = False
    tokenizer_folder: Location | None = None

    @cached_property
    def files(self) -> set[Location]:
        """Those that hold tensors."""
        tensors = (stored for shard in self.shards for stored in shard.tensors.values())
        storages = {view.storage for stored in tensors for _, view in stored.chunks}
        return {file.path for storage in storages if (file := storage.stored_in())}

    @property
    def name(self) -> str:
        """What people call the model: the name of its last adapter's folder, else of its own, or of its repository."""
        place = self.adapters[-1] if self.adapters else self.root or self.folder
        if isinstance(place, Path):
            place = place.resolve()
            in_hub_cache = place.parent.name == "snapshots" and place.parent.parent.name.startswith("models--")
            return place.parent.parent.name.split("--", 2)[-1] if in_hub_cache else place.name
        return "" if place is None else str(place).rpartition("/")[2].partition("@")[0]

    def with_model(self, model: Model) -> Opened:
        """The same tensors, for a target that spells or casts them in a way of its own."""
        return replace(self, weights=replace(self.weights, model=model))

    def download(self) -> None:
        """Fetches the weights of model ids into the hub's cache, several files at a time."""
        own = sorted(self.files) if isinstance(self.folder, RemotePath) else []
        for_each(local_file, [*own, *self.adapter_files])


def open_checkpoint(
    path: Location,
    format_name: str | None,
    config: Config | Path | None,
    options: Options,
    compare: Compare | None,
    dtype: DType | None = None,
) -> Opened:
    """Without `compare` only headers are read, and what they cannot settle is noted as assumed.

    dtype: What quantized weights are rounded to. By default, the dtype that the config names.
    """
    folder, file = (path, None) if path.is_dir() else (path.parent, path)
    if file is None:
        expect(folder, _READ_FIRST)
    format = format_named(format_name, "--from") if format_name else detect(folder, file)
    folder = folder if file else format.model_folder(folder)
    record = read_record(folder)
    if record is not None and format_named(record.format, f"{folder / RECORD}: format") is not format:
        record = None  # It describes other files in the same folder.
    origin, recalled = None, False
    if isinstance(config, Path):
        origin, config = str(config), read_json(config)
    elif config is not None:
        origin = _GIVEN_CONFIG
    elif record is not None and record.config and not (format.owns_config and (folder / "config.json").exists()):
        origin, config, recalled = str(folder / RECORD), record.config, True
    both_ways = {option.name for option in format.options if option.reading and option.writing and option.recalled}
    recorded = {name: value for name, value in (record.options if record else {}).items() if name in both_ways}
    source = Source(
        folder, file, format.parsed_options({**recorded, **options}, reading=True), config, Notes(), compare, dtype
    )

    found = format.open(source)
    folder = found.side_folder or folder
    if recalled:
        found = with_own_settings(format, found, source.notes)
    checkpoint = replace(found, config_origin=origin or found.config_origin)
    opened = _find_model(format, checkpoint, source, record, folder)
    model = opened.weights.model
    if found.rebuilt_from is not None:
        opened = opened.with_model(with_unsaid_settings(model, found.rebuilt_from))
    elif origin is not None and not recalled:
        check_given_config(format, found, model, origin, source.notes)
    return replace(opened, root=None if file else path, shards=found.shards, tokenizer_folder=found.tokenizer_folder)


def open_shards(
    format: Format, shards: Sequence[Shard], config: Config, options: Options, compare: Compare, dtype: DType | None
) -> Opened:
    """As `open_checkpoint`, for the tensors of each tensor-parallel rank, which lie in no folder."""
    source = Source(Path(), None, format.parsed_options(options, reading=True), config, Notes(), compare, dtype)
    return _find_model(format, Checkpoint(Layout(len(shards)), shards, config, _GIVEN_CONFIG), source, None, None)


def _find_model(
    format: Format, checkpoint: Checkpoint, source: Source, record: Record | None, folder: Location | None
) -> Opened:
    checkpoint = _unpacked(checkpoint, folder, source)
    origin, packing, headers = checkpoint.config_origin, checkpoint.packing, _headers(format, checkpoint)
    opaque = packing is not None and packing.opaque
    try:
        model = describe(checkpoint.config, origin, headers, opaque)
        layout, table, weights = _bound(format, model, checkpoint, headers, source)
    except Misfit as misfit:
        # A diffusers class that only resembles a family, as Wan's with a control branch does.
        is_lookalike = "_class_name" in checkpoint.config and not any(families_named_by(checkpoint.config))
        if headers.table != HF or not (is_lookalike or may_not_fit(checkpoint.config)):
            raise
        model = untabled.describe(checkpoint.config, headers, f"like this one ({misfit.finding})")
        layout, table, weights = _bound(format, model, checkpoint, headers, source)
        source.notes.warnings.append(f"{misfit.finding}. So its tensors are carried over as they are, unchecked.")
    _note_unknown_class(model, origin, source.notes)
    widened = {part for row in table.rows if row.dtype == FP32 for part in row.parts}
    _settle_ties(weights, widened, source)
    _settle_dtypes(weights, widened, source, record)
    source.notes.dropped.update(weights.dropped)
    return Opened(
        folder, format, layout, weights, source.notes, packing, compare=source.compare, unmerged=checkpoint.adapter
    )


def _bound(
    format: Format, model: Model, checkpoint: Checkpoint, headers: Headers, source: Source
) -> tuple[Layout, Table, Weights]:
    format.check(model)
    if model.untabled and (respelled := format.without_table(model, checkpoint, source)) is not checkpoint:
        checkpoint, headers = respelled, _headers(format, respelled)
        model = untabled.describe(checkpoint.config, headers, model.why_untabled)
    layout = _stored_layout(format, model, checkpoint.layout, headers)
    shards = [
        s._replace(tensors=renamed(s.tensors, format.canonical_keys(model, s.tensors))) for s in checkpoint.shards
    ]
    options = {**source.options, **checkpoint.options}
    for name, objection in format.needed_options(model, layout).items():
        if options[name] is None:
            source.notes.refuse_unless_accepted(Risk.GUESSES, f"{headers.origin}: {objection}")
    table = format.stored_table(model, layout, options, replace(checkpoint, shards=shards))
    if checkpoint.packing is not None and checkpoint.packing.config.get("quant_method") in ("gptq", "awq"):
        shards = [_without_idle_biases(shard, table, source.notes) for shard in shards]
    model = as_stored(model, table, [shard.tensors for shard in shards], with_copies=headers.table == HF)
    return layout, table, bind(model, table, layout, shards, check_replicas=source.options["replicas"] == "check")


def _without_idle_biases(shard: Shard, table: Table, notes: Notes) -> Shard:
    idle = dict.fromkeys(idle_biases(shard.tensors, table), "zeros that the quantizer saved for a layer without a bias")
    notes.dropped.update(idle)
    return shard._replace(tensors={key: stored for key, stored in shard.tensors.items() if key not in idle})


def _unpacked(checkpoint: Checkpoint, folder: Location | None, source: Source) -> Checkpoint:
    """With its quantized weights as dequantized matrices, and the `packing` that describes them."""
    if checkpoint.packing is not None:
        return checkpoint
    stored = [shard.tensors for shard in checkpoint.shards]
    found = find_settings(checkpoint.config, checkpoint.config_origin, folder, stored)
    if found is None:
        return checkpoint
    config = found.removed_from(checkpoint.config)
    tensors, packing = unpacked(stored, found, config, source.dtype)
    source.notes.dropped |= dict.fromkeys(packing.activation_scales, _ACTIVATION_SCALE)
    shards = [shard._replace(tensors=own) for shard, own in zip(checkpoint.shards, tensors, strict=True)]
    return replace(checkpoint, config=config, shards=shards, packing=packing)


def _headers(format: Format, checkpoint: Checkpoint) -> Headers:
    leaders = [shard for shard in checkpoint.shards if shard.rank.tp == shard.rank.ep == 0]
    chunks = [{key: stored.shape for key, stored in shard.tensors.items()} for shard in leaders]
    origin = leaders[0].origin if len(leaders) == 1 else os.path.commonpath([shard.origin for shard in leaders])
    return Headers(origin, format.family_table, chunks, checkpoint.layout.tp)


def _stored_layout(format: Format, model: Model, layout: Layout, headers: Headers) -> Layout:
    """Only a family's own table can tell how many layers each of its pipeline chunks holds."""
    if model.tables and layout.layers is None:
        layout = replace(layout, layers=layer_counts(model.tables[headers.table], headers))
    return format.arrange(model, layout)


def _note_unknown_class(model: Model, origin: str, notes: Notes) -> None:
    family = family_named(model.family)
    if family and model.config and family.model_types and not family.is_named_by(model.config):
        notes.warnings.append(
            f"{origin} is for the unknown class {class_of(model.config)}. The tensors are named like those of "
            f"{model.family}, and are converted as such."
        )


def _settle_ties(weights: Weights, widened: Collection[str], source: Source) -> None:
    """A stored head that the config calls tied is dropped only if it is equal. Servers use one that differs."""
    model = weights.model
    for part, original in model.ties.items():
        copy = TensorId(part, ())
        if copy not in weights.tensors:
            continue
        first = logical_output(weights, TensorId(original, ()))
        # A head that its format keeps in fp32 escapes the cast that rounded the embedding.
        rounded = part in widened and weights.tensors[copy].dtype == FP32 and first.dtype in (BF16, FP16)
        pair = first, logical_output(weights, copy, first.dtype if rounded else None)
        if source.same([pair], f"{pair[1].key} equals {pair[0].key}, as the config says", otherwise=True):
            del weights.tensors[copy]
            continue
        weights.model = weights.model.untied(part)
        if part == HEAD:
            source.notes.warnings.append(
                f"the config ties {pair[1].key} to {pair[0].key}, but they differ. Both are kept, as in "
                "transformers 5, and tie_word_embeddings is now false. vLLM would have ignored the source's head."
            )


def _settle_dtypes(weights: Weights, widened: Collection[str], source: Source, record: Record | None) -> None:
    """A tensor that its format widened to fp32 gets its own dtype back, provided that no bit is lost."""
    main = weights.main_dtype()
    for id in weights.tensors.with_dtype(FP32):
        key = weights.model.key_of(id)
        dtype = record.dtype_of(key) if record else main if id.part in widened else None
        if record and id.part in weights.model.full_precision and record.source_dtype(key) == FP32:
            continue  # The cast spared it.
        if dtype in (BF16, FP16) and not is_computed(weights.tensors[id]):
            pair = logical_output(weights, id), logical_output(weights, id, dtype)
            if source.same([pair], f"{key} is {dtype} widened to fp32", otherwise=True):
                weights.tensors[id].dtype = dtype
