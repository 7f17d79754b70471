"""Qwen's models with a tower in GGUF: what the tower changes in the language model's file, and its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import isqrt

from fastconv.families.blocks import Block, Dialect, towers
from fastconv.families.blocks.block import joined
from fastconv.families.blocks.gguf import tower_left_out
from fastconv.io.dtypes import FP32
from fastconv.planning.model import Config
from fastconv.planning.table import Row
from fastconv.settings import known
from fastconv.settings.checks import Entries, size_field
from fastconv.settings.fields import write_only
from fastconv.settings.values import Settings

_TEXT_FAMILIES = {
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_NAMES = {"qwen3_vl": "qwen3vl", "qwen3_vl_moe": "qwen3vlmoe"}  # Qwen3.5 has the same with and without its tower.
_CLASSES = {"qwen3_vl": "Qwen3VL", "qwen3_vl_moe": "Qwen3VLMoe", "qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe"}
_GELU = "gelu_pytorch_tanh"

_RELEASED, _BLOCK = "visual.blocks.{vision_layer}", "v.blk.{vision_layer}"
_MODULES = {
    "visual.merger.norm": "v.post_ln",
    "visual.merger.linear_fc1": "mm.0",
    "visual.merger.linear_fc2": "mm.2",
    f"{_RELEASED}.norm1": f"{_BLOCK}.ln1",
    f"{_RELEASED}.norm2": f"{_BLOCK}.ln2",
    f"{_RELEASED}.attn.qkv": f"{_BLOCK}.attn_qkv",
    f"{_RELEASED}.attn.proj": f"{_BLOCK}.attn_out",
    f"{_RELEASED}.mlp.linear_fc1": f"{_BLOCK}.ffn_up",
    f"{_RELEASED}.mlp.linear_fc2": f"{_BLOCK}.ffn_down",
}
_FRAMES = {"first_frame": "vision_patch_t[0:1]", "second_frame": "vision_patch_t[1:2]"}
_FRAME = "vision_dim (vision_in {}) vision_patch_h vision_patch_w"
_EMBEDDINGS = (
    Row("v.patch_embd.weight",    "visual.patch_embed.proj.weight", _FRAME.format("first_frame"), dtype=FP32),
    Row("v.patch_embd.weight.1",  "visual.patch_embed.proj.weight", _FRAME.format("second_frame"), dtype=FP32),
    Row("v.patch_embd.bias",      "visual.patch_embed.proj.bias",   "vision_dim"),
    Row("v.position_embd.weight", "visual.pos_embed.weight",        "vision_position vision_dim", dtype=FP32),
)  # fmt: skip


def _ignored_epsilon(settings: Settings) -> list[str]:
    """At the releases' value it makes less difference than rounding does."""
    epsilon = settings[known.EPSILON]
    return [f"llama.cpp b9222 ignores rms_norm_eps={epsilon} in this family."] if epsilon > 1e-6 else []


_QWEN2_5 = Dialect(settings={"name": "qwen2vl", "sections": (16, 24, 24), "departures": _ignored_epsilon})
QWEN2_5_IN_GGUF = joined([tower_left_out("visual.*", text_family="qwen2"), Block(dialects={"gguf": _QWEN2_5})])


def qwen3_in_gguf(config: Config, vision: Config, tower: Block, taps: Sequence[int]) -> Block:
    """`taps` are the tower's layers that also feed the language model."""
    kind = config["model_type"]
    blocks = [tower_left_out("model.visual.*", text_family=_TEXT_FAMILIES[kind])]
    if kind in _NAMES:
        traits = {"name": _NAMES[kind], "sections": (24, 20, 20), "unstated_rope_details": {"mrope_interleaved": True}}
        fields = [write_only("n_deepstack_layers", lambda settings: len(taps))]
        blocks.append(Block(dialects={"gguf": Dialect(settings=traits, fields=fields)}))
    has_usual_patches = vision.get("temporal_patch_size", 2) == vision.get("spatial_merge_size", 2) == 2
    if has_usual_patches and vision.get("hidden_act", _GELU) == _GELU and list(taps) == sorted(set(taps)):
        blocks.append(_mmproj(kind, config["text_config"], tower, taps))
    return joined(blocks)


def _tower_config(kind: str, clip: Entries) -> Config:
    vision = towers.mmproj_sizes(clip, "depth", "num_heads") | {
        "out_hidden_size": size_field(clip, "vision.projection_dim"),
        "spatial_merge_size": size_field({"vision.spatial_merge_size": 2, **clip}, "vision.spatial_merge_size"),
    }
    vision["num_position_embeddings"] = (size_field(clip, "vision.image_size") // vision["patch_size"]) ** 2
    tapped = clip.get("vision.is_deepstack_layers")
    taps = [layer for layer, is_tapped in enumerate(tapped) if is_tapped] if isinstance(tapped, list) else []
    architectures = [f"{_CLASSES[kind]}ForConditionalGeneration"]
    return {"architectures": architectures, "vision_config": vision | {"deepstack_visual_indexes": taps}}


def _image_processor(clip: Entries) -> Config:
    return {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
        "patch_size": size_field(clip, "vision.patch_size"),
        "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},  # In pixels, as in the releases.
    }


def _mmproj(kind: str, text: Config, tower: Block, taps: Sequence[int]) -> Block:
    sizes = {axis: size for axis, size in tower.sizes.items() if isinstance(size, int)}
    settings = towers.mmproj_settings(text, sizes, "qwen3vl_merger", isqrt(sizes["vision_position"]), 1e-6)
    settings["vision.spatial_merge_size"] = 2
    settings["vision.is_deepstack_layers"] = [layer in taps for layer in range(sizes["vision_layer"])]
    rows = [*_EMBEDDINGS, *towers.in_mmproj(tower.rows, _MODULES)]
    for number, layer in enumerate(taps):
        rows += _tap(tower.rows, number, layer)
    ranges = {f"tap_{number}": f"vision_tap[{number}:{number + 1}]" for number in range(len(taps))}
    traits = {"projector": settings, "tower_config": partial(_tower_config, kind), "image_processor": _image_processor}
    return Block(sizes=_FRAMES | ranges, dialects={"gguf": Dialect(rows, settings=traits)})


def _tap(rows: Sequence[Row], number: int, layer: int) -> list[Row]:
    """The release counts the mergers, and llama.cpp names each after its layer."""
    merger = "visual.deepstack_merger_list.{vision_tap}"
    names = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
    own = towers.in_mmproj(rows, {f"{merger}.{old}": f"v.deepstack.{layer}.{new}" for old, new in names.items()})
    patterns = [row.pattern.partition(" ") for row in own]
    return [
        replace(row, pattern=f"(tap_{number} {first}) {rest}")
        for row, (first, _, rest) in zip(own, patterns, strict=True)
    ]
