"""The logical model: a config, and named tensors that are neither fused nor sharded."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from fastconv.io.dtypes import DType
from fastconv.planning.dialect import Dialect
from fastconv.planning.layout import Layout
from fastconv.planning.pattern import Segment, extents, whole_segments
from fastconv.planning.table import Row, Table
from fastconv.settings import known
from fastconv.settings.fields import Statement
from fastconv.settings.values import Settings, Values

Config = dict[str, Any]

# The formats that a family may bring a whole table for.
HF, MINDSPEED_MM = "hf", "mindspeed-mm"

EMBED, HEAD = "embed.weight", "head.weight"


class Part(NamedTuple):
    """A logical tensor, once for each value of its index axes. Axes of size one are left out."""

    axes: tuple[str, ...]
    shape: tuple[int, ...]
    row: Row  # Where transformers keeps it. Its key's fields are the index axes.


class TensorId(NamedTuple):
    part: str
    position: tuple[int, ...]  # Along the part's index axes: the layer, the expert.


@dataclass(frozen=True)
class Spellings:
    """The ways in which transformers stores a model. They may stack experts, which its own table never does."""

    released: Table
    loaded: Table  # As a model in memory holds it.
    others: Sequence[Table] = ()

    def __iter__(self) -> Iterator[Table]:
        return iter((self.released, self.loaded, *self.others))


@dataclass(frozen=True)
class Model:
    """A model is whatever its own, Hugging Face, table holds.

    config: A Hugging Face config with the family's defaults spelled out. Empty if the tensors alone described it.
    sizes: Each axis's length, or the product of axes that it is an alias for.
    ties: Parts that are another part under a second name.
    prefix: What the keys of the base model begin with; some checkpoints leave it out.
    tables: The family's whole table for each format that holds it. Without any, formats use theirs.
    inferred_config: What the tensors reveal, if there is no config and that is enough for one.
    guessed: Axes whose lengths nothing revealed, and on which no layout depends.
    untabled: Whether it is just the tensors that were found, for want of a family.
    why_untabled: Why its family's table does not fit it, if it has a family and is untabled all the same.
    asks_transformers: Whether its table leaves it to transformers to say what a loaded model is made of.
    spellings: None if `table` is the only one.
    dialects: How it differs from a Llama in each format.
    statement: Where the `settings` of its language model come from.
    beyond_config: Settings that the source's own files state, and that no config of its family can.
    full_precision: Parts that a cast spares if they are stored in fp32.
    optional: Groups of parts that a checkpoint may lack: what their names begin with, and what they are.
    """

    family: str
    config: Config
    sizes: Mapping[str, int | str]
    table: Table
    ties: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""
    tables: Mapping[str, Table] = field(default_factory=dict)
    inferred_config: Config | None = None
    guessed: Sequence[str] = ()
    untabled: bool = False
    why_untabled: str = ""
    spellings: Spellings | None = None
    dialects: Mapping[str, Dialect] = field(default_factory=dict)
    full_precision: Collection[str] = ()
    optional: Mapping[str, str] = field(default_factory=dict)
    statement: Statement = field(default=Statement({}, (), {}))
    beyond_config: Values = field(default_factory=dict)
    asks_transformers: bool = False

    @cached_property
    def settings(self) -> Settings:
        """They are read only when asked for, so a format that keeps the config takes one whose settings are odd."""
        # An adapter may change these.
        edited: Values = {known.TIED: self.tied, known.VOCABULARY: self.sizes.get("vocab")}
        return self.statement.settings() | self.beyond_config | edited

    @property
    def text_config(self) -> Config:
        """The language model's settings, which a multimodal model nests."""
        nested = self.config.get("text_config")
        return nested if isinstance(nested, dict) else self.config

    @property
    def released(self) -> Table:
        """The table of its Hugging Face files."""
        return self.spellings.released if self.spellings else self.table

    @property
    def tied(self) -> bool:
        """Whether the head is the embedding."""
        return HEAD in self.ties

    @property
    def tied_keys(self) -> dict[str, str]:
        """`ties`, under their Hugging Face names."""
        return {
            self.key_of(TensorId(copy, position)): self.key_of(TensorId(original, ()))
            for copy, original in self.ties.items()
            for position in self.positions(copy)
        }

    @property
    def unsharded(self) -> Layout:
        return Layout().fitted(self.counts)

    @property
    def is_diffusers(self) -> bool:
        """Whether its Hugging Face folder follows diffusers rather than transformers."""
        return "_class_name" in self.config or "model_type" not in self.config

    def config_as_written(self, dtype: DType) -> Config:
        """Only transformers keeps the dtype in a config; diffusers warns of fields that it does not know."""
        config = {name: value for name, value in self.config.items() if name != "transformers_weights"}
        for name in ("text_config", "vision_config"):
            if isinstance(nested := config.get(name), dict):
                config[name] = nested | {key: dtype.torch for key in ("dtype", "torch_dtype") if nested.get(key)}
        return config | {
            name: dtype.torch for name in ("dtype", "torch_dtype") if name in config or not self.is_diffusers
        }

    @cached_property
    def parts(self) -> dict[str, Part]:
        parts = {}
        known: dict[str, list[Segment]] = {}
        for row in self.table.rows:
            if row.pattern not in known:
                known[row.pattern] = whole_segments(row.pattern, self.sizes)
            for label, _, runs in known[row.pattern]:
                kept = [run for run in runs if run.length > 1]
                parts[row.part_for(label)] = Part(tuple(r.axis for r in kept), tuple(r.length for r in kept), row)
        return parts

    @cached_property
    def counts(self) -> dict[str, int]:
        """The length of each index axis."""
        return {axis: self.size(axis) for row in self.table.rows for axis in row.fields}

    def positions(self, part: str) -> list[tuple[int, ...]]:
        """Where along its index axes a part exists."""
        row = self.parts[part].row
        return list(product(*(row.within(axis, range(self.counts[axis])) for axis in row.fields)))

    def tensor_ids(self) -> Iterator[TensorId]:
        """Every logical tensor, tied ones included."""
        for part in self.parts:
            for position in self.positions(part):
                yield TensorId(part, position)

    def config_with(self, name: str, value: object) -> Config:
        """With one setting changed. A multimodal model may state it for the language model, the whole, or both."""
        if self.text_config is self.config:
            return self.config | {name: value}
        at_top = {name: value} if name in self.config or name == known.TIED.name else {}
        return self.config | {"text_config": self.text_config | {name: value}} | at_top

    def untied(self, part: str = HEAD) -> Model:
        """With `part` as a tensor of its own."""
        config = self.config_with(known.TIED.name, False) if part == HEAD else self.config
        return replace(self, config=config, ties={copy: of for copy, of in self.ties.items() if copy != part})

    def without(self, start: str) -> Model:
        """Without one of its `optional` groups."""

        def kept(table: Table) -> Table:
            return replace(table, rows=[row for row in table.rows if not row.part.startswith(start)])

        spellings = self.spellings
        if spellings:
            spellings = Spellings(kept(spellings.released), kept(spellings.loaded), list(map(kept, spellings.others)))
        return replace(
            self,
            table=kept(self.table),
            spellings=spellings,
            ties={copy: of for copy, of in self.ties.items() if not copy.startswith(start)},
            optional={other: what for other, what in self.optional.items() if other != start},
        )

    def left_out_by(self, table: Table) -> list[str]:
        """The `optional` groups that a table has no rows for."""
        return [start for start in self.optional if not any(row.part.startswith(start) for row in table.rows)]

    def size(self, axis: str) -> int:
        return extents(axis, self.sizes)[0].size

    def key_of(self, tensor: TensorId) -> str:
        """A tensor's Hugging Face name, which is the one that users know."""
        row = self.parts[tensor.part].row
        return row.key.format(**dict(zip(row.fields, tensor.position, strict=True)))
