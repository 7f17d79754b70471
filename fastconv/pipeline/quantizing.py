"""What happens to quantization on the way out: weights are quantized, kept packed or dequantized."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from fastconv.consumers.ignore_list import BITSANDBYTES
from fastconv.consumers.transformers import GUARD, needs_experts_apart
from fastconv.consumers.vllm_models import observed
from fastconv.errors import FastconvError, listed
from fastconv.formats.base import Format
from fastconv.io.dtypes import DType
from fastconv.notes import Risk
from fastconv.pipeline.source import Opened
from fastconv.pipeline.stacked_experts import apart, stacked
from fastconv.planning.binding import Weights, is_computed
from fastconv.planning.compose import Composer
from fastconv.planning.layout import Rank
from fastconv.planning.model import HF, Config, TensorId
from fastconv.planning.pattern import with_whole_rows
from fastconv.planning.placement import RankMap, Slot
from fastconv.planning.plan import Output, Statistic
from fastconv.quant.module import Unsplittable
from fastconv.quant.reshard import is_packed, repacked
from fastconv.quant.scheme import Scheme
from fastconv.quant.stored import StoredQuantization, check_not_quantized

if TYPE_CHECKING:  # It brings every consumer along, which only quantizing needs.
    from fastconv.pipeline.quant_selection import Choice

Measure = Callable[[Statistic, Sequence[Output]], list[float]]  # Reads weights, for a scheme's first pass.

REQUANTIZED = "the source was quantized, so the errors of both quantizations add up."


class _Planned(NamedTuple):
    """A stored tensor before it is quantized, and the logical tensors in it."""

    slot: Slot
    output: Output
    held: list[TensorId]


class Quantizer:
    def __init__(self, opened: Opened, scheme: Scheme | None, skip: str | None, dtype: DType | None) -> None:
        self.opened = opened
        self.kept = opened.packing if dtype is None else None
        _check_source(opened, scheme, dtype)
        weights = _respelled(opened, self.kept)
        self.choice: Choice | None = None
        if scheme:
            from fastconv.pipeline.quant_selection import choose

            self.choice = choose(weights, scheme, skip, opened.notes)
        self.weights = self.choice.weights if self.choice else weights
        self._largest: dict[str, float] = {}  # By fused group.

    def check_target(self, format: Format, place: str) -> None:
        if self.kept is not None and not self.kept.portable:
            raise FastconvError("the source's quantized weights cannot be carried over. Dequantize with --dtype bf16.")
        if self.kept is not None and (place not in format.quantized or (self.kept.opaque and format.name != HF)):
            raise FastconvError(
                f"the source is quantized, and {format.name} cannot hold that. Dequantize it with --dtype bf16."
            )
        if self.choice is not None and place not in format.quantized:
            raise FastconvError(f"{format.name} {place} cannot hold quantized weights. Use --to hf with --quant.")
        if self.choice is not None and place == "files":
            self.opened.notes.warnings += self.choice.warnings()
            if "_class_name" in self.weights.model.config and self.choice.scheme.method != BITSANDBYTES:
                message = f"diffusers cannot load {self.choice.scheme.name}. Pass --quant nf4 or nf4-double."
                self.opened.notes.refuse_unless_accepted(Risk.UNLOADABLE, message)

    def config(self, plain: Config, dtype: DType) -> Config:
        if self.kept is not None:
            return self.kept.config_for_copy(self.weights.model.config, plain)
        plain = {name: value for name, value in plain.items() if name not in GUARD or value != GUARD[name]}
        if self.opened.packing is not None:
            plain.pop("expert_dtype", None)  # DeepSeek-V4 keeps this part of its quantization apart.
        return self.choice.config(plain, dtype, self.opened.folder) if self.choice and self.choice.group_of else plain

    def outputs(self, composer: Composer, rank: Rank, measure: Measure | None) -> list[Output]:
        """Without `measure`, a placeholder stands in for what a first pass would find."""
        rank_map = composer.rank_map(rank)
        slots = composer.slots(rank_map)
        outputs = [composer.output(rank_map, slot) for slot in slots]
        if self.kept is not None:
            return [stored for output in outputs for stored in (repacked(output) if is_packed(output) else [output])]
        if self.choice is None:
            return outputs
        planned = [
            _Planned(slot, output, composer.held(rank_map, slot)) for slot, output in zip(slots, outputs, strict=True)
        ]
        chosen = [tensor for tensor in planned if _is_chosen(self.choice, tensor)]
        for tensor in chosen:
            _check_layout(self.choice, composer, rank_map, tensor)
        measured = self._first_pass(self.choice, chosen, measure)
        quantized = {
            tensor.slot.key: _quantized(self.choice.scheme, composer, rank_map, tensor, number)
            for tensor, number in zip(chosen, measured, strict=True)
        }
        return [stored for tensor in planned for stored in quantized.get(tensor.slot.key, [tensor.output])]

    def _first_pass(self, choice: Choice, chosen: Sequence[_Planned], measure: Measure | None) -> list[float]:
        statistic = choice.scheme.statistic
        if statistic is None or measure is None:
            return [0.0] * len(chosen)
        if statistic == "mean":
            return measure(statistic, [tensor.output for tensor in chosen])
        # Of whole modules, and of all that a server fuses, whichever part of them this rank holds.
        groups = [choice.group_of[tensor.held[0]] for tensor in chosen]
        new = [group for group in dict.fromkeys(groups) if group not in self._largest]
        found = iter(measure(statistic, [member for group in new for member in choice.groups[group]]))
        for group in new:
            self._largest[group] = max([next(found) for _ in choice.groups[group]])
        return [self._largest[group] for group in groups]


def _respelled(opened: Opened, kept: StoredQuantization | None) -> Weights:
    """Experts that are released stacked lie apart while they are quantized, and are stacked when they no longer are."""
    weights = opened.weights
    record = observed(weights.model.config) if opened.packing else None
    if record is None or not record.stacked_as:
        return weights
    if weights.model.untabled:
        return weights if kept else stacked(weights, record.stacked_as, record.transposed)
    if kept is None:
        return weights
    experts = (weights.tensors[id] for id in weights.tensors if id.part.startswith("expert_down."))
    is_apart = needs_experts_apart(weights.model, kept.config.get("quant_method")) or any(map(is_computed, experts))
    return apart(weights) if is_apart else weights


def _check_source(opened: Opened, scheme: Scheme | None, dtype: DType | None) -> None:
    if opened.packing is None:
        for shard in opened.shards if dtype or scheme else ():
            check_not_quantized(shard.tensors, opened.notes.remarks)
        return
    if opened.packing.unsupported and (dtype is not None or not opened.packing.portable):
        raise FastconvError(
            f"fastconv cannot dequantize {opened.packing.unsupported}. Start from the unquantized model."
        )
    if scheme is not None and dtype is None:
        raise FastconvError(
            "the source is quantized already. Leave out --quant to keep it as it is, or add --dtype bf16 "
            "to dequantize it and quantize again, which loses precision."
        )
    if scheme is not None:
        opened.notes.remarks.append(REQUANTIZED)


def _is_chosen(choice: Choice, tensor: _Planned) -> bool:
    chosen = sum(map(choice.group_of.__contains__, tensor.held))
    if 0 < chosen < len(tensor.held):
        raise FastconvError(f"{tensor.slot.key} fuses modules of which only some are quantized. Skip them all.")
    return chosen > 0


def _cuts_columns(rank_map: RankMap, slot: Slot) -> bool:
    return rank_map.layout.tp > 1 and with_whole_rows(slot.row.pattern) != slot.row.pattern


def _check_layout(choice: Choice, composer: Composer, rank_map: RankMap, tensor: _Planned) -> None:
    """Quantizing this tensor must equal quantizing whole modules and then laying them out."""
    scheme, (slot, output, held) = choice.scheme, tensor
    if scheme.statistic == "largest":
        _check_one_group(choice, composer, tensor)
    if rank_map.layout.tp == 1 and slot.row in choice.table.rows:
        return
    columns = output.shape[-1]
    *inner, last = volumes = composer.volumes(rank_map, slot)
    ends_with_its_module = last == prod(rank_map.model.parts[held[-1].part].shape)
    cuts_rows = any(volume // columns % scheme.rows for volume in (inner if ends_with_its_module else volumes))
    cuts_columns = _cuts_columns(rank_map, slot) and columns % (scheme.columns or 1) != 0
    is_whole = len(held) == 1 and rank_map.layout.tp == 1
    if cuts_rows or cuts_columns or not scheme.fits(output.shape) or (scheme.statistic == "mean" and not is_whole):
        raise Unsplittable(f"{slot.key} would cut or join weights that share a scale under {scheme.name}.")


def _check_one_group(choice: Choice, composer: Composer, tensor: _Planned) -> None:
    group, *others = dict.fromkeys(choice.group_of[held] for held in tensor.held)
    if others:
        raise Unsplittable(f"{tensor.slot.key} would join weights that each have a global scale of their own.")
    members = choice.groups[group]
    if composer.dtype is None and len({member.dtype for member in members}) > 1:
        keys = listed([member.key for member in members])
        raise FastconvError(f"{keys} share a scale under {choice.scheme.name}, but differ in dtype. Add --dtype.")


def _quantized(scheme: Scheme, composer: Composer, rank_map: RankMap, tensor: _Planned, number: float) -> list[Output]:
    slot = tensor.slot
    if scheme.columns or not _cuts_columns(rank_map, slot):
        return scheme.outputs(tensor.output, measured=number)
    # A row's scale depends on the columns of every rank.
    whole_rows = replace(slot.row, pattern=with_whole_rows(slot.row.pattern))
    columns = tensor.output.shape[-1]
    keep = range(rank_map.rank.tp * columns, (rank_map.rank.tp + 1) * columns)
    return scheme.outputs(composer.output(rank_map, slot._replace(row=whole_rows)), keep)
