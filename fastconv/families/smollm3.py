"""SmolLM3: a Llama's tensors, with no rope in every few layers."""

from __future__ import annotations

from fastconv.families.decoder import decoder
from fastconv.families.dialects import InGguf
from fastconv.families.llama import llama_blocks
from fastconv.settings import known
from fastconv.settings.checks import Entries, layers_field, size_field
from fastconv.settings.fields import Field
from fastconv.settings.values import Settings, Values, by_layer


def _read_rope_layers(config: Entries, settings: Settings) -> Values:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has a rope."""
    period = size_field({"no_rope_layer_interval": 4, **config}, "no_rope_layer_interval")
    flags = layers_field(config, "no_rope_layers") or [(layer + 1) % period for layer in range(settings[known.LAYERS])]
    return {known.ROPE_BASE: by_layer(settings[known.ROPE_BASE] if flag else None for flag in flags)}


def _write_rope_layers(settings: Settings) -> Entries:
    return {"no_rope_layers": [int(base is not None) for base in settings.each(known.ROPE_BASE)]}


ROPE_LAYERS = Field("no_rope_layers no_rope_layer_interval", _read_rope_layers, _write_rope_layers)
# llama.cpp has the usual interval built in.
GGUF_ROPE_LAYERS = Field(read=lambda entries, settings: _read_rope_layers({}, settings))

SMOLLM3 = decoder(
    "smollm3",
    "SmolLM3ForCausalLM",
    llama_blocks,
    {"gguf": InGguf(name="smollm3", interleaved=True, fields=[GGUF_ROPE_LAYERS])},
    fields=[ROPE_LAYERS],
    theta=2e6,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    max_position_embeddings=32768,
    num_key_value_heads=4,
    tie_word_embeddings=True,
)
