"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: a Qwen language model beside a tower whose q, k and v are fused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families.blocks import Block, megatron, towers
from fastconv.families.blocks.block import TITAN, joined
from fastconv.families.blocks.mlp import STACKED, transposed_rows
from fastconv.families.multimodal import INSIDE, Multimodal
from fastconv.families.qwen import QWEN2, QWEN3, QWEN3_MOE, qwen3_moe_blocks
from fastconv.families.qwen3_next import QWEN3_5_MOE_TEXT, QWEN3_5_TEXT
from fastconv.families.qwen_vl_gguf import QWEN2_5_IN_GGUF, qwen3_in_gguf
from fastconv.planning.dialect import Dialect
from fastconv.planning.model import HF, Config, Model
from fastconv.planning.table import Kind, Row, rekeyed
from fastconv.settings.checks import Entries, layers_field, size_field, with_defaults
from fastconv.settings.fields import Field, write_only

_BLOCK = "visual.blocks.{vision_layer}"
_PATCH = "vision_in vision_patch_t vision_patch_h vision_patch_w"
_ALL_INSIDE = {**INSIDE, "visual.": "model.visual."}
_DEFAULTS = {"num_heads": 16, "in_channels": 3, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN2_5 = _DEFAULTS | {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14}
_QWEN3 = _DEFAULTS | {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}

_QWEN3_5_BRIDGE = megatron.Bridge(
    "qwen_vl.qwen35_vl_config.Qwen35VLModelConfig",
    "qwen_vl.qwen35_vl_builder.Qwen35VLModelBuilder",
    "qwen_vl.qwen35_vl_config.Qwen35VLTransformerConfig",
    spec="qwen_vl.modeling_qwen35.hybrid_model.qwen35_vl_hybrid_stack_spec",
)
# What Megatron-Bridge keeps beside the configs, which already say it.
_REPEATED = Field(
    "hf_text_config head_dim decoder_sparse_step mlp_only_layers deepstack_visual_indexes in_channels out_hidden_size "
    "num_position_embeddings patch_size temporal_patch_size spatial_merge_size"
)

_ATTENTION = (
    *towers.module(f"{_BLOCK}.attn.qkv", f"(vision_qkv {towers.HEADS})", "vision_dim"),
    *towers.module(f"{_BLOCK}.attn.proj", "vision_dim", f"({towers.HEADS})"),
)


def _sizes(vision: Config) -> dict[str, int]:
    merged = size_field(vision, "hidden_size") * size_field(vision, "spatial_merge_size") ** 2
    return towers.tower_sizes(vision, "depth", "num_heads") | {
        "vision_qkv": 3,
        "vision_in": size_field(vision, "in_channels"),
        "vision_patch_t": size_field(vision, "temporal_patch_size"),
        "vision_merged": merged,
        "vision_merger_ffn": merged,
    }


def _merger(up: str, down: str) -> list[Row]:
    return [
        *towers.module(up, "[vision_merger_ffn]", "vision_merged"),
        *towers.module(down, "dim", "[vision_merger_ffn]"),
    ]


def _qwen2_5_tower(config: Config, vision: Config) -> list[Block]:
    rows = [
        towers.tensor("visual.patch_embed.proj.weight", f"vision_dim {_PATCH}"),
        towers.tensor("visual.merger.ln_q.weight", "vision_dim"),
        *_merger("visual.merger.mlp.0", "visual.merger.mlp.2"),
        towers.tensor(f"{_BLOCK}.norm1.weight", "vision_dim"),
        towers.tensor(f"{_BLOCK}.norm2.weight", "vision_dim"),
        *_ATTENTION,
    ]
    sizes = _sizes(with_defaults(vision, _QWEN2_5))
    return [towers.alike_in_vllm(rows, sizes), towers.gated_mlp(f"{_BLOCK}.mlp", bias=True), QWEN2_5_IN_GGUF]


# In order, what the keys of Qwen3's tower hold, and what Megatron-Bridge has for it.
_MEGATRON_NAMES = {
    "visual.blocks.": "vision_model.decoder.layers.",
    "visual.deepstack_": "vision_model.decoder.deepstack_",
    "visual.": "vision_model.",
    ".norm.": ".patch_norm.",
    ".norm1.": ".self_attention.linear_qkv.layer_norm_",
    ".norm2.": ".mlp.linear_fc1.layer_norm_",
    ".attn.": ".self_attention.linear_",
}
_TITAN_NAMES = {
    "visual.": "vision_encoder.",
    ".blocks.": ".layers.",
    ".patch_embed.proj.": ".patch_embed.",
    ".pos_embed.weight": ".pos_embed",
}


def _with_axes(rows: Sequence[Row], old: str, new: str) -> list[Row]:
    return [replace(row, pattern=row.pattern.replace(old, new)) for row in rows]


def _tower_block(rows: list[Row], sizes: dict[str, int]) -> Block:
    """Megatron keeps each head's q, k and v together. In torchtitan, the patches pass through a linear layer."""
    by_head = _with_axes(rows, f"vision_qkv {towers.HEADS}", "[vision_head] vision_qkv vision_channel")
    dialects = megatron.tower(rekeyed(by_head, _MEGATRON_NAMES), stacked=True)
    dialects[TITAN] = Dialect(rekeyed(_with_axes(rows, _PATCH, f"({_PATCH})"), _TITAN_NAMES))
    return joined([towers.alike_in_vllm(rows, sizes), Block(dialects=dialects)])


def _qwen3_5_tower(config: Config, vision: Config, taps: Sequence[int] = ()) -> list[Block]:
    """The layers in `taps` also feed the language model, each through a merger of its own."""
    vision = with_defaults(vision, _QWEN3 | {"num_position_embeddings": 2304})
    rows = [
        *towers.module("visual.patch_embed.proj", "vision_dim", _PATCH),
        towers.tensor("visual.pos_embed.weight", "vision_position vision_dim", Kind.EMBEDDING),
        *towers.module("visual.merger.norm", "vision_dim"),
        *_merger("visual.merger.linear_fc1", "visual.merger.linear_fc2"),
        *towers.module(f"{_BLOCK}.norm1", "vision_dim"),
        *towers.module(f"{_BLOCK}.norm2", "vision_dim"),
        *_ATTENTION,
        *towers.plain_mlp(f"{_BLOCK}.mlp.linear_fc1", f"{_BLOCK}.mlp.linear_fc2"),
    ]
    sizes = _sizes(vision) | {"vision_position": size_field(vision, "num_position_embeddings")}
    merger = "visual.deepstack_merger_list.{vision_tap}"
    if taps:
        rows += towers.module(f"{merger}.norm", "vision_merged")
        rows += _merger(f"{merger}.linear_fc1", f"{merger}.linear_fc2")
        sizes["vision_tap"] = len(taps)
    tower = _tower_block(rows, sizes)
    return [
        tower,
        Block(dialects={megatron.PLAIN: _megatron_dialect(config)}),
        qwen3_in_gguf(config, vision, tower, taps),
    ]


def _qwen3_tower(config: Config, vision: Config) -> list[Block]:
    taps = layers_field({"deepstack_visual_indexes": [8, 16, 24], **vision}, "deepstack_visual_indexes")
    return _qwen3_5_tower(config, vision, taps)


def _megatron_dialect(config: Config) -> Dialect:
    """Megatron-Bridge builds Qwen3.5 as a `HybridModel`, and Qwen3-VL from a provider."""
    kind = config["model_type"]
    name = {"qwen3_vl": "Qwen3VL", "qwen3_5": "Qwen3_5"}[kind.removesuffix("_moe")] + "Moe" * kind.endswith("_moe")
    is_hybrid = kind.startswith("qwen3_5")

    def entries(model: Model, args: Entries) -> Config:
        vision = model.config.get("vision_config") or {}
        found = {
            "vision_config": megatron.transformers_config(kind, f"{name}VisionConfig", vision),
            "spatial_merge_size": vision.get("spatial_merge_size", 2),
            "mrope_section": args.get("mrope_section") or ([11, 11, 10] if is_hybrid else [24, 20, 20]),
            **megatron.token_ids(model.config, "image video vision_start vision_end"),
            **megatron.token_ids(model.text_config, "bos eos"),
        }
        if not is_hybrid:
            found["hf_text_config"] = megatron.transformers_config(kind, f"{name}TextConfig", model.text_config)
        return found

    bridge = _QWEN3_5_BRIDGE
    if not is_hybrid:
        bridge = megatron.Bridge(provider=f"qwen_vl.qwen3_vl_provider.{name.replace('Moe', 'MoE')}ModelProvider")
    return Dialect(
        settings={"bridge": bridge._replace(entries=entries), "rebuilt": True},
        fields=[write_only("position_embedding_type", lambda settings: "mrope"), _REPEATED],
    )


def _stacked_moe(config: Config) -> list[Block]:
    """Its experts are released stacked, but for those of the prediction layer."""
    return [*QWEN3_5_MOE_TEXT.blocks(config), Block(dialects={HF: Dialect(STACKED)})]


def _transposed_moe(config: Config) -> list[Block]:
    """Its experts are released transposed, under the names that a loaded model has. Only their shapes tell which."""
    blocks, width = qwen3_moe_blocks(config), size_field(config, "moe_intermediate_size")
    if config["hidden_size"] in (width, 2 * width):
        raise FastconvError("its experts are square, so nothing tells whether they are stored transposed.")
    return [*blocks, Block(dialects={HF: Dialect(transposed_rows())})]


_QWEN2_5_TEXT = QWEN2.renamed("qwen2_5_vl_text", num_key_value_heads=8)
_QWEN3_MOE_TEXT = replace(
    QWEN3_MOE.renamed("qwen3_vl_moe_text", num_key_value_heads=16, moe_intermediate_size=1408, norm_topk_prob=True),
    blocks=_transposed_moe,
)

QWEN2_5_VL = Multimodal("qwen2_5_vl", [_QWEN2_5_TEXT], _qwen2_5_tower, released={}, loaded=_ALL_INSIDE)
QWEN3_VL, QWEN3_VL_MOE, QWEN3_5, QWEN3_5_MOE = (
    Multimodal(name, [text], tower, released=_ALL_INSIDE, loaded=_ALL_INSIDE)
    for name, text, tower in (
        ("qwen3_vl", QWEN3.renamed("qwen3_vl_text"), _qwen3_tower),
        ("qwen3_vl_moe", _QWEN3_MOE_TEXT, _qwen3_tower),
        ("qwen3_5", QWEN3_5_TEXT, _qwen3_5_tower),
        ("qwen3_5_moe", replace(QWEN3_5_MOE_TEXT, blocks=_stacked_moe), _qwen3_5_tower),
    )
)
