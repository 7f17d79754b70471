"""Lays a logical model out as the files of any format."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from math import prod
from typing import Any

from fastconv.errors import FastconvError, TargetMismatch, listed
from fastconv.families.base import Family
from fastconv.families.blocks.prediction import declaring_at_most
from fastconv.formats.base import Format, Options, Target
from fastconv.formats.folders import CONFIG
from fastconv.formats.record import RECORD, record_file
from fastconv.formats.side_files import other_files
from fastconv.io.dtypes import FP32, DType
from fastconv.io.json_files import json_bytes
from fastconv.io.location import Location
from fastconv.notes import Notes, Risk
from fastconv.pipeline.quantizing import REQUANTIZED, Measure, Quantizer
from fastconv.pipeline.source import Opened
from fastconv.pipeline.summary import file_data, files_table, notes_text, tensors_table
from fastconv.pipeline.tokenizers import files_to_copy
from fastconv.planning.compose import Composer, check_table
from fastconv.planning.inputs import input_files
from fastconv.planning.layout import AXES, Layout, Rank
from fastconv.planning.model import HF, Model
from fastconv.planning.pattern import Indivisible
from fastconv.planning.placement import RankMap, Slot
from fastconv.planning.plan import Document, EqualityCheck, Output, OutputFile, TensorFile
from fastconv.planning.replicas import within_share
from fastconv.planning.table import Table
from fastconv.planning.transformed import may_round
from fastconv.quant.module import Unsplittable
from fastconv.quant.scheme import Scheme
from fastconv.structure.precision import sparing_fp32
from fastconv.text import one_line
from fastconv.units import format_size

_LARGEST_TP = 256  # Of those that are suggested.


@dataclass(frozen=True)
class Request:
    """What to write."""

    format: Format
    layout: Layout
    options: Options
    dtype: DType | None
    max_shard_size: int | None
    quant: Scheme | None = None
    skip: str | None = None
    mix: str | None = None  # Instead of `quant`, one of the format's own.
    imatrix: Location | None = None  # For `mix`.
    tokenizer: Location | None = None
    accepted: frozenset[Risk] = frozenset()


@dataclass(frozen=True, repr=False)
class Plan:
    """A conversion worked out from headers. Print it to see what it would write."""

    family: str
    source_format: str
    source_layout: Layout
    format: str
    layout: Layout
    files: list[OutputFile]
    equalities: list[EqualityCheck]
    notes: Notes
    components: Mapping[str, Location] = field(default_factory=dict)  # A pipeline's other models that are converted.

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def tensor_files(self) -> list[TensorFile]:
        return [file for file in self.files if isinstance(file, TensorFile)]

    def __repr__(self) -> str:
        return one_line(
            f"{self.family}: {self.source_format} ({self.source_layout}) -> {self.format} ({self.layout}), "
            f"{len(self.files)} files, {format_size(self.size)}"
        )

    def __str__(self) -> str:
        parts = repr(self), files_table(self.files), tensors_table(self.tensor_files), notes_text(self.notes)
        return "\n\n".join(filter(None, parts))

    def as_dict(self) -> dict[str, Any]:
        """Plain data, for JSON."""
        return {
            "family": self.family,
            "source_format": self.source_format,
            "source_layout": asdict(self.source_layout),
            "format": self.format,
            "layout": asdict(self.layout),
            "bytes": self.size,
            "files": list(map(file_data, self.files)),
            **asdict(self.notes),
        }

    def recording(self, entries: Mapping[str, object]) -> Plan:
        """The same plan, with these entries in its record."""
        *files, record = self.files
        assert isinstance(record, Document)
        return replace(self, files=[*files, Document(RECORD, json_bytes({**record.read_json(), **entries}))])

    def inputs(self) -> list[Location]:
        """The files whose contents it reads."""
        outputs = [output for file in self.tensor_files for output in file.outputs]
        copied = [file.source for file in self.files if isinstance(file, Document) and file.source]
        return [*input_files([*outputs, *(equality.second for equality in self.equalities)]), *copied]


def _table(format: Format, model: Model, layout: Layout, options: Options) -> Table:
    table = format.table(model, layout, options)
    check_table(model, table, layout, format.name)
    return table


def fitting_tp_sizes(format: Format, model: Model, layout: Layout, options: Options) -> list[int]:
    def fits(tp: int) -> bool:
        try:
            _table(format, model, replace(layout, tp=tp), options)
        except FastconvError:
            return False
        return True

    # Every split cuts some axis that is not padded, which rules out most sizes before a table is built for them.
    volume = prod(size for size in model.sizes.values() if isinstance(size, int) and size)
    return [tp for tp in range(1, _LARGEST_TP + 1 if "tp" in format.axes else 2) if volume % tp == 0 and fits(tp)]


def fit(request: Request, model: Model) -> tuple[Layout, Table]:
    """The target's layout and table, or a refusal that says what would work."""
    format = request.format
    for axis in AXES:
        if getattr(request.layout, axis) > 1 and axis not in format.axes:
            raise FastconvError(
                f"{format.name} checkpoints cannot be split with --{axis}. `fastconv formats` lists those that can."
            )
    format.check(model)
    layout = format.arrange(model, request.layout)
    try:
        return layout, _table(format, model, layout, request.options)
    except Indivisible as error:
        sizes = ", ".join(map(str, fitting_tp_sizes(format, model, layout, request.options)))
        raise TargetMismatch(
            f"--tp {layout.tp} does not divide {error}. For {format.name}, these would work: {sizes}."
        ) from None


def holds(format: Format, family: Family) -> bool:
    """Whether a usual model of the family fits the format. Each conversion checks its own model."""
    if family.sample is None:
        return format.family_table in family.tables
    model = family.sample_model
    try:
        fit(Request(format, Layout(), format.parsed_options({}, reading=False), None, None), model)
        return not format.lost_settings(model)
    except FastconvError:
        return False


def plan_tensors(
    opened: Opened, request: Request, measure: Measure | None, ranks: Sequence[Rank] | None = None
) -> Target:
    """The tensors of `ranks`, to be held in memory; by default those of all ranks, to be written.

    `opened` stays as it is: the result has notes of its own, which begin with the source's.

    measure: Reads weights for a scheme's first pass. Without it, a placeholder stands in.
    """
    sparing = sparing_fp32(opened.weights, request.dtype, for_hf=request.format.name == HF)
    opened = replace(opened.with_model(sparing), notes=opened.notes.copy())
    quantizer = Quantizer(opened, request.quant, request.skip, request.dtype)
    weights, notes, format = quantizer.weights, opened.notes, request.format
    quantizer.check_target(format, "files" if ranks is None else "memory")
    if request.mix is not None and ranks is not None:
        raise FastconvError(f"{request.mix} can only be written to a file. Use convert.")
    layout, table = fit(request, weights.model)
    composer = Composer(weights, table, layout, request.dtype)
    try:
        outputs = {rank: quantizer.outputs(composer, rank, measure) for rank in ranks or layout.ranks()}
    except Unsplittable as error:
        fitting = fitting_tp_sizes(format, weights.model, layout, request.options)
        sizes = [tp for tp in fitting if _splits(quantizer, request, replace(layout, tp=tp))]
        raise FastconvError(f"{error}\n  These TP sizes would work: {', '.join(map(str, sizes)) or 'none'}.") from None
    if composer.widened:
        keys = listed(list(dict.fromkeys(composer.widened)))
        notes.remarks.append(f"{keys} fuses tensors of different dtypes, and is written as fp32 to keep every bit.")
    if composer.spared and ranks is None:
        keys = listed(list(dict.fromkeys(composer.spared)))
        notes.remarks.append(f"--dtype spares {keys}, which the model keeps in fp32: rounding changes its results.")
    if ranks is None:
        _note_left_out(weights.model, table, format, notes)
    if request.dtype is None:
        outputs = _unrounded(opened, outputs)
    dtype = composer.main_dtype
    config = quantizer.config(weights.model.config_as_written(dtype), dtype)
    if weights.model.left_out_by(table):
        config = declaring_at_most(config, 0)
    target = Target(weights.model, config, dtype, layout, request.options, outputs, request.max_shard_size, notes)
    if ranks is None or format.fields is None:  # Tensors in memory come without the format's own settings.
        format.check_settings(target)
    return target


def _unrounded(opened: Opened, ranks: dict[Rank, list[Output]]) -> dict[Rank, list[Output]]:
    """With each transformed tensor in fp32, if its own dtype cannot hold every result."""
    narrowed = [output for outputs in ranks.values() for output in outputs if may_round(output)]
    if not narrowed:
        return ranks
    if opened.compare is None:
        opened.notes.assumptions.append(f"{narrowed[0].key} and its like need no fp32. A conversion checks that.")
        return ranks
    rounded = {output.key for output in narrowed if not opened.compare([(output._replace(dtype=FP32), output)])}
    if rounded:
        opened.notes.remarks.append(
            f"{listed(sorted(rounded))} is fp32: the two formats store different functions of it, which would round."
        )
    return {
        rank: [output._replace(dtype=FP32) if output.key in rounded else output for output in outputs]
        for rank, outputs in ranks.items()
    }


def _note_left_out(model: Model, table: Table, format: Format, notes: Notes) -> None:
    for start in model.left_out_by(table):
        keys = [model.key_of(tensor) for tensor in model.tensor_ids() if tensor.part.startswith(start)]
        notes.dropped |= dict.fromkeys(keys, model.optional[start])
        notes.remarks.append(
            f"{format.name} has no place for the layer for {model.optional[start]}, so it is left behind. "
            "The model computes the same without it."
        )


def checks_for_rank(opened: Opened, request: Request, rank: Rank) -> list[EqualityCheck]:
    """What must be equal for one target rank's tensors to be right."""
    weights = opened.weights
    if not weights.equalities:
        return []
    layout, table = fit(request, weights.model)
    return within_share(weights.equalities, RankMap(weights.model, table, layout, rank))


class _Sampler(Composer):
    """Composes just the first, middle and last tensor of each row. Layers and experts are cut alike."""

    def slots(self, rank_map: RankMap) -> list[Slot]:
        by_row = defaultdict(list)
        for slot in super().slots(rank_map):
            by_row[slot.row].append(slot)
        return [slots[at] for slots in by_row.values() for at in {0, len(slots) // 2, len(slots) - 1}]


def _splits(quantizer: Quantizer, request: Request, layout: Layout) -> bool:
    weights = quantizer.weights
    composer = _Sampler(weights, request.format.table(weights.model, layout, request.options), layout, request.dtype)
    try:
        for tp in {0, layout.tp - 1}:
            quantizer.outputs(composer, Rank(tp), None)
    except Unsplittable:
        return False
    return True


def _note_other_files(opened: Opened, copied: Sequence[Document]) -> None:
    if opened.root is not None:
        used = {*opened.files, *(file.source for file in copied if file.source)}
        for name in other_files(opened.root, used, (CONFIG, RECORD, *opened.format.own_files, *opened.notes.replaced)):
            opened.notes.dropped.setdefault(name, "neither the weights that were read nor a known side file")


def plan_files(opened: Opened, request: Request, measure: Measure | None = None) -> Plan:
    target = plan_tensors(opened, request, measure)
    opened = replace(opened, notes=target.notes)
    weights, notes, format = opened.weights, opened.notes, request.format
    if request.max_shard_size is not None and not format.shards_by_size:
        notes.remarks.append(f"--max-shard-size has no effect: the layout alone decides {format.name}'s files.")
    copied = files_to_copy(opened, request.tokenizer, unpack=format is not opened.format)
    described_in = opened.packing.found.files if opened.packing else []
    if request.dtype is None:
        copied += [Document(path.name, path) for path in described_in]
    else:
        notes.dropped |= {path.name: "it describes the quantized weights" for path in described_in}
    if request.mix is not None and opened.packing is not None:
        notes.remarks.append(REQUANTIZED)
    target = replace(target, side_files=copied, name=opened.name, source_folder=opened.folder, moved=opened.moved)
    target = replace(target, mix=request.mix, skip=request.skip, imatrix=request.imatrix)
    files = [*format.files(target), *copied]
    _note_other_files(opened, copied)
    notes.check_accepted(request.accepted)
    files.append(record_file(format.name, target, weights, request.dtype))
    family, layout = weights.model.family, target.layout
    return Plan(family, opened.format.name, opened.layout, format.name, layout, files, weights.equalities, notes)
