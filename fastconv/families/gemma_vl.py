"""Gemma 3 beside its SigLIP tower."""

from __future__ import annotations

from dataclasses import replace
from math import isqrt

from fastconv.families.blocks import Block, towers
from fastconv.families.blocks.block import joined
from fastconv.families.dialects import InGguf, InMegatron, megatron
from fastconv.families.gemma import BRIDGE, GELU, GEMMA3_TEXT, bridge_entries
from fastconv.families.multimodal import INSIDE, OUTSIDE, Multimodal
from fastconv.io.dtypes import FP32
from fastconv.planning.model import Config, Model
from fastconv.planning.table import Kind, Row, rekeyed
from fastconv.settings.checks import Entries, number_field, size_field, with_defaults
from fastconv.settings.fields import Field

_TOWER, _PROJECTOR = "vision_tower.vision_model", "multi_modal_projector"
_LAYER = f"{_TOWER}.encoder.layers.{{vision_layer}}"
_PATCH = "vision_in vision_patch_h vision_patch_w"
_NORM = towers.tensor(f"{_PROJECTOR}.mm_soft_emb_norm.weight", "vision_dim")
_PROJECTION = towers.tensor(f"{_PROJECTOR}.mm_input_projection_weight", "vision_dim dim")
_SIGLIP_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 16,
}


def _siglip(config: Config, vision: Config) -> list[Block]:
    vision = with_defaults(vision, _SIGLIP_DEFAULTS)
    side = size_field(vision, "image_size") // size_field(vision, "patch_size")
    sizes = towers.tower_sizes(vision) | {"vision_position": side**2}
    rows = [
        *towers.module(f"{_TOWER}.embeddings.patch_embedding", "vision_dim", _PATCH),
        towers.tensor(f"{_TOWER}.embeddings.position_embedding.weight", "vision_position vision_dim", Kind.EMBEDDING),
        *towers.module(f"{_TOWER}.post_layernorm", "vision_dim"),
        _NORM,
        _PROJECTION,
        *towers.module(f"{_LAYER}.layer_norm1", "vision_dim"),
        *towers.module(f"{_LAYER}.layer_norm2", "vision_dim"),
        *towers.plain_mlp(f"{_LAYER}.mlp.fc1", f"{_LAYER}.mlp.fc2"),
        *towers.module(f"{_LAYER}.self_attn.out_proj", "vision_dim", f"({towers.HEADS})"),
    ]
    tower = joined([towers.alike_in_vllm(rows, sizes), towers.separate_qkv(f"{_LAYER}.self_attn", bias=True)])
    dialects = {"megatron": _in_megatron(tower), "gguf": _in_gguf(config, vision, tower)}
    # SigLIP's initializer touches the weight of every linear layer.
    return [tower.amended([replace(row, needed_to_load=True) for row in tower.rows], dialects)]


def _siglip_entries(model: Model, args: Entries) -> Config:
    vision = with_defaults(model.config.get("vision_config") or {}, _SIGLIP_DEFAULTS) | {"vision_use_head": False}
    tokens = model.config.get("mm_tokens_per_image", 256)
    projector = {
        "_target_": "megatron.bridge.models.gemma_vl.modeling_gemma3_vl.Gemma3VLMultimodalProjectorConfig",
        "input_size": vision["hidden_size"],
        "hidden_size": args["hidden_size"],
        "image_size": vision["image_size"],
        "patch_dim": vision["patch_size"],
        "tokens_per_image": size_field({"mm_tokens_per_image": tokens}, "mm_tokens_per_image"),
    }
    ids = {"image_token_id": model.config.get("image_token_index"), **model.config}
    return bridge_entries(model, args) | {
        "vision_config": megatron.transformers_config("siglip", "SiglipVisionConfig", vision),
        "vision_projector_config": projector,
        "mm_tokens_per_image": tokens,
        **megatron.token_ids(ids, "image"),
    }


def _in_megatron(tower: Block) -> InMegatron:
    """The tower is transformers' own, so every rank holds it whole. Only the projector is Megatron's."""
    own = rekeyed((row for row in tower.rows if row.key.startswith(_TOWER)), {_TOWER: "vision_tower"})
    rows = [
        *(replace(row, pattern=row.pattern.replace("[", "(").replace("]", ")")) for row in own),
        replace(_NORM, key=f"{_PROJECTOR}.mm_soft_embed_norm.weight"),
        Row(f"{_PROJECTOR}.proj.weight", _PROJECTION.part, "[dim] vision_dim"),
    ]
    bridge = BRIDGE._replace(provider="gemma_vl.gemma3_vl_provider.Gemma3VLModelProvider", entries=_siglip_entries)
    return InMegatron(tower=rows, bridge=bridge, fields=[Field("mm_tokens_per_image")])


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
_GGUF_PROJECTOR = (
    replace(_NORM, key="mm.soft_emb_norm.weight", shift=1.0),
    replace(_PROJECTION, key="mm.input_projection.weight", dtype=FP32),
)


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


def _in_gguf(config: Config, vision: Config, tower: Block) -> InGguf:
    """A tower that llama.cpp would compute differently gets no rows."""
    left_out = InGguf(tower=("vision_tower.*", f"{_PROJECTOR}.*"))
    side = size_field(vision, "image_size") // size_field(vision, "patch_size")
    pooling = side // isqrt(size_field({"mm_tokens_per_image": 256} | config, "mm_tokens_per_image"))
    if not pooling or vision.get("hidden_act", GELU) != GELU:
        return left_out
    epsilon = number_field({"layer_norm_eps": 1e-6} | vision, "layer_norm_eps")
    settings = towers.mmproj_settings(config["text_config"], tower.sizes, "gemma3", side, epsilon)
    settings["vision.projector.scale_factor"] = pooling
    embeddings = [replace(row, dtype=FP32) for row in towers.in_mmproj(tower.rows, _EMBEDDINGS)]
    rows = [*embeddings, *_GGUF_PROJECTOR, *towers.in_mmproj(tower.rows, _MODULES)]
    return replace(
        left_out, rows=rows, projector=settings, tower_config=_tower_config, image_processor=_image_processor
    )


GEMMA3 = Multimodal(
    "gemma3",
    [GEMMA3_TEXT],
    _siglip,
    released=OUTSIDE,
    loaded={**INSIDE, f"{_TOWER}.": "model.vision_tower.", f"{_PROJECTOR}.": f"model.{_PROJECTOR}."},
    # What transformers 5 saves for a new model, and what transformers 4 holds.
    others=[{f"{_TOWER}.": "vision_tower."}, {f"{_TOWER}.": f"model.{_TOWER}."}],
    sample={"mm_tokens_per_image": 49},
)
