"""Where two models' settings differ, and so what a format loses: whatever does not survive writing and reading."""

from __future__ import annotations

from collections.abc import Collection
from math import isclose
from typing import Any, NamedTuple

from fastconv.settings import known
from fastconv.settings.checks import Config
from fastconv.settings.unknown import shortened
from fastconv.settings.values import Role, Setting, Settings

_FP32_STEP = 2e-7  # Frameworks compute with such numbers in fp32, and some formats store them so.


class Difference(NamedTuple):
    """Each value is a list where the layers differ."""

    setting: Setting[Any]
    first: Any
    second: Any

    def __str__(self) -> str:
        name, first, second = self.setting.name, self.first, self.second
        if isinstance(first, dict) and isinstance(second, dict):
            first, second = _beyond(first, second), _beyond(second, first)
        return f"{name}{'=' if name.isidentifier() else ': '}{_text(first)} (instead of {_text(second)})"


def differences(first: Settings, second: Settings, roles: Collection[Role] = (Role.COMPUTED,)) -> list[Difference]:
    settings = [setting for setting in first.values | second.values if setting.role in roles]
    context = max(side.values.get(known.CONTEXT) or 0 for side in (first, second))
    pairs = [Difference(one, _effective(first, one, context), _effective(second, one, context)) for one in settings]
    return [pair for pair in pairs if not same(pair.first, pair.second)]


def _beyond(entries: Config, other: Config) -> Config:
    return {name: value for name, value in entries.items() if name == "rope_type" or not same(value, other.get(name))}


def _text(value: object) -> str:
    if not isinstance(value, dict):
        return shortened(value)
    details = [f"{name}={shortened(detail)}" for name, detail in value.items() if name != "rope_type"]
    return " ".join([str(value.get("rope_type", "")), *details]).strip()


def _effective(settings: Settings, setting: Setting[Any], context: int) -> Any:
    if setting not in settings and not isinstance(setting.usual, str | int | float):
        return None
    values = settings.each(setting)
    if setting is known.WINDOW and context:  # One that spans the whole context hides nothing.
        values = [size if size and size < context else None for size in values]
    return values[0] if all(value == values[0] for value in values) else values


def same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(first[name], second[name]) for name in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return isclose(first, second, rel_tol=_FP32_STEP)
    return bool(first == second)
