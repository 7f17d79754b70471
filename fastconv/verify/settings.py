"""Which config fields make two models different."""

from __future__ import annotations

from typing import Any, NamedTuple

from fastconv.families.config import rope_scaling, unusual_settings
from fastconv.formats.folders import CONFIG
from fastconv.formats.record import RECORD
from fastconv.pipeline.reading import Opened

# These say nothing about what a model computes, or the tensors say it better.
_IGNORED = {
    "architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "initializer_range", "pretraining_tp",
    "tie_word_embeddings", "rope_parameters", "transformers_weights", "auto_map",
}  # fmt: skip
# A format without a Hugging Face config does not record these, so they are guessed when it is read.
_GUESSED = {"model_type", "max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"}
_OPTIONAL = ("sliding_window", "partial_rotary_factor")


class SettingDifference(NamedTuple):
    field: str
    a: Any
    b: Any


def _settings(opened: Opened) -> dict[str, Any]:
    model = opened.weights.model
    settings = {name: value for name, value in model.config.items() if name not in _IGNORED}
    settings = {name: value for name, value in settings.items() if name == "_class_name" or not name.startswith("_")}
    if "rope_theta" in settings and not model.generic:
        active = {setting.partition("=")[0] for setting in unusual_settings(model.config)}
        settings |= {name: settings[name] if name in active else None for name in _OPTIONAL}
        settings["rope_scaling"] = rope_scaling(model.config)
    elif "rope_parameters" in model.config:
        settings["rope_parameters"] = model.config["rope_parameters"]
    if opened.folder is None or not any((opened.folder / name).exists() for name in (CONFIG, RECORD)):
        return {name: value for name, value in settings.items() if name not in _GUESSED}
    return settings


def differing_settings(a: Opened, b: Opened) -> list[SettingDifference]:
    first, second = _settings(a), _settings(b)
    return [
        SettingDifference(name, value, second[name])
        for name, value in first.items()
        if second.get(name, value) != value
    ]
