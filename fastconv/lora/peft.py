"""Reads PEFT's adapters: `adapter_config.json`, and tensors named after the modules that they adapt."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from fastconv.errors import FastconvError
from fastconv.formats.base import InnerAdapter
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.io.view import View
from fastconv.io.weights import read_weights, without_wrappers
from fastconv.lora import mlx
from fastconv.lora.adapter import Adapter, Factors, Tokens
from fastconv.lora.adapter_config import AdapterConfig
from fastconv.lora.folders import ADAPTER_CONFIG, MLX_WEIGHTS
from fastconv.notes import Notes

# A state dict that peft did not save still has the adapter's own name in its keys.
_ADAPTER_NAME = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.default(?![^.])")
_FACTOR = re.compile(r"(.+)\.lora_((?:embedding_)?[AB]|B\.bias|magnitude_vector)(?:\.weight)?")
_WRAPPERS = ("base_layer", "token_adapter", "original_module", "modules_to_save")


def read_adapter(file: Location, alpha: float | None, notes: Notes) -> Adapter:
    """One that has an adapter_config.json beside the `file` with its tensors."""
    config_file = file.parent / ADAPTER_CONFIG
    config, tensors = read_json(config_file), read_weights(file)
    if file.name.endswith(MLX_WEIGHTS):
        tensors, config = mlx.peft_tensors(tensors, file), mlx.peft_config(config, config_file, alpha, notes)
    return _sorted(without_wrappers(tensors, file), AdapterConfig(config, config_file, alpha, notes), file)


def read_inner_adapter(inner: InnerAdapter, alpha: float | None, notes: Notes) -> Adapter:
    """One that a training run saved."""
    if alpha is None and "lora_alpha" not in inner.settings:
        raise FastconvError(
            f"{inner.folder}: it holds a LoRA adapter, but no {inner.settings_origin.name} gives its alpha. "
            "Pass the one that it was trained with as --lora-alpha."
        )
    return _sorted(inner.tensors, AdapterConfig(inner.settings, inner.settings_origin, alpha, notes), inner.folder)


def _sorted(tensors: Mapping[str, View], settings: AdapterConfig, origin: object) -> Adapter:
    """Sorts tensors that have peft's keys by what they do."""
    if not tensors:
        raise FastconvError(f"{origin}: the adapter holds no tensors.")
    named = {_ADAPTER_NAME.sub(r".\1", key.removeprefix("base_model.model.")): view for key, view in tensors.items()}
    if len(named) < len(tensors):
        raise FastconvError(f"{origin}: it stores a tensor twice, under two spellings. Keep one.")
    halves: dict[str, dict[str, View]] = defaultdict(dict)
    trained: dict[str, View] = {}
    copied: dict[str, View] = {}
    tokens = {}
    unlisted = []  # Trained tokens that the settings do not mention.
    # Saving the embedding layers may add a tensor again, under a longer key. The shortest comes last, and wins.
    for key, view in sorted(named.items(), key=lambda item: len(item[0]), reverse=True):
        name = _unwrapped(key)
        module, _, leaf = name.rpartition(".")
        if match := _FACTOR.fullmatch(key):
            if halves[match[1]].setdefault(match[2], view) is not view:
                raise FastconvError(f"{origin}: it stores {key} twice, under two spellings. Keep one.")
        elif leaf == "trainable_tokens_delta":
            if indices := settings.token_indices(module):
                tokens[f"{module}.weight"] = Tokens(indices, view)
            else:
                unlisted.append(key)
        elif leaf != "trainable_tokens_original":
            (copied if _is_in_copied_module(key, settings) else trained)[name] = view
    if unlisted and not tokens:  # Otherwise it is a tied head, saved with the embedding layers, that repeats them.
        raise FastconvError(f"{settings.origin}: it has no trainable_token_indices for {unlisted[0]}.")
    factors = [_factors(path, found, settings, origin) for path, found in sorted(halves.items())]
    return Adapter(origin, settings, factors, trained, copied, tokens)


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _is_in_copied_module(key: str, settings: AdapterConfig) -> bool:
    parts = key.split(".")
    if "original_module" in parts:
        return False
    modules = [".".join(parts[:end]) for end in range(1, len(parts))]
    return "modules_to_save" in parts or any(module.endswith(tuple(settings.modules_to_save)) for module in modules)


def _factors(path: str, found: dict[str, View], settings: AdapterConfig, origin: object) -> Factors:
    module = _unwrapped(path)
    magnitudes, bias = found.pop("magnitude_vector", None), found.pop("B.bias", None)
    prefix = "embedding_" if any(half.startswith("embedding_") for half in found) else ""
    if found.keys() != {f"{prefix}A", f"{prefix}B"}:
        present = " and ".join(f"lora_{half}" for half in found) or "no factor"
        raise FastconvError(f"{origin}: {module} has {present}, but needs one A and one B.")
    if settings.dora != (magnitudes is not None):
        raise FastconvError(
            f"{origin}: {module} has {'no' if settings.dora else 'a'} lora_magnitude_vector, but use_dora is "
            f"{str(settings.dora).lower()} in {settings.origin}. Check that the two files belong together."
        )
    depth = path.split(".").count("base_layer")
    return Factors(module, depth, found[f"{prefix}B"], found[f"{prefix}A"], bool(prefix), magnitudes, bias)
