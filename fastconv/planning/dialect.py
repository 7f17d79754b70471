"""How a family differs, in one format, from what the format does for a Llama."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from fastconv.errors import FastconvError
from fastconv.planning.table import Row, Table
from fastconv.settings.fields import Fields

Traits = TypeVar("Traits", bound=NamedTuple)


@dataclass(frozen=True)
class Dialect:
    """What a family, or one of its blocks, brings to a format.

    rows: They replace the format's own rows for the same parts.
    renames: Then, in order, a key that begins with one of these gets the other beginning.
    settings: What the format's consumer does for it: values for the format's `traits`.
    features: Those of its blocks that the format's consumer has built in. Short for `fixed` fields.
    refusal: Why the format's consumer would compute another model from these weights, if it would.
    fields: They are added to the format's table of settings, and replace those that hold the same.
    """

    rows: Sequence[Row] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    features: Collection[str] = ()
    refusal: str = ""
    fields: Fields = ()

    def __or__(self, later: Dialect) -> Dialect:
        """Both together. Where they differ, the later one wins."""
        return Dialect(
            overlaid(self.rows, later.rows),
            {**self.renames, **later.renames},
            {**self.settings, **later.settings},
            (*self.features, *later.features),
            self.refusal or later.refusal,
            (*self.fields, *later.fields),
        )

    def traits(self, kind: type[Traits]) -> Traits:
        """Its `settings`, as the type that the format declares for them."""
        for name, value in self.settings.items():
            if name not in kind._fields:
                raise FastconvError(f"a Dialect has the setting {name}, but its format has {list(kind._fields)}.")
            default = kind._field_defaults.get(name)
            if isinstance(default, bool | str) and not isinstance(value, type(default)):
                raise FastconvError(f"a Dialect's setting {name} is {value!r}, but must be a {type(default).__name__}.")
        return kind._make(self.settings.get(name, kind._field_defaults.get(name)) for name in kind._fields)

    def applied(self, table: Table) -> Table:
        return replace(table, rows=[self._renamed(row) for row in overlaid(table.rows, self.rows, place=1)])

    def _renamed(self, row: Row) -> Row:
        key = row.key
        for old, new in self.renames.items():
            if key.startswith(old):
                key = new + key.removeprefix(old)
        return row if key == row.key else replace(row, key=key)


def overlaid(usual: Sequence[Row], own: Sequence[Row], place: int | None = None) -> list[Row]:
    """`own` rows take over their parts. They follow the last row of a layer, so that tensors stay in layer order.

    place: Where they go if there is no such row. By default, at the end.
    """
    taken = {part for row in own for part in row.parts}
    kept = [row for row in usual if taken.isdisjoint(row.parts)]
    ends = [index + 1 for index, row in enumerate(kept) if "layer" in row.fields]
    place = max(ends, default=len(kept) if place is None else place)
    return [*kept[:place], *own, *kept[place:]]


def merged(*groups: Mapping[str, Dialect]) -> dict[str, Dialect]:
    """Joins dialects format by format."""
    found: dict[str, Dialect] = {}
    for group in groups:
        for format_name, dialect in group.items():
            found[format_name] = found.get(format_name, Dialect()) | dialect
    return found
