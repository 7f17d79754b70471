"""Patterns: how a stored tensor's axes are made of the logical model's named axes.

    ffn dim                     a matrix with these two axes; `dim ffn` is its transpose
    (head freq pair) dim        one stored axis made of three, outermost first
    [ffn] dim                   tensor parallelism gives each rank an equal block of what is in brackets
    (gate: [ffn] | up: [ffn])   parts end to end; groups nest, so this may sit inside a product
    [vocab | _: padding]        the part `_` is zeros
    1 dim                       an axis of length one

A pattern describes addresses only, so the same one serves reading and writing.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from itertools import accumulate
from math import prod
from typing import NamedTuple, Protocol

from fastconv.errors import FastconvError

ZEROS = "_"
_RANGE = re.compile(r"(\w+)\[([0-9]+):([0-9]+)\]")


class Run(NamedTuple):
    """`count` steps of a logical axis from `start`, which lie `stride` apart."""

    axis: str
    start: int
    length: int
    stride: int


class Segment(NamedTuple):
    """A box of one part that lies at evenly strided positions."""

    part: str | None
    offset: int
    runs: tuple[Run, ...]


class Extent(Protocol):
    """A stored axis, or a group within one."""

    @property
    def size(self) -> int: ...

    def segments(self, begin: int, end: int) -> list[Segment]:
        """What positions [begin, end) hold."""


class Indivisible(FastconvError):
    """Tensor parallelism does not divide an axis."""


def scaled(segments: Iterable[Segment], factor: int, shift: int = 0) -> list[Segment]:
    return [
        Segment(part, offset * factor + shift, tuple(Run(a, start, n, stride * factor) for a, start, n, stride in runs))
        for part, offset, runs in segments
    ]


def crossed(outer: list[Segment], inner: list[Segment]) -> list[Segment]:
    return [
        Segment(ZEROS if ZEROS in (a.part, b.part) else a.part or b.part, a.offset + b.offset, a.runs + b.runs)
        for a in outer
        for b in inner
    ]


def flat_boxes(shape: tuple[int, ...], begin: int, end: int) -> list[tuple[tuple[int, int], ...]]:
    """Positions [begin, end) of a row-major array, as boxes of (begin, end) per axis, in order."""
    if begin >= end or not shape:
        return [()] if begin < end else []
    inner = prod(shape[1:])
    first, last = -(-begin // inner), end // inner

    def within(step: int, low: int, high: int) -> list[tuple[tuple[int, int], ...]]:
        return [((step, step + 1), *box) for box in flat_boxes(shape[1:], low - step * inner, high - step * inner)]

    if first > last:
        return within(last, begin, end)
    whole = [((first, last), *((0, size) for size in shape[1:]))] if first < last else []
    return within(first - 1, begin, first * inner) + whole + within(last, last * inner, end)


@dataclass(frozen=True)
class _Atom:
    name: str
    size: int

    def segments(self, begin: int, end: int) -> list[Segment]:
        return [Segment(None, begin, (Run(self.name, begin, end - begin, 1),))] if begin < end else []


@dataclass(frozen=True)
class _Product:
    outer: Extent
    inner: Extent

    @property
    def size(self) -> int:
        return self.outer.size * self.inner.size

    def segments(self, begin: int, end: int) -> list[Segment]:
        return [
            segment
            for outer, inner in flat_boxes((self.outer.size, self.inner.size), begin, end)
            for segment in crossed(scaled(self.outer.segments(*outer), self.inner.size), self.inner.segments(*inner))
        ]


@dataclass(frozen=True)
class _Join:
    branches: tuple[tuple[str | None, Extent], ...]

    @property
    def size(self) -> int:
        return sum(branch.size for _, branch in self.branches)

    def segments(self, begin: int, end: int) -> list[Segment]:
        found, start = [], 0
        for part, branch in self.branches:
            inside = branch.segments(max(begin - start, 0), min(end - start, branch.size))
            found += crossed([Segment(part, start, ())], inside)
            start += branch.size
        return found


@dataclass(frozen=True)
class _Block:
    whole: Extent
    start: int
    size: int

    def segments(self, begin: int, end: int) -> list[Segment]:
        return scaled(self.whole.segments(self.start + begin, self.start + end), 1, -self.start)


class _Group(NamedTuple):
    sharded: bool
    branches: tuple[tuple[str | None, tuple[str | _Group, ...]], ...]


@cache
def _parse(pattern: str) -> tuple[str | _Group, ...]:
    tokens = re.findall(r"[\w.]+:?|\S", pattern)[::-1]
    malformed = FastconvError(f"the pattern {pattern!r} is malformed.")

    def terms() -> tuple[str | _Group, ...]:
        found: list[str | _Group] = []
        while tokens and tokens[-1] not in ")]|":
            token = tokens.pop()
            if token not in "([" and not re.fullmatch(r"[\w.]+", token):
                raise malformed
            found.append(group(token) if token in "([" else token)
        return tuple(found)

    def group(opening: str) -> _Group:
        branches, separator = [], "|"
        while separator == "|":
            part = tokens.pop()[:-1] if tokens and tokens[-1].endswith(":") else None
            branches.append((part, terms()))
            if not tokens or not branches[-1][1]:
                raise malformed
            separator = tokens.pop()
        if opening + separator not in ("()", "[]"):
            raise malformed
        return _Group(opening == "[", tuple(branches))

    parsed = terms()
    if tokens:
        raise malformed
    return parsed


def extents(pattern: str, sizes: Mapping[str, int | str], tp: int = 1, tp_rank: int = 0) -> tuple[Extent, ...]:
    """One rank's stored axes. A size that is text is an alias for a product of axes, or for a range: `a[0:4]`."""

    def product(terms: Iterable[str | _Group]) -> Extent:
        return reduce(_Product, map(extent, terms))

    def alias(text: str) -> Extent:
        if found := _RANGE.fullmatch(text):
            begin, end = int(found[2]), int(found[3])
            return _Block(extent(found[1]), begin, end - begin)
        return product(_parse(text))

    def extent(term: str | _Group) -> Extent:
        if isinstance(term, str):
            size = 1 if term == "1" else sizes.get(term)
            if size is None:
                raise FastconvError(f"the pattern {pattern!r} uses the unknown axis {term!r}.")
            return _Atom(term, size) if isinstance(size, int) else alias(size)
        whole = _Join(tuple((part, product(terms)) for part, terms in term.branches))
        if not term.sharded:
            return whole
        if whole.size % tp:
            name = next(iter(term.branches[0][1]))
            raise Indivisible(f"{f'the {name}' if isinstance(name, str) else 'an'} axis, whose length is {whole.size}")
        return _Block(whole, whole.size // tp * tp_rank, whole.size // tp)

    return tuple(map(extent, _parse(pattern)))


def whole_segments(pattern: str, sizes: Mapping[str, int | str]) -> list[Segment]:
    """One for each part of an unsharded tensor."""
    segments = [Segment(None, 0, ())]
    for extent in extents(pattern, sizes):
        segments = crossed(segments, extent.segments(0, extent.size))
    return segments


class Stretch(NamedTuple):
    """A stretch of one stored axis that a rank holds: where it starts on the rank, and in the unsharded tensor."""

    axis: int
    local: int
    start: int
    size: int


def shard_blocks(axes: Iterable[Extent], tp: int, tp_rank: int) -> list[Stretch]:
    """One for each bracket of a pattern whose brackets are outermost in their parts. Empty if it is replicated."""

    def lengths(extent: Extent) -> list[int]:
        if isinstance(extent, _Join):
            return [length for _, branch in extent.branches for length in lengths(branch)]
        if isinstance(extent, _Product):
            return [length * extent.inner.size for length in lengths(extent.outer)]
        return [extent.size] if isinstance(extent, _Block) else []

    return [
        Stretch(axis, end - size, (end - size) * tp + size * tp_rank, size)
        for axis, found in enumerate(map(lengths, axes))
        for size, end in zip(found, accumulate(found), strict=True)
    ]


@cache
def labels(pattern: str) -> tuple[str, ...]:
    """The parts that a pattern names, in order."""
    return tuple(dict.fromkeys(label for label in re.findall(r"([\w.]+):", pattern) if label != ZEROS))


@cache
def plain_axes(pattern: str) -> dict[int, str]:
    """The stored axes that are one named axis and nothing more."""
    return {index: term for index, term in enumerate(_parse(pattern)) if isinstance(term, str)}


@cache
def axis_names(pattern: str) -> tuple[frozenset[str], ...]:
    """The named axes that each stored axis is made of."""

    def within(term: str | _Group) -> frozenset[str]:
        if isinstance(term, str):
            return frozenset({term} - {"1"})
        return frozenset(name for _, terms in term.branches for inner in terms for name in within(inner))

    return tuple(map(within, _parse(pattern)))


@cache
def with_whole_rows(pattern: str) -> str:
    """The same pattern, except that tensor parallelism does not divide its last axis."""
    depth = 0
    for start in reversed(range(len(pattern))):
        depth += (pattern[start] in ")]") - (pattern[start] in "([")
        if depth == 0 and pattern[start] in " ([":
            return pattern[:start] + pattern[start:].replace("[", "(").replace("]", ")")
    return pattern
