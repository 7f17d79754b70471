"""A stub or a server has a config already. A checkpoint whose own config says otherwise would be another model."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from fastconv.errors import FastconvError, listed
from fastconv.families import describe
from fastconv.families.blocks.prediction import COUNT_FIELDS
from fastconv.formats.folders import CONFIG
from fastconv.formats.record import read_record
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.notes import Notes, Risk
from fastconv.planning.model import Config
from fastconv.settings.unknown import HARMLESS, shortened

# The tensors show these, and are checked.
_SHOWN = ("tie_word_embeddings", *COUNT_FIELDS)
# Servers honour these in any model, whether or not transformers' class has them.
_GENERAL = ("sliding_window", "partial_rotary_factor", "is_causal", "rope_parameters", "rope_scaling", "rope_theta")

Differences = dict[str, tuple[Any, Any]]


class Expected(Config):
    """A config to open a checkpoint with. Unlike one that the user gives, it does not overrule the checkpoint's own.

    subject, advice: For the message.
    alternatives: A setting may also be as one of these has it.
    overruled: The names of settings that may differ.
    """

    def __init__(
        self,
        config: Config,
        subject: str,
        advice: str,
        alternatives: Sequence[Config] = (),
        overruled: Collection[str] = (),
    ) -> None:
        super().__init__(config)
        self.subject, self.advice, self.alternatives, self.overruled = subject, advice, alternatives, overruled

    def contradicted_by(self, own: Config) -> Differences:
        found = {name: pair for name, pair in differences(own, dict(self)).items() if name not in self.overruled}
        for alternative in self.alternatives if found else ():
            still = differences(own, alternative)
            found = {name: pair for name, pair in found.items() if name in still}
        return found

    def check(self, own: Config | None, place: object, notes: Notes) -> None:
        """Objects if the checkpoint at `place` has a config of its own that contradicts this one."""
        if own and (found := self.contradicted_by(own)):
            texts = [shortened(f"{name}={one} (instead of {other})") for name, (one, other) in found.items()]
            notes.refuse_unless_accepted(
                Risk.LOST_SETTINGS, f"{place} has {listed(texts)}, and so contradicts {self.subject}. {self.advice}"
            )


def own_config(folder: Location | None) -> Config | None:
    """The Hugging Face config that lies beside some weights, or in their record."""
    if folder is None or not folder.is_dir():
        return None
    if (folder / CONFIG).exists() and "model_type" in (config := read_json(folder / CONFIG)):
        return config
    record = read_record(folder)
    return record.config if record else None


def differences(first: Config, second: Config) -> Differences:
    """One model has many spellings. The way to tell that takes longest, asking transformers, is tried last."""
    found: Differences = {}
    for spelled_out in (dict, _as_its_family_reads_it, _as_transformers_reads_it):
        one, other = _flattened(spelled_out(first)), _flattened(spelled_out(second))
        pairs = {name: (one.get(name), other.get(name)) for name in one | other}
        found = {name: pair for name, pair in pairs.items() if not _agree(*pair)}
        if not found:
            break
    return found


def _agree(first: object, second: object) -> bool:
    are_both_off = not first and not second
    return are_both_off or first == second or repr(first) == repr(second)  # A NaN equals only by its text.


def _flattened(config: Config) -> Config:
    """The fields that matter, with nested ones under names such as `rope_parameters.rope_theta`."""
    settings: Config = {}
    for name, value in config.items():
        if name in _SHOWN or (name in HARMLESS and name not in ("model_type", "original_max_position_embeddings")):
            continue
        if isinstance(value, dict):
            settings |= {f"{name}.{inner}": setting for inner, setting in _flattened(value).items()}
        else:
            settings[name] = value
    if "rope_type" in settings:
        settings.pop("type", None)  # Its older name.
    return settings


def _as_its_family_reads_it(config: Config) -> Config:
    with suppress(FastconvError):
        return describe(config, CONFIG).config
    return config


def _as_transformers_reads_it(config: Config) -> Config:
    """With its class's defaults, and without fields that the class does not know, as trainers leave them."""
    from transformers import AutoConfig

    try:
        whole = AutoConfig.for_model(**deepcopy(config)).to_dict()
        known = AutoConfig.for_model(config["model_type"]).to_dict()
    except Exception:  # The model has code of its own. Each config class raises what it likes.
        return config
    kept = {name: value for name, value in whole.items() if name in known or name in _GENERAL}
    return dict(json.loads(json.dumps(kept, default=str)))  # Tuples and numeric keys, as a file holds them.
