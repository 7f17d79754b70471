"""Chooses the weights that --quant applies to: those that the consumers of its result can take quantized."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from fastconv.consumers import consumers_of
from fastconv.consumers.ignore_list import BITSANDBYTES, BLOCK_FP8
from fastconv.consumers.transformers import needs_experts_apart
from fastconv.consumers.vllm_models import Observed, observed
from fastconv.errors import FastconvError, listed
from fastconv.io.dtypes import BF16, CASTABLE, DType
from fastconv.io.location import Location
from fastconv.notes import Notes, Risk
from fastconv.pipeline import ignore_lists, stacked_experts
from fastconv.planning.binding import Weights
from fastconv.planning.compose import Composer
from fastconv.planning.layout import Rank
from fastconv.planning.model import Config, TensorId
from fastconv.planning.plan import Output
from fastconv.quant.fp8 import CompressedFp8Block
from fastconv.quant.quantization_config import QUANTIZATION
from fastconv.quant.scheme import Scheme
from fastconv.quant.schemes import SCHEMES
from fastconv.structure import Kind, module_of, structure_of
from fastconv.structure.from_names import in_block
from fastconv.structure.structure import experts_of


def choose(weights: Weights, scheme: Scheme, skip: str | None, notes: Notes) -> Choice:
    """Its scheme and its weights are those given, in the form that suits most consumers."""
    model, in_vllm = weights.model, observed(weights.model.config) or Observed()
    in_other_method = CompressedFp8Block()
    if scheme.method == BLOCK_FP8 and (in_vllm.misreads_fp8 or needs_experts_apart(model, in_other_method.method)):
        scheme = in_other_method
    if needs_experts_apart(model, scheme.method):
        choice = Choice(stacked_experts.apart(weights), scheme, skip)
    else:
        choice = Choice(weights, scheme, skip)
        if choice.stacks and in_vllm.experts_apart and scheme.method != BITSANDBYTES:
            respelled = Choice(stacked_experts.apart(weights), scheme, skip, skipped=choice.skipped_stacks())
            if any(respelled.structure.kinds[key] is Kind.EXPERT for key in respelled.keys) or respelled.is_futile:
                choice = respelled
    choice.report(notes)
    return choice


class Choice:
    """Decides which weights --quant applies to. It works on Hugging Face's names, so every target gets the same.

    keys: The weights to quantize, as `table` stores them.
    groups: The same, together with any that a server fuses them with.
    group_of: For each logical tensor to quantize, the name of its group.
    reasons: Why each other key is left alone.
    """

    def __init__(
        self, weights: Weights, scheme: Scheme, skip: str | None, skipped: Collection[str | None] = ()
    ) -> None:
        """skipped: Modules of experts that `skip` matches under other names."""
        model = weights.model
        self.weights, self.table, self.skip, self._skipped = weights, model.released, skip, skipped
        self.structure = structure_of(model)
        self.consumers = consumers_of(model, self.structure, scheme.config(BF16, []))
        self.stacks = [key for key, kind in self.structure.kinds.items() if kind is Kind.STACKED_EXPERTS]
        self._shared = {*self.structure.ties, *self.structure.ties.values()}

        composer = Composer(weights, self.table, model.unsharded, None)
        rank_map = composer.rank_map(Rank())
        slots = {slot.key: slot for slot in composer.slots(rank_map)}
        self._outputs = outputs = {key: composer.output(rank_map, slot) for key, slot in slots.items()}
        self.reasons = {key: why for key, output in outputs.items() if (why := self._why_left_alone(output))}
        self.keys = {key for key in outputs if key not in self.reasons}
        self._layers = self._joined_layers()
        self._leave(self.reasons, "")
        self._wanted = set(self.keys)
        self.scheme, self._misfits = self._best_variant(scheme)
        self._leave(self._misfits, f"not divisible into {self.scheme.name}'s blocks")
        self.is_futile = self._size(self._with_joined(self._misfits)) > self._size(self.keys)
        self.entries = self._settle_entries(weights.main_dtype())

        self.groups: dict[str, list[Output]] = defaultdict(list)
        self.group_of: dict[TensorId, str] = {}
        for key in filter(self.keys.__contains__, outputs):
            group = self._fused_layer(key)
            self.groups[group].append(outputs[key])
            self.group_of |= dict.fromkeys(composer.held(rank_map, slots[key]), group)

    def config(self, plain: Config, dtype: DType, source: Location | None) -> Config:
        config = {**plain, QUANTIZATION: self.scheme.config(dtype, self.entries)}
        for consumer in self.consumers:
            config = consumer.amended(config, self.keys, source)
        return config

    def warnings(self) -> list[str]:
        """For a folder, which any consumer may load."""
        found = [text for consumer in self.consumers if self.keys for text in consumer.warnings(self.keys)]
        caveats = ((key, self.scheme.caveat(output.shape)) for key, output in self._outputs.items() if key in self.keys)
        return found + [f"{key} {caveat}." for key, caveat in caveats if caveat][:1]

    def report(self, notes: Notes) -> None:
        """Refuses a scheme that leaves more alone than it quantizes."""
        if self.is_futile:
            misfit = self._outputs[self._misfits[0]]
            others = [name for name, other in SCHEMES.items() if not self._best_variant(other)[1]]
            raise FastconvError(
                f"{self.scheme.name} cannot divide most of this model into its blocks, as consumers load it. One such "
                f"weight is {misfit.key}, of shape {list(misfit.shape)}.\n  Leave those out with --skip, or choose "
                f"another scheme. These would fit: {', '.join(others)}."
            )
        if doubt := self.structure.doubt:
            notes.refuse_unless_accepted(Risk.GUESSES, f"{doubt} A loader leaves any other quantized layer unfilled.")
        total = max(self._size(self._outputs), 1)
        notes.quantized_share = self._size(self.keys) / total
        notes.unquantized |= self.reasons
        if not self.keys:
            notes.remarks.append("no weight of this model could be quantized, so the output is not quantized.")
        elif self.skip is not None and not any(map(self._is_skipped, self.structure.kinds)):
            notes.remarks.append(
                f"--skip {self.skip} matches nothing. Names are those in the files, as {min(self.keys)}."
            )
        if experts := [key for key in self.reasons if self.structure.kinds[key] in (Kind.EXPERT, Kind.STACKED_EXPERTS)]:
            share = self._size(experts) / total
            notes.remarks.append(f"{share:.0%} of the model is experts that are not quantized: {listed(experts, 2)}.")

    def skipped_stacks(self) -> set[str | None]:
        return {self.structure.experts_holding(key) for key in self.stacks if self._is_skipped(key)}

    def _why_left_alone(self, output: Output) -> str | None:
        key, structure = output.key, self.structure
        kind = structure.kinds[key]
        if kind not in (Kind.LINEAR, Kind.EXPERT):
            return str(kind.value)
        if output.dtype not in CASTABLE or 0 in output.shape:
            return Kind.OTHER.value
        if not all(in_block(module_of(name)) for name in (key, *structure.names_of(key))):
            return "a layer outside the repeated blocks"
        if self._is_skipped(key):
            return "matched by --skip"
        if key in self._shared:
            return "shared by several layers"
        return next(filter(None, (consumer.why_plain(key) for consumer in self.consumers)), None)

    def _is_skipped(self, key: str) -> bool:
        if self.skip is None:
            return False
        return experts_of(key) in self._skipped or any(re.search(self.skip, name) for name in (key, module_of(key)))

    def _size(self, keys: Iterable[str]) -> int:
        return sum(self._outputs[key].size for key in keys)

    def _fused_layer(self, key: str) -> str:
        return next(filter(None, (consumer.fused_layer(key) for consumer in self.consumers)), key)

    def _joined_layers(self) -> list[list[str]]:
        """The keys that a consumer fuses or stacks. They are all quantized, or none is."""
        layers: dict[str, list[str]] = defaultdict(list)
        for key, kind in self.structure.kinds.items():
            if kind is Kind.EXPERT:
                layers[experts_of(key) or module_of(module_of(module_of(key)))].append(key)
            elif kind is Kind.LINEAR:
                layers[self._fused_layer(key)].append(key)
        return list(layers.values())

    def _with_joined(self, keys: Iterable[str]) -> set[str]:
        given = set(keys)
        return {key for layer in self._layers if not given.isdisjoint(layer) for key in layer if key in self._outputs}

    def _leave(self, keys: Collection[str], why: str) -> None:
        for key in sorted(self._with_joined(keys) & self.keys):
            self.reasons[key] = why if key in keys else "joined with a weight that is left alone"
            self.keys.remove(key)

    def _best_variant(self, scheme: Scheme) -> tuple[Scheme, list[str]]:
        """And the keys that it does not fit."""
        tried = []
        for variant in scheme.variants():
            misfits = [key for key in self._outputs if key in self._wanted and not self._fits(variant, key)]
            tried.append((self._size(self._with_joined(misfits)), variant, misfits))
            if not misfits:
                break
        enough = max(min(lost for lost, _, _ in tried), scheme.tolerated * self._size(self._wanted))
        return next((variant, misfits) for lost, variant, misfits in tried if lost <= enough)

    def _fits(self, scheme: Scheme, key: str) -> bool:
        shape = self._outputs[key].shape
        parts = (rows for consumer in self.consumers if scheme.rows > 1 for rows in consumer.row_parts(key, shape))
        return scheme.fits(shape) and all(rows % scheme.rows == 0 for rows in parts)

    def _settle_entries(self, dtype: DType) -> list[str]:
        """Some consumers take an entry for any name that ends with it, so one entry may cover two modules."""
        while True:
            entries = ignore_lists.entries(self.structure, self.keys, self.scheme.method, self.consumers)
            wrong = ignore_lists.compare(self.consumers, self.keys, self.scheme.config(dtype, entries))
            covered = {key for mismatch in wrong for key in mismatch.keys if key in self.keys}
            if not wrong:
                return entries
            if not covered:
                raise FastconvError(f"{ignore_lists.sentences(wrong)[0]} Choose another scheme.")
            self._leave(covered, "named too like a layer that is left alone for consumers to tell them apart")
