"""Mistral's `params.json`, to and from a Hugging Face config."""

from __future__ import annotations

from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.families.windows import WINDOW_FIELDS, Window, WindowRule
from fastconv.formats.base import Options
from fastconv.formats.meta.params import PARAMS
from fastconv.limits import MAX_LAYERS
from fastconv.notes import Notes
from fastconv.planning.model import Config, Model
from fastconv.settings.checks import flag_field, number_field, size_field
from fastconv.settings.rope import describe_scaling, spelled_scaling
from fastconv.settings.unknown import switched_on, unusual_settings


class Settings(NamedTuple):
    """window: How the family's config gives its sliding window, if it can have one."""

    window: WindowRule | None = None


_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
}
_EXPERTS = {"num_experts": "num_local_experts", "num_experts_per_tok": "num_experts_per_tok"}
_YARN = {
    "factor": "factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
    "beta": "beta_fast",
    "alpha": "beta_slow",
}
_CONTEXT = ("max_position_embeddings", "max_seq_len")
_WINDOW = ("sliding_window", "_sliding_window")
_READ = (*_SIZES, *_CONTEXT, *_WINDOW, "norm_eps", "rope_theta", "tied_embeddings", "activation", "moe", "yarn")
_HARMLESS = ("max_batch_size", "dtype", "model_type")
_OTHER_LAYOUTS = ("quantization", "quantization_config", "vision_encoder", "multimodal", "lora", "qk_nope_head_dim")


def unknown_params(params: Options) -> list[str]:
    """Refuses those that mark other tensors."""
    for name in _OTHER_LAYOUTS:
        if params.get(name):
            raise FastconvError(f"{name} marks a layout that fastconv does not read. Use the Hugging Face files.")
    found = switched_on(params, _READ, _HARMLESS)
    found += switched_on(_section(params, "moe"), _EXPERTS)
    found += switched_on(_section(params, "yarn"), _YARN, ["apply_scale"])
    return found


def _section(params: Options, name: str) -> Config:
    section = params.get(name) or {}
    if not isinstance(section, dict):
        raise FastconvError(f"{name} is {section!r}, but must be an object.")
    return section


def config_from(params: Options, notes: Notes) -> Config:
    given = {name: value for name, value in params.items() if value is not None}
    heads = size_field(given, "n_heads")
    given = {"n_kv_heads": heads, "head_dim": size_field(given, "dim") // heads, **given}
    window, experts = _window(given), _section(given, "moe")
    if "rope_theta" not in given:
        given["rope_theta"] = 1e4 if window else 1e6  # Mistral 7B and the first Mixtral, which both leave it out.
        notes.warnings.append(f"{PARAMS} has no rope_theta, so {given['rope_theta']:g} is used. Else pass --config.")
    config = {field: size_field(given, name) for name, field in _SIZES.items()} | {
        "model_type": "mixtral" if experts else "mistral",
        "hidden_act": given.get("activation", "silu"),
        "rms_norm_eps": number_field(given, "norm_eps"),
        "rope_theta": float(number_field(given, "rope_theta")),
        "rope_scaling": _scaling(_section(given, "yarn")),
        "tie_word_embeddings": flag_field(given, "tied_embeddings"),
        "bos_token_id": 1,
        "eos_token_id": 2,
        **WindowRule().fields(window),
    }
    if context := next((name for name in _CONTEXT if name in given), None):
        config["max_position_embeddings"] = size_field(given, context)
    if experts and "layer_types" in config:
        raise FastconvError("sliding_window differs by layer, which no config of a model with experts can say.")
    if experts:
        config |= {field: size_field(experts, name) for name, field in _EXPERTS.items()}
    return config


def _window(params: Options) -> Window | None:
    """A list is a pattern that repeats over the layers."""
    count = size_field(params, "n_layers", MAX_LAYERS)
    value = next((params[name] for name in _WINDOW if params.get(name)), None)
    pattern = value if isinstance(value, list) else [value]
    sizes = {size_field({"sliding_window": size}, "sliding_window") for size in pattern if size is not None}
    if len(sizes) > 1 or count % len(pattern):
        raise FastconvError(f"sliding_window is {value!r}, but must have one size, and repeat over {count} layers.")
    return Window(sizes.pop(), [size is not None for size in pattern] * (count // len(pattern))) if sizes else None


def _scaling(yarn: Config) -> Config | None:
    if not yarn:
        return None
    number_field(yarn, "factor")
    scaling = {"rope_type": "yarn"} | {field: number_field(yarn, name) for name, field in _YARN.items() if name in yarn}
    return scaling if yarn.get("apply_scale", True) else scaling | {"attention_factor": 1.0}


def params_for(model: Model, settings: Settings) -> dict[str, Any]:
    config = model.config
    params: dict[str, Any] = {
        "dim": model.size("dim"),
        "n_layers": model.size("layer"),
        "head_dim": model.size("channel"),
        "hidden_dim": model.size("expert_ffn" if "expert" in model.counts else "ffn"),
        "n_heads": model.size("head"),
        "n_kv_heads": model.size("kv_head"),
        "norm_eps": config["rms_norm_eps"],
        "vocab_size": model.size("vocab"),
        "rope_theta": float(config["rope_theta"]),
        "max_position_embeddings": size_field(config, "max_position_embeddings"),
    }
    if model.tied:
        params["tied_embeddings"] = True
    if "expert" in model.counts:
        params["moe"] = {"num_experts": model.size("expert"), "num_experts_per_tok": config["num_experts_per_tok"]}
    if settings.window and (window := settings.window.window(config)):
        sizes = [window.size if has else None for has in window.layers]
        params["sliding_window"] = window.size if all(window.layers) else sizes
    scaling = spelled_scaling(config)
    if scaling and scaling["rope_type"] == "yarn":
        params["yarn"] = {name: number_field(scaling, field) for name, field in _YARN.items()}
        params["yarn"]["apply_scale"] = scaling.get("attention_factor") != 1
    return params


def lost_settings(model: Model, settings: Settings) -> list[str]:
    held = config_from(params_for(model, settings), Notes())
    lost = unusual_settings(model.config, held, WINDOW_FIELDS if settings.window else ())
    scaling = spelled_scaling(model.config)
    if scaling and scaling != {"truncate": True, **(held["rope_scaling"] or {})}:
        lost.append(describe_scaling(scaling))
    return lost
