"""nanotron's `model_config.json`, to and from a Hugging Face config."""

from __future__ import annotations

import re

from fastconv.errors import FastconvError, naming
from fastconv.families.llama import LLAMA
from fastconv.families.qwen import QWEN2
from fastconv.formats.base import Options, Source, Target
from fastconv.formats.record import RECORD
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.io.view import File
from fastconv.notes import Notes, Risk
from fastconv.planning.model import Config
from fastconv.settings import known
from fastconv.settings.checks import Entries, check_head_count, flag_field, number_field
from fastconv.settings.fields import Field, Fields, field, named, read, written
from fastconv.settings.rope import scaling_of
from fastconv.settings.unknown import Names, switched_on
from fastconv.settings.values import Settings, Values

MODEL_CONFIG = "model_config.json"

# nanotron's, for the entries that a config has too. It rejects any entry that it does not know.
DEFAULTS = {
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
_LABELS = ("initializer_range", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id")
_LINEAR_FACTOR = "rope_seq_len_interpolation_factor"
_KNOWN = Names(f"""
    is_llama_config is_qwen2_config attention_bias rope_interleaved {_LINEAR_FACTOR} pretraining_tp z_loss_*
    ring_attn_heads_k_stride log_attn_probs _attn_implementation _fused_rotary_emb _fused_rms_norm _use_qkv_packed
    _use_doc_masking
""")


def read_config(folder: Location, source: Source, has_biases: bool) -> tuple[Config, Config, Options]:
    """The model's config, the entries of nanotron's own, and the options that the tensors are to be read with."""
    path, config, interleaved = folder / MODEL_CONFIG, source.config, source.options["rope_interleaved"]
    if not path.exists() and (config is None or interleaved is None):
        raise FastconvError(
            f"{path}: this file is missing. Restore it, or pass --config and --src-opt rope_interleaved=true|false."
        )
    stored = _read_entries(path) if path.exists() else {}
    source.warn_of_unknown(path, switched_on(stored, DEFAULTS, _KNOWN))
    if config is None:
        config = _config_from(stored, has_biases, source.notes)
    elif stored:
        check_head_count(config, stored["num_attention_heads"], f"{path}: num_attention_heads")
    if interleaved is None:
        _check_rotary_order(folder, stored, source)
        interleaved = stored["rope_interleaved"]
    return config, stored, {"rope_interleaved": interleaved}


def _check_rotary_order(folder: Location, stored: Config, source: Source) -> None:
    """A trainer's files say what it computed with. Those of an importer that wrote Llama's class may not."""
    imported = not any((folder / name).exists() for name in (RECORD, "checkpoint_metadata.json", "config.yaml"))
    if imported and stored.get("is_llama_config") and not stored["rope_interleaved"]:
        source.notes.refuse_unless_accepted(
            Risk.GUESSES,
            f"{folder / MODEL_CONFIG}: rope_interleaved is false, but from September 2024 to March 2025 nanotron's "
            "importer wrote that for interleaved weights. Pass --src-opt rope_interleaved=true if it made this folder "
            "then, and otherwise false.",
        )


def _read_entries(path: Location) -> Config:
    """With nanotron's defaults filled in. Releases that lacked `rope_interleaved` always interleaved."""
    found = DEFAULTS | {"rope_interleaved": True} | read_json(path)
    if name := next((name for name in _UNSUPPORTED if found.get(name) is not None), None):
        raise FastconvError(f"{path}: {name} is set, so this is not a plain Llama or Qwen2, and cannot be converted.")
    with naming(path):
        found["rope_interleaved"] = flag_field(found, "rope_interleaved")
    trainer = path.with_name("config.yaml")
    if (
        not found.get("is_qwen2_config")
        and trainer.is_file()
        and re.search(rb"(?m)^\s*use_mup: *[Tt]rue", File.at(trainer).path.read_bytes())
    ):
        raise FastconvError(f"{trainer}: use_mup changes the attention scale, which no other Llama can express.")
    return found


def _read_scaling(stored: Entries, settings: Settings) -> Values:
    """nanotron stores `rope_scaling`, and never applies it."""
    if stored.get(_LINEAR_FACTOR) is None:
        return {known.ROPE_SCALING: None}
    return {known.ROPE_SCALING: {"rope_type": "linear", "factor": number_field(stored, _LINEAR_FACTOR)}}


def _write_scaling(settings: Settings) -> Entries:
    """Only nanotron's Qwen2 class has biases, and only it scales a rope."""
    stored: Config = {"rope_scaling": settings[known.ROPE_SCALING]}
    if not settings[known.QKV_BIAS]:
        return stored | {"is_llama_config": True}
    if scaling := scaling_of(settings, "linear"):
        stored[_LINEAR_FACTOR] = scaling["factor"]
    return stored | {"is_qwen2_config": True, "attention_bias": True}


def _write_end_token(settings: Settings) -> Entries:
    ends = settings[known.END_TOKENS]
    return {"eos_token_id": next(iter(ends), None) if isinstance(ends, list) else ends}


FIELDS = (
    *named(known.WIDTH, known.MLP_WIDTH, known.LAYERS, known.HEADS, known.KV_HEADS, known.VOCABULARY, known.TIED),
    *named(known.CONTEXT, known.EPSILON, known.ACTIVATION, known.ROPE_BASE, known.FIRST_TOKEN, known.PAD_TOKEN),
    field("eos_token_id", known.END_TOKENS)._replace(write=_write_end_token),
    Field(f"rope_scaling {_LINEAR_FACTOR}", _read_scaling, _write_scaling),
)


def _config_from(stored: Config, has_biases: bool, notes: Notes) -> Config:
    """The Qwen2 class also serves for Llama models, so the biases decide the family."""
    qwen2 = has_biases or (stored.get("is_qwen2_config") and stored.get("attention_bias"))
    settings = read(FIELDS, stored, {known.KV_HEADS: stored["num_attention_heads"]})
    config = (QWEN2 if qwen2 else LLAMA).config_for(settings) | {name: stored[name] for name in _LABELS}
    if not stored["rope_scaling"] or settings[known.ROPE_SCALING]:
        return config
    notes.refuse_unless_accepted(
        Risk.GUESSES,
        f"{MODEL_CONFIG} has a rope_scaling, which nanotron never applies. An imported model needs it, and one that "
        "nanotron trained does not. Pass the right config with --config; otherwise it is carried over.",
    )
    return config | {"rope_scaling": stored["rope_scaling"]}


def model_config_for(target: Target, fields: Fields) -> Config:
    stored = written(fields, target.model.settings)
    stored |= {name: target.config[name] for name in ("initializer_range", "use_cache") if name in target.config}
    if isinstance(ends := target.config.get("eos_token_id"), list) and len(ends) > 1:
        target.notes.remarks.append(f"{MODEL_CONFIG} holds one eos_token_id, and gets the first of {ends}.")
    return stored | {"rope_interleaved": bool(target.options["rope_interleaved"])}
