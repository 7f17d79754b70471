"""The table that follows from what llama.cpp does for a family."""

from __future__ import annotations

from dataclasses import replace

from fastconv.families.dialects import InGguf
from fastconv.io.dtypes import FP32
from fastconv.planning.model import EMBED, HEAD, Model
from fastconv.planning.pattern import axis_names
from fastconv.planning.table import Drop, Row, Table

NAME = InGguf.format
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
_OUTER_ROWS = (
    Row(EMBEDDING, EMBED, "vocab dim"),
    Row("output_norm.weight", "final_norm.weight", "dim"),
    Row(OUTPUT, HEAD, "vocab dim", unless_tied=True),
)


def architecture_of(model: Model) -> InGguf:
    return InGguf.among(model.dialects)


def is_tower(key: str) -> bool:
    """Whether a tensor belongs in the `mmproj` file."""
    return key.startswith(("v.", "mm."))


def table_for(architecture: InGguf, with_tower: bool = True) -> Table:
    """A row that states its dtype, and any of a tower, is taken as it stands."""
    table = architecture.applied(Table(_OUTER_ROWS))
    tower = [_vector_in_fp32(row) for row in table.rows if is_tower(row.key) and with_tower]
    why = "--opt mmproj=false" if architecture.projector else "fastconv writes no mmproj file for such a tower"
    drops = [] if tower else [Drop(key, why) for key in architecture.tower]
    loaded = [f"{name}.bias" for name in architecture.biases]
    rows = [row for row in table.rows if not is_tower(row.key)]
    rows = [row for row in rows if row.dtype or not row.part.endswith(".bias") or row.part in loaded]
    return Table([*(row if row.dtype else _as_stored(row, architecture) for row in rows), *tower], drops)


def _vector_in_fp32(row: Row) -> Row:
    return row if len(axis_names(row.pattern)) > 1 else replace(row, dtype=FP32)


def _as_stored(row: Row, architecture: InGguf) -> Row:
    if architecture.interleaved and row.part.startswith(("q.", "k.")):
        row = replace(row, pattern=row.pattern.replace("channel", "freq pair"))
    if row.part.endswith("norm.weight"):
        row = replace(row, shift=architecture.norm_shift)
    return _vector_in_fp32(row)
