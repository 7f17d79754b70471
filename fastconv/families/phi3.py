"""Phi-3: a Llama whose files fuse q, k and v, and the MLP's gate and up."""

from __future__ import annotations

from dataclasses import replace

from fastconv.families.blocks import Block, attention, mlp, norms
from fastconv.families.blocks.attention import ATTENTION
from fastconv.families.blocks.block import joined
from fastconv.families.blocks.mlp import MLP
from fastconv.families.decoder import decoder
from fastconv.families.dialects import InGguf, InRtpLlm, InTorchtune, InVllm, gguf
from fastconv.planning.table import Row
from fastconv.settings import known
from fastconv.settings.checks import Config, size_field
from fastconv.settings.fields import field, named
from fastconv.settings.rope import ORIGINAL, with_both_rope_spellings
from fastconv.settings.values import Role, Setting
from fastconv.settings.windows import stored_window, window

_QKV = "(q: head channel | k: kv_head channel | v: kv_head channel)"
_ROWS = (
    Row(f"{ATTENTION}.qkv_proj.weight", "*.weight",        f"{_QKV} dim"),
    Row(f"{ATTENTION}.o_proj.weight",   "attn_out.weight", "dim (head channel)"),
    Row(f"{MLP}.gate_up_proj.weight",   "*.weight",        "(gate: ffn | up: ffn) dim"),
    Row(f"{MLP}.down_proj.weight",      "down.weight",     "dim ffn"),
)  # fmt: skip
_TRAINED = Setting(ORIGINAL, size_field, role=Role.ADVISORY)
_GGUF = InGguf(
    (
        Row(f"{gguf.LAYER}.attn_qkv.weight", "*.weight", f"{_QKV} dim"),
        Row(f"{gguf.LAYER}.ffn_up.weight", "*.weight", "(gate: ffn | up: ffn) dim"),
    ),
    fields=(
        stored_window("attention.sliding_window"),
        field("rope.scaling.original_context_length", _TRAINED, quiet=True),
    ),
    name="phi3",
    ignores_window=True,
    rope_types=["longrope"],
    partial_rotary=True,
    derives_head_size=True,
    literal_tokens=True,
)
_NO_LOADER = "RTP-LLM has no Phi-3 loader. The tensors are laid out as for its llama model type."


def _blocks(config: Config) -> list[Block]:
    return [norms(), replace(joined([attention(config), mlp(config)]), rows=_ROWS)]


def _with_long_rope(config: Config, theta: float) -> Config:
    """transformers 4 takes only these three fields in `rope_scaling`, and the original context from the top level.

    transformers 5 prefers `rope_scaling` to its own spelling, so that keeps any field which changes the result.
    """
    config = with_both_rope_spellings(config, theta)
    rope = config["rope_parameters"]
    context = config.get(ORIGINAL, 4096)
    if rope["rope_type"] not in ("longrope", "su") or rope.get(ORIGINAL, context) != context:
        return config
    elsewhere = ("type", "rope_type", "rope_theta", "partial_rotary_factor", ORIGINAL)
    old = {"type": "longrope"} | {name: value for name, value in rope.items() if name not in elsewhere}
    new = rope | {"type": "longrope", "rope_type": "longrope", ORIGINAL: context}
    return config | {ORIGINAL: context, "rope_scaling": old, "rope_parameters": new}


PHI3 = decoder(
    "phi3",
    "Phi3ForCausalLM",
    _blocks,
    {
        "vllm": InVllm(whole_gate_up_since=(0, 35)),
        "torchtune": InTorchtune(interleaved=False, ties=False, scales_rope=False),
        "rtp-llm": InRtpLlm(warning=_NO_LOADER),
        "gguf": _GGUF,
    },
    fields=[window(reads_layer_types=False), *named(known.ROTARY_SHARE, _TRAINED, quiet=True)],
    rope=_with_long_rope,
    exhaustive=True,
    max_position_embeddings=4096,
    theta=1e4,
    hidden_act="silu",
    rms_norm_eps=1e-5,
)
