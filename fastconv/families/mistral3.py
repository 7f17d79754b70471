"""Mistral 3: a Mistral or a Ministral 3 beside a Pixtral tower."""

from __future__ import annotations

from fastconv.families.blocks import Block, towers
from fastconv.families.decoder import decoder
from fastconv.families.dialects import InGguf
from fastconv.families.llama import MISTRAL, mistral_blocks
from fastconv.families.multimodal import INSIDE, OUTSIDE, Multimodal
from fastconv.settings.checks import Config, flag_field, size_field, with_defaults
from fastconv.settings.rope import with_rope_default
from fastconv.settings.windows import window

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_ROPE_DETAILS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "llama_4_scaling_beta": "attention.temperature_scale",
}

MINISTRAL3 = decoder(
    "ministral3",
    "Ministral3ForCausalLM",
    mistral_blocks,
    {"gguf": InGguf(name="mistral3", interleaved=True, mscale_unit=1.0, rope_details=_ROPE_DETAILS)},
    fields=[window(reads_layer_types=False)],
    rope=with_rope_default(_YARN),
    max_position_embeddings=262144,
    theta=1e4,
    hidden_act="silu",
    rms_norm_eps=1e-5,
    num_key_value_heads=8,
    head_dim=128,
)

_LAYER = "vision_tower.transformer.layers.{vision_layer}"
_PROJECTOR = "multi_modal_projector"
_PIXTRAL_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_channels": 3,
    "patch_size": 16,
}


def _pixtral(config: Config, vision: Config) -> list[Block]:
    vision, config = with_defaults(vision, _PIXTRAL_DEFAULTS), with_defaults(config, {"spatial_merge_size": 2})
    bias = flag_field(config, "multimodal_projector_bias")
    sizes = towers.tower_sizes(vision) | {
        "vision_merged": size_field(vision, "hidden_size") * size_field(config, "spatial_merge_size") ** 2,
        "vision_projector": size_field(config.get("text_config") or config, "hidden_size"),
    }
    rows = [
        towers.tensor("vision_tower.patch_conv.weight", "vision_dim vision_in vision_patch_h vision_patch_w"),
        towers.tensor("vision_tower.ln_pre.weight", "vision_dim"),
        towers.tensor(f"{_PROJECTOR}.norm.weight", "vision_dim"),
        towers.tensor(f"{_PROJECTOR}.patch_merger.merging_layer.weight", "vision_dim vision_merged"),
        *towers.module(f"{_PROJECTOR}.linear_1", "[vision_projector]", "vision_dim", bias),
        *towers.module(f"{_PROJECTOR}.linear_2", "dim", "[vision_projector]", bias),
        towers.tensor(f"{_LAYER}.attention_norm.weight", "vision_dim"),
        towers.tensor(f"{_LAYER}.ffn_norm.weight", "vision_dim"),
        towers.tensor(f"{_LAYER}.attention.o_proj.weight", f"vision_dim ({towers.HEADS})"),
    ]
    return [
        towers.alike_in_vllm(rows, sizes, gguf=InGguf(tower=("vision_tower.*", f"{_PROJECTOR}.*"))),
        towers.separate_qkv(f"{_LAYER}.attention", bias=False),
        towers.gated_mlp(f"{_LAYER}.feed_forward", bias=False),
    ]


MISTRAL3 = Multimodal(
    "mistral3",
    [MISTRAL, MINISTRAL3],
    _pixtral,
    released=OUTSIDE,
    loaded={**INSIDE, "vision_tower.": "model.vision_tower.", f"{_PROJECTOR}.": f"model.{_PROJECTOR}."},
    sample={"text_config": {"sliding_window": None}},
)
