"""What llama.cpp does for a family, and the table that follows from it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastconv.io.dtypes import FP32
from fastconv.planning.dialect import Dialect
from fastconv.planning.model import EMBED, HEAD
from fastconv.planning.pattern import axis_names
from fastconv.planning.table import Drop, Row, Table, linear
from fastconv.settings.values import Settings

NAME = "gguf"
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
_BLOCK = "blk.{layer}"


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


def _rows(rotated: str) -> list[Row]:
    return [
        Row(EMBEDDING,                          EMBED,                "vocab dim"),
        Row(f"{_BLOCK}.attn_norm.weight",       "attn_norm.weight",   "dim"),
        *linear(f"{_BLOCK}.attn_q",             "q",                  f"(head {rotated})", "dim"),
        *linear(f"{_BLOCK}.attn_k",             "k",                  f"(kv_head {rotated})", "dim"),
        *linear(f"{_BLOCK}.attn_v",             "v",                  "(kv_head channel)", "dim"),
        *linear(f"{_BLOCK}.attn_output",        "attn_out",           "dim", "(head channel)"),
        Row(f"{_BLOCK}.attn_q_norm.weight",     "q_norm.weight",      "channel"),
        Row(f"{_BLOCK}.attn_k_norm.weight",     "k_norm.weight",      "channel"),
        Row(f"{_BLOCK}.ffn_norm.weight",        "mlp_norm.weight",    "dim"),
        *linear(f"{_BLOCK}.ffn_gate",           "gate",               "ffn", "dim"),
        *linear(f"{_BLOCK}.ffn_up",             "up",                 "ffn", "dim"),
        *linear(f"{_BLOCK}.ffn_down",           "down",               "dim", "ffn"),
        Row(f"{_BLOCK}.ffn_gate_inp.weight",    "router.weight",      "route dim", dtype=FP32),
        Row(f"{_BLOCK}.ffn_gate_exps.weight",   "expert_gate.weight", "expert expert_ffn dim"),
        Row(f"{_BLOCK}.ffn_up_exps.weight",     "expert_up.weight",   "expert expert_ffn dim"),
        Row(f"{_BLOCK}.ffn_down_exps.weight",   "expert_down.weight", "expert dim expert_ffn"),
        Row("output_norm.weight",               "final_norm.weight",  "dim"),
        Row(OUTPUT,                             HEAD,                 "vocab dim", unless_tied=True),
    ]  # fmt: skip


def table_for(dialect: Dialect) -> Table:
    architecture = dialect.traits(Architecture)
    rows = [
        row
        for row in _rows("freq pair" if architecture.interleaved else "channel")
        if not row.part.endswith(".bias") or row.part.removesuffix(".bias") in architecture.biases
    ]
    drops = [Drop(key, "llama.cpp takes the vision tower from a file of its own") for key in architecture.tower]
    table = dialect.applied(Table(rows, drops))
    return replace(table, rows=[_as_stored(row, architecture) for row in table.rows])


def _as_stored(row: Row, architecture: Architecture) -> Row:
    """llama.cpp takes every vector in fp32."""
    if len(axis_names(row.pattern)) > 1:
        return row
    return replace(row, dtype=FP32, shift=architecture.norm_shift if row.part.endswith("norm.weight") else 0.0)
