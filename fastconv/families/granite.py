"""Granite: a Llama's tensors, with multipliers for its embedding, attention, residuals and logits."""

from __future__ import annotations

from fastconv.families.decoder import decoder
from fastconv.families.dialects import InGguf
from fastconv.families.llama import GGUF_LLAMA, llama_blocks
from fastconv.settings import known
from fastconv.settings.checks import number_field
from fastconv.settings.fields import field, named
from fastconv.settings.values import Setting

_RESIDUAL, _LOGITS = (Setting(name, number_field, 1.0) for name in ("residual_multiplier", "logits_scaling"))
# It replaces the usual division by the root of the head size.
_ATTENTION = Setting("attention_multiplier", number_field)
_FIELDS = (*named(known.EMBEDDING_SCALE, _RESIDUAL, _LOGITS), field(_ATTENTION.name, _ATTENTION, 1.0))
_GGUF = InGguf(
    name="granite",
    interleaved=True,
    biases=GGUF_LLAMA.biases,
    fields=(
        field("embedding_scale", known.EMBEDDING_SCALE),
        field("residual_scale", _RESIDUAL),
        field("attention.scale", _ATTENTION),
        field("logit_scale", _LOGITS),
    ),
)

GRANITE = decoder(
    "granite",
    "GraniteForCausalLM",
    llama_blocks,
    {"gguf": _GGUF},
    fields=_FIELDS,
    theta=1e4,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    max_position_embeddings=2048,
)
