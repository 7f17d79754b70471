"""Which config fields make two models different."""

from __future__ import annotations

import json
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from fastconv.families import describe
from fastconv.families.blocks.prediction import COUNT_FIELDS
from fastconv.formats.folders import CONFIG
from fastconv.formats.gguf.architecture import architecture_of
from fastconv.formats.gguf.config import language_config
from fastconv.formats.record import RECORD
from fastconv.pipeline.source import Opened
from fastconv.planning.model import Config, Model
from fastconv.settings import known
from fastconv.settings.compare import differences as typed_differences
from fastconv.settings.fields import names_in
from fastconv.settings.unknown import HARMLESS, idle_names
from fastconv.settings.values import Role

# These say nothing about what a model computes, or the tensors say it better.
_BOOKKEEPING = {"dtype", "torch_dtype", "transformers_version", "use_cache", "initializer_range", "pretraining_tp"}
_IGNORED = {*_BOOKKEEPING, *COUNT_FIELDS, "architectures", "tie_word_embeddings", "transformers_weights", "auto_map"}
_IGNORED |= {"fusion_config", "expert_dtype"}  # These say how to load the tensors.
# A format without a Hugging Face config does not record these, so they are guessed when it is read.
_GUESSED = {"model_type", "max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"}


class SettingDifference(NamedTuple):
    field: str
    a: Any
    b: Any


def differing_settings(a: Opened, b: Opened) -> list[SettingDifference]:
    models = _counterpart(a, b), _counterpart(b, a)
    first, second = _settings(a, models[0]), _settings(b, models[1])
    lone = _lone_names(first, second, models) if _has_config(a) and _has_config(b) else []
    first, second = _filled(first, models[0], lone), _filled(second, models[1], lone)
    differences = [
        SettingDifference(name, value, second[name])
        for name, value in first.items()
        if second.get(name, value) != value and (name not in lone or _is_on_in_one(value, second[name]))
    ]
    return differences + _differing_typed(*models) + _differing_methods(a, b)


def _lone_names(first: Config, second: Config, models: Sequence[Model]) -> list[str]:
    """The settings that only one config has, and that may matter. Typed ones are compared apart."""
    tabled = [model for model in models if not model.untabled]
    settled = {name for model in tabled for name in (*names_in(model.statement.fields), *idle_names(model.text_config))}
    lone = sorted(first.keys() ^ second.keys())
    return [name for name in lone if (last := name.rpartition(".")[2]) not in settled and last not in HARMLESS]


def _filled(settings: Config, model: Model, names: Sequence[str]) -> Config:
    """With those of `names` that it leaves out at their defaults, or else switched off."""
    absent = [name for name in names if name not in settings]
    defaults = _defaults(model.config) if absent else {}
    return settings | {name: defaults.get(name) for name in absent}


def _is_on_in_one(first: Any, second: Any) -> bool:
    """False and an empty list say no more than leaving a setting out."""
    return bool(first or second)


def _has_config(opened: Opened) -> bool:
    return opened.folder is not None and any((opened.folder / name).exists() for name in (CONFIG, RECORD))


def _differing_typed(a: Model, b: Model) -> list[SettingDifference]:
    """What the families have fields for, however it is spelled. The tensors say better whether a head is tied."""
    if not a.statement.fields or not b.statement.fields:
        return []
    found = typed_differences(a.settings, b.settings, (Role.COMPUTED, Role.SHOWN))
    return [
        SettingDifference(one.setting.name, one.first, one.second) for one in found if one.setting is not known.TIED
    ]


def _counterpart(opened: Opened, other: Opened) -> Model:
    """Its model; or just the language model inside, if `other` is only that, as a GGUF file is."""
    model, kind = opened.weights.model, other.weights.model.config.get("model_type")
    have_tables = not model.untabled and not other.weights.model.untabled
    if have_tables and architecture_of(model).text_family == kind:
        return describe(language_config(model), "text_config")
    wraps_other = model.text_config is not model.config and model.text_config.get("model_type", kind) == kind
    if have_tables and wraps_other and model.config.get("model_type") != kind:
        return describe({"model_type": kind} | model.text_config, "text_config")
    return model


def _settings(opened: Opened, model: Model) -> Config:
    settings = _flattened(model.config)
    if model.untabled:  # Its tensors do not show whether a head that is not stored is the embedding.
        settings |= {name: value for name, value in model.config.items() if name == "tie_word_embeddings"}
    typed = names_in(model.statement.fields) - _GUESSED
    settings = {name: value for name, value in settings.items() if name.removeprefix("text_config.") not in typed}
    if not _has_config(opened):
        return {name: value for name, value in settings.items() if name not in _GUESSED}
    return settings


def _flattened(config: Config) -> Config:
    """The fields that matter, with those of nested configs under names such as `text_config.rms_norm_eps`."""
    settings: Config = {}
    for name, value in config.items():
        if name in _IGNORED or (name.startswith("_") and name != "_class_name"):
            continue
        if name.endswith("_token_id") and value is None:  # transformers 5 writes null where 4 left it out.
            continue
        if name.endswith("_config") and isinstance(value, dict):
            settings |= {f"{name}.{inner}": setting for inner, setting in _flattened(value).items()}
        else:
            settings[name] = value
    return settings


def _defaults(config: Config) -> Config:
    """What transformers takes for the fields that a config leaves out. Nothing for a model that it does not know."""
    from transformers import AutoConfig

    try:
        whole = AutoConfig.for_model(**deepcopy(config)).to_dict()
    except Exception:  # Each config class raises what it likes.
        return {}
    whole = json.loads(json.dumps(whole))  # Tuples and numeric keys, as a file holds them.
    return _flattened(whole) | {"tie_word_embeddings": whole.get("tie_word_embeddings")}


def _differing_methods(a: Opened, b: Opened) -> list[SettingDifference]:
    """Codes that fastconv cannot dequantize are compared as they are, which is right only under equal settings."""
    if not any(opened.packing and opened.packing.unsupported for opened in (a, b)):
        return []
    first, second = (opened.packing.config if opened.packing else {} for opened in (a, b))
    return [
        SettingDifference(f"quantization_config.{name}", first.get(name), second.get(name))
        for name in first | second
        if first.get(name) != second.get(name)
    ]
