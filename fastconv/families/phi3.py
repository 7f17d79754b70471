"""Phi-3: a Llama whose files fuse q, k and v, and the MLP's gate and up."""

from __future__ import annotations

from fastconv.families.blocks import Block, Dialect, norms
from fastconv.families.blocks.attention import ATTENTION, stated_head_sizes
from fastconv.families.blocks.mlp import MLP
from fastconv.families.config import size_field
from fastconv.families.decoder import decoder
from fastconv.planning.model import Config
from fastconv.planning.table import Row

_QKV = "(q: head channel | k: kv_head channel | v: kv_head channel)"
_ROWS = (
    Row(f"{ATTENTION}.qkv_proj.weight", "*.weight",        f"{_QKV} dim"),
    Row(f"{ATTENTION}.o_proj.weight",   "attn_out.weight", "dim (head channel)"),
    Row(f"{MLP}.gate_up_proj.weight",   "*.weight",        "(gate: ffn | up: ffn) dim"),
    Row(f"{MLP}.down_proj.weight",      "down.weight",     "dim ffn"),
)  # fmt: skip
_NO_LOADER = "RTP-LLM has no Phi-3 loader. The tensors are laid out as for its llama model type."


def _blocks(config: Config) -> list[Block]:
    return [norms(), Block(_ROWS, {**stated_head_sizes(config), "ffn": size_field(config, "intermediate_size")})]


PHI3 = decoder(
    "phi3",
    "Phi3ForCausalLM",
    _blocks,
    {
        "vllm": Dialect(settings={"whole_gate_up_since": (0, 35)}),
        "torchtune": Dialect(settings={"interleaved": False, "scales_rope": False, "ties": False}),
        "rtp-llm": Dialect(settings={"warning": _NO_LOADER}),
    },
    exhaustive=True,
    max_position_embeddings=4096,
    rms_norm_eps=1e-5,
)
