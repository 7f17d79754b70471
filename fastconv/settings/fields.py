"""A table of fields says how a config or a format stores settings. Reading and writing both come from it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastconv.settings.checks import Config, Entries
from fastconv.settings.values import REQUIRED, Setting, Settings, Values


class Field(NamedTuple):
    """One row of such a table. `field` and `fixed` make the usual ones.

    names: The stored names that it accounts for, separated by spaces. Any that no field names is reported.
    read: Is given all stored entries, and the settings that earlier fields have read.
    holds: It replaces an earlier field that holds no others than these.
    """

    names: str = ""
    read: Callable[[Entries, Settings], Values] = lambda entries, settings: {}
    write: Callable[[Settings], Entries] = lambda settings: {}
    holds: Collection[Setting[Any]] = ()


Fields = Sequence[Field]


def field(names: str, setting: Setting[Any], default: Any = None, quiet: bool = False) -> Field:
    """A setting that is stored as it is: written under all `names`, and read from the first that is not null.

    default: What its absence means, if not the setting's usual value.
    quiet: Whether it is left out when that means the same.
    """

    def read(entries: Entries, settings: Settings) -> Values:
        for name in names.split():
            if entries.get(name) is not None:
                return {setting: setting.check(entries, name)}
        return {} if default is None else {setting: default}

    def write(settings: Settings) -> Entries:
        implied = setting.usual if default is None else default
        return {} if quiet and settings[setting] == implied else dict.fromkeys(names.split(), settings[setting])

    return Field(names, read, write, [setting])


def named(*settings: Setting[Any], quiet: bool = False) -> list[Field]:
    """Fields for settings that are stored under their own names."""
    return [field(setting.name, setting, quiet=quiet) for setting in settings]


def fixed(setting: Setting[Any], value: Any) -> Field:
    """A value that the consumer has built in."""
    return Field(read=lambda entries, settings: {setting: value}, holds=[setting])


def read_only(one: Field) -> Field:
    return Field(one.names, one.read)


def write_only(name: str, value: Callable[[Settings], Any]) -> Field:
    """An entry that follows from settings which are read elsewhere, or which the tensors show."""
    return Field(name, write=lambda settings: {name: value(settings)})


def _in_effect(fields: Fields) -> list[Field]:
    kept: list[Field] = []
    held: set[Setting[Any]] = set()
    for one in reversed(fields):
        if not one.holds or not held.issuperset(one.holds):
            kept.append(one)
        held.update(one.holds)
    return kept[::-1]


def names_in(fields: Fields) -> set[str]:
    return {name for one in _in_effect(fields) for name in one.names.split()}


def read(fields: Fields, entries: Entries, given: Values | None = None) -> Settings:
    """`given` are settings that something else reveals, such as the tensors."""
    settings = Settings(given or {})
    for one in _in_effect(fields):
        settings.values.update(one.read(entries, settings))
    return settings


def written(fields: Fields, settings: Settings) -> Config:
    return {name: value for one in _in_effect(fields) for name, value in one.write(settings).items()}


def as_config(fields: Fields, settings: Settings) -> Config:
    """As `written`, but what nothing has stated is left to the family's defaults."""

    def is_stated(one: Field) -> bool:
        return all(setting in settings or setting.usual is not REQUIRED for setting in one.holds)

    return written([one for one in _in_effect(fields) if is_stated(one)], settings)


def edited(config: Entries, fields: Fields, old: Settings, new: Settings) -> Config:
    """A config of the `old` settings, with only those fields written anew that the `new` ones change."""
    changed = [one for one in _in_effect(fields) if as_config([one], old) != as_config([one], new)]
    stale = names_in(changed)
    return {name: value for name, value in config.items() if name not in stale} | as_config(changed, new)


@dataclass(frozen=True)
class Statement:
    """How a model states its settings: in `fields` of its config, and in `values` that its blocks have built in."""

    config: Entries
    fields: Fields
    values: Values

    def settings(self) -> Settings:
        return read(self.fields, self.config, self.values) | self.values
