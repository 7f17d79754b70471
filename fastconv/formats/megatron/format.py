"""Megatron-Core's `torch` checkpoints, one file per rank, and the table that `torch_dist` shares with them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.base import Checkpoint, Format, Option, Options, Source, Target, one_of, positive
from fastconv.formats.folders import CONFIG
from fastconv.formats.megatron.args import args_for, common_entries, padded_vocab, source_config, stated_config
from fastconv.formats.megatron.rank_files import (
    ITERATION,
    RANK_FILE,
    TRACKER,
    Ranks,
    first_rank_file,
    iteration_folder,
    rank_files,
    read_ranks,
    with_counted_layers,
)
from fastconv.io.location import Location
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout
from fastconv.planning.model import EMBED, HEAD, Config, Model
from fastconv.planning.pattern import Indivisible
from fastconv.planning.plan import OutputFile
from fastconv.planning.table import Row, Table

LAYERS = "decoder.layers."
OUTPUT = "output_layer.weight"
_EMBEDDING = "embedding.word_embeddings.weight"

# Transformer Engine fuses each norm into the linear layer after it. Local name, then fused name.
ATTENTION_NORM = ("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight")
MLP_NORM = ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")

# Each KV head follows its own queries. Ranks cut this order evenly, even through a head.
_QKV = "[kv_head (q: group channel | k: channel | v: channel)]"
_GATE_UP = "(gate: [ffn] | up: [ffn])"
_VOCAB = "[vocab | _: padding] dim"

_ATTENTION = (
    ("self_attention.linear_qkv.weight",  "*.weight",        f"{_QKV} dim"),
    ("self_attention.linear_qkv.bias",    "*.bias",          _QKV),
    ("self_attention.q_layernorm.weight", "q_norm.weight",   "channel"),
    ("self_attention.k_layernorm.weight", "k_norm.weight",   "channel"),
    ("self_attention.linear_proj.weight", "attn_out.weight", "dim ([head] channel)"),
    ("self_attention.linear_proj.bias",   "attn_out.bias",   "dim"),
)  # fmt: skip
_MLP = (
    ("mlp.linear_fc1.weight",             "*.weight",        f"{_GATE_UP} dim"),
    ("mlp.linear_fc1.bias",               "*.bias",          _GATE_UP),
    ("mlp.linear_fc2.weight",             "down.weight",     "dim [ffn]"),
    ("mlp.linear_fc2.bias",               "down.bias",       "dim"),
    ("mlp.router.weight",                 "router.weight",   "route dim"),
)  # fmt: skip
_EXPERT = (
    ("linear_fc1.weight",                 "expert_*.weight",    "(gate: [expert_ffn] | up: [expert_ffn]) dim"),
    ("linear_fc2.weight",                 "expert_down.weight", "dim [expert_ffn]"),
)  # fmt: skip

VOCAB_OPTIONS = (
    Option(
        "make_vocab_size_divisible_by", 128, "each rank's vocabulary is padded to a multiple", positive, reading=False
    ),
    Option("vocab_size", None, "the vocabulary without padding, where args lack it", positive, writing=False),
)
NORM_NAMES = Option(
    "norm_names", "te", "te or local: the layer spec that will load it", one_of("te", "local"), reading=False
)


class Naming(NamedTuple):
    """How a variant names the tensors of a layer and of an expert, and which index axes it stacks instead."""

    layer: str
    expert: str
    attention_norm: str
    mlp_norm: str
    layer_axis: str = ""
    expert_axis: str = ""


def stored_vocab(tensors: Mapping[str, Stored], tp: int) -> int:
    """The embedding's rows with their padding, which need not follow the usual rule."""
    return tensors[_EMBEDDING].shape[0] * tp if _EMBEDDING in tensors and tensors[_EMBEDDING].shape else 0


class MegatronCore(Format):
    """What both kinds of checkpoint have in common."""

    family_table = "megatron"
    axes = ("tp", "pp", "vpp", "ep")

    def check(self, model: Model) -> None:
        super().check(model)
        if ("attn_out.bias" in model.parts) != ("down.bias" in model.parts):
            raise FastconvError(
                f"{self.name} has one switch for the biases of o_proj and the MLP, so it cannot hold attention_bias "
                "without mlp_bias, or the reverse. Choose another format."
            )

    def arrange(self, model: Model, layout: Layout) -> Layout:
        if layout.vpp > 1 and layout.pp == 1:
            raise FastconvError(
                f"Megatron has virtual stages only in a pipeline: --vpp {layout.vpp} needs --pp 2 or more."
            )
        return super().arrange(model, layout)

    def named_table(self, model: Model, layout: Layout, options: Options, naming: Naming, head_is_copy: bool) -> Table:
        """`head_is_copy`: whether the last stage keeps its own copy of a tied embedding."""
        vocab, groups, padded = model.size("vocab"), model.size("kv_head"), options.get("stored_vocab")
        if padded is None:
            if groups % layout.tp and layout.tp % groups:
                raise Indivisible(f"the kv_head axis, whose length is {groups}")
            padded = padded_vocab(vocab, options["make_vocab_size_divisible_by"], layout.tp)
        layer = (
            (naming.attention_norm, "attn_norm.weight", "dim"),
            *_ATTENTION,
            (naming.mlp_norm, "mlp_norm.weight", "dim"),
            *_MLP,
            *((naming.expert + key, part, f"{naming.expert_axis} {pattern}") for key, part, pattern in _EXPERT),
        )
        copy = head_is_copy and HEAD in model.ties
        rows = (
            Row(_EMBEDDING, EMBED, _VOCAB, "first"),
            *(Row(naming.layer + key, part, f"{naming.layer_axis} {pattern}") for key, part, pattern in layer),
            Row("decoder.final_layernorm.weight", "final_norm.weight", "dim", "last"),
            Row(OUTPUT, EMBED if copy else HEAD, _VOCAB, "last", unless_tied=not copy),
        )
        return Table(rows, sizes={"padding": max(padded - vocab, 0)})

    def comparable_settings(self, stored: Options, target: Target) -> tuple[Config, Config]:
        vocab, unsharded = target.model.size("vocab"), replace(target, layout=Layout().fitted(target.model.counts))
        return stated_config(stored, vocab), stated_config(args_for(unsharded), vocab)

    def revealed_options(self, shards: Sequence[Shard]) -> Options:
        return {"stored_vocab": stored_vocab(shards[0].tensors, len(shards))}

    def canonical_keys(self, model: Model, keys: Collection[str]) -> dict[str, str]:
        """Tables for reading use the local norm names. Grouped GEMM numbers its experts at the end of the key."""

        def canonical(key: str) -> str:
            for local, fused in (ATTENTION_NORM, MLP_NORM):
                key = key.replace(fused, local)
            return re.sub(r"\.experts\.(linear_fc[12]\.weight)([0-9]+)$", r".experts.local_experts.\2.\1", key)

        return {key: canonical(key) for key in keys}


class Megatron(MegatronCore):
    name = "megatron"
    summary = "Megatron-Core's torch format: mp_rank_* folders"
    own_files = (TRACKER, RANK_FILE)
    options = (ITERATION, *VOCAB_OPTIONS, NORM_NAMES)

    def recognizes(self, folder: Location, file: Location | None) -> bool:
        only_tracker = (folder / TRACKER).exists() and not (folder / CONFIG).exists()  # Opening says what is missing.
        return file is None and (only_tracker or first_rank_file(folder) is not None)

    def open(self, source: Source) -> Checkpoint:
        folder = iteration_folder(source.folder, source.options["iteration"])
        if (folder / ".metadata").exists():
            raise FastconvError(f"{folder}: this is a torch_dist checkpoint. Pass --from megatron-dist.")
        ranks = read_ranks(folder, source.notes, expert_key=".mlp.experts.")
        first, last, args = ranks.shards[0], ranks.shards[-1], ranks.args or {}
        config = source_config(source, args, first.origin)
        _check_expert_layout(ranks)
        layers = config.get("num_hidden_layers")
        options = {
            "stored_vocab": stored_vocab(first.tensors, ranks.layout.tp),
            "head_is_copy": OUTPUT in last.tensors and not args.get("untie_embeddings_and_output_weights"),
        }
        layout = with_counted_layers(ranks, LAYERS, layers if type(layers) is int else None)
        return Checkpoint(layout, ranks.shards, config, f"{first.origin}: args", options, args)

    def table(self, model: Model, layout: Layout, options: Options) -> Table:
        fused = options.get("norm_names") == "te"
        norms = ATTENTION_NORM[fused], MLP_NORM[fused and "expert" not in model.counts]
        naming = Naming(LAYERS + "{local_layer}.", "mlp.experts.local_experts.{local_expert}.", *norms)
        return self.named_table(model, layout, options, naming, options.get("head_is_copy", layout.pp > 1))

    def files(self, target: Target) -> list[OutputFile]:
        return rank_files(target, common_entries(target))


def _check_expert_layout(ranks: Ranks) -> None:
    first, args = ranks.shards[0], ranks.args or {}
    advice = "Save the checkpoint with --ckpt-format torch_dist, which can be read."
    if args.get("num_experts") and args.get("expert_tensor_parallel_size") not in (None, ranks.layout.tp):
        raise FastconvError(f"{first.origin}: expert_tensor_parallel_size differs from the TP size. {advice}")
    if any(key.endswith(".experts.weight1") for key in first.tensors):
        raise FastconvError(f"{first.origin}: its experts are in the legacy grouped GEMM layout. {advice}")
