"""A format is a table with one row per stored tensor. Reading and writing both come from that row."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Literal

from fastconv.io.dtypes import DType
from fastconv.planning.pattern import labels
from fastconv.planning.transforms import Transform, plus

Stage = Literal["first", "last"]


class Kind(Enum):
    """What a stored tensor is the weight of. Each value completes "it is ..."."""

    LINEAR = "a linear layer"  # [out, in]
    CONV1D = "a Conv1D, which loaders do not treat as a linear layer"  # [in, out]
    EMBEDDING = "an embedding"
    HEAD = "a head"  # A linear layer that gives the logits.
    ROUTER = "a router"
    EXPERT = "one expert's matrix"  # [out, in]. transformers stacks these as it loads them.
    STACKED_EXPERTS = "the matrices of all experts, stacked in one tensor"
    UNUSED = "not used by transformers"
    OTHER = "not the weight of a linear layer"


@dataclass(frozen=True, eq=False)
class Row:
    """One stored tensor, or one for each value of the fields in its key.

    key: May hold fields such as `{layer}` and `{expert}`. `{local_layer}` counts from the rank's first layer.
    part: The logical tensor that it holds. A `*` stands for each label in the pattern, as in `*.weight`.
    pattern: Its axes; see `fastconv.planning.pattern`.
    stage: The one pipeline stage that holds it. By default every stage does, or that of its layer.
    dtype: The dtype that the format insists on.
    values: Contents that no model holds, in row-major order before sharding. Written, and checked when read.
    unless_tied: Not written when its part is tied to another.
    layers: The only layers that have it. By default, those that have its parts.
    kind: Its parts' role, on their `hf` row. Unless stated, a `.weight` with two axes is that of a linear layer.
    read_directly: transformers uses this linear layer's weight without calling the layer.
    needed_to_load: transformers fails to load the model unless this linear layer has a tensor called `weight`.
    transform: What the format stores instead of each value. Only for small tensors.
    shift: Short for a transform that adds this.
    numbering: A step and an offset, by which a format that counts half layers arrives at the layer in the key.
    """

    key: str
    part: str
    pattern: str
    stage: Stage | None = None
    dtype: DType | None = None
    values: Sequence[float] | None = None
    unless_tied: bool = False
    layers: Collection[int] | None = None
    shift: InitVar[float] = 0.0
    transform: Transform | None = None
    kind: Kind | None = None
    read_directly: bool = False
    numbering: tuple[int, int] | None = None
    needed_to_load: bool = False

    def __post_init__(self, shift: float) -> None:
        if shift:
            object.__setattr__(self, "transform", plus(shift))

    @cached_property
    def parts(self) -> tuple[str, ...]:
        return tuple(map(self.part_for, labels(self.pattern))) or (self.part,)

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The index axes that the key names."""
        return tuple(dict.fromkeys(re.findall(r"\{(?:local_)?(\w+)\}", self.key)))

    @property
    def global_key(self) -> str:
        """The key as it would be if one rank held every layer."""
        return self.key.replace("{local_", "{")

    def number(self, axis: str, index: int) -> int:
        """What the key says for an index."""
        if axis != "layer" or self.numbering is None:
            return index
        step, offset = self.numbering
        return step * index + offset

    def within(self, axis: str, values: Sequence[int]) -> Sequence[int]:
        """Those of an index axis's values at which the row exists."""
        if axis != "layer" or self.layers is None:
            return values
        return [layer for layer in values if layer in self.layers]

    def part_for(self, label: str | None) -> str:
        return self.part.replace("*", label) if label else self.part


@dataclass(frozen=True)
class Drop:
    """Stored tensors that are left behind when reading. `key` may hold `*` wildcards."""

    key: str
    why: str

    def matches(self, key: str) -> bool:
        return re.fullmatch(".*".join(map(re.escape, self.key.split("*"))), key) is not None


@dataclass(frozen=True)
class Table:
    """Rows for parts that a model lacks are skipped. A part that has no row cannot be held by the format.

    sizes: Axes of the format's own. Each step of one repeats the data, unless it is the length of padding.
    """

    rows: Sequence[Row]
    drops: Sequence[Drop] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)


def linear(key: str, part: str, rows: str, columns: str, stage: Stage | None = None) -> tuple[Row, Row]:
    """A linear layer's weight [rows, columns] and its bias [rows]."""
    return (
        Row(f"{key}.weight", f"{part}.weight", f"{rows} {columns}", stage),
        Row(f"{key}.bias", f"{part}.bias", rows, stage),
    )


def norm(key: str, part: str, pattern: str = "dim", stage: Stage | None = None) -> tuple[Row, Row]:
    return Row(f"{key}.weight", f"{part}.weight", pattern, stage), Row(f"{key}.bias", f"{part}.bias", pattern, stage)


def rekeyed(rows: Iterable[Row], replacements: Mapping[str, str]) -> list[Row]:
    """The same rows, with each of these texts replaced in their keys, in order."""
    found = []
    for row in rows:
        key = row.key
        for old, new in replacements.items():
            key = key.replace(old, new)
        found.append(row if key == row.key else replace(row, key=key))
    return found
