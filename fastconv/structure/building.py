"""Builds a model of transformers or diffusers whose buffers are real, and whose parameters take no memory yet."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fastconv.errors import FastconvError
from fastconv.planning.model import Config
from fastconv.structure.skeleton import CannotBuild, classes_for, config_for
from fastconv.structure.structure import kept_in_fp32

_ADVICE = "Import its class, and pass that as model_class."


@contextmanager
def without_weights() -> Iterator[None]:
    """Parameters that this thread makes are on the meta device. The caller's random numbers stay as they are."""
    thread = threading.current_thread()

    def without_memory(module: object, name: str, parameter: torch.nn.Parameter) -> Any:
        if parameter.is_meta or threading.current_thread() is not thread:
            return None
        return torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    hook = torch.nn.modules.module.register_module_parameter_registration_hook(without_memory)
    with hook, torch.device("cpu"), torch.random.fork_rng(devices=[]):
        yield


def class_and_config(config: Config, model_class: Any) -> tuple[Any, Any]:
    """`model_class` may be None, or one of transformers' Auto classes."""
    import transformers

    model_type = str(config.get("model_type"))
    config_class = getattr(model_class, "config_class", None)
    if model_type in transformers.CONFIG_MAPPING:
        own = transformers.CONFIG_MAPPING[model_type]
        is_for_text = config_class is not None and config_class is own.sub_configs.get("text_config")
        config_class = own if is_for_text else config_class or own
    if config_class is None:
        raise FastconvError(f"transformers does not know the model type {model_type!r}. {_ADVICE}")
    if model_class is None:
        model_class = next(classes_for(config, config_class), None)
    elif hasattr(model_class, "_model_mapping"):
        model_class = model_class._model_mapping.get(config_class, None)
    if isinstance(model_class, tuple):
        model_class = model_class[0]
    if model_class is None:
        raise FastconvError(f"transformers has no such model of the type {model_type!r}. {_ADVICE}")
    try:
        return model_class, config_for(model_class, config_class, config)
    except CannotBuild as error:
        raise FastconvError(f"this model cannot be built: {error}.") from None


def transformers_model(config: Config, model_class: Any, dtype: torch.dtype) -> Any:
    from transformers import modeling_utils

    model_class, settings = class_and_config(config, model_class)
    # It has moved in version 5.
    no_init_weights = getattr(modeling_utils, "init", modeling_utils).no_init_weights
    with without_weights(), no_init_weights():
        model = model_class._from_config(settings, dtype=dtype)
    model.tie_weights()
    # from_pretrained works buffers out once more, outside the model's dtype. The mark spares the parameters.
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    with without_weights():
        model.initialize_weights()
    state = model.state_dict(keep_vars=True)
    for name in kept_in_fp32(model, state, in_fp16=dtype == torch.float16):
        if state[name].is_floating_point():
            state[name].data = state[name].data.float()
    return model


def diffusers_class(config: Config) -> Any:
    """None unless it is one of the library's own."""
    import diffusers

    found = getattr(diffusers, str(config.get("_class_name")), None)
    return found if isinstance(found, type) and issubclass(found, diffusers.ModelMixin) else None


def diffusers_model(config: Config, model_class: Any, dtype: torch.dtype) -> Any:
    model_class = model_class or diffusers_class(config)
    if model_class is None:
        raise FastconvError(f"diffusers has no model {config.get('_class_name')!r}. {_ADVICE}")
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)  # As diffusers does.
    try:
        with without_weights():
            model = model_class.from_config(dict(config))
    finally:
        torch.set_default_dtype(before)
    kept = set(model._keep_in_fp32_modules or ())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype if kept.isdisjoint(name.split(".")) else torch.float32)
    return model
