"""A given config, or else the record, beats a format's own settings. This finds those that it contradicts."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.families import describe
from fastconv.formats.base import Checkpoint, Format, Target
from fastconv.formats.folders import CONFIG
from fastconv.formats.record import RECORD
from fastconv.io.dtypes import BF16
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.notes import Notes
from fastconv.planning.model import Config
from fastconv.settings.unknown import HARMLESS

_BOOKKEEPING = ("dtype", "torch_dtype", "transformers_version", "_name_or_path", "_diffusers_version")
_ADVICE = f"To use other settings, pass --config or delete {RECORD}."


class Edit(NamedTuple):
    own: Any  # What the format's consumer will read.
    recorded: Any


def overruled_settings(format: Format, checkpoint: Checkpoint, folder: Location, notes: Notes) -> dict[str, Edit]:
    """Also warns of them. `checkpoint` is as the format opened it, with the record's config."""
    origin = checkpoint.config_origin
    try:
        if checkpoint.settings:
            own, recorded = _comparable(format, checkpoint)
        elif checkpoint.settings is None and (folder / CONFIG).exists():
            own, recorded = _own_config(folder / CONFIG, checkpoint.config), checkpoint.config
        else:
            return {}
    except FastconvError as error:
        notes.warnings.append(f"{RECORD} is used instead of {origin}, which could not be compared with it: {error}")
        return {}
    edits = _edits(own, recorded)
    if edits:
        notes.warnings.append(f"{origin} disagrees with {RECORD}, which wins: {_described(edits)}. {_ADVICE}")
    return edits


def warn_of_overruled(format: Format, checkpoint: Checkpoint, given: str, notes: Notes) -> None:
    """For a config that the user gave, from `given`. It may well set token ids and the like, so those do not count."""
    if not checkpoint.settings:
        return
    origin = checkpoint.config_origin
    try:
        edits = _edits(*_comparable(format, checkpoint))
    except FastconvError as error:
        notes.warnings.append(f"{given} is used instead of {origin}, which could not be compared with it: {error}")
        return
    edits = {name: edit for name, edit in edits.items() if name not in HARMLESS}
    if edits:
        notes.warnings.append(f"{origin} disagrees with {given}, which wins: {_described(edits)}.")


def _comparable(format: Format, checkpoint: Checkpoint) -> tuple[Config, Config]:
    """A format holds only some settings, so they are compared with what it would write, not with the config."""
    model, options = describe(checkpoint.config, "the config"), format.parsed_options({}, reading=False)
    target = Target(model, model.config, BF16, checkpoint.layout, options, {}, None, Notes())
    return format.comparable_settings(checkpoint.settings or {}, target)


def _edits(own: Config, recorded: Config) -> dict[str, Edit]:
    return {
        name: Edit(value, recorded.get(name))
        for name, value in own.items()
        if name not in _BOOKKEEPING and repr(value) != repr(recorded.get(name)) and value != recorded.get(name)
    }


def _described(edits: dict[str, Edit]) -> str:
    return "; ".join(f"{name} is {edit.own!r} instead of {edit.recorded!r}" for name, edit in edits.items())


def _own_config(path: Location, recorded: Config) -> Config:
    """A field that is left out has its family's default, or none. Where only tensors can tell, it is not compared."""
    config = read_json(path)
    with suppress(FastconvError):
        return dict.fromkeys(recorded) | describe(config, path).config | config
    return config
