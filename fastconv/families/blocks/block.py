"""A block is one reusable piece of a model: a kind of attention, of MLP, of norms, or a tower."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fastconv.planning.dialect import Dialect, merged
from fastconv.planning.table import Row, linear
from fastconv.settings.fields import Field, Fields
from fastconv.settings.values import ByLayer, Setting, Values

LAYER = "model.layers.{layer}"


@dataclass(frozen=True)
class Block:
    """Its `rows` are those of Hugging Face's files. For what is not named here, see `Model`.

    features: Short for `settings` that are true, given by their names. Only `register` reads them.
    fields: How a config states the block's settings. Those of a later block replace any that hold the same.
    settings: Those that it has whatever the config says.
    """

    rows: Sequence[Row] = ()
    sizes: Mapping[str, int | str] = field(default_factory=dict)
    dialects: Mapping[str, Dialect] = field(default_factory=dict)
    features: Collection[str] = ()
    full_precision: Collection[str] = ()
    ties: Mapping[str, str] = field(default_factory=dict)
    optional: Mapping[str, str] = field(default_factory=dict)
    fields: Fields = ()
    settings: Values = field(default_factory=dict)

    def on(self, layers: Iterable[int]) -> Block:
        """The same block, in these layers only."""
        chosen = frozenset(layers)
        if not chosen:
            return Block(fields=[Field(one.names) for one in self.fields])
        settings = {
            setting: ByLayer.fromkeys(chosen, value) if setting.per_layer else value
            for setting, value in self.settings.items()
        }
        return replace(self, rows=[replace(row, layers=chosen) for row in self.rows], settings=settings)

    def with_rows(self, change: Callable[[Sequence[Row]], Sequence[Row]]) -> Block:
        """With its rows changed, and those of its dialects, which then say nothing else."""
        dialects = {format: dialect.with_rows(change) for format, dialect in self.dialects.items()}
        return replace(self, rows=change(self.rows), dialects=dialects)

    def prefixed(self, start: str, *axes: str) -> Block:
        """A second block of its kind: the names of its parts, and of these `axes`, begin with `start`."""

        def changed(row: Row) -> Row:
            pattern = re.sub(r"\w+", lambda word: start + word[0] if word[0] in axes else word[0], row.pattern)
            return replace(row, part=start + row.part, pattern=pattern)

        return self.with_rows(lambda rows: list(map(changed, rows)))

    def amended(self, rows: Sequence[Row], dialects: Mapping[str, Dialect]) -> Block:
        """With other `rows`, and with these `dialects` on top of its own."""
        return replace(self, rows=rows, dialects=merged(self.dialects, dialects))


def joined(blocks: Sequence[Block]) -> Block:
    return Block(
        [row for block in blocks for row in block.rows],
        {axis: size for block in blocks for axis, size in block.sizes.items()},
        merged(*(block.dialects for block in blocks)),
        [feature for block in blocks for feature in block.features],
        [part for block in blocks for part in block.full_precision],
        {copy: part for block in blocks for copy, part in block.ties.items()},
        {start: what for block in blocks for start, what in block.optional.items()},
        [one for block in blocks for one in block.fields],
        _joined_settings(blocks),
    )


def _joined_settings(blocks: Sequence[Block]) -> Values:
    found: dict[Setting[Any], Any] = {}
    for block in blocks:
        for setting, value in block.settings.items():
            earlier = found.get(setting)
            in_other_layers = isinstance(earlier, ByLayer) and isinstance(value, ByLayer)
            found[setting] = ByLayer(earlier | value) if in_other_layers else value
    return found


def projection(key: str, part: str, rows: str, columns: str, bias: bool = False) -> list[Row]:
    """A linear layer's weight, and its bias if it has one."""
    weight, offset = linear(key, part, rows, columns)
    return [weight, offset] if bias else [weight]
