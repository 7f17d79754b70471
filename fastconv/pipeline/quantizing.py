"""Decides what happens to quantization on the way out: which weights are quantized, kept packed or dequantized."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fastconv.errors import FastconvError
from fastconv.formats.base import Format
from fastconv.io.dtypes import DType
from fastconv.pipeline.choosing import Choice, method_of, spelled_for
from fastconv.pipeline.reading import Opened
from fastconv.planning.compose import Composer
from fastconv.planning.layout import Rank
from fastconv.planning.model import TensorId
from fastconv.planning.pattern import with_whole_rows
from fastconv.planning.placement import RankMap, Slot
from fastconv.planning.plan import Dequantized, Output
from fastconv.quant.reshard import Unsplittable, repacked
from fastconv.quant.schemes import Scheme
from fastconv.quant.stored import QUANTIZATION

MeanScales = Callable[[Sequence[Output]], list[float]]


class Quantizer:
    def __init__(self, opened: Opened, scheme: Scheme | None, skip: str | None, dtype: DType | None) -> None:
        self.opened, self.scheme = opened, scheme
        self.kept = opened.packing if dtype is None else None
        if opened.packing is not None:
            if opened.packing.unsupported and dtype is not None:
                raise FastconvError(
                    f"fastconv cannot dequantize {opened.packing.unsupported}. Start from the unquantized model."
                )
            if scheme is not None and dtype is None:
                raise FastconvError(
                    "the source is quantized already. Leave out --quant to keep it as it is, or add --dtype bf16 "
                    "to dequantize it and quantize again, which loses precision."
                )
            if scheme is not None:
                opened.notes.warnings.append("the source was quantized, so the errors of both quantizations add up.")
        method = method_of(scheme) if scheme else self.kept.config.get("quant_method") if self.kept else None
        opened.weights.model = spelled_for(opened.weights.model, method)
        self.choice = Choice(opened.weights, scheme, skip, opened.notes) if scheme else None
        self.chosen: set[TensorId] = self.choice.tensors if self.choice else set()

    def check_target(self, format: Format, place: str) -> None:
        if place in format.quantized:
            return
        if self.kept is not None:
            raise FastconvError(
                f"the source is quantized, and {format.name} cannot hold that. Dequantize it with --dtype bf16."
            )
        if self.scheme is not None:
            raise FastconvError(f"{format.name} {place} cannot hold quantized weights. Use --to hf with --quant.")

    def config(self, dtype: DType) -> dict[str, Any]:
        if self.kept is not None:
            return {QUANTIZATION: self.kept.config}
        return {QUANTIZATION: self.choice.config(dtype)} if self.choice and self.chosen else {}

    def outputs(self, composer: Composer, rank: Rank, means: MeanScales | None) -> list[Output]:
        rank_map = composer.rank_map(rank)
        planned = [(slot, composer.output(rank_map, slot)) for slot in composer.slots(rank_map)]
        if self.kept is not None:
            packs = self.kept.packs
            return [
                stored
                for _, output in planned
                for stored in (
                    repacked(output, packs)
                    if any(isinstance(c.storage, Dequantized) for c in output.copies)
                    else [output]
                )
            ]
        if self.scheme is None:
            return [output for _, output in planned]
        chosen = [(slot, output) for slot, output in planned if self._wanted(composer, rank_map, slot, output)]
        offsets = means([output for _, output in chosen]) if means and self.scheme.needs_mean else [0.0] * len(chosen)
        quantized = {
            slot.key: self._quantized(self.scheme, composer, rank_map, slot, output, offset)
            for (slot, output), offset in zip(chosen, offsets, strict=True)
        }
        return [stored for slot, output in planned for stored in quantized.get(slot.key, [output])]

    def _wanted(self, composer: Composer, rank_map: RankMap, slot: Slot, output: Output) -> bool:
        """Also checks that quantizing this tensor equals quantizing whole modules and then laying them out."""
        assert self.scheme is not None
        held = composer.held(rank_map, slot)
        if not self.chosen.intersection(held):
            return False
        if not self.chosen.issuperset(held):
            raise FastconvError(
                f"{slot.key} fuses modules of which --skip matches only some. Skip all of them or none."
            )
        if rank_map.layout.tp == 1 and slot.row in rank_map.model.table.rows:
            return True
        rows = [volume // output.shape[-1] for volume in composer.volumes(rank_map, slot)]
        cut = len(held) > 1 or rank_map.layout.tp > 1
        if (
            not self.scheme.fits(output.shape)
            or any(count % self.scheme.rows for count in rows)
            or (cut and self.scheme.needs_mean)
        ):
            raise Unsplittable(f"{slot.key} would cut or join weights that share a scale under {self.scheme.name}.")
        return True

    def _quantized(
        self, scheme: Scheme, composer: Composer, rank_map: RankMap, slot: Slot, output: Output, offset: float
    ) -> list[Output]:
        pattern = with_whole_rows(slot.row.pattern)
        if scheme.columns or rank_map.layout.tp == 1 or pattern == slot.row.pattern:
            return scheme.outputs(output, offset=offset)
        # A row's scale depends on the columns of every rank.
        whole, columns = (
            composer.output(rank_map, slot._replace(row=replace(slot.row, pattern=pattern))),
            output.shape[-1],
        )
        return scheme.outputs(whole, range(rank_map.rank.tp * columns, (rank_map.rank.tp + 1) * columns))
