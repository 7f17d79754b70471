"""What llama.cpp does for a family, and the table that follows from it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from fastconv.io.dtypes import FP32
from fastconv.planning.dialect import Dialect
from fastconv.planning.model import EMBED, HEAD, Config, Model
from fastconv.planning.pattern import axis_names
from fastconv.planning.table import Drop, Row, Table
from fastconv.settings import known
from fastconv.settings.values import Setting, Settings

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
    also_reads: Other names whose files hold this family, as far as text goes.
    samples: For files with experts, or without: what makes the family's sample such a model, if it is not.
    rope: Whether the usual fields describe its rope. Otherwise it has none, or fields of its own.
    rope_types: The kinds of rope scaling that it has.
    rope_details: The further parameters of a scaling that its files state, each with its key.
    unstated_rope_details: Those that no file states, each with the value that the family's models have.
    mscale_unit: What its files store for a YaRN `mscale_all_dim` of 1, if they store that.
    sections: If it gives an image's axes a share of the rope each, the shares of a config that states none.
    rotary_size: The setting that counts the channels of which its rope takes all or a share.
    biases: The linear layers, by part, for which it loads one.
    interleaved: Whether the two members of a rotary pair are adjacent in q and k.
    partial_rotary: Whether it can rotate only some of a head's channels.
    derives_head_size: Whether the heads must add up to the hidden size.
    ignores_window: Whether it attends to the whole context although the file states a window.
    is_70b: Whether llama.cpp takes a model for that size, at which it gives v more bits.
    literal_tokens: Whether a SentencePiece tokenizer's added tokens are listed just as they are marked and spelled.
    norm_shift: What it expects to have been added to every norm's weight.
    departures: Given a model's settings, lists how llama.cpp departs from a file that states them truly.
    tower: Wildcards for the keys of a tower without which the language model computes the same for text.
    projector: The settings of the tower's own file, if it has rows.
    tower_config: Given the settings of such a file, returns what a config has beside its `text_config`.
    image_processor: Given the same, returns the config of transformers' image processor.
    text_family: The `model_type` of the language model beside the tower, if its config does not name a family.
    """

    name: str = ""
    also_reads: Collection[str] = ()
    samples: Mapping[bool, Config] = MappingProxyType({})
    rope: bool = True
    rope_types: Collection[str] = ("linear", "yarn")
    rope_details: Mapping[str, str] = MappingProxyType({})
    unstated_rope_details: Mapping[str, Any] = MappingProxyType({})
    mscale_unit: float = 0.0
    sections: Sequence[int] = ()
    rotary_size: Setting[int] = known.HEAD_SIZE
    biases: Collection[str] = ()
    interleaved: bool = False
    partial_rotary: bool = False
    derives_head_size: bool = False
    ignores_window: bool = False
    is_70b: Callable[[Settings], bool] = lambda _: False
    literal_tokens: bool = False
    norm_shift: float = 0.0
    departures: Callable[[Settings], Sequence[str]] = lambda _: ()
    tower: Sequence[str] = ()
    projector: Mapping[str, Any] = MappingProxyType({})
    tower_config: Callable[[Mapping[str, Any]], Config] = lambda _: {}
    image_processor: Callable[[Mapping[str, Any]], Config] = lambda _: {}
    text_family: str = ""


def architecture_of(model: Model) -> Architecture:
    return model.dialects.get(NAME, Dialect()).traits(Architecture)


def is_tower(key: str) -> bool:
    """Whether a tensor belongs in the `mmproj` file."""
    return key.startswith(("v.", "mm."))


def table_for(dialect: Dialect, with_tower: bool = True) -> Table:
    """A row that states its dtype, and any of a tower, is taken as it stands."""
    architecture = dialect.traits(Architecture)
    table = dialect.applied(Table(_OUTER_ROWS))
    tower = [_vector_in_fp32(row) for row in table.rows if is_tower(row.key) and with_tower]
    why = "--opt mmproj=false" if architecture.projector else "fastconv writes no mmproj file for such a tower"
    drops = [] if tower else [Drop(key, why) for key in architecture.tower]
    loaded = [f"{name}.bias" for name in architecture.biases]
    rows = [row for row in table.rows if not is_tower(row.key)]
    rows = [row for row in rows if row.dtype or not row.part.endswith(".bias") or row.part in loaded]
    return Table([*(row if row.dtype else _as_stored(row, architecture) for row in rows), *tower], drops)


def _vector_in_fp32(row: Row) -> Row:
    return row if len(axis_names(row.pattern)) > 1 else replace(row, dtype=FP32)


def _as_stored(row: Row, architecture: Architecture) -> Row:
    if architecture.interleaved and row.part.startswith(("q.", "k.")):
        row = replace(row, pattern=row.pattern.replace("channel", "freq pair"))
    if row.part.endswith("norm.weight"):
        row = replace(row, shift=architecture.norm_shift)
    return _vector_in_fp32(row)
