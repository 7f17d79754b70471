"""`register`: a model family from outside the package."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

from fastconv.errors import FastconvError, listed
from fastconv.families import REGISTERED, family_named
from fastconv.families.base import Family
from fastconv.families.blocks.block import Block, joined
from fastconv.families.decoder import Blocks, Decoder, RopeSpelling
from fastconv.families.dialects import KINDS
from fastconv.families.measured import Measured
from fastconv.formats import all_formats
from fastconv.planning.dialect import Dialect, merged
from fastconv.planning.infer_sizes import ANY_SHAPE
from fastconv.planning.model import HF, MINDSPEED_MM, Config
from fastconv.planning.pattern import ZEROS, axis_names, whole_segments
from fastconv.planning.table import Drop, Kind, Row, Table
from fastconv.settings.checks import flag_field
from fastconv.settings.fields import fixed
from fastconv.settings.rope import USUAL_BASE
from fastconv.settings.values import Setting
from fastconv.structure.from_names import kind_by_name

_Tables = Mapping[str, Iterable[Row | Drop] | Dialect]
# What blocks and formats need of a config, for the sample by which to ask what formats hold a family.
_SAMPLE = {
    "num_experts": 4,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 64,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 64,
}


def register(
    name: str,
    tables: _Tables,
    *,
    model_types: Sequence[str] = (),
    settings: Mapping[str, str | Sequence[str]] | None = None,
    sizes: Mapping[str, int] | None = None,
    optional: Mapping[str, str | None] | None = None,
    blocks: Blocks | None = None,
    defaults: Mapping[str, Any] | None = None,
    rope: RopeSpelling | None = None,
) -> None:
    """Adds a family of models, which every command and function then converts.

    A language model lists its `blocks`, and reaches every format that has rows for their parts:

    blocks: Given a config, returns the blocks between the embedding and the final norm; see `fastconv.blocks`.
    model_types: The `model_type` of its configs. By default, `name`.
    defaults: Values for fields that a config leaves out.
    rope: Spells out a config's rope, as `blocks.with_two_ropes` does. By default it is left as it is.
    tables: For any format in which it differs, rows that replace the format's own for the same parts, or a `Dialect`.

    Any other model gives whole tables, and its sizes are measured:

    tables: The rows of `hf`, and of `mindspeed-mm`, which also serve `layerzero`.
    model_types: The `_class_name` or `model_type` of its configs. Without a config, it is known by its keys.
    settings: The axes that config fields give: one, several of equal length as `"a b"`, or a list for a list.
        Axes that the config does not give are measured from the tensors.
    sizes: Axes of fixed length.
    optional: Parts that some models lack, as wildcards separated by spaces, and the config field that says whether
        a model has them. With `None`, or without that field, they are present if any is stored.
    """
    try:
        types = (model_types,) if isinstance(model_types, str) else tuple(model_types)
        if blocks is None and defaults is None:
            family = _measured(name, types, tables, dict(settings or {}), dict(sizes or {}), dict(optional or {}))
        elif blocks is None or settings or sizes or optional:
            raise FastconvError("give either blocks and defaults, or whole tables with settings, sizes and optional.")
        else:
            family = _language_model(name, types, tables, blocks, dict(defaults or {}), rope)
        namesake = family_named(name)
        # A package may be registered twice: by its user, and through its entry point.
        if namesake is not None and _outline(namesake) != _outline(family):
            raise FastconvError("another family has that name already.")
    except FastconvError as error:
        raise FastconvError(f"cannot register {name}: {error}") from None
    if namesake is None:
        REGISTERED.append(family)


def _outline(family: Family) -> str:
    """Its functions are known by their names, since each registration makes them anew."""
    return re.sub(r" at 0x\w+", "", repr(family))


def _language_model(
    name: str,
    types: Sequence[str],
    tables: _Tables,
    blocks: Blocks,
    defaults: Mapping[str, Any],
    rope: RopeSpelling | None,
) -> Family:
    known = {format.family_table or format.name for format in all_formats() if format.language_models}
    dialects = {}
    for format, entries in tables.items():
        if format not in known:
            raise FastconvError(f"{format} takes no rows for a language model. These do: {', '.join(sorted(known))}.")
        if isinstance(entries, Dialect):
            _check_dialect(format, entries)
            dialects[format] = entries
            continue
        table = _table(format, list(entries))
        if table.drops:
            raise FastconvError(f"the table of {format} may hold only rows, which replace the format's own.")
        dialects[format] = Dialect(table.rows)
    sample = {field: value for field, value in _SAMPLE.items() if field not in defaults}
    blocks = partial(_completed, blocks, dialects)
    family = Decoder(name, blocks, defaults, model_types=types, dialects=dialects, sample=sample, exhaustive=True)
    return family if rope is None else replace(family, rope=rope, theta=defaults.get("rope_theta", USUAL_BASE))


def _completed(blocks: Blocks, dialects: Mapping[str, Dialect], config: Config) -> list[Block]:
    """The blocks with their rows' kinds, and with a setting for each feature."""
    given = blocks(config)
    for block in given:
        for format, dialect in block.dialects.items():
            _check_dialect(format, dialect)
    whole = joined(given)
    expressing = {}
    for format, dialect in merged(whole.dialects, dialects).items():
        built_in = [fixed(_feature(name), True) for name in dialect.features if name in whole.features]
        expressing[format] = Dialect(fields=built_in)
    features = Block(dialects=expressing, settings={_feature(name): True for name in whole.features})
    return [replace(whole, rows=list(map(_with_kind, whole.rows))), features]


@cache
def _feature(name: str) -> Setting[bool]:
    return Setting(name, flag_field, False)


def _with_kind(row: Row) -> Row:
    """A forgotten `kind` must not get an embedding or a router quantized, so then its name counts."""
    suggested = kind_by_name(row.key, (1, 1))
    is_matrix = row.pattern == ANY_SHAPE or len(axis_names(row.pattern)) == 2
    if row.kind is None and is_matrix and suggested in (Kind.EMBEDDING, Kind.HEAD, Kind.ROUTER):
        return replace(row, kind=suggested)
    return row


def _check_dialect(format: str, dialect: Dialect) -> None:
    if dialect.format not in ("", format):
        raise FastconvError(f"{type(dialect).__name__} is a dialect for {dialect.format}, not for {format}.")
    defaults = KINDS.get(format, Dialect).defaults()
    known = [name for name in defaults if name not in Dialect.defaults()]
    if unknown := [name for name in dialect.settings if name not in known]:
        raise FastconvError(f"a Dialect has the setting {unknown[0]}, but {format} has {listed(known) or 'none'}.")
    for name, value in {**vars(dialect), **dialect.settings}.items():
        wanted = type(defaults[name])
        if wanted in (bool, str) and not isinstance(value, wanted):
            raise FastconvError(f"{name} of a dialect for {format} is {value!r}, but must be a {wanted.__name__}.")


def _measured(
    name: str,
    types: Sequence[str],
    tables: _Tables,
    settings: Mapping[str, str | Sequence[str]],
    sizes: Mapping[str, int],
    optional: Mapping[str, str | None],
) -> Family:
    if HF not in tables or not set(tables) <= {HF, MINDSPEED_MM}:
        raise FastconvError(
            f"expected a table for {HF}, and perhaps one for {MINDSPEED_MM}; not {list(tables)}. "
            "For the other formats, describe a language model by its blocks."
        )
    built = {
        format: _table(format, [] if isinstance(entries, Dialect) else list(entries))
        for format, entries in tables.items()
    }
    _check(built, settings, sizes, optional)
    return Measured(name, model_types=types, tables=built, settings=settings, sizes=sizes, optional=optional)


def _table(format: str, entries: Sequence[Row | Drop]) -> Table:
    rows = [entry for entry in entries if isinstance(entry, Row)]
    drops = [entry for entry in entries if isinstance(entry, Drop)]
    if not rows or len(rows) + len(drops) < len(entries):
        raise FastconvError(f"the table of {format} must be a flat list of Row and Drop.")
    keys = set()
    for row in rows:
        fields = re.findall(r"\{[^{}]*\}|[{}]", row.key)
        allowed = r"\{(?!local_)[A-Za-z]\w*\}" + ("" if format == HF else r"|\{local_layer\}")
        if row.key in keys or not all(re.fullmatch(allowed, field) for field in fields):
            raise FastconvError(f"the key {row.key} of {format} is repeated, or has a field that is not allowed there.")
        if row.stage not in (None, "first", "last") or (row.stage and "layer" in row.fields) or row.values is not None:
            raise FastconvError(
                f"{row.key} has values, or a stage other than first or last, or both a stage and a layer."
            )
        if not all(re.fullmatch(r"[\w.]+", part) for part in row.parts):
            raise FastconvError(f"the part of {row.key} must be made of letters, digits, dots and underscores.")
        keys.add(row.key)
    return Table(list(map(_with_kind, rows)), drops)


def _part_axes(row: Row) -> list[tuple[str, list[str]]]:
    """Each part that a row holds, with its axes and the key's fields."""
    segments = whole_segments(row.pattern, {name: 2 for names in axis_names(row.pattern) for name in names})
    if any(segment.part == ZEROS for segment in segments):
        raise FastconvError(f"{row.key} has padding, whose length cannot be measured.")
    return [
        (
            row.part_for(label),
            sorted([*(run.axis for run in runs if run.axis != "1"), *(f"{{{f}}}" for f in row.fields)]),
        )
        for label, _, runs in segments
    ]


def _check(
    tables: Mapping[str, Table],
    settings: Mapping[str, str | Sequence[str]],
    sizes: Mapping[str, int],
    optional: Iterable[str],
) -> None:
    """A mistake in a table would otherwise surface as wrong weights."""
    known: dict[str, list[str]] = {}
    for table in tables.values():
        for row in table.rows:
            held = _part_axes(row)
            if len(dict(held)) < len(held) or (ANY_SHAPE in row.pattern and row.pattern != ANY_SHAPE):
                raise FastconvError(f"{row.key} must hold each part once, and {ANY_SHAPE} must be a whole pattern.")
            for part, axes in held:
                if len(set(axes)) < len(axes):
                    raise FastconvError(f"{row.key} uses an axis twice. Give a square matrix's sides different names.")
                if known.setdefault(part, axes) != axes:
                    raise FastconvError(f"{row.key} gives {part} the axes {axes}, but another row {known[part]}.")
    used = {axis.strip("{}") for axes in known.values() for axis in axes}
    for field, given in settings.items():
        names = given.split() if isinstance(given, str) else given
        if not names or not used.issuperset(names):
            raise FastconvError(f"the setting {field} names {given!r}, which no row uses.")
    for axis, size in sizes.items():
        if type(size) is not int or size < 1:
            raise FastconvError(f"the size of {axis} must be a positive whole number, not {size!r}.")
    for glob in " ".join(optional).split():
        if not any(fnmatchcase(part, glob) for part in known):
            raise FastconvError(f"the optional {glob} matches no part.")
