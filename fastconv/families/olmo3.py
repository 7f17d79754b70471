"""OLMo 3: norms after the attention and the MLP, and on q and k across all heads. Only global layers scale the rope."""

from __future__ import annotations

from fastconv.families.blocks import Block, attention, mlp
from fastconv.families.blocks.attention import layer_types, norm, whole_qk_norms
from fastconv.families.decoder import decoder
from fastconv.families.dialects import InGguf
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, flag_field
from fastconv.settings.fields import Field, field, write_only
from fastconv.settings.rope import ROPE, with_two_ropes
from fastconv.settings.values import Settings, Values
from fastconv.settings.windows import FULL, SLIDING, stored_window, window

_THETA = 5e5


def _read_ropes(config: Entries, settings: Settings) -> Values:
    """transformers gives `rope_theta` to the global layers, and the usual base to the others."""
    return ROPE.read(with_two_ropes({**config, "rope_local_base_freq": _THETA}, _THETA), settings)


def _write_ropes(settings: Settings) -> Entries:
    return {"rope_parameters": ROPE.write(settings)["rope_parameters"]}


_FIELDS = (
    window(lambda config, layer: (layer + 1) % 4 > 0),
    write_only("layer_types", lambda settings: [SLIDING if size else FULL for size in settings.each(known.WINDOW)]),
    ROPE._replace(read=_read_ropes, write=_write_ropes),
)


def _blocks(config: Config) -> list[Block]:
    layer_types(config, SLIDING, 4)
    bias = flag_field(config, "attention_bias")
    return [
        attention(config, bias, bias),
        whole_qk_norms(),
        norm("attn_post_norm", "post_attention_layernorm", "post_attention_norm"),
        mlp(config),
        norm("mlp_post_norm", "post_feedforward_layernorm", "post_ffw_norm"),
    ]


def _read_local_base(entries: Entries, settings: Settings) -> Values:
    return _LOCAL_BASE.read({"rope.freq_base_swa": settings[known.ROPE_BASE], **entries}, settings)


_LOCAL_BASE = field("rope.freq_base_swa", known.LOCAL_ROPE_BASE)
_GGUF = InGguf(
    name="olmo2",
    derives_head_size=True,
    fields=(
        stored_window("attention.sliding_window", period=4),
        _LOCAL_BASE._replace(read=_read_local_base),
        Field("attention.sliding_window_pattern"),  # Always three of four.
    ),
)

OLMO3 = decoder(
    "olmo3",
    "Olmo3ForCausalLM",
    _blocks,
    {"gguf": _GGUF},
    fields=_FIELDS,
    asks_transformers=True,
    hidden_act="silu",
    rms_norm_eps=1e-5,
    max_position_embeddings=2048,
    sliding_window=4096,
)
