"""What llama.cpp does for a family, and the table that follows from it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastconv.io.dtypes import FP32
from fastconv.planning.dialect import Dialect
from fastconv.planning.model import EMBED, HEAD
from fastconv.planning.pattern import axis_names
from fastconv.planning.table import Drop, Row, Table
from fastconv.settings.values import Settings

NAME = "gguf"
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
_OUTER_ROWS = (
    Row(EMBEDDING, EMBED, "vocab dim"),
    Row("output_norm.weight", "final_norm.weight", "dim"),
    Row(OUTPUT, HEAD, "vocab dim", unless_tied=True),
)


class Architecture(NamedTuple):
    """The settings of a family's `gguf` dialect. A family without a name here is not held.

    name: llama.cpp's.
    rope_types: The kinds of rope scaling that it has.
    biases: The linear layers, by part, for which it loads one.
    interleaved: Whether the two members of a rotary pair are adjacent in q and k.
    partial_rotary: Whether it can rotate only some of a head's channels.
    derives_head_size: Whether the heads must add up to the hidden size.
    ignores_window: Whether it attends to the whole context although the file states a window.
    is_70b: Whether llama.cpp takes a model for that size, at which it gives v more bits.
    literal_tokens: Whether a SentencePiece tokenizer's added tokens are listed just as they are marked and spelled.
    norm_shift: What it expects to have been added to every norm's weight.
    tower: Wildcards for the keys of a vision tower without which the language model computes the same for text.
    """

    name: str = ""
    rope_types: Collection[str] = ("linear", "yarn")
    biases: Collection[str] = ()
    interleaved: bool = False
    partial_rotary: bool = False
    derives_head_size: bool = False
    ignores_window: bool = False
    is_70b: Callable[[Settings], bool] = lambda _: False
    literal_tokens: bool = False
    norm_shift: float = 0.0
    tower: Sequence[str] = ()


def table_for(dialect: Dialect) -> Table:
    architecture = dialect.traits(Architecture)
    drops = [Drop(key, "llama.cpp takes the vision tower from a file of its own") for key in architecture.tower]
    table = dialect.applied(Table(_OUTER_ROWS, drops))
    loaded = [f"{name}.bias" for name in architecture.biases]
    rows = [row for row in table.rows if not row.part.endswith(".bias") or row.part in loaded]
    return replace(table, rows=[_as_stored(row, architecture) for row in rows])


def _as_stored(row: Row, architecture: Architecture) -> Row:
    """llama.cpp takes every vector in fp32."""
    if architecture.interleaved and row.part.startswith(("q.", "k.")):
        row = replace(row, pattern=row.pattern.replace("channel", "freq pair"))
    if len(axis_names(row.pattern)) > 1:
        return row
    return replace(row, dtype=FP32, shift=architecture.norm_shift if row.part.endswith("norm.weight") else 0.0)
