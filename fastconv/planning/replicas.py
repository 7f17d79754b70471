"""Comparing a source's replicas with few reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from fastconv.planning.model import TensorId
from fastconv.planning.placement import Box, RankMap, narrowed, overlap
from fastconv.planning.plan import Copy, EqualityCheck, Output


def within_share(checks: Sequence[EqualityCheck], rank_map: RankMap) -> list[EqualityCheck]:
    """The checks, with those of replicas cut down to what the target rank holds. Other ranks make the rest."""
    parts = {check.replica_of[0].part for check in checks if check.replica_of}
    share = _share(rank_map, parts) if parts else {}
    kept = []
    for check in checks:
        if check.replica_of is None or check.replica_of[0].part in rank_map.model.ties:
            kept.append(check)
            continue
        tensor, box = check.replica_of
        for wanted in share.get(tensor, ()):
            if (common := overlap(box, wanted)) is not None:
                pair = check.first, check.second
                first, second = (Output.of(whole.key, narrowed(whole.view(), box, common)) for whole in pair)
                kept.append(EqualityCheck(first, second, check.advice, (tensor, common)))
    return kept


def bundled(checks: Sequence[EqualityCheck]) -> list[tuple[Output, Output]]:
    """Pairs that are all equal just if the checks hold. A tensor is read once, however many replicas it has."""
    pairs = []
    replicas = defaultdict(list)
    for check in checks:
        if check.replica_of is not None and check.first.shape:
            replicas[check.first].append(check.second)
        else:
            pairs.append((check.first, check.second))
    for first, others in replicas.items():
        # Each row of the first is repeated, and faces that row of every replica. So one tile holds them all.
        count = len(others)
        shape = first.shape[0], count, *first.shape[1:]
        repeated = (_in_places(first, range(count), count),)
        replicated = tuple(_in_places(other, range(at, at + 1), count) for at, other in enumerate(others))
        pairs.append((first._replace(shape=shape, copies=repeated), others[0]._replace(shape=shape, copies=replicated)))
    return pairs


def _in_places(output: Output, places: range, count: int) -> Copy:
    """Puts each row into some of the `count` places that there are for it."""
    (copy,) = output.copies
    (rows, source, length), *inner = copy.axes
    axes = ((rows, source, length * count), (len(places), 0, length), *inner)
    return copy._replace(target=places.start * length, axes=axes)


def _share(rank_map: RankMap, parts: set[str]) -> dict[TensorId, list[Box]]:
    """The boxes of these parts that a rank holds."""
    ties = rank_map.model.ties
    share = defaultdict(list)
    for slot in rank_map.slots():
        for stack in rank_map.stacks(slot.row) if slot.row.values is None else ():
            part = ties.get(stack.placed.part, stack.placed.part)
            if part in parts:
                for position in rank_map.stacked_positions(slot, stack):
                    share[TensorId(part, position)].append(stack.placed.box)
    return {tensor: list(dict.fromkeys(boxes)) for tensor, boxes in share.items()}
