"""Multi-token prediction: extra layers that guess further ahead. A checkpoint may lack them whatever its config says.

They lie outside the model's sequence of layers. Each has its own copy of a layer's parts, named `mtp.N.PART`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fastconv.families.blocks.block import LAYER, Block, joined
from fastconv.families.dialects import LOADED, InMegatron, megatron
from fastconv.planning.dialect import Dialect
from fastconv.planning.model import EMBED, HEAD, Config
from fastconv.planning.table import Kind, Row, Stage
from fastconv.settings.checks import flag_field, size_field

COUNT_FIELDS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_MOST = 16


def around(embed_norm: str, hidden_norm: str, join: str, final_norm: str) -> list[Row]:
    """The rows of these modules. The next token's embedding and the last hidden state are joined, after a norm each."""
    return [
        Row(f"{embed_norm}.weight", "embed_norm.weight", "dim"),
        Row(f"{hidden_norm}.weight", "hidden_norm.weight", "dim"),
        Row(f"{join}.weight", "join.weight", "[dim] (mtp_input hidden)"),
        Row(f"{final_norm}.weight", "final_norm.weight", "dim"),
    ]


def prediction_layer(number: int, key: str, blocks: Sequence[Block], own: Sequence[Row], dim: int) -> Block:
    """`key` is where the layer's `blocks` lie, and `own` are the rows around them."""
    layer, start, module = joined(blocks), f"mtp.{number}.", f"mtp.layers.{number}"

    def moved(rows: Sequence[Row], old: str = LAYER, new: str = key, stage: Stage | None = None) -> list[Row]:
        return [
            replace(row, key=row.key.replace(old, new), part=start + row.part, stage=stage, layers=None) for row in rows
        ]

    outer = around(f"{module}.enorm", f"{module}.hnorm", f"{module}.eh_proj", f"{module}.final_layernorm")
    in_megatron = Dialect(outer) | InMegatron.among(layer.dialects)
    in_megatron = in_megatron.with_rows(lambda rows: moved(rows, megatron.LAYER, f"{module}.transformer_layer", "last"))
    dialects = {LOADED: layer.dialects.get(LOADED, Dialect()).with_rows(moved), "megatron": in_megatron}
    return Block(
        moved([*layer.rows, *own]),
        {**layer.sizes, "mtp_input": 2, "hidden": dim},
        dialects,
        full_precision=[start + part for part in layer.full_precision],
        optional={start: "multi-token prediction"},
    )


def prediction_layers(config: Config, blocks: Sequence[Block]) -> list[Block]:
    """As DeepSeek releases them: numbered on from the model's layers, with copies of its embedding and head."""
    count = config.get("num_nextn_predict_layers", 1)
    if not count:
        return []
    count = size_field({"num_nextn_predict_layers": count}, "num_nextn_predict_layers", _MOST)
    first, dim = size_field(config, "num_hidden_layers"), size_field(config, "hidden_size")
    own = (
        Row(f"{LAYER}.embed_tokens.weight", EMBED, "vocab dim", kind=Kind.EMBEDDING),
        *around(f"{LAYER}.enorm", f"{LAYER}.hnorm", f"{LAYER}.eh_proj", f"{LAYER}.shared_head.norm"),
        Row(f"{LAYER}.shared_head.head.weight", HEAD, "vocab dim", kind=Kind.HEAD),
    )
    head = EMBED if flag_field(config, "tie_word_embeddings") else HEAD
    return [
        replace(
            prediction_layer(number, LAYER.format(layer=first + number), blocks, own, dim),
            ties={f"mtp.{number}.{EMBED}": EMBED, f"mtp.{number}.{HEAD}": head},
        )
        for number in range(count)
    ]


def prediction_module(config: Config, blocks: Sequence[Block]) -> Block:
    """As Qwen releases it: one layer, under `mtp`."""
    own = around("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
    return prediction_layer(0, "mtp.layers.0", blocks, own, size_field(config, "hidden_size"))


def declaring_at_most(config: Config, layers: int) -> Config:
    """A server that is promised a prediction layer looks for it, and fails if it is gone."""
    declared = {name: config[name] for name in COUNT_FIELDS if isinstance(config.get(name), int)}
    config = config | {name: min(count, layers) for name, count in declared.items()}
    if isinstance(nested := config.get("text_config"), dict):
        config["text_config"] = declaring_at_most(nested, layers)
    return config
