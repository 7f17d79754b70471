"""Families that are plain data: a table for each format, with sizes taken from the config and the tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from fastconv.errors import FastconvError, listed, naming
from fastconv.families.base import Family
from fastconv.planning.infer_sizes import ANY_SHAPE, Headers, Survey, fits_axes, solve, survey
from fastconv.planning.model import HF, Config, Model
from fastconv.planning.pattern import axis_names
from fastconv.planning.table import Row, Table
from fastconv.settings.checks import size_field

_ADVICE = "Check that the checkpoint is complete and that the config belongs to it."


@dataclass(kw_only=True)
class Measured(Family):
    """See `fastconv.register` for the fields that it shares.

    guesses: Axes taken to be 1 when nothing reveals them, which is safe where no layout depends on the factors.
    needs_config: Whether it has settings that no shape reveals, so that a config cannot be made up.
    """

    settings: Mapping[str, str | Sequence[str]]
    sizes: Mapping[str, int]
    optional: Mapping[str, str | None] = field(default_factory=dict)
    guesses: Sequence[str] = ()
    needs_config: bool = True
    exhaustive: bool = True

    def describe(self, config: Config, origin: object, headers: Headers) -> Model:
        """`config` is empty if there is none."""
        if headers.table not in self.tables:
            raise FastconvError(f"{headers.origin}: {self.name} models are held only by {', '.join(self.tables)}.")
        found = survey(self.tables[headers.table], headers)
        absent, flags = self._absent_parts(config, found)
        tables = {name: _fitted(table, absent, found) for name, table in self.tables.items()}
        self._check_complete(self.tables[headers.table], found, absent, headers.origin)
        with naming(origin):
            stated = self._stated_sizes(config, _counts(found))

        stored = [(_pattern(row, found), shape) for row, shape in found.shapes.items()]
        sizes = settled = solve(stored, stated, headers.tp)
        guessed = []
        for axis in self.guesses:
            if axis not in sizes:
                guessed.append(axis)
                sizes = solve(stored, sizes | {axis: 1}, headers.tp)
        if unsettled := _axes(pattern for pattern, _ in stored) - sizes.keys():
            raise FastconvError(
                f"{headers.origin}: the shapes of this {self.name} model do not settle {listed(sorted(unsettled))}. "
                "Pass a config that does with --config."
            )
        # What is still unknown belongs to tensors that this format lacks, which binding goes on to name.
        own = _own_table(tables)
        sizes = {axis: 1 for row in own.rows for axis in (*row.fields, *_axes([row.pattern]))} | sizes

        revealed = flags | dict(self._settings_of(settled))
        if self.model_types and "model_type" not in config:
            revealed["_class_name"] = self.model_types[0]
        return Model(
            self.name,
            revealed | config if config else {},
            sizes,
            own,
            tables=tables,
            inferred_config=None if config or self.needs_config else revealed,
            guessed=guessed,
        )

    def _absent_parts(self, config: Config, found: Survey) -> tuple[set[str], Config]:
        """The optional parts that this model lacks, and the config flags that say so."""
        parts = {part for table in self.tables.values() for row in table.rows for part in row.parts}
        stored = {part for row in found.shapes for part in row.parts}
        absent, flags = set(), {}
        for globs, setting in self.optional.items():
            group = {part for part in parts if any(fnmatchcase(part, glob) for glob in globs.split())}
            present = bool(config[setting] if setting in config else group & stored)
            if not present:
                absent |= group
            if setting is not None and setting not in self.settings:
                flags[setting] = present
        return absent, flags

    def _check_complete(self, table: Table, found: Survey, absent: Collection[str], origin: str) -> None:
        for row in table.rows:
            shape = found.shapes.get(row)
            if shape is None and not any(part in absent for part in row.parts):
                fault = f"is missing; a {self.name} model needs it"
            elif shape is not None and not fits_axes(row, shape):
                fault = f"has shape {list(shape)}, but in a {self.name} model its axes are {row.pattern.strip()}"
            else:
                continue
            key = row.global_key.format(**dict.fromkeys(row.fields, 0))
            raise FastconvError(f"{origin}: {key} {fault}.\n  {_ADVICE}")

    def _stated_sizes(self, config: Config, counts: Mapping[str, int]) -> dict[str, int]:
        sizes = {**self.sizes, **counts}
        for name, axes in self.settings.items():
            value = config.get(name)
            if value is None:
                continue
            names = axes.split() if isinstance(axes, str) else axes
            values = value if isinstance(value, list | tuple) and not isinstance(axes, str) else [value] * len(names)
            if len(values) != len(names):
                raise FastconvError(f"{name} is {value!r}, but must be a list of {len(names)} numbers.")
            for axis, number in zip(names, values, strict=True):
                if sizes.setdefault(axis, size_field({name: number}, name)) != number:
                    raise FastconvError(f"{name} is {value}, but the tensors have {sizes[axis]}.\n  {_ADVICE}")
        return sizes

    def _settings_of(self, settled: Mapping[str, int]) -> Iterator[tuple[str, Any]]:
        for name, axes in self.settings.items():
            names = axes.split() if isinstance(axes, str) else axes
            if all(axis in settled and axis not in self.sizes for axis in names):
                yield name, settled[names[0]] if isinstance(axes, str) else [settled[axis] for axis in names]


def _counts(found: Survey) -> dict[str, int]:
    """The length of each index axis. Only layers are divided among pipeline chunks."""
    counts = {axis: [chunk.get(axis, 0) for chunk in found.counts] for row in found.shapes for axis in row.fields}
    return {axis: sum(held) if axis == "layer" else max(held) for axis, held in counts.items()}


def _axes(patterns: Iterable[str]) -> set[str]:
    return {name for pattern in patterns for names in axis_names(pattern) for name in names}


def _pattern(row: Row, found: Survey) -> str:
    """A row of any shape gets an axis of its own for each one that is stored."""
    if row.pattern != ANY_SHAPE:
        return row.pattern
    shape = next((shape for stored, shape in found.shapes.items() if stored.part == row.part), ())
    return " ".join(f"{row.part}.{index}" for index in range(len(shape)))


def _fitted(table: Table, absent: Collection[str], found: Survey) -> Table:
    rows = [row for row in table.rows if not any(part in absent for part in row.parts)]
    return replace(table, rows=[replace(row, pattern=_pattern(row, found)) for row in rows])


def _own_table(tables: Mapping[str, Table]) -> Table:
    """The Hugging Face rows, and those of the parts that only other formats have."""
    rows = list(tables[HF].rows)
    for table in tables.values():
        held = {part for row in rows for part in row.parts}
        rows += [replace(row, key=row.global_key) for row in table.rows if held.isdisjoint(row.parts)]
    return Table(rows)
