"""Has transformers build a model without weights, on the meta device. It runs no code but its own."""

from __future__ import annotations

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from fastconv.limits import MAX_LAYERS
from fastconv.planning.model import Config

# Settings that name code to fetch, or that swap the modules for others.
_LEFT_OUT = re.compile(r"auto_map|custom_pipelines|(quantization|fusion)_config|_?(attn|experts)_implementation.*")
_MODULE_COUNT = re.compile(r".*(layers?|blocks|experts|depth)")
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM", "AutoModel")

_one_at_a_time = threading.RLock()


class CannotBuild(Exception):
    """transformers has no model for this config. The text says why."""


@contextmanager
def quietly() -> Iterator[None]:
    """Nothing is printed or downloaded, and the caller's random numbers stay as they are."""
    from huggingface_hub import constants

    with _one_at_a_time, warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        disabled, offline = logging.root.manager.disable, constants.HF_HUB_OFFLINE
        logging.disable(logging.CRITICAL)
        constants.HF_HUB_OFFLINE = True
        try:
            yield
        finally:
            logging.disable(disabled)
            constants.HF_HUB_OFFLINE = offline


@contextmanager
def asking(library: str) -> Iterator[None]:
    """It works `quietly`, and whatever goes wrong becomes `CannotBuild`."""
    with quietly():
        try:
            yield
        except CannotBuild:
            raise
        except Exception as error:  # Another package's code, on a stranger's config.
            raise CannotBuild(f"{library} cannot build it ({' '.join(repr(error).split())[:200]})") from error


def skeletons(config: Config) -> Iterator[Any]:
    """The model that the config names, then those that transformers would also load it as. Call it `quietly`."""
    import transformers

    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise CannotBuild(f"transformers {transformers.__version__} does not know the model type {model_type!r}")
    config_class = transformers.CONFIG_MAPPING[model_type]
    # Some constructors read the values of a small tensor. Before version 5 they kept those on the CPU.
    keep_on_cpu = getattr(getattr(transformers, "initialization", None), "meta_device_safe_creation_ops", nullcontext)
    for model_class in classes_for(config, config_class):
        with torch.device("meta"), keep_on_cpu():
            model = model_class(config_for(model_class, config_class, config, attn_implementation="eager"))
        yield model


def config_for(model_class: Any, config_class: Any, config: Config, **overrides: str) -> Any:
    """As transformers' object. The text model of a multimodal one takes only its own part."""
    whole = config_class.from_dict(plain_config(config), **overrides)
    return whole.get_text_config() if isinstance(whole.get_text_config(), model_class.config_class) else whole


def classes_for(config: Config, config_class: type) -> Iterator[Any]:
    import transformers

    named = config.get("architectures")
    for name in named[:1] if isinstance(named, list) else ():
        found = getattr(transformers, str(name), None)
        is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
        if is_model and getattr(found, "config_class", None) is config_class:
            yield found
    for auto in _AUTO_CLASSES:
        found = getattr(transformers, auto)._model_mapping.get(config_class, ())
        yield from found if isinstance(found, tuple) else [found]


def plain_config(config: Config) -> Config:
    plain = {}
    for name, value in config.items():
        if _MODULE_COUNT.fullmatch(name) and isinstance(value, int) and value > MAX_LAYERS:
            raise CannotBuild(f"its {name} is {value:,}, more than the limit of {MAX_LAYERS:,}")
        if not _LEFT_OUT.fullmatch(name):
            plain[name] = _plain_value(value)
    return plain


def _plain_value(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain_value, value))
    if not isinstance(value, dict):
        return value
    # JSON has no infinity, so transformers saves it in an object.
    return float(value["__float__"]) if value.keys() == {"__float__"} else plain_config(value)
