"""Gemma 3's SigLIP tower in llama.cpp's `mmproj` file."""

from __future__ import annotations

from dataclasses import replace
from math import isqrt

from fastconv.families.blocks import Block, Dialect, towers
from fastconv.families.blocks.block import joined
from fastconv.families.blocks.gguf import tower_left_out
from fastconv.io.dtypes import FP32
from fastconv.planning.model import Config
from fastconv.planning.table import Row
from fastconv.settings.checks import Entries, number_field, size_field

_GELU = "gelu_pytorch_tanh"
_LEFT_OUT = tower_left_out("vision_tower.*", "multi_modal_projector.*", text_family="gemma3_text")
_TOWER = "vision_tower.vision_model"
_LAYER = f"{_TOWER}.encoder.layers.{{vision_layer}}"
_BLOCK = "v.blk.{vision_layer}"
_MODULES = {
    f"{_TOWER}.post_layernorm": "v.post_ln",
    f"{_LAYER}.layer_norm1": f"{_BLOCK}.ln1",
    f"{_LAYER}.layer_norm2": f"{_BLOCK}.ln2",
    **{f"{_LAYER}.self_attn.{name}_proj": f"{_BLOCK}.attn_{name}" for name in ("q", "k", "v", "out")},
    f"{_LAYER}.mlp.fc1": f"{_BLOCK}.ffn_up",
    f"{_LAYER}.mlp.fc2": f"{_BLOCK}.ffn_down",
}
_EMBEDDINGS = {
    f"{_TOWER}.embeddings.patch_embedding": "v.patch_embd",
    f"{_TOWER}.embeddings.position_embedding": "v.position_embd",
}
_PROJECTOR = (
    Row("mm.soft_emb_norm.weight",    "multi_modal_projector.mm_soft_emb_norm.weight",    "vision_dim", shift=1.0),
    Row("mm.input_projection.weight", "multi_modal_projector.mm_input_projection_weight", "vision_dim dim", dtype=FP32),
)  # fmt: skip


def _tower_config(clip: Entries) -> Config:
    vision = towers.mmproj_sizes(clip) | {
        "image_size": size_field(clip, "vision.image_size"),
        "layer_norm_eps": number_field(clip, "vision.attention.layer_norm_epsilon"),
        "vision_use_head": False,
    }
    pooling = size_field({"vision.projector.scale_factor": 4, **clip}, "vision.projector.scale_factor")
    side = vision["image_size"] // vision["patch_size"] // pooling
    return {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "vision_config": vision,
        "mm_tokens_per_image": side**2,
    }


def _image_processor(clip: Entries) -> Config:
    config = _tower_config(clip)
    return {
        "image_processor_type": "Gemma3ImageProcessor",
        "processor_class": "Gemma3Processor",
        "size": dict.fromkeys(("height", "width"), config["vision_config"]["image_size"]),
        "image_seq_length": config["mm_tokens_per_image"],
    }


def siglip_in_gguf(config: Config, vision: Config, rows: list[Row], sizes: dict[str, int]) -> Block:
    """A tower that llama.cpp would compute differently gets no rows."""
    side = isqrt(sizes["vision_position"])
    pooling = side // isqrt(size_field({"mm_tokens_per_image": 256} | config, "mm_tokens_per_image"))
    if not pooling or vision.get("hidden_act", _GELU) != _GELU:
        return _LEFT_OUT
    epsilon = number_field({"layer_norm_eps": 1e-6} | vision, "layer_norm_eps")
    settings = towers.mmproj_settings(config["text_config"], sizes, "gemma3", side, epsilon)
    embeddings = [replace(row, dtype=FP32) for row in towers.in_mmproj(rows, _EMBEDDINGS)]
    own = [*embeddings, *_PROJECTOR, *towers.in_mmproj(rows, _MODULES)]
    traits = {
        "projector": settings | {"vision.projector.scale_factor": pooling},
        "tower_config": _tower_config,
        "image_processor": _image_processor,
    }
    return joined([_LEFT_OUT, Block(dialects={"gguf": Dialect(own, settings=traits)})])
