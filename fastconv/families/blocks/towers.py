"""Pieces of vision towers. Their axes begin with `vision_`, and a pipeline keeps all their layers on its first stage.

vLLM keeps most of a tower's names, so one pattern serves both: brackets mean nothing to an unsharded format.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fastconv.errors import FastconvError
from fastconv.families.blocks.block import Block, projection
from fastconv.families.dialects import InGguf, InMegatron
from fastconv.families.untabled import rows_as_found
from fastconv.limits import MAX_LAYERS
from fastconv.planning.dialect import Dialect
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.table import Kind, Row
from fastconv.settings.checks import Config, Entries, size_field

HEADS = "[vision_head] vision_channel"
QKV = f"(q: {HEADS} | k: {HEADS} | v: {HEADS})"


@dataclass(frozen=True)
class Carried:
    """Towers that no format cuts or rearranges, so that their tensors are taken as they are found.

    modules: What the names of their parts begin with. Their keys are those names, perhaps under `model.`.
    """

    modules: tuple[str, ...]

    @property
    def inside(self) -> dict[str, str]:
        """The renames that put them under `model.`."""
        return {module: f"model.{module}" for module in self.modules}

    def block(self, headers: Headers) -> Block:
        stored = {key.removeprefix("model."): shape for chunk in headers.chunks for key, shape in chunk.items()}
        own = {key: shape for key, shape in stored.items() if key.startswith(self.modules)}
        rows, sizes = rows_as_found(own, headers.origin)
        keys = [f"{start}{module}*" for module in self.modules for start in ("", "model.")]
        return Block(rows, sizes, {"megatron": InMegatron(tower=rows), "gguf": InGguf(tower=keys)})


def tower_sizes(
    vision: Config, layers: str = "num_hidden_layers", heads: str = "num_attention_heads", colors: str = "num_channels"
) -> dict[str, int]:
    """`layers`, `heads` and `colors` name the config's fields."""
    dim, head_count = size_field(vision, "hidden_size"), size_field(vision, heads)
    if dim % head_count:
        raise FastconvError(f"the {head_count} heads of vision_config cannot share its hidden_size of {dim}.")
    return {
        "vision_layer": size_field(vision, layers, MAX_LAYERS),
        "vision_dim": dim,
        "vision_head": head_count,
        "vision_channel": dim // head_count,
        "vision_ffn": size_field(vision, "intermediate_size"),
        "vision_in": size_field(vision, colors),
        "vision_patch_h": size_field(vision, "patch_size"),
        "vision_patch_w": size_field(vision, "patch_size"),
    }


def _in_vllm(rows: Sequence[Row]) -> Dialect:
    return Dialect([replace(row, stage="first") for row in rows])


def _part(key: str) -> str:
    return key.replace(".{vision_layer}", "").replace(".{vision_tap}", "")


def tensor(key: str, pattern: str, kind: Kind | None = None) -> Row:
    """Its part is named after its key."""
    return Row(key, _part(key), pattern, kind=kind)


def module(key: str, rows: str, columns: str = "", bias: bool = True) -> list[Row]:
    """A weight [rows, columns] and its bias [rows]. Without columns, it is a norm."""
    return projection(key, _part(key), rows, columns, bias)


def separate_qkv(key: str, bias: bool) -> Block:
    """Three projections of the attention module `key`, which vLLM fuses."""
    rows = [row for name in "qkv" for row in module(f"{key}.{name}_proj", f"({HEADS})", "vision_dim", bias)]
    fused = projection(f"{key}.qkv_proj", _part(f"{key}.*_proj"), QKV, "vision_dim", bias)
    return Block(rows, dialects={"vllm": _in_vllm(fused)})


def gated_mlp(key: str, bias: bool) -> Block:
    down = module(f"{key}.down_proj", "vision_dim", "[vision_ffn]", bias)
    rows = [row for name in ("gate", "up") for row in module(f"{key}.{name}_proj", "vision_ffn", "vision_dim", bias)]
    gate_up = "(gate: [vision_ffn] | up: [vision_ffn])"
    fused = projection(f"{key}.gate_up_proj", _part(f"{key}.*_proj"), gate_up, "vision_dim", bias)
    return Block([*rows, *down], dialects={"vllm": _in_vllm([*fused, *down])})


def plain_mlp(up: str, down: str) -> list[Row]:
    return [*module(up, "[vision_ffn]", "vision_dim"), *module(down, "vision_dim", "[vision_ffn]")]


def alike_in_vllm(rows: Sequence[Row], sizes: Mapping[str, int], **others: Dialect) -> Block:
    """`others` are its dialects for other formats."""
    return Block(rows, sizes, {"vllm": _in_vllm(rows), **others})


def in_mmproj(rows: Sequence[Row], modules: Mapping[str, str]) -> list[Row]:
    """The rows of some `modules`, each of which is given with its name in llama.cpp's file for a tower."""
    names = {f"{old}.{kind}": f"{new}.{kind}" for old, new in modules.items() for kind in ("weight", "bias")}
    return [replace(row, key=names[row.key]) for row in rows if row.key in names]


def mmproj_settings(config: Config, sizes: Entries, kind: str, side: int, epsilon: float) -> Config:
    """Those of every `kind` of tower. `side` is that of an image, in patches."""
    return {
        "projector_type": kind,
        "use_gelu": True,
        "vision.projection_dim": config["hidden_size"],
        "vision.image_size": side * sizes["vision_patch_h"],
        "vision.patch_size": sizes["vision_patch_h"],
        "vision.embedding_length": sizes["vision_dim"],
        "vision.feed_forward_length": sizes["vision_ffn"],
        "vision.block_count": sizes["vision_layer"],
        "vision.attention.head_count": sizes["vision_head"],
        "vision.attention.layer_norm_epsilon": epsilon,
    }


def mmproj_sizes(clip: Entries, layers: str = "num_hidden_layers", heads: str = "num_attention_heads") -> Config:
    """The inverse, as far as every `vision_config` has it. `layers` and `heads` name that config's fields."""
    keys = {
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "patch_size": "patch_size",
        layers: "block_count",
        heads: "attention.head_count",
    }
    return {name: size_field(clip, f"vision.{key}") for name, key in keys.items()}
