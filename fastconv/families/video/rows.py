"""Spells a family's two tables side by side: the released key, then MindSpeed-MM's.

Brackets and stages mean nothing to an unsharded format, so most tensors need only one pattern. A part is named after
its released key.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from fastconv.planning.model import HF, MINDSPEED_MM
from fastconv.planning.table import Drop, Row, Stage, Table

SAME = "="


class Rows(NamedTuple):
    released: Sequence[Row] = ()
    mm: Sequence[Row] = ()


def tensor(key: str, mm_key: str, pattern: str, mm_pattern: str | None = None) -> Rows:
    return Rows([Row(key, key, pattern)], [Row(key if mm_key == SAME else mm_key, key, mm_pattern or pattern)])


def module(key: str, mm_key: str, rows: str, columns: str = "", mm_rows: str | None = None) -> Rows:
    """A weight [rows, columns] and its bias [rows]. Without columns, it is a norm."""
    mm_key, mm_rows = key if mm_key == SAME else mm_key, mm_rows or rows
    return joined(
        tensor(f"{key}.weight", f"{mm_key}.weight", f"{rows} {columns}", f"{mm_rows} {columns}"),
        tensor(f"{key}.bias", f"{mm_key}.bias", rows, mm_rows),
    )


def joined(*groups: Rows) -> Rows:
    return Rows([row for group in groups for row in group.released], [row for group in groups for row in group.mm])


def on_stage(stage: Stage, *groups: Rows) -> Rows:
    return Rows(*([Row(row.key, row.part, row.pattern, stage) for row in rows] for rows in joined(*groups)))


def blocks(prefix: str, mm_prefix: str, *groups: Rows) -> Rows:
    """Rows whose keys are relative to a numbered block."""
    name = re.sub(r"\.\{\w+\}", "", prefix)
    starts = prefix, prefix if mm_prefix == SAME else mm_prefix
    return Rows(
        *(
            [Row(f"{start}.{row.key}", f"{name}.{row.part}", row.pattern) for row in rows]
            for start, rows in zip(starts, joined(*groups), strict=True)
        )
    )


def tables(*groups: Rows, drops: Sequence[Drop] = ()) -> dict[str, Table]:
    """`drops` are what a release leaves out."""
    rows = joined(*groups)
    return {HF: Table(rows.released, drops), MINDSPEED_MM: Table(rows.mm)}
