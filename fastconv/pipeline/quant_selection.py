"""Chooses the weights that --quant applies to: those that the loaders of its result can take quantized."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fastconv.consumers import consumers_of
from fastconv.consumers.transformers import needs_experts_apart
from fastconv.errors import FastconvError, listed
from fastconv.io.dtypes import BF16, CASTABLE, DType
from fastconv.notes import Notes, Risk
from fastconv.pipeline import ignore_lists
from fastconv.planning.binding import Weights
from fastconv.planning.compose import Composer
from fastconv.planning.layout import Rank
from fastconv.planning.model import Model, Spellings, TensorId
from fastconv.planning.plan import Output
from fastconv.quant.scheme import Scheme
from fastconv.quant.schemes import check_fits
from fastconv.structure import Kind, module_of, structure_of
from fastconv.structure.from_names import experts_of, in_block
from fastconv.structure.structure import Structure

_ADVICE = "Leave it out with --skip, or choose another scheme."


def method_of(scheme: Scheme) -> str:
    return str(scheme.config(BF16, [])["quant_method"])


def spelled_for(model: Model, method: object) -> Model:
    """The model, to be written as loaders expect it under this `quant_method`."""
    if model.untabled or not needs_experts_apart(model, method):
        return model
    return replace(model, spellings=Spellings(model.table, model.table))


class Choice:
    """Decides which weights --quant applies to. It works on Hugging Face's names, so every target gets the same.

    tensors: The logical tensors to quantize.
    keys: The same, as `table` stores them.
    groups: Those weights again, together with any that a server fuses them with.
    """

    def __init__(self, weights: Weights, scheme: Scheme, skip: str | None, notes: Notes) -> None:
        model = weights.model
        self.table = table = model.released
        self.model, self.scheme, self.skip = model, scheme, skip
        self.method = method_of(scheme)
        doubts: list[str] = []
        self.structure: Structure = structure_of(model, doubts, table=table)
        for doubt in doubts:
            notes.refuse_unless_accepted(Risk.GUESSES, f"{doubt} A loader leaves any other quantized layer unfilled.")
        self.consumers = consumers_of(model, self.structure, scheme.config(BF16, []))
        self.shared = {*self.structure.ties, *self.structure.ties.values()}

        composer = Composer(weights, table, model.unsharded, None)
        rank_map = composer.rank_map(Rank())
        slots = {slot.key: slot for slot in composer.slots(rank_map)}
        outputs = {key: composer.output(rank_map, slot) for key, slot in slots.items()}
        self.reasons = {key: why for key, output in outputs.items() if (why := self._why_left_alone(output))}
        self.keys = {key for key in outputs if key not in self.reasons}
        self.entries = self._settle_entries(weights.main_dtype())
        self.tensors: set[TensorId] = set()
        self.groups: dict[str, list[Output]] = defaultdict(list)
        self.group_of: dict[TensorId, str] = {}
        for key in filter(self.keys.__contains__, outputs):
            check_fits(scheme, outputs[key], _ADVICE)
            held, group = composer.held(rank_map, slots[key]), self._fused_layer(key)
            self.tensors.update(held)
            self.groups[group].append(outputs[key])
            self.group_of |= dict.fromkeys(held, group)

        total = sum(output.size for output in outputs.values())
        notes.quantized_share = sum(outputs[key].size for key in self.keys) / max(total, 1)
        notes.unquantized |= self.reasons
        notes.remarks += self._remarks(outputs, total)
        caveats = ((key, scheme.caveat(output.shape)) for key, output in outputs.items() if key in self.keys)
        notes.warnings += [f"{key} {caveat}." for key, caveat in caveats if caveat][:1]

    def config(self, dtype: DType) -> dict[str, Any]:
        return self.scheme.config(dtype, self.entries)

    def warnings(self, dtype: DType) -> list[str]:
        """For a folder, which any consumer may load."""
        return [text for consumer in self.consumers if self.keys for text in consumer.warnings(self.keys, dtype)]

    def _why_left_alone(self, output: Output) -> str | None:
        key, structure = output.key, self.structure
        kind, module = structure.kinds[key], module_of(key)
        in_memory = [module_of(name) for name in structure.names_of(key)]
        if kind not in (Kind.LINEAR, Kind.EXPERT):
            return str(kind.value)
        if output.dtype not in CASTABLE or 0 in output.shape:
            return Kind.OTHER.value
        if not all(map(in_block, (module, *in_memory))):
            return "a layer outside the repeated blocks"
        if self._is_skipped(key):
            return "matched by --skip"
        if key in self.shared:
            return "shared by several layers"
        return next(filter(None, (consumer.why_plain(key) for consumer in self.consumers)), None)

    def _fused_layer(self, key: str) -> str:
        return next(filter(None, (consumer.fused_layer(key) for consumer in self.consumers)), key)

    def _is_skipped(self, key: str) -> bool:
        return self.skip is not None and any(re.search(self.skip, name) for name in (key, module_of(key)))

    def _leave(self, keys: list[str], why: str) -> None:
        self.reasons |= dict.fromkeys(keys, why)
        self.keys.difference_update(keys)

    def _keep_layers_alike(self) -> None:
        """What a consumer fuses or stacks is all quantized, or none of it is."""
        layers: dict[str, list[str]] = defaultdict(list)
        for key, kind in self.structure.kinds.items():
            if kind is Kind.EXPERT:
                layers[experts_of(key) or module_of(module_of(module_of(key)))].append(key)
            elif kind is Kind.LINEAR:
                layers[self._fused_layer(key)].append(key)
        for keys in layers.values():
            if not self.keys.issuperset(keys):
                self._leave([key for key in keys if key in self.keys], "joined with a weight that is left alone")

    def _settle_entries(self, dtype: DType) -> list[str]:
        """transformers takes an entry for any name that ends with it, so one entry may cover two modules."""
        while True:
            self._keep_layers_alike()
            entries = ignore_lists.entries(self.structure, self.keys, self.method)
            config = self.scheme.config(dtype, entries)
            wrong = ignore_lists.compare(self.consumers, self.keys, config)
            covered = [key for mismatch in wrong for key in mismatch.keys if key in self.keys]
            if not wrong:
                return entries
            if not covered:
                raise FastconvError(f"{ignore_lists.sentences(wrong)[0]} Choose another scheme.")
            self._leave(covered, "named too like a layer that is left alone for loaders to tell them apart")

    def _remarks(self, outputs: dict[str, Output], total: int) -> Iterator[str]:
        if not self.keys:
            yield "no weight of this model could be quantized, so the output is not quantized."
        elif self.skip is not None and not any(map(self._is_skipped, self.structure.kinds)):
            yield f"--skip {self.skip} matches nothing. Names are those in the files, as {min(self.keys)}."
        experts = [key for key in self.reasons if self.structure.kinds[key] in (Kind.EXPERT, Kind.STACKED_EXPERTS)]
        if experts:
            share = sum(outputs[key].size for key in experts) / total
            yield f"experts that make up {share:.0%} of the model are not quantized: {listed(experts, 2)}."
