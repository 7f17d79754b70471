"""A model without a table, saved under its names in memory: transformers says what its files would hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from fastconv.errors import FastconvError, listed
from fastconv.formats.base import Checkpoint, Source
from fastconv.formats.chunks import Placed, as_output, within_key
from fastconv.planning.binding import Stored
from fastconv.planning.model import Model

_ADVICE = "Check that the checkpoint is complete and that the config belongs to it."


def as_saved_by_transformers(model: Model, checkpoint: Checkpoint, source: Source) -> Checkpoint:
    from fastconv.structure.saving import saving_of  # Imports torch.
    from fastconv.structure.skeleton import CannotBuild

    (shard,) = checkpoint.shards
    try:
        saving = saving_of(checkpoint.config, {name: stored.shape for name, stored in shard.tensors.items()})
    except CannotBuild as error:
        _go_on_unchecked(model, checkpoint, source, str(error))
        return checkpoint
    if saving.fault:
        raise FastconvError(f"{shard.origin}: {saving.fault}.\n  {_ADVICE}")
    if saving.unused:
        source.notes.warnings.append(
            f"{shard.origin}: transformers' {model.family} has no {listed(saving.unused)}. It is kept, and not loaded."
        )
    if saving.unfollowed:
        source.notes.warnings.append(
            f"transformers rearranges {listed(saving.unfollowed)} as it saves, in a way that fastconv cannot follow. "
            "It stays as it was in memory, which transformers loads, but a server may not."
        )
    tensors = _without_tied_copies(shard.tensors, saving.ties, source)
    chunks: dict[str, list[Placed]] = defaultdict(list)
    for name, stored in tensors.items():
        for region in saving.regions[name]:
            chunks[region.key] += filter(None, (within_key(region, start, view) for start, view in stored.chunks))
    saved = {key: Stored(shard.origin, saving.shapes[key], held) for key, held in chunks.items()}
    return replace(checkpoint, shards=[shard._replace(tensors=saved)])


def _go_on_unchecked(model: Model, checkpoint: Checkpoint, source: Source, reason: str) -> None:
    origin = checkpoint.shards[0].origin
    if checkpoint.absent:
        raise FastconvError(f"{origin}: the model has {listed(list(checkpoint.absent))}, but it was not saved.")
    if model.why_untabled:
        raise FastconvError(
            f"{origin}: fastconv has no table for {model.family} models {model.why_untabled}, and {reason}.\n"
            f"  {_ADVICE}"
        )
    source.notes.warnings.append(
        f"fastconv has no table for {model.family}, and {reason}. So its tensors keep the names that they had in "
        "memory. The model's own code loads those, but a server may not."
    )


def _without_tied_copies(tensors: Mapping[str, Stored], ties: Mapping[str, str], source: Source) -> dict[str, Stored]:
    kept = dict(tensors)
    for copy, original in ties.items():
        if 0 in tensors[copy].shape:
            continue
        pair = as_output(original, tensors[original]), as_output(copy, tensors[copy])
        if source.same([pair], f"{copy} equals {original}, as the config says", otherwise=True):
            del kept[copy]
        else:
            source.notes.warnings.append(
                f"the config ties {copy} to {original}, but they differ. Both are kept, and transformers uses both. "
                "A server that goes by the config may use only one."
            )
    return kept
