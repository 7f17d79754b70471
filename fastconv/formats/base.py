"""What a format module provides, and what it is given."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastconv.errors import FastconvError, TargetMismatch, listed
from fastconv.formats.spellings import stored_spelling
from fastconv.io.dtypes import DType
from fastconv.io.location import Location
from fastconv.io.view import View
from fastconv.notes import Notes, Risk
from fastconv.planning.binding import Shard
from fastconv.planning.dialect import Dialect
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import HF, Config, Model
from fastconv.planning.plan import Document, Output, OutputFile
from fastconv.planning.table import Table
from fastconv.quant.stored import StoredQuantization
from fastconv.settings.compare import Difference, differences
from fastconv.settings.fields import Fields, read, written
from fastconv.settings.unknown import AMBIGUOUS, switched_on, unknown_entries
from fastconv.settings.values import Settings

Options = Mapping[str, Any]

# Whether the tensors of every pair are equal. It reads weights, up to the first difference.
Compare = Callable[[Sequence[tuple[Output, Output]]], bool]


class Option(NamedTuple):
    name: str
    default: Any
    help: str
    parse: Callable[[Any], Any]  # Raises ValueError with what it expects.
    reading: bool = True
    writing: bool = True
    recalled: bool = True  # Whether reading takes it from the record. Not so if the format's files know better.


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def positive(value: Any) -> int:
    if type(value) is not int or not 0 < value < 2**31:
        raise ValueError("a positive whole number")
    return value


def matching(pattern: str, expected: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            raise ValueError(expected)
        return value

    return parse


def one_of(*choices: str) -> Callable[[Any], str]:
    return matching("|".join(map(re.escape, choices)), " or ".join(choices))


REPLICAS = Option("replicas", "check", "check or first: copies across ranks", one_of("check", "first"), writing=False)
ADAPTER = Option("adapter", None, "merge or ignore: one beside the weights", one_of("merge", "ignore"), writing=False)
QLORA = Option("qlora", None, "how training quantized an adapter's base", one_of("nf4", "nf4-double"), writing=False)
COMMON_OPTIONS = (REPLICAS, ADAPTER, QLORA)  # Those for reading any format.


@dataclass(frozen=True)
class Source:
    """A checkpoint to open.

    file: The weights file, if the user named one.
    config: From --config or the record. Without it, the format must find its own.
    dtype: What quantized weights are to be rounded to, if the user said.
    """

    folder: Location
    file: Location | None
    options: Options
    config: Config | None
    notes: Notes
    compare: Compare | None  # None when only headers may be read.
    dtype: DType | None = None

    def same(self, pairs: Sequence[tuple[Output, Output]], question: str, otherwise: bool) -> bool:
        """Settles a question of layout by shared storage, else by comparison, else by assuming `otherwise`."""
        if any(a.shape != b.shape for a, b in pairs):
            return False
        if all(a.contents == b.contents for a, b in pairs):
            return True
        if self.compare is not None:
            return self.compare(pairs)
        self.notes.assumptions.append(f"{question}: {'yes' if otherwise else 'no'}. A conversion compares the weights.")
        return otherwise

    def warn_of_unknown(self, origin: object, settings: list[str]) -> None:
        if settings:
            self.notes.warnings.append(
                f"{origin}: {listed(settings, most=12)} may change what the model computes, and is not carried over."
            )


class InnerAdapter(NamedTuple):
    """A PEFT adapter that was saved with a training run: its tensors, and what is known of its adapter_config.json."""

    folder: Location
    tensors: Mapping[str, View]
    settings: Config
    settings_origin: Location


@dataclass(frozen=True)
class Checkpoint:
    """A source's headers.

    config: The source's, if it has one; else what the format's own files give, which may be nothing.
    options: The values that the files record for options which the user left out.
    settings: What the format keeps instead of a config.json, as it is stored, for `stated_settings`.
    rebuilt_from: The settings that `config` was made from, if it was. It may not say them all.
    packing: If the format has a quantization of its own, and gives its weights as dequantized matrices.
    side_folder: Where the config and the tokenizer lie, if not in the source's own folder.
    tokenizer_folder: One that holds the tokenizer alone. It serves if there is none beside the config.
    adapter: One that lay among the tensors. It is yet to be merged.
    absent: Tensors that the files name but do not hold. Only a tie can excuse them.
    """

    layout: Layout
    shards: Sequence[Shard]
    config: Config
    config_origin: str
    options: Options = field(default_factory=dict)
    settings: Options | None = None
    settings_origin: str = ""
    rebuilt_from: Settings | None = None
    packing: StoredQuantization | None = None
    side_folder: Location | None = None
    tokenizer_folder: Location | None = None
    adapter: InnerAdapter | None = None
    absent: Sequence[str] = ()


@dataclass(frozen=True)
class Target:
    """Everything that goes into a format's files.

    side_files: Those that are copied beside them.
    mix, skip, imatrix: --quant, --skip and --imatrix, for a format that has `mixes`. It quantizes the outputs itself.
    moved: Whether dequantized weights are to go back into the format's own type for their method.
    """

    model: Model
    config: Config  # The model's, with the dtype that is written.
    dtype: DType
    layout: Layout
    options: Options
    outputs: Mapping[Rank, Sequence[Output]]
    max_shard_size: int | None
    notes: Notes
    side_files: Sequence[Document] = ()
    mix: str | None = None
    skip: str | None = None
    imatrix: Location | None = None
    moved: bool = False
    name: str = ""  # What people call the model.
    source_folder: Location | None = None  # Where the source's own side files lie.


def check_derived_head_size(model: Model, format_name: str) -> None:
    dim, heads, head_dim = model.size("dim"), model.size("head"), model.size("channel")
    if heads * head_dim != dim or head_dim % 2:
        raise FastconvError(
            f"{format_name} cannot hold head_dim={head_dim}: it derives an even head size from hidden_size={dim} "
            f"and {heads} heads. Choose another format."
        )


class Format(ABC):
    name: str
    summary: str
    family_table = ""  # The name under which families bring it tables and dialects, if not its own.
    language_models = True  # Whether it has rows for them. Otherwise it holds only families that bring whole tables.
    derives_head_size = False  # Whether it has no setting for that, so that the heads must add up to the hidden size.
    writable = True
    axes: Sequence[str] = ()  # The kinds of parallelism that it has.
    options: Sequence[Option] = ()
    quantized: Sequence[str] = ()  # Where it can hold quantized weights: in "files", in "memory".
    mixes: Collection[str] = ()  # What --quant takes instead of a scheme, if it has types of its own.
    moved_methods: Collection[str] = ()  # Kinds of quantization that one of those types holds without loss.
    serves_embeddings = False  # Whether its consumer runs a language model that has no head.
    shards_by_size = False  # Whether --max-shard-size applies.
    own_files: Sequence[str] = ()  # Wildcards for the names of those that are read, but not for their tensors.
    owns_config = True  # Whether it keeps a config.json, which then beats the record.
    fields: Fields | None = None  # The settings that its consumer heeds. None for all: it runs the family's config.

    @abstractmethod
    def recognizes(self, folder: Location, file: Location | None) -> bool: ...

    @abstractmethod
    def open(self, source: Source) -> Checkpoint: ...

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        """What to write: here, the family's own. A format with rows of its own applies `dialect` to them."""
        if self.family_table in model.tables:
            return model.tables[self.family_table]
        return model.released

    def stored_table(self, model: Model, layout: Layout, options: Options, checkpoint: Checkpoint) -> Table:
        """What to read. It differs from `table` where a checkpoint's names and shapes reveal one of several ways."""
        if self.family_table == HF and model.spellings:
            shapes = {key: stored.shape for shard in checkpoint.shards for key, stored in shard.tensors.items()}
            return stored_spelling(model, model.spellings, shapes)
        return self.table(model, layout, options)

    def dialect(self, model: Model) -> Dialect:
        return model.dialects.get(self.family_table or self.name, Dialect())

    def side_files_within(
        self, files: Collection[Location], beside: Mapping[str, Document], needs_vocabulary: bool, notes: Notes
    ) -> dict[str, Document]:
        """Those `beside` the weights, with any that the format keeps inside their `files`."""
        return dict(beside)

    def files(self, target: Target) -> list[OutputFile]:
        """Everything that is written, but for the side files and the record. Only a `writable` format has any."""
        instead = self.family_table or HF
        raise FastconvError(f"{self.name} can only be read. To train from a checkpoint, write --to {instead}.")

    def check(self, model: Model) -> None:
        """Refuses a model that the format cannot express for reasons that its table does not show."""
        held = self.family_table in model.tables if model.tables else self.language_models
        if model.untabled and not held:
            kind = f"{model.family} models {model.why_untabled}".rstrip()
            raise TargetMismatch(
                f"fastconv has no table for {kind}, so they can go only to hf, not to {self.name}. "
                "`fastconv formats` lists the families that it knows, and fastconv.register adds one."
            )
        if not held:
            raise TargetMismatch(
                f"{self.name} does not hold {model.family} models. `fastconv formats` lists those that do."
            )
        if refusal := self.dialect(model).refusal:
            raise FastconvError(refusal)
        if self.derives_head_size:
            check_derived_head_size(model, self.name)

    def usage(self, folder: str, layout: Layout, options: Options) -> str | None:
        """The command that serves a written folder, if its name is not all that the consumer needs."""
        return None

    def fields_for(self, model: Model) -> Fields:
        return (*(self.fields or ()), *self.dialect(model).fields)

    def stated_settings(self, stored: Options, model: Model) -> Settings:
        """What the consumer takes from the format's own entries. It finds in the tensors what they show."""
        return read(self.fields_for(model), stored, model.settings.shown())

    def settings_read_back(self, model: Model) -> Settings:
        return self.stated_settings(written(self.fields_for(model), model.settings), model)

    def lost_settings(self, model: Model) -> list[Difference]:
        """Those that change what is computed, and do not survive writing and reading back."""
        if self.fields is not None:
            return differences(model.settings, self.settings_read_back(model))
        return differences(model.settings, model.statement.settings()) if model.beyond_config else []

    def check_settings(self, target: Target) -> None:
        """Objects to the settings that are lost, and warns of entries of the config that nothing accounts for."""
        model, notes = target.model, target.notes
        unknown = {} if self.fields is None else unknown_entries(model.statement)
        lost = self.lost_settings(model)
        ambiguous = switched_on({name: unknown.pop(name, None) for name in AMBIGUOUS})
        if names := [*map(str, lost), *ambiguous]:
            notes.refuse_unless_accepted(
                Risk.LOST_SETTINGS,
                f"{self.name} cannot hold {', '.join(names)}, so this {model.family} model would compute something "
                f"else there. {self.advice_on(lost, model)}",
            )
        if unknown:
            notes.warnings.append(
                f"{listed(switched_on(unknown), most=12)} is unknown to fastconv, and {self.name} does not carry it."
            )

    def advice_on(self, lost: Sequence[Difference], model: Model) -> str:
        return "No config of its family can say that." if self.fields is None else "Choose another format."

    def needed_options(self, model: Model, layout: Layout) -> Mapping[str, str]:
        """Those that decide how the tensors are read, and that the tensors do not reveal. Each has its objection."""
        return {}

    def model_folder(self, folder: Location) -> Location:
        """The folder that holds the model, when `folder` holds more than that."""
        return folder

    def canonical_keys(self, model: Model, keys: Collection[str]) -> Mapping[str, str]:
        """The table's names for stored keys that are spelled another way."""
        return {}

    def without_table(self, model: Model, checkpoint: Checkpoint, source: Source) -> Checkpoint:
        """The tensors of a model that has no table, under the keys that `hf` has for them."""
        return checkpoint

    def requested(self, layout: Layout, options: Options) -> tuple[Layout, Options]:
        """The layout and options to write with, where the format has two ways to ask for one thing."""
        return layout, options

    def arrange(self, model: Model, layout: Layout) -> Layout:
        """Decides which layers each stage gets."""
        return layout.fitted(model.counts)

    def parsed_options(self, given: Options, reading: bool) -> dict[str, Any]:
        flag = "--src-opt" if reading else "--opt"
        known = {o.name: o for o in (*self.options, *COMMON_OPTIONS) if (o.reading if reading else o.writing)}
        parsed = {name: option.default for name, option in known.items()}
        for name, value in given.items():
            if name not in known:
                raise FastconvError(
                    f"{flag} {name}: {self.name} has no such option. It has: {', '.join(known) or 'none'}."
                )
            try:
                parsed[name] = known[name].parse(value)
            except ValueError as error:
                raise FastconvError(f"{flag} {name}={value}: expected {error}.") from None
        return parsed
