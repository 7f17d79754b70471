"""Reads a table backwards: which rows a checkpoint stores, and the sizes that their names and shapes imply."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fastconv.io.view import Shape
from fastconv.planning.pattern import Indivisible, axis_names, extents
from fastconv.planning.table import Row, Table

ANY_SHAPE = "..."

_NUMBER_OR_FIELD = re.compile(r"[0-9]+|\{\w+\}")


class Headers(NamedTuple):
    """The names and shapes in a checkpoint.

    table: Which of a family's tables the format follows, if any.
    chunks: Each pipeline chunk's tensors, on one of its `tp` ranks.
    """

    origin: str
    table: str = ""
    chunks: Sequence[Mapping[str, Shape]] = ()
    tp: int = 1


class Survey(NamedTuple):
    """What a table accounts for in a checkpoint."""

    shapes: Mapping[Row, Shape]  # Of the rows that are stored.
    counts: Sequence[Mapping[str, int]]  # How many values of each index axis each chunk holds.
    share: float  # Of the stored tensors that have a row, or are dropped by a rule.


def survey(table: Table, headers: Headers) -> Survey:
    # Looking keys up with their numbers blanked spares compiling an expression for each row of each family.
    candidates = defaultdict(list)
    for row in table.rows:
        # A model without a table has a row for each tensor, thousands of which may differ only in their numbers.
        name = _NUMBER_OR_FIELD.sub("#", row.key) if "{" in row.key else row.key
        candidates[name].append((row, _NUMBER_OR_FIELD.findall(row.key)))
    shapes: dict[Row, Counter[Shape]] = defaultdict(Counter)
    counts, known = [], 0
    for chunk in headers.chunks:
        values: dict[str, set[int]] = defaultdict(set)
        for key, shape in chunk.items():
            for row, expected in candidates.get(key) or candidates.get(_NUMBER_OR_FIELD.sub("#", key), []):
                if (position := _position(expected, _NUMBER_OR_FIELD.findall(key))) is not None:
                    shapes[row][shape] += 1
                    known += fits_axes(row, shape)
                    for field, value in position.items():
                        values[field.removeprefix("local_")] |= {value, 0 if field.startswith("local_") else value}
                    break
            else:
                known += any(drop.matches(key) for drop in table.drops)
        counts.append({axis: max(seen) - min(seen) + 1 for axis, seen in values.items()})
    usual = {row: seen.most_common(1)[0][0] for row, seen in shapes.items()}
    return Survey(usual, counts, known / max(sum(map(len, headers.chunks)), 1))


def fits_axes(row: Row, shape: Shape) -> bool:
    return row.pattern == ANY_SHAPE or len(shape) == len(axis_names(row.pattern))


def layer_counts(table: Table, headers: Headers) -> tuple[int, ...]:
    """How many layers each pipeline chunk holds."""
    return tuple(chunk.get("layer", 0) for chunk in survey(table, headers).counts)


def _position(expected: Sequence[str], numbers: Sequence[str]) -> dict[str, int] | None:
    position = {}
    for wanted, number in zip(expected, numbers, strict=False):
        if wanted.startswith("{") and number.isdigit() and len(number) <= 4:
            position[wanted[1:-1]] = int(number)
        elif wanted != number or wanted.startswith("{"):
            return None
    return position if len(expected) == len(numbers) else None


def solve(stored: Iterable[tuple[str, Shape]], known: Mapping[str, int], tp: int) -> dict[str, int]:
    """`known`, and every size that follows from these patterns having these shapes.

    Where tensors disagree the majority wins, so that binding goes on to name the odd one.
    """
    equations = [
        (pattern, index, names, shape[index])
        for pattern, shape in stored
        for index, names in enumerate(axis_names(pattern))
    ]
    sizes = dict(known)
    while True:
        votes: dict[str, Counter[int]] = defaultdict(Counter)
        for pattern, index, names, length in equations:
            if len(unknown := names - sizes.keys()) == 1:
                (axis,) = unknown
                votes[axis][_solved(pattern, index, axis, length, sizes, tp)] += 1
        if not votes:
            return sizes
        sizes |= {axis: found.most_common(1)[0][0] for axis, found in votes.items()}


def _solved(pattern: str, index: int, axis: str, length: int, sizes: Mapping[str, int], tp: int) -> int:
    """A stored length is linear in any one axis, so two trials fix it."""
    others = {name: sizes.get(name, tp) for names in axis_names(pattern) for name in names}
    try:
        once, twice = (extents(pattern, others | {axis: n * tp}, tp)[index].size for n in (1, 2))
    except Indivisible:  # Binding reports it.
        return tp
    return max(tp + (length - once) * tp // max(twice - once, 1), 1)
