"""Nemotron-H in GGUF. A layer's kind follows from two lists: with neither heads nor a width, it is a Mamba mixer."""

from __future__ import annotations

from fastconv.families.blocks import Block, Dialect
from fastconv.families.blocks.block import GGUF_LAYER
from fastconv.families.blocks.gguf import in_each_layer
from fastconv.families.blocks.mamba import MAMBA
from fastconv.families.blocks.mlp import GGUF_CORRECTED, GGUF_EXPERTS, GGUF_SHARED
from fastconv.families.nemotron_h_megatron import LATENT_WIDTH, LETTERS
from fastconv.io.dtypes import FP32
from fastconv.planning.table import Row, linear
from fastconv.settings import known
from fastconv.settings.checks import Entries
from fastconv.settings.fields import Field, field, fixed, write_only
from fastconv.settings.values import Settings, Values, by_layer

_DENSE, _SPARSE = "nemotron_h", "nemotron_h_moe"
_KV_HEADS, _WIDTHS = "attention.head_count_kv", "feed_forward_length"


def _write_layers(settings: Settings) -> Entries:
    widths = {"-": known.MLP_WIDTH, "E": known.EXPERT_WIDTH}
    return {
        _KV_HEADS: [settings[known.KV_HEADS] if letter == "*" else 0 for letter in settings[LETTERS]],
        _WIDTHS: [settings.values[widths[letter]] if letter in widths else 0 for letter in settings[LETTERS]],
    }


def _read_layers(entries: Entries, settings: Settings) -> Values:
    """With experts, llama.cpp has no plain MLPs."""
    heads, widths = in_each_layer(entries, _KV_HEADS, settings), in_each_layer(entries, _WIDTHS, settings)
    letters = ["*" if count else "M" for count in heads]
    wide = "E" if entries.get("expert_count") else "-"
    letters = [wide if width else letter for width, letter in zip(widths, letters, strict=True)]
    return {
        LETTERS: "".join(letters),
        known.KV_HEADS: max(heads),
        known.MLP_WIDTH: max(widths) or settings[known.WIDTH],
        known.SPARSE: by_layer(letter == "E" for letter in letters),
        MAMBA: by_layer(letter == "M" for letter in letters),
    }


def in_gguf(pattern: str, has_latent: bool) -> Block:
    side = "expert_dim" if has_latent else "dim"
    norms = ("mamba_norm", "attn_norm", "mlp_norm", "moe_norm")
    rows = [
        *(Row(f"{GGUF_LAYER}.attn_norm.weight", f"{part}.weight", "dim") for part in norms),
        *linear(f"{GGUF_LAYER}.ffn_up", "up", "ffn", "dim"),
        *linear(f"{GGUF_LAYER}.ffn_down", "down", "dim", "ffn"),
        Row(f"{GGUF_LAYER}.ffn_gate_inp.weight",    "router.weight",      "route dim", dtype=FP32),
        Row(f"{GGUF_LAYER}.ffn_up_exps.weight",     "expert_up.weight",   f"expert expert_ffn {side}"),
        Row(f"{GGUF_LAYER}.ffn_down_exps.weight",   "expert_down.weight", f"expert {side} expert_ffn"),
        Row(f"{GGUF_LAYER}.ffn_latent_down.weight", "latent_in.weight",   f"{side} dim"),
        Row(f"{GGUF_LAYER}.ffn_latent_up.weight",   "latent_out.weight",  f"dim {side}"),
    ]  # fmt: skip
    dialect = Dialect(rows, settings={"name": _DENSE})
    if "E" in pattern:
        fields = (*GGUF_EXPERTS, field("moe_latent_size", LATENT_WIDTH), write_only("expert_shared_count", lambda _: 1))
        dialect |= GGUF_CORRECTED | GGUF_SHARED | Dialect(settings={"name": _SPARSE}, fields=fields)
    return Block(dialects={"gguf": dialect})


GGUF = Dialect(
    settings={
        "also_reads": (_DENSE, _SPARSE),
        "rope": False,
        "biases": ("up", "down"),
        "samples": {False: {LETTERS.name: "M-*"}},
    },
    fields=(
        Field(f"{_KV_HEADS} {_WIDTHS}", _read_layers, _write_layers, (known.KV_HEADS, known.MLP_WIDTH, known.SPARSE)),
        Field("rope.dimension_count rope.scaling.finetuned attention.layer_norm_epsilon"),  # It has no use for these.
        fixed(known.ACTIVATION, "relu2"),
    ),
)
