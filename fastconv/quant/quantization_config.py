"""Finds a checkpoint's quantization settings, wherever releases keep them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.dtypes import CASTABLE
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.planning.binding import Stored
from fastconv.planning.model import Config
from fastconv.quant.module import Settings

QUANTIZATION = "quantization_config"
_KEYS = (QUANTIZATION, "compression_config")  # The second is compressed-tensors' earlier name.
_DEEPEST = 3  # As in thinker_config.text_config.quantization_config.

KeyPath = tuple[str, ...]


def _modelopt(content: Settings) -> Settings:
    inner = content.get("quantization")
    return {"quant_method": "modelopt", **(inner if isinstance(inner, dict) else content)}


def _gptq(content: Settings) -> Settings:
    return {"quant_method": "gptq", **content}


def _awq(content: Settings) -> Settings:
    return {"quant_method": "awq", "bits": content.get("w_bit"), "group_size": content.get("q_group_size"), **content}


# Files beside the weights, and what each means as a quantization_config.
SETTINGS_FILES: dict[str, Callable[[Settings], Settings]] = {
    "hf_quant_config.json": _modelopt,
    "quantize_config.json": _gptq,
    "quant_config.json": _awq,
}


class Found(NamedTuple):
    """in_config: What the config holds, by the keys that lead to it. A copy of the weights needs it, and `files`."""

    settings: Settings
    in_config: Mapping[KeyPath, Any]
    files: list[Location]

    def removed_from(self, config: Config) -> Config:
        for path in self.in_config:
            config = _with(config, path, None)
        return config

    def restored_in(self, config: Config) -> Config:
        for path, value in self.in_config.items():
            config = _with(config, path, value)
        return config


def find_settings(
    config: Config, origin: str, folder: Location | None, shards: Sequence[Mapping[str, Stored]]
) -> Found | None:
    in_config = dict(_in_config(config, ()))
    for path, value in in_config.items():
        if not isinstance(value, dict):
            raise FastconvError(f"{origin}: {'.'.join(path)} must be an object.")
    if not in_config and all(map(is_all_floats, shards)):  # Any file beside them is a leftover.
        return None
    files = [folder / name for name in SETTINGS_FILES if (folder / name).is_file()] if folder else []
    if not in_config and not files:
        return None
    # A file fills in what the config leaves out.
    settings = declared_in(config) or {}
    for file in files:
        beside = SETTINGS_FILES[file.name](read_json(file))
        if str(settings.get("quant_method", beside["quant_method"])).startswith(str(beside["quant_method"])):
            settings = {**beside, **settings}
    return Found(settings, in_config, files)


def declared_in(config: Config) -> Settings | None:
    """The outermost settings count, as in transformers."""
    found = dict(_in_config(config, ()))
    return found[min(found, key=len)] if found else None


def is_all_floats(tensors: Mapping[str, Stored]) -> bool:
    dtypes = {stored.first.dtype.name for stored in tensors.values() if stored.content}
    return dtypes <= {dtype.name for dtype in CASTABLE}


def _in_config(config: Config, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in config.items():
        if key in _KEYS and value:
            yield (*path, key), value
        elif isinstance(value, dict) and len(path) + 1 < _DEEPEST:
            yield from _in_config(value, (*path, key))


def _with(config: Config, path: KeyPath, value: object) -> Config:
    """A copy with another value at `path`, or with none."""
    key, *rest = path
    if rest:
        return {**config, key: _with(config.get(key) or {}, tuple(rest), value)}
    others = {name: other for name, other in config.items() if name != key}
    return others if value is None else {**others, key: value}
