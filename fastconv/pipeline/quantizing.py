"""Decides what happens to quantization on the way out: which weights are quantized, kept packed or dequantized."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fastconv.errors import FastconvError, listed
from fastconv.families.passthrough import is_conv1d
from fastconv.formats.base import Format
from fastconv.io.dtypes import CASTABLE, DType
from fastconv.pipeline.reading import Opened
from fastconv.planning.compose import Composer
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Model, TensorId
from fastconv.planning.pattern import with_whole_rows
from fastconv.planning.placement import RankMap, Slot
from fastconv.planning.plan import Dequantized, Output
from fastconv.quant.reshard import Unsplittable, repacked
from fastconv.quant.schemes import Scheme
from fastconv.quant.stored import QUANTIZATION

MeanScales = Callable[[Sequence[Output]], list[float]]

_IN_BLOCK = re.compile(r"\.[0-9]+\.")
_NOT_LINEAR = re.compile(r"embed|(^|_)emb$|relative_attention_bias|norm|^ln|^w[tp]e$", re.IGNORECASE)
_ROUTERS = ("gate", "router", "shared_expert_gate", "wg")
_FUSED = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "gate_up", "up_proj": "gate_up"}
_ADVICE = "Leave it out with --skip, or choose another scheme."


class Quantizer:
    def __init__(self, opened: Opened, scheme: Scheme | None, skip: str | None, dtype: DType | None) -> None:
        self.opened, self.scheme = opened, scheme
        self.kept = opened.packing if dtype is None else None
        self.chosen: set[TensorId] = set()
        self.left_alone: list[str] = []  # Modules with a matrix.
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
        if scheme is not None:
            self._choose(skip)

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
        if self.scheme is None or not self.chosen:
            return {}
        return {
            QUANTIZATION: self.scheme.config(dtype, *_names_for_loaders(self.opened.weights.model, self.left_alone))
        }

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

    def _choose(self, skip: str | None) -> None:
        """By Hugging Face's modules, whatever the target."""
        assert self.scheme is not None
        weights, notes = self.opened.weights, self.opened.notes
        composer = Composer(weights, weights.model.table, Layout().fitted(weights.model.counts), None)
        rank_map = composer.rank_map(Rank())
        fused: dict[tuple[str, str], set[bool]] = defaultdict(set)
        for slot in composer.slots(rank_map):
            output, module = composer.output(rank_map, slot), slot.key.removesuffix(".weight")
            why = _why_left_alone(weights.model, output, skip)
            if why is None:
                self.scheme.check(output, _ADVICE)
                self.chosen.update(composer.held(rank_map, slot))
            else:
                notes.unquantized[slot.key] = why
                self.left_alone += [module] if len(output.shape) == 2 and module != slot.key else []
            parent, _, name = module.rpartition(".")
            if name in _FUSED:
                fused[parent, _FUSED[name]].add(why is None)
        if mixed := [f"{parent} ({name})" for (parent, name), choices in fused.items() if len(choices) > 1]:
            notes.warnings.append(
                f"--skip leaves {listed(mixed, 2)} partly quantized. vLLM fuses those, and cannot load this."
            )
        if not self.chosen:
            notes.warnings.append("no weight of this model could be quantized, so the output is not quantized.")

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


def _why_left_alone(model: Model, output: Output, skip: str | None) -> str | None:
    module = output.key.removesuffix(".weight")
    name = module.rpartition(".")[2]
    if len(output.shape) != 2 or module == output.key or output.dtype not in CASTABLE or 0 in output.shape:
        return "not the weight of a linear layer"
    if not _IN_BLOCK.search(output.key):
        return "an embedding, a head or another layer outside the repeated blocks"
    if _NOT_LINEAR.search(name):
        return "an embedding or a norm, going by its name"
    if name in _ROUTERS:
        return "a router"
    if is_conv1d(model.config, module):
        return "a Conv1D, which loaders do not treat as a linear layer"
    return (
        "matched by --skip" if skip is not None and (re.search(skip, module) or re.search(skip, output.key)) else None
    )


def _names_for_loaders(model: Model, modules: list[str]) -> tuple[list[str], str | None]:
    """A loader quantizes every linear layer that it is not told to leave, even one that the files lack."""
    if not model.generic:
        return list(dict.fromkeys([*(["lm_head"] if model.ties else []), *modules])), None
    # Which heads the model gets, and which prefix its keys do, depends on the class that loads it.
    tails = [re.escape(match[0]) for module in modules if (match := re.search(r"[^.]*\.[0-9]+\..*", module))]
    return modules, "|".join([r"(?!.*\.[0-9]+\.).*", *(f".*{tail}$" for tail in tails)])
