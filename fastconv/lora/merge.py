"""Merges an adapter into a model: each weight that it changes is read from then on as the changed one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from fastconv.errors import FastconvError
from fastconv.formats.base import Compare
from fastconv.io.dtypes import CASTABLE, FP32, DType
from fastconv.io.view import View
from fastconv.lora.adapter import Adapter, Tokens
from fastconv.lora.remodel import become_classifier, check_filled, resize_vocabulary, untie
from fastconv.lora.updates import Update, find_updates, note_idle, updated, updated_bias
from fastconv.lora.weight_edits import EditedWeight, EditedWeights
from fastconv.notes import Notes, Risk
from fastconv.pipeline.source import Opened
from fastconv.planning.model import HEAD
from fastconv.planning.plan import Output
from fastconv.structure import Kind, module_of
from fastconv.structure.precision import sparing_fp32


@dataclass
class _Changes:
    """What the adapter does to one parameter, in the order in which it applies."""

    trained: View | None = None
    copied: View | None = None
    tokens: Tokens | None = None
    updates: list[Update] = field(default_factory=list)

    @property
    def whole(self) -> View | None:
        return self.copied or self.trained


def merge(opened: Opened, adapter: Adapter, dtype: DType | None) -> None:
    """Changes `opened.weights`. Sums are rounded once, to `dtype` or else to each weight's own."""
    weights, notes, compare = opened.weights, opened.notes, opened.compare
    original = weights.model
    become_classifier(weights, adapter, notes)
    parameters = EditedWeights(weights, adapter.origin)
    ties = _true_ties(parameters, compare)
    if sizes := _vocabulary_sizes(adapter, parameters):
        resize_vocabulary(weights, *sizes, notes)
        parameters = EditedWeights(weights, adapter.origin)

    changes = _find_changes(adapter, parameters, notes)
    pairs = _share_through_ties(changes, ties, parameters, adapter.settings.keeps_ties)
    if not all(_has_same_effect(embedding, other, compare) for embedding, other in pairs):
        untie(weights, ties, notes)
        parameters = EditedWeights(weights, adapter.origin)
    else:
        for copy in ties:
            if not parameters.is_stored(copy):
                changes.pop(parameters.stored_as(copy).name, None)

    targets = [(parameters.require(name), change) for name, change in changes.items()]
    may_be_tied = any(parameter.kind in (Kind.EMBEDDING, Kind.HEAD) for parameter, _ in targets)
    if may_be_tied and (doubt := parameters.structure.doubt):
        notes.refuse_unless_accepted(Risk.GUESSES, f"{doubt} {adapter.origin} changes an embedding or a head.")
    for parameter, change in targets:
        _replace(parameter, change)
    if weights.model is not original:
        check_filled(weights, adapter.origin)
    spared = sparing_fp32(weights, dtype, for_hf=False).full_precision
    written = [parameter for parameter, _ in targets]
    for parameter, change in targets:
        for update in change.updates:
            written += _add(parameters, parameter, update, _result_dtype(parameter, dtype, spared))
    # Only now, so that no weight is rounded before its update is added.
    for parameter, result in [(parameter, _result_dtype(parameter, dtype, spared)) for parameter in written]:
        parameter.round_to(result)

    factors = [(u.factors.b, u.factors.a, u.scale) for _, change in targets for u in change.updates]
    note_idle(opened, adapter.origin, factors, adapter.settings.alpha_is_given)


def _result_dtype(parameter: EditedWeight, dtype: DType | None, spared: Collection[str]) -> DType:
    own = parameter.dtype
    is_spared = own == FP32 and any(id.part in spared for id in parameter.ids)
    return own if dtype is None or is_spared or own not in CASTABLE else dtype


def _vocabulary_sizes(adapter: Adapter, parameters: EditedWeights) -> tuple[int, int] | None:
    """The rows of the embedding and of the adapter's, if training added or removed tokens."""
    saved = [(name, view.shape[0]) for name, view in (*adapter.trained.items(), *adapter.copied.items()) if view.shape]
    for name, rows in saved:
        parameter = parameters.require(name)
        if parameter.kind in (Kind.EMBEDDING, Kind.HEAD) and rows != parameter.shape[0] and rows > 1:
            return parameter.shape[0], rows
    for name, tokens in adapter.tokens.items():
        rows = parameters.require(name).shape[0]
        if max(tokens.indices) >= rows:
            return rows, max(tokens.indices) + 1
    return None


def _find_changes(adapter: Adapter, parameters: EditedWeights, notes: Notes) -> dict[str, _Changes]:
    changes: dict[str, _Changes] = defaultdict(_Changes)
    for name, view in adapter.trained.items():
        changes[parameters.require(name).name].trained = view
    for name, view in adapter.copied.items():
        changes[parameters.require(name).name].copied = view
    for name, tokens in adapter.tokens.items():
        changes[parameters.require(name).name].tokens = tokens
    for parameter, update in find_updates(adapter, parameters, notes):
        changes[parameter.name].updates.append(update)
    return changes


def _true_ties(parameters: EditedWeights, compare: Compare | None) -> dict[str, str]:
    """transformers does not tie a copy that is stored with other values."""

    def holds(copy: str, original: str) -> bool:
        if parameters.structure.basis == "table":  # Any others are copies in layers that transformers does not load.
            return parameters.stored_as(copy).ids[0].part == HEAD
        if not parameters.is_stored(copy):
            return True
        return _same([parameters.stored_as(copy).read()], [parameters.stored_as(original).read()], compare)

    return {copy: original for copy, original in parameters.structure.ties.items() if holds(copy, original)}


def _share_through_ties(
    changes: dict[str, _Changes], ties: Mapping[str, str], parameters: EditedWeights, keeps_ties: bool
) -> list[tuple[_Changes, _Changes]]:
    """Adds the changes that reach a parameter through a tie. Returns those of each tied pair, which may now differ."""
    pairs = []
    for original in dict.fromkeys(ties.values()):
        keys = [original, *(copy for copy in ties if ties[copy] == original)]
        tied = [parameters.stored_as(key) for key in keys]
        if any(parameter.name in changes for parameter in tied):
            tied.sort(key=lambda parameter: parameter.kind is not Kind.EMBEDDING)
            embedding, *others = [changes[parameter.name] for parameter in tied]
            for other in others:
                _share(embedding, other, keeps_ties)
                pairs.append((embedding, other))
    return pairs


def _share(embedding: _Changes, other: _Changes, keeps_ties: bool) -> None:
    """A low-rank update or a copied module reaches no further than its own module, unless the adapter says so."""
    embedding.trained = embedding.trained or other.trained
    other.trained = other.trained or embedding.trained
    other.tokens = other.tokens or embedding.tokens
    if keeps_ties and embedding.copied:
        other.copied = other.copied or embedding.copied
    elif keeps_ties:
        other.updates = other.updates or embedding.updates


def _has_same_effect(a: _Changes, b: _Changes, compare: Compare | None) -> bool:
    def numbers(change: _Changes) -> object:
        updates = [(update.scale, update.factors.magnitudes, update.factors.bias) for update in change.updates]
        return change.whole is None, change.tokens and list(change.tokens.indices), updates

    def tensors(change: _Changes) -> list[Output]:
        views = [view for view in (change.whole, change.tokens and change.tokens.rows) if view]
        return [*(Output.of("", view) for view in views), *(side for u in change.updates for side in u.sides())]

    return numbers(a) == numbers(b) and _same(tensors(a), tensors(b), compare)


def _same(first: Sequence[Output], second: Sequence[Output], compare: Compare | None) -> bool:
    """Without `compare`, tensors of one shape are taken to be equal."""
    if [output.shape for output in first] != [output.shape for output in second]:
        return False
    return compare is None or compare(list(zip(first, second, strict=True)))


def _replace(parameter: EditedWeight, change: _Changes) -> None:
    """peft loads these into the model's own parameter, so they take its dtype."""
    if change.whole:
        _check_fits(parameter, change.whole, parameter.shape)
        parameter.write(change.whole)
    if change.tokens:
        indices, rows = change.tokens
        _check_fits(parameter, rows, (len(indices), *parameter.shape[1:]))
        if max(indices) >= parameter.shape[0]:
            raise FastconvError(f"{parameter.origin}: it trains token {max(indices)}, which {parameter.name} lacks.")
        for row, count in _runs(indices):
            parameter.write(rows.narrow(0, row, count), (indices[row], 0))


def _runs(indices: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Where each run of consecutive numbers starts in the list, and its length."""
    for _, run in groupby(range(len(indices)), key=lambda at: indices[at] - at):
        places = list(run)
        yield places[0], len(places)


def _check_fits(parameter: EditedWeight, view: View, shape: Collection[int]) -> None:
    castable = view.dtype == parameter.dtype or (view.dtype in CASTABLE and parameter.dtype in CASTABLE)
    if view.shape != shape or not castable:
        raise FastconvError(
            f"{parameter.origin}: its {parameter.name} is {view.dtype} {list(view.shape)}, but should be "
            f"{parameter.dtype} {list(shape)}. Check that the adapter belongs to this model."
        )


def _add(parameters: EditedWeights, parameter: EditedWeight, update: Update, dtype: DType) -> list[EditedWeight]:
    """Returns any other parameter that it changes."""
    for start, view in list(updated(parameter, update, dtype)):
        parameter.write(view, start)
    if update.factors.bias is None:
        return []
    bias = parameters.require(f"{module_of(parameter.name)}.bias")
    bias.write(updated_bias(bias, update.factors.bias, update.scale, dtype))
    return [bias]
