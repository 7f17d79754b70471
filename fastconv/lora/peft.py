"""PEFT's LoRA adapters: `adapter_config.json`, and tensors named after the modules that they adapt."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.families.config import flag_field, size_field
from fastconv.formats.base import Notes
from fastconv.io.dtypes import CASTABLE
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.io.view import View
from fastconv.io.weights import read_weights

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")

# Any other option that is set changes what the adapter computes. New variants of LoRA appear all the time.
_UNDERSTOOD = {
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out", "modules_to_save",
    "ensure_weight_tying", "auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode",
    "peft_version", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout",
    "megatron_config", "megatron_core", "qalora_group_size", "eva_config", "runtime_config",
}  # fmt: skip
# Other initialisations alter the base model too, so the adapter does not fit the original.
_ALLOWED = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


class Factors(NamedTuple):
    """The update is `(b @ a) * scale`, transposed if the module stores its weight [in, out]."""

    b: View
    a: View
    scale: float
    embedding: bool


class PeftAdapter(NamedTuple):
    origin: Location
    factors: dict[str, Factors]  # By the key of the weight.
    replacements: dict[str, View]  # Saved whole.
    fan_in_fan_out: bool
    keeps_ties: bool


def read_peft(folder: Location, file: Location | None, alpha: float | None, notes: Notes) -> PeftAdapter:
    path = file or next((folder / name for name in _WEIGHTS if (folder / name).exists()), folder / _WEIGHTS[0])
    config, tensors = read_json(folder / ADAPTER_CONFIG), read_weights(path)
    pairs: dict[str, dict[str, View]] = defaultdict(dict)
    replacements: dict[str, View] = {}
    try:
        _check_options(config)
        flags = flag_field(config, "fan_in_fan_out"), flag_field(config, "ensure_weight_tying")
    except FastconvError as error:
        raise FastconvError(f"{folder / ADAPTER_CONFIG}: {error}") from None
    for key, view in tensors.items():
        name = key.removeprefix("base_model.model.")
        match = _FACTOR.fullmatch(name)
        slots, slot = (
            (pairs[match[1]], (match[2] or "") + match[3])
            if match
            else (replacements, re.sub(r"\.(base_layer|modules_to_save(\.default)?)\.", ".", name))
        )
        if view.dtype not in CASTABLE or slots.setdefault(slot, view) is not view:
            raise FastconvError(f"{path}: {key} is stored twice, or is not bf16, fp16 or fp32.")
    if not tensors:
        raise FastconvError(f"{path}: the adapter holds no tensors.")
    if alpha is not None:
        if config.get("alpha_pattern"):
            notes.warnings.append(
                f"--lora-alpha also replaces the alpha_pattern of {folder / ADAPTER_CONFIG}, so every module gets "
                f"{alpha:g}. To keep different alphas, edit that file instead."
            )
        config |= {"lora_alpha": alpha, "alpha_pattern": None}
    factors = {f"{module}.weight": _factors(path, config, module, pair) for module, pair in pairs.items()}
    return PeftAdapter(path, factors, replacements, *flags)


def _check_options(config: dict[str, Any]) -> None:
    for name, value in config.items():
        if value and name not in _UNDERSTOOD and value not in _ALLOWED.get(name, ()):
            raise FastconvError(
                f"{name}={value!r} is not supported. Merge this adapter with peft, and convert the result."
            )


def _factors(path: Location, config: dict[str, Any], module: str, pair: dict[str, View]) -> Factors:
    prefix = "embedding_" if any(half.startswith("embedding_") for half in pair) else ""
    if pair.keys() != {f"{prefix}A", f"{prefix}B"}:
        raise FastconvError(f"{path}: {module} has lora_{' and lora_'.join(pair)}, but needs one A and one B.")
    a, b = pair[f"{prefix}A"], pair[f"{prefix}B"]
    try:
        rank = size_field({"r": _setting(config, "rank_pattern", module, config.get("r", 8))}, "r")
        alpha = _setting(config, "alpha_pattern", module, config.get("lora_alpha", 8))
        if not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
            raise FastconvError(f"the alpha of {module} is {alpha!r}, but must be a number.")
        scale = alpha / (rank**0.5 if flag_field(config, "use_rslora") else rank)
    except FastconvError as error:
        raise FastconvError(f"{path.parent / ADAPTER_CONFIG}: {error}") from None
    if len(a.shape) != 2 or len(b.shape) != 2 or not a.shape[0] == b.shape[1] == rank:
        raise FastconvError(
            f"{path}: {module} has A {list(a.shape)} and B {list(b.shape)}, but {ADAPTER_CONFIG} calls for matrices "
            f"of rank {rank}. Check that the two files belong together."
        )
    return Factors(b, a, scale, bool(prefix))


def _setting(config: dict[str, Any], name: str, module: str, default: Any) -> Any:
    """The first pattern that matches the module's whole name, or its whole tail after a dot."""
    patterns = config.get(name) or {}
    try:
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)
    except (AttributeError, re.error):
        raise FastconvError(f"{name} must map regular expressions to numbers.") from None
