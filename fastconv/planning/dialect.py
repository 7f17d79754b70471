"""How a family differs, in one format, from what the format does for a Llama."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, TypeVar

from fastconv.planning.table import Row, Table
from fastconv.settings.fields import Fields

Own = TypeVar("Own", bound="Dialect")


# Each method that `dataclass` generates slows every start, so this class and its kinds take only `__init__`.
@dataclass(eq=False, repr=False)
class Dialect:
    """What a family, or one of its blocks, brings to a format. `fastconv.families.dialects` has kinds that say more.

    rows: They replace the format's own rows for the same parts.
    renames: Then, in order, a key that begins with one of these gets the other beginning.
    settings: Values for the attributes that the format's kind of dialect adds, by name.
    features: Those of its blocks that the format's consumer has built in. Short for `fixed` fields.
    refusal: Why the format's consumer would compute another model from these weights, if it would.
    fields: They are added to the format's table of settings, and replace those that hold the same.
    """

    format: ClassVar[str] = ""  # The only one for which a subclass is meant.
    rows: Sequence[Row] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    features: Collection[str] = ()
    refusal: str = ""
    fields: Fields = ()

    @classmethod
    def among(cls: type[Own], dialects: Mapping[str, Dialect]) -> Own:
        """The dialect of this class's format, with the defaults for whatever it does not say."""
        found = dialects.get(cls.format, Dialect())
        if isinstance(found, cls) and not found.settings:
            return found
        return cls(**{**vars(found), **found.settings})

    @classmethod
    @cache
    def defaults(cls) -> Mapping[str, Any]:
        return vars(cls())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    def __or__(self, later: Dialect) -> Dialect:
        """Both together. Where they differ, the later one wins, unless it has only the default."""
        both, defaults = dict(vars(self)), later.defaults()
        for name, value in vars(later).items():
            if value != defaults[name]:
                both[name] = _combined(name, both.get(name, defaults[name]), value)
        return type(later if later.format else self)(**both)

    def with_rows(self: Own, change: Callable[[Sequence[Row]], Sequence[Row]]) -> Own:
        """Nothing but its rows, of every kind, after a change."""
        changed: dict[str, Any] = {name: change(rows) for name, rows in vars(self).items() if name.endswith("rows")}
        return type(self)(**changed)

    def applied(self, table: Table) -> Table:
        return replace(table, rows=[self._renamed(row) for row in overlaid(table.rows, self.rows, place=1)])

    def _renamed(self, row: Row) -> Row:
        key = row.key
        for old, new in self.renames.items():
            if key.startswith(old):
                key = new + key.removeprefix(old)
        return row if key == row.key else replace(row, key=key)


def _combined(name: str, earlier: Any, later: Any) -> Any:
    if name.endswith("rows"):
        return overlaid(earlier, later) if earlier else later
    if name in ("features", "fields"):
        return (*earlier, *later)
    return {**earlier, **later} if isinstance(later, Mapping) else later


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
            found[format_name] = found[format_name] | dialect if format_name in found else dialect
    return found
