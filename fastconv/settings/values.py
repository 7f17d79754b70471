"""A setting, and the values that a model has for its settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar, cast

from fastconv.errors import FastconvError
from fastconv.limits import MAX_LAYERS
from fastconv.settings.checks import Entries, size_field

T = TypeVar("T")

REQUIRED: Any = object()  # For a setting that has no usual value.


class Role(Enum):
    COMPUTED = auto()  # Losing it changes the model.
    SHOWN = auto()  # The tensors show it, so a format that has rows for them cannot lose it.
    ADVISORY = auto()  # It tells how to use the model, as the length of its context does.


@dataclass(frozen=True, eq=False)
class Setting(Generic[T]):
    """One thing that models differ in. Any module may declare one.

    name: For messages. Where it can, it is the one that configs have.
    check: Takes its value from stored entries; see `fastconv.settings.checks`.
    usual: Its value where nothing states one, which for a format means that its consumer has this one built in.
    per_layer: Whether a block that is kept to some layers leaves it at `usual` in the others.
    """

    name: str
    check: Callable[[Entries, str], T]
    usual: Any = None
    role: Role = Role.COMPUTED
    per_layer: bool = False


class ByLayer(dict[int, Any]):
    """A value for each layer. One that is left out has the usual value."""


def by_layer(values: Iterable[Any]) -> ByLayer:
    return ByLayer(enumerate(values))


Values = Mapping[Setting[Any], Any]

LAYERS = Setting("num_hidden_layers", lambda entries, name: size_field(entries, name, MAX_LAYERS), REQUIRED, Role.SHOWN)


class Settings:
    """The values of a model's settings. Any of them may be a `ByLayer`."""

    def __init__(self, values: Values) -> None:
        self.values = dict(values)

    def __getitem__(self, setting: Setting[T]) -> T:
        """Where layers differ, the first value that is not the usual one."""
        value = self.values.get(setting, setting.usual)
        if value is REQUIRED:
            raise FastconvError(f"{setting.name} is missing. Add it, or pass a complete config with --config.")
        if isinstance(value, ByLayer):
            value = next((own for own in value.values() if own != setting.usual), setting.usual)
        return cast(T, value)

    def __contains__(self, setting: Setting[Any]) -> bool:
        return setting in self.values

    def __or__(self, later: Values) -> Settings:
        return Settings({**self.values, **later})

    def shown(self) -> Values:
        """Those that the tensors show."""
        return {setting: value for setting, value in self.values.items() if setting.role is Role.SHOWN}

    def each(self, setting: Setting[T]) -> list[T]:
        """Its value in every layer."""
        value = self.values.get(setting)
        if isinstance(value, ByLayer):
            return [value.get(layer, setting.usual) for layer in range(self[LAYERS])]
        return [self[setting]] * self[LAYERS]
