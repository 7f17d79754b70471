"""Chooses the weights that --quant applies to: those that the loaders of its result can take quantized."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from fastconv.consumers.quant_methods import BITSANDBYTES, COMPRESSED_TENSORS
from fastconv.consumers.transformers import is_packed, limits, needs_experts_apart, plain_in_vllm
from fastconv.errors import FastconvError, listed
from fastconv.io.dtypes import BF16, CASTABLE, DType
from fastconv.notes import Notes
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
from fastconv.structure.structure import Region, Structure

_ADVICE = "Leave it out with --skip, or choose another scheme."
_NO_NF4_EXPERTS = "an expert's matrix, which loaders cannot take in NF4"
_FUSED_IN_VLLM = {
    "qkv": ("q_proj", "k_proj", "v_proj"),
    "gate_up": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "qkv_a": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_GROUP_OF = {name: group for group, names in _FUSED_IN_VLLM.items() for name in names}


def method_of(scheme: Scheme) -> str:
    return str(scheme.config(BF16, [])["quant_method"])


def spelled_for(model: Model, method: object) -> Model:
    """The model, to be written as loaders expect it under this `quant_method`."""
    if model.untabled or not needs_experts_apart(model, method):
        return model
    return replace(model, spellings=Spellings(model.table, model.table))


def _fused_group(key: str) -> str | None:
    parent, _, name = module_of(key).rpartition(".")
    return f"{parent} ({_GROUP_OF[name]})" if name in _GROUP_OF else None


def _keeps_rows(region: Region) -> bool:
    return region.axes == (0, 1) and region.start[1] == region.offset[1] == 0


class Choice:
    """By Hugging Face's modules, whatever the target.

    tensors: The logical tensors to quantize.
    keys: The same, as `table` stores them.
    groups: Those weights again, together with any that a server fuses them with.
    """

    def __init__(self, weights: Weights, scheme: Scheme, skip: str | None, notes: Notes) -> None:
        model = weights.model
        self.table = table = model.released
        self.model, self.scheme, self.skip = model, scheme, skip
        self.method = method_of(scheme)
        self.packed = is_packed(scheme.config(BF16, []))
        self.structure: Structure = structure_of(model, notes.warnings, table=table)
        self.plain_in_vllm = plain_in_vllm(model.config)
        self.shared = {*self.structure.ties, *self.structure.ties.values()}

        composer = Composer(weights, table, model.unsharded, None)
        rank_map = composer.rank_map(Rank())
        slots = {slot.key: slot for slot in composer.slots(rank_map)}
        outputs = {key: composer.output(rank_map, slot) for key, slot in slots.items()}
        self.reasons = {key: why for key, output in outputs.items() if (why := self._why_left_alone(output))}
        self.keys = {key for key in outputs if key not in self.reasons}
        self._keep_experts_alike(notes)
        self.entries = self._settle_entries(weights.main_dtype())
        self.tensors: set[TensorId] = set()
        self.groups: dict[str, list[Output]] = defaultdict(list)
        self.group_of: dict[TensorId, str] = {}
        for key in filter(self.keys.__contains__, outputs):
            check_fits(scheme, outputs[key], _ADVICE)
            held, group = composer.held(rank_map, slots[key]), _fused_group(key) or key
            self.tensors.update(held)
            self.groups[group].append(outputs[key])
            self.group_of |= dict.fromkeys(held, group)

        total = sum(output.size for output in outputs.values())
        notes.quantized_share = sum(outputs[key].size for key in self.keys) / max(total, 1)
        notes.unquantized |= self.reasons
        notes.warnings += self._warnings(outputs, total)

    def config(self, dtype: DType) -> dict[str, Any]:
        return self.scheme.config(dtype, self.entries)

    def caveats(self, dtype: DType) -> list[str]:
        """Warnings for a folder, which may be meant for transformers."""
        found = limits(self.model, self.structure, self.keys, self.config(dtype), dtype) if self.keys else ()
        return [f"transformers 5 fails on this model as {self.scheme.name}, or misreads it: {why}." for why in found]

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
        if key in structure.fp32 or self.plain_in_vllm.search(module):
            return "a layer that loaders keep in full precision"
        if kind is Kind.EXPERT:
            stacked_on_load = not needs_experts_apart(self.model, self.method)
            return _NO_NF4_EXPERTS if self.method == BITSANDBYTES and stacked_on_load else None
        if key in structure.rearranged and not self._survives_rearranging(key):
            return "split or rearranged by transformers as it loads"
        # Under the other methods transformers swaps the whole layer for one that holds codes.
        if self.method != COMPRESSED_TENSORS:
            if any(name.endswith("weight") for name in in_memory):
                return "named like a weight, which transformers takes it for"
            if any(name in structure.subclassed for name in in_memory):
                return "a linear layer of the model's own, which transformers does not replace"
            if any(name in structure.read_directly for name in in_memory):
                return "read directly by the model's code, which would get the codes"
        return None

    def _survives_rearranging(self, key: str) -> bool:
        """transformers splits or joins a weight's scales as it does the weight, which is right only for whole rows."""
        if self.method != COMPRESSED_TENSORS or self.packed:
            return False
        regions = [self.structure.regions.get(name) for name in self.structure.names_of(key)]
        return all(boxes and all(_keeps_rows(box) for box in boxes) for boxes in regions)

    def _is_skipped(self, key: str) -> bool:
        return self.skip is not None and any(re.search(self.skip, name) for name in (key, module_of(key)))

    def _leave(self, keys: list[str], why: str) -> None:
        self.reasons |= dict.fromkeys(keys, why)
        self.keys.difference_update(keys)

    def _keep_experts_alike(self, notes: Notes) -> None:
        """Loaders stack a layer's experts, so they are all quantized or none is."""
        groups: dict[str | None, list[str]] = defaultdict(list)
        for key, kind in self.structure.kinds.items():
            if kind is Kind.EXPERT:
                groups[experts_of(key) or module_of(module_of(module_of(key)))].append(key)
        mixed = [name for name, keys in groups.items() if len({key in self.keys for key in keys}) > 1]
        for name in mixed:
            self._leave([key for key in groups[name] if key in self.keys], "stacked with an expert that is skipped")
        if mixed:
            notes.warnings.append(
                f"--skip matches only some matrices of {listed(list(map(str, mixed)), 2)}. Loaders need a layer's "
                "experts alike, so none of them is quantized."
            )

    def _settle_entries(self, dtype: DType) -> list[str]:
        """transformers takes an entry for any name that ends with it, so one entry may cover two modules."""
        while True:
            entries = ignore_lists.entries(self.structure, self.keys, self.method)
            config = self.scheme.config(dtype, entries)
            wrong = list(ignore_lists.compare(self.structure, self.keys, config))
            covered = [key for mismatch in wrong for key in mismatch.keys if key in self.keys]
            if not wrong:
                return entries
            if not covered:
                raise FastconvError(f"{ignore_lists.sentences(wrong)[0]} Choose another scheme.")
            self._leave(covered, "named too like a layer that is left alone for loaders to tell them apart")

    def _warnings(self, outputs: dict[str, Output], total: int) -> list[str]:
        if not self.keys:
            return ["no weight of this model could be quantized, so the output is not quantized."]
        warnings = []
        if self.skip is not None and not any(map(self._is_skipped, self.structure.kinds)):
            warnings.append(f"--skip {self.skip} matches nothing. Names are those in the files, as {min(self.keys)}.")
        caveats = ((key, self.scheme.caveat(output.shape)) for key, output in outputs.items() if key in self.keys)
        warnings += [f"{key} {caveat}." for key, caveat in caveats if caveat][:1]
        if mixed := self._partly_fused():
            warnings.append(f"{listed(mixed, 2)} is left partly quantized. vLLM fuses those, and cannot load this.")
        experts = [key for key, why in self.reasons.items() if why in (Kind.STACKED_EXPERTS.value, _NO_NF4_EXPERTS)]
        if experts:
            share = sum(outputs[key].size for key in experts) / total
            warnings.append(
                f"loaders cannot take this model's experts as {self.scheme.name}, so they stay as they are and are "
                f"listed as ignored: {listed(experts, 2)}, which is {share:.0%} of the model."
            )
        return warnings

    def _partly_fused(self) -> list[str]:
        choices: dict[str, set[bool]] = defaultdict(set)
        for key in self.structure.matrices:
            if group := _fused_group(key):
                choices[group].add(key in self.keys)
        return sorted(group for group, chosen in choices.items() if len(chosen) > 1)
