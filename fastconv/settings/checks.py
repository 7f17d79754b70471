"""Takes one value from a config, or from any format's own settings, and checks it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from fastconv.errors import FastconvError
from fastconv.limits import MAX_SIZE

Config = dict[str, Any]
Entries = Mapping[str, Any]  # Settings under the names that a config or a format has for them.

_COUNT = re.compile(r"^(?:num|n)_|_(?:size|dim|token_id|embeddings|window)$")


def size_field(config: Entries, name: str, most: int = MAX_SIZE) -> int:
    value = config.get(name)
    if name not in config:
        raise FastconvError(f"{name} is missing. Add it, or pass a complete config with --config.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not 1 <= value <= most:
        raise FastconvError(f"{name} is {value!r}, but must be a whole number from 1 to {most:,}.")
    return value


def number_field(config: Entries, name: str) -> float:
    value = config.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
        raise FastconvError(f"{name} is {value!r}, but must be a positive number.")
    return float(value)


def flag_field(config: Entries, name: str) -> bool:
    value = config.get(name)
    if value not in (None, True, False):
        raise FastconvError(f"{name} is {value!r}, but must be true or false.")
    return bool(value)


def any_field(config: Entries, name: str) -> Any:
    return config.get(name)


def count_field(config: Entries, name: str) -> int:
    """As `size_field`, but it may be zero or left out."""
    return size_field(config, name) if config.get(name) else 0


def layers_field(config: Entries, name: str) -> list[int]:
    """A list of layer numbers, which may be left out."""
    value = config.get(name) or []
    if not isinstance(value, list | tuple) or not all(type(layer) is int for layer in value):
        raise FastconvError(f"{name} is {value!r}, but must be a list of layer numbers.")
    return list(value)


def check_head_count(config: Config, heads: object, stated_by: object) -> None:
    """Shapes cannot reveal the head count, and a wrong one would scramble whatever is ordered by head."""
    if heads != config.get("num_attention_heads"):
        raise FastconvError(
            f"{stated_by} is {heads}, but the config has {config.get('num_attention_heads')}. Correct one of them."
        )


def with_defaults(config: Config, defaults: Entries) -> Config:
    """Also spells counts as integers: some tools write 12 as 12.0, which no framework takes for a size."""
    floats = {name: value for name, value in config.items() if isinstance(value, float) and value.is_integer()}
    counts = {name: int(value) for name, value in floats.items() if _COUNT.search(str(name))}
    return config | counts | {name: value for name, value in defaults.items() if name not in config}
