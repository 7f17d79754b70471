"""Comparing a source's replicas with few reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from fastconv.planning.model import TensorId
from fastconv.planning.placement import Box, RankMap, narrowed, overlap
from fastconv.planning.plan import EqualityCheck, Output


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
        pairs.append((_repeated(first, len(others)), _side_by_side(others)))
    return pairs


def _repeated(output: Output, times: int) -> Output:
    """Each row that many times over, so that one tile holds all the repeats."""
    (copy,) = output.copies
    (rows, source, length), *inner = copy.axes
    axes = ((rows, source, length * times), (times, 0, length), *inner)
    return output._replace(shape=(rows, times, *output.shape[1:]), copies=(copy._replace(axes=axes),))


def _side_by_side(outputs: Sequence[Output]) -> Output:
    """Laid out like `_repeated`, with each output in the place of one repeat."""
    copies = []
    for number, output in enumerate(outputs):
        (copy,) = output.copies
        (rows, source, length), *inner = copy.axes
        copies.append(copy._replace(target=number * length, axes=((rows, source, length * len(outputs)), *inner)))
    first = outputs[0]
    return first._replace(shape=(first.shape[0], len(outputs), *first.shape[1:]), copies=tuple(copies))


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
