"""nanotron's `model_config.json`, to and from a Hugging Face config."""

from __future__ import annotations

import re
from typing import Any

from fastconv.errors import FastconvError
from fastconv.formats.base import Options, Target
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.notes import Notes
from fastconv.planning.model import Config
from fastconv.settings.checks import flag_field
from fastconv.settings.rope import describe_scaling, rope_scaling
from fastconv.settings.unknown import Names, switched_on, unusual_settings

MODEL_CONFIG = "model_config.json"

# The fields that have the same name on both sides, with nanotron's defaults. It rejects any that it does not know.
_SHARED = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
    "use_cache": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    "rope_theta": 10000.0,
    "rope_scaling": None,
}
_UNSUPPORTED = ("sliding_window_size", "no_rope_layer", "moe_config")
_LINEAR_FACTOR = "rope_seq_len_interpolation_factor"
_KNOWN = Names(f"""
    is_llama_config is_qwen2_config attention_bias rope_interleaved {_LINEAR_FACTOR} pretraining_tp z_loss_*
    ring_attn_heads_k_stride log_attn_probs _attn_implementation _fused_rotary_emb _fused_rms_norm _use_qkv_packed
    _use_doc_masking
""")


def unknown_fields(stored: Options) -> list[str]:
    return switched_on(stored, _SHARED, _KNOWN)


def read_model_config(path: Location) -> dict[str, Any]:
    """With nanotron's defaults filled in. Releases that lacked `rope_interleaved` always interleaved."""
    found = _SHARED | {"rope_interleaved": True} | read_json(path)
    if name := next((name for name in _UNSUPPORTED if found.get(name) is not None), None):
        raise FastconvError(f"{path}: {name} is set, so this is not a plain Llama or Qwen2, and cannot be converted.")
    try:
        found["rope_interleaved"] = flag_field(found, "rope_interleaved")
    except FastconvError as error:
        raise FastconvError(f"{path}: {error}") from None
    trainer = path.with_name("config.yaml")
    if (
        not found.get("is_qwen2_config")
        and trainer.is_file()
        and re.search(rb"(?m)^\s*use_mup: *[Tt]rue", trainer.read_bytes())
    ):
        raise FastconvError(f"{trainer}: use_mup changes the attention scale, which no other Llama can express.")
    return found


def config_from(stored: dict[str, Any], has_biases: bool, notes: Notes) -> Config:
    """The Qwen2 class also serves for Llama models, so the biases decide the family."""
    config = {name: stored[name] for name in _SHARED}
    if stored.get(_LINEAR_FACTOR) is not None:
        config["rope_scaling"] = {"rope_type": "linear", "factor": stored[_LINEAR_FACTOR]}
    elif config["rope_scaling"]:
        notes.warnings.append(f"rope_scaling is carried over from {MODEL_CONFIG}, although nanotron never applies it.")
    qwen2 = has_biases or (stored.get("is_qwen2_config") and stored.get("attention_bias"))
    return config | {"model_type": "qwen2" if qwen2 else "llama"}


def stated_config(stored: Options) -> Config:
    return config_from(_SHARED | dict(stored), False, Notes())


def model_config_for(target: Target) -> dict[str, Any]:
    config = target.config
    qwen2 = "q.bias" in target.model.parts  # Only nanotron's Qwen2 class has biases.
    scaling = rope_scaling(config)
    stored = {name: config[name] for name in _SHARED if name in config}
    stored |= {"rope_theta": float(config["rope_theta"]), "rope_scaling": scaling}
    stored |= {"is_qwen2_config": True, "attention_bias": True} if qwen2 else {"is_llama_config": True}
    stored["rope_interleaved"] = bool(target.options["rope_interleaved"])

    lost = [setting for setting in unusual_settings(config) if not setting.startswith("hidden_act")]
    if scaling and qwen2 and scaling["rope_type"] == "linear":
        stored[_LINEAR_FACTOR] = scaling.get("factor")
    elif scaling:
        lost.append(describe_scaling(scaling))
    target.warn_of_lost("nanotron's model", lost)
    if isinstance(ends := stored.get("eos_token_id"), list):
        stored["eos_token_id"] = next(iter(ends), None)
        if len(ends) > 1:
            target.notes.warnings.append(f"{MODEL_CONFIG} holds one eos_token_id, and gets the first of {ends}.")
    return stored
