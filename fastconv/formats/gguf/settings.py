"""A config as GGUF settings, and what llama.cpp would compute differently from them."""

from __future__ import annotations

from fastconv.errors import FastconvError
from fastconv.formats.gguf.architecture import Architecture
from fastconv.formats.gguf.rope import Rope
from fastconv.io.gguf import Value
from fastconv.planning.model import Config
from fastconv.settings.checks import number_field, size_field
from fastconv.settings.unknown import unusual_settings

CONTEXT, WINDOW = "context_length", "attention.sliding_window"

# The settings that every architecture has, and the config's fields that they hold.
COUNTS = {
    "block_count":             "num_hidden_layers",
    CONTEXT:                   "max_position_embeddings",
    "embedding_length":        "hidden_size",
    "feed_forward_length":     "intermediate_size",
    "attention.head_count":    "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length":    "head_dim",
    "attention.value_length":  "head_dim",
    "vocab_size":              "vocab_size",
}  # fmt: skip
REALS = {"attention.layer_norm_rms_epsilon": "rms_norm_eps"}

# Fields that are checked below, that another spells too, or that the tensors show.
_CHECKED = (
    "hidden_act", "sliding_window", "sliding_window_pattern", "partial_rotary_factor", "rope_local_base_freq",
    "num_experts", "decoder_sparse_step", "mlp_only_layers",
)  # fmt: skip


def model_settings(config: Config, architecture: Architecture) -> dict[str, Value]:
    """Without the architecture's name in front. A field that is null is 0 as a count, and left out as a real."""
    settings: dict[str, Value] = {key: size_field(config, field) for key, field in COUNTS.items()}
    for key, field in architecture.counts.items():
        settings[key] = size_field(config, field) if config.get(field) is not None else 0
    for key, field in {**REALS, **architecture.reals}.items():
        if config.get(field) is not None:
            settings[key] = float(number_field(config, field))
    return settings | Rope.of(config).settings()


def check_computation(config: Config, architecture: Architecture, context: int) -> list[str]:
    """Raises if llama.cpp would compute another model. Returns warnings where that depends on how it is run."""
    rope = Rope.of(config)
    ignored = rope.unsupported(tuple(architecture.rope_types))
    for field, assumed in architecture.assumed(config).items():
        stated = config.get(field, assumed)
        if stated != assumed and (stated or assumed) and (stated, assumed) != ("swish", "silu"):
            ignored.append(f"{field}={stated} (it takes {assumed})")
    if rope.channels != config["head_dim"] and not architecture.partial_rotary:
        ignored.append("partial_rotary_factor")
    if rope.channels % 2 or not 0 < rope.channels <= config["head_dim"]:
        ignored.append(f"heads that rotate {rope.channels} channels")
    if ignored:
        raise FastconvError(
            f"llama.cpp's {architecture.name} has no {'; no '.join(ignored)}, so it would compute another model. "
            "Choose another format."
        )
    warnings = _check_window(config, architecture, context)
    if rope.kind == "longrope" and context > rope.original_context:
        warnings.append(
            f"with a context of more than {rope.original_context} tokens, llama.cpp uses longrope's long factors "
            "even for a short text, and transformers does not."
        )
    return warnings


def unknown_settings(config: Config, architecture: Architecture) -> list[str]:
    """Fields that may change what the model computes, and that are neither written nor checked."""
    written = [*architecture.counts.values(), *architecture.reals.values()]
    return unusual_settings(config, respelled=[*written, *architecture.assumed(config), *_CHECKED])


def _check_window(config: Config, architecture: Architecture, context: int) -> list[str]:
    has_window = any(setting.startswith("sliding_window=") for setting in unusual_settings(config))
    if architecture.applies_window or not has_window:
        return []
    window = size_field(config, "sliding_window")
    if window >= context:
        return []
    fault = f"llama.cpp's {architecture.name} ignores sliding_window={window}, and computes another model beyond it."
    advice = f"Pass --opt context_length={window} to limit the model to that."
    if WINDOW in architecture.counts:  # The file tells the truth, and llama.cpp repeats the warning.
        return [f"{fault} {advice}"]
    raise FastconvError(f"{fault}\n  {advice}")
