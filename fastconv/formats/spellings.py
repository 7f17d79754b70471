"""One model is stored in several ways: as it was released or as a loaded model holds it, with or without extras."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace

from fastconv.families.blocks.prediction import declaring_at_most
from fastconv.io.view import Shape
from fastconv.planning.model import EMBED, Model
from fastconv.planning.pattern import extents
from fastconv.planning.table import Row, Table


def stored_spelling(model: Model, spellings: Iterable[Table], shapes: Mapping[str, Shape]) -> Table:
    """The table that takes each part from the spelling in which it is stored, else from the first."""
    released, *others = spellings
    rows = [
        row for table in (released, *others) for row in table.rows if all(part in model.parts for part in row.parts)
    ]
    stored = [row for row in rows if _first_key(model, row) in shapes]
    # Two spellings may share a key, and then the shape decides.
    fitting = [row for row in stored if shapes[_first_key(model, row)] == _shape(model, row)]
    chosen: set[Row] = set()
    taken: set[str] = set()
    for row in (*fitting, *stored, *released.rows):
        if taken.isdisjoint(row.parts):
            chosen.add(row)
            taken.update(row.parts)
    return replace(released, rows=[row for row in dict.fromkeys(rows) if row in chosen])


def as_stored(model: Model, table: Table, ranks: Sequence[Container[str]], with_copies: bool) -> Model:
    """Without the optional groups of which no rank has a key. Its config no longer declares them.

    with_copies: The format has rows for the copies within such a group, so one that is absent should stay so.
    """
    groups = list(model.optional)
    if with_copies:
        groups += [copy for copy in model.ties if copy.startswith(tuple(model.optional))]
    for start in groups:
        rows = [row for row in table.rows if row.part.startswith(start)]
        keys = [_first_key(model, replace(row, key=row.global_key)) for row in rows]
        if not any(key in rank for rank in ranks for key in keys):
            model = model.without(start)
            model = replace(model, config=declaring_at_most(model.config, len(model.optional)))
    return model


def respelled(model: Model, shapes: Mapping[str, Shape]) -> Model:
    """The model as `hf` should give it to a target that has these tensors."""
    if model.spellings is None:
        return model
    table = stored_spelling(model, model.spellings, shapes)
    keys = {row.part: row.key for row in table.rows if not row.fields}  # So that a tied pair is named as there.
    own = replace(model.table, rows=[replace(row, key=keys.get(row.part, row.key)) for row in model.table.rows])
    model = replace(model, table=own, spellings=replace(model.spellings, released=table))
    return as_stored(model, table, [shapes], with_copies=True)


def with_base_prefix(model: Model, keys: Collection[str]) -> dict[str, str]:
    """New names for the keys of a base model, which lack the prefix."""
    embeddings = {row.key for table in model.spellings or () for row in table.rows if row.part == EMBED}
    if not embeddings.isdisjoint(keys) or any(key.startswith(model.prefix) for key in keys):
        return {}
    outside = {row.key for row in model.table.rows if not row.key.startswith(model.prefix)}
    return {key: model.prefix + key for key in keys if key not in outside}


def _first_key(model: Model, row: Row) -> str:
    part = model.parts.get(row.parts[0])
    layers = part.row.layers if part else None
    return row.key.format(**dict.fromkeys(row.fields, 0) | {"layer": min(layers or [0])})


def _shape(model: Model, row: Row) -> Shape:
    return tuple(axis.size for axis in extents(row.pattern, model.sizes))
