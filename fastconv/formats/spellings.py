"""transformers stores one model in several ways: as it was released, or as a loaded model holds it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fastconv.io.view import Shape
from fastconv.planning.model import Model
from fastconv.planning.pattern import extents
from fastconv.planning.table import Row, Table


def stored_spelling(model: Model, shapes: Mapping[str, Shape]) -> Table:
    """The table that takes each part from the spelling in which it is stored, else from the released one."""
    released = model.spellings[0]
    rows = [row for table in model.spellings for row in table.rows if all(part in model.parts for part in row.parts)]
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


def _first_key(model: Model, row: Row) -> str:
    layers = model.parts[row.parts[0]].row.layers
    return row.key.format(**dict.fromkeys(row.fields, 0) | {"layer": min(layers or [0])})


def _shape(model: Model, row: Row) -> Shape:
    return tuple(axis.size for axis in extents(row.pattern, model.sizes))
