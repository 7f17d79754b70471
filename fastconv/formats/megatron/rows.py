"""Spells the rows that a model's blocks have for Megatron as one kind of checkpoint stores them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from fastconv.errors import FastconvError
from fastconv.families.dialects import InMegatron
from fastconv.families.dialects import megatron as names
from fastconv.formats.base import Options
from fastconv.planning.dialect import Dialect, overlaid
from fastconv.planning.model import EMBED, HEAD, Model
from fastconv.planning.table import Row, Table

LAYERS = "decoder.layers."
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
WRAPPED = "language_model."  # What the keys begin with, beside a tower.
HYBRID_NORM = "decoder.final_norm.weight"
INNER, NEWER_INNER = ".transformer_layer.", ".mtp_model_layer."  # A prediction layer's own layer.

_VOCAB = "[vocab | _: padding] dim"
# For `torch_dist`, the local spec gives its two norms the names of fused ones, even before experts.
LOCAL_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


class Spelling(NamedTuple):
    """What varies among the checkpoints of one model. A writer chooses it, and a reader finds it in the tensors.

    padded_vocab: The embedding's rows on all ranks together.
    spec: The layer spec whose cuts or fused norms it has. Reading needs no `te`: it renames the fused norms.
    layers: Counted on each rank; or as in `torch_dist`, which also stacks experts, counted throughout or stacked.
    hybrid: Whether it is a `HybridModel`.
    copies_head: Whether the last stage keeps a tied embedding again, as its head.
    copies_embedding: Whether the last stage keeps the embedding again, for its prediction layers.
    """

    padded_vocab: int
    spec: str = ""
    layers: Literal["local", "numbered", "stacked"] = "local"
    hybrid: bool = False
    reading: bool = False
    copies_head: bool = False
    copies_embedding: bool = False


def dialect_of(model: Model) -> InMegatron:
    return InMegatron.among(model.dialects)


def has_tower(model: Model) -> bool:
    return dialect_of(model).tower is not None


def fused_names(hosts: Mapping[str, str]) -> dict[str, str]:
    """What the keys of some `fused_norms` hold inside their linear layers, and what they hold apart."""
    return {f"{host}.layer_norm_": f"{norm}." for host, norm in hosts.items()}


def local_dist_name(key: str) -> str:
    for fused, plain in LOCAL_NORMS.items():
        key = key.replace(f".{plain}", f".{fused}")
    return key


def model_class(model: Model, options: Options) -> str:
    """The one to write."""
    dialect = dialect_of(model)
    chosen = str(options.get("model_class") or dialect.model_class)
    if chosen != dialect.model_class and dialect.sole_class:
        raise FastconvError(
            f"--opt model_class={chosen}: Megatron builds {model.family} only as {dialect.model_class}."
        )
    return chosen


def megatron_table(model: Model, spelling: Spelling) -> Table:
    dialect, is_dist = dialect_of(model), spelling.layers != "local"
    own = dialect.rows
    if is_dist:
        own = overlaid(own, dialect.dist_rows)
    elif spelling.spec == "local":
        own = overlaid(own, dialect.local_rows)
    table = Dialect(own, dialect.renames).applied(Table(_outer_rows(model, spelling)))
    rows = _present(model, [*table.rows, *dialect.rows_for(model, spelling.reading)])
    for fused, plain in fused_names(dialect.fused_norms).items() if spelling.spec == "te" else ():
        if plain.removesuffix(".") not in dialect.norms_apart:
            rows = list(_with_fused_norm(model, rows, fused, plain))
    if is_dist and spelling.spec == "local" and not dialect.prefers_te:
        rows = [replace(row, key=local_dist_name(row.key)) for row in rows]
    if spelling.hybrid and not dialect.whole_layers:
        rows = list(map(_in_its_half, rows))
    if is_dist:
        rows = [_global(row, spelling.layers == "stacked") for row in rows]
    if dialect.tower is not None:
        tower = [_in_tower(row, is_dist and dialect.stacks_tower) for row in _present(model, dialect.tower)]
        rows = [*tower, *(replace(row, key=WRAPPED + row.key) for row in rows)]
    padding = max(spelling.padded_vocab - model.size("vocab"), 0)
    return Table(rows, sizes={"padding": padding})


def _in_tower(row: Row, stacked: bool) -> Row:
    if stacked:
        row = replace(row, key=re.sub(r"\.\{\w+\}", "", row.key), pattern=" ".join([*row.fields, row.pattern]))
    return replace(row, stage="first")


def _is_mlp(key: str) -> bool:
    """Whether a tensor belongs to the second half of its layer."""
    return ".mlp." in key or ".pre_mlp_layernorm." in key


def _in_its_half(row: Row) -> Row:
    """A `HybridModel` counts the attention and the MLP as a layer each."""
    numbering = row.numbering or (names.SECOND_HALF if _is_mlp(row.key) else names.FIRST_HALF)
    if "layer" in row.fields:
        return replace(row, numbering=numbering)
    return replace(row, key=row.key.replace(INNER, f"{NEWER_INNER}layers.{numbering[1]}."), numbering=None)


def _outer_rows(model: Model, spelling: Spelling) -> list[Row]:
    rows = [
        Row(EMBEDDING, EMBED, _VOCAB, "first"),
        Row(HYBRID_NORM if spelling.hybrid else "decoder.final_layernorm.weight", "final_norm.weight", "dim", "last"),
    ]
    for start in prediction_layers(model)[:1] if spelling.copies_embedding else ():
        rows.append(Row(EMBEDDING, start + EMBED if start + EMBED in model.ties else EMBED, _VOCAB, "last"))
    copy = spelling.copies_head and model.tied
    return [*rows, Row(OUTPUT, EMBED if copy else HEAD, _VOCAB, "last", unless_tied=not copy)]


def _present(model: Model, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.values is not None or all(part in model.parts for part in row.parts)]


def _layers_of(model: Model, row: Row) -> frozenset[int]:
    """A row outside the layers counts as being in layer 0."""
    if "layer" not in row.fields:
        return frozenset([0])
    layers = row.within("layer", range(model.size("layer")))
    return frozenset(model.parts[row.parts[0]].row.within("layer", layers) if row.values is None else layers)


def _with_fused_norm(model: Model, rows: Sequence[Row], fused: str, plain: str) -> Iterator[Row]:
    """A norm moves into the linear layer after it, in those layers that have that one."""
    host = fused.removesuffix("layer_norm_") + "weight"
    hosts: dict[str, set[int]] = defaultdict(set)
    for row in rows:
        if host in row.key:  # Or a piece of it.
            hosts[row.key.partition(host)[0]] |= _layers_of(model, row)
    for row in rows:
        start, found, end = row.key.partition(plain)
        if not found or start not in hosts:
            yield row
            continue
        layers = _layers_of(model, row)
        if inside := layers & hosts[start]:
            yield replace(row, key=start + fused + end, layers=inside)
        if layers - inside:
            yield replace(row, layers=layers - inside)


def _global(row: Row, stacks_layers: bool) -> Row:
    if names.ONE_EXPERT in row.key:
        row = replace(row, key=row.key.replace(names.ONE_EXPERT, "experts"), pattern=f"expert {row.pattern}")
    if stacks_layers and ".{local_layer}" in row.key:
        row = replace(row, key=row.key.replace(".{local_layer}", ""), pattern=f"layer {row.pattern}")
    return replace(row, key=row.global_key)


def layer_rows(model: Model) -> dict[Row, frozenset[int]]:
    """The plain rows within the layers, and which layers have each."""
    rows = _present(model, dialect_of(model).rows)
    return {row: _layers_of(model, row) for row in rows if "layer" in row.fields}


def irregular_parts(model: Model) -> list[str]:
    """A GPT model has each module in every layer, in kinds that share no tensor, such as experts and an MLP."""
    modules: dict[str, dict[Row, frozenset[int]]] = defaultdict(dict)
    for row, layers in layer_rows(model).items():
        modules[row.key.removeprefix(f"{names.LAYER}.").partition(".")[0]][row] = layers
    irregular: list[str] = []
    for rows in modules.values():
        kinds = set(rows.values())
        has_gaps = len(frozenset().union(*kinds)) < model.size("layer")
        for row, layers in rows.items():
            if has_gaps or any(layers & other and other - layers for other in kinds):
                irregular += row.parts
    return irregular


def prediction_layers(model: Model) -> list[str]:
    """What the parts of each begin with."""
    return [start for start in model.optional if start.startswith("mtp.")]


def predicts_like_last_layer(model: Model, hybrid: bool) -> bool:
    """A `HybridModel` has a pattern for them, in which only the MLP is taken from there."""
    if dialect_of(model).irregular:
        return True
    last = model.size("layer") - 1
    rows = [(row, layers) for row, layers in layer_rows(model).items() if not hybrid or _is_mlp(row.key)]
    return all(
        (last in layers) == (start + row.parts[0] in model.parts)
        for start in prediction_layers(model)
        for row, layers in rows
    )
