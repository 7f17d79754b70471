"""The words in which a block states its rows for Megatron.

A block spells them as a rank's file does, under `LAYER`, with every norm apart. Each kind of checkpoint then gives
them its own prefix and stacking. What else differs goes into one of three further dialects.
"""

from __future__ import annotations

from typing import NamedTuple

from fastconv.planning.dialect import Dialect
from fastconv.planning.table import Row

PLAIN = "megatron"
TE = "megatron: Transformer Engine"  # Its layer spec. See `fused_norms`.
LOCAL = "megatron: local"  # The other layer spec: rows that it cuts in another way, or a refusal.
DIST = "megatron-dist"  # Rows that `torch_dist` stores in another way, and `DistTraits`.

LAYER = "decoder.layers.{local_layer}"
ATTENTION, MLP = f"{LAYER}.self_attention", f"{LAYER}.mlp"
ONE_EXPERT = "local_experts.{local_expert}"


class DistTraits(NamedTuple):
    numbers_layers: bool = False  # Even if all are alike.
    prefers_te: bool = False  # It is trained with Transformer Engine, and the local spec keeps its own names.


def fused_norms(hosts: dict[str, str]) -> Dialect:
    """`hosts` are linear layers, each with the norm that it keeps inside. Both are named within a layer."""
    return Dialect(renames={f"{host}.layer_norm_": f"{norm}." for host, norm in hosts.items()})


def pieces(key: str, part: str, parts: dict[str, tuple[str, str]], columns: str = "") -> tuple[Row, list[Row]]:
    """A fused tensor as a rank holds it, and as `torch_dist` keeps it apart.

    parts: For each label in `part`, its name in `torch_dist` and its rows.
    """
    joined = " | ".join(f"{label}: {rows}" for label, (_, rows) in parts.items())
    apart = [
        Row(f"{key}.{name}", part.replace("*", label), f"({rows}) {columns}") for label, (name, rows) in parts.items()
    ]
    return Row(key, part, f"({joined}) {columns}"), apart
