"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: a Qwen language model beside a tower whose q, k and v are fused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import isqrt

from fastconv.errors import FastconvError
from fastconv.families.blocks import Block, towers
from fastconv.families.blocks.mlp import STACKED, transposed_rows
from fastconv.families.dialects import InGguf, InMegatron, megatron
from fastconv.families.multimodal import INSIDE, Multimodal
from fastconv.families.qwen import QWEN2, QWEN3, QWEN3_MOE, qwen3_moe_blocks
from fastconv.families.qwen3_next import MROPE, QWEN3_5_MOE_TEXT, QWEN3_5_TEXT
from fastconv.io.dtypes import FP32
from fastconv.planning.dialect import Dialect
from fastconv.planning.model import HF, Config, Model
from fastconv.planning.table import Kind, Row, rekeyed
from fastconv.settings import known
from fastconv.settings.checks import Entries, layers_field, size_field, with_defaults
from fastconv.settings.fields import Field, write_only
from fastconv.settings.values import Settings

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
    return towers.tower_sizes(vision, "depth", "num_heads", "in_channels") | {
        "vision_qkv": 3,
        "vision_patch_t": size_field(vision, "temporal_patch_size"),
        "vision_merged": merged,
        "vision_merger_ffn": merged,
    }


def _merger(up: str, down: str) -> list[Row]:
    return [
        *towers.module(up, "[vision_merger_ffn]", "vision_merged"),
        *towers.module(down, "dim", "[vision_merger_ffn]"),
    ]


def _ignored_epsilon(settings: Settings) -> list[str]:
    """At the releases' value it makes less difference than rounding does."""
    epsilon = settings[known.EPSILON]
    return [f"llama.cpp b9222 ignores rms_norm_eps={epsilon} in this family."] if epsilon > 1e-6 else []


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
    in_gguf = InGguf(name="qwen2vl", sections=(16, 24, 24), departures=_ignored_epsilon, tower=["visual.*"])
    return [towers.alike_in_vllm(rows, sizes, gguf=in_gguf), towers.gated_mlp(f"{_BLOCK}.mlp", bias=True)]


_CLASSES = {"qwen3_vl": "Qwen3VL", "qwen3_vl_moe": "Qwen3VLMoe", "qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe"}
_TAP = "visual.deepstack_merger_list.{vision_tap}"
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
    if taps:
        rows += towers.module(f"{_TAP}.norm", "vision_merged")
        rows += _merger(f"{_TAP}.linear_fc1", f"{_TAP}.linear_fc2")
        sizes["vision_tap"] = len(taps)
    # In torchtitan, the patches pass through a linear layer.
    in_titan = Dialect(rekeyed(_with_axes(rows, _PATCH, f"({_PATCH})"), _TITAN_NAMES))
    tower = towers.alike_in_vllm(rows, sizes, megatron=_in_megatron(config["model_type"], rows), torchtitan=in_titan)
    return [tower, _in_gguf(config, vision, tower, taps)]


def _qwen3_tower(config: Config, vision: Config) -> list[Block]:
    taps = layers_field({"deepstack_visual_indexes": [8, 16, 24], **vision}, "deepstack_visual_indexes")
    return _qwen3_5_tower(config, vision, taps)


def _in_megatron(kind: str, rows: Sequence[Row]) -> InMegatron:
    """Megatron-Bridge builds Qwen3.5 as a `HybridModel`, and Qwen3-VL from a provider."""
    name, is_hybrid = _CLASSES[kind], kind.startswith("qwen3_5")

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
    by_head = _with_axes(rows, f"vision_qkv {towers.HEADS}", "[vision_head] vision_qkv vision_channel")
    return InMegatron(
        tower=rekeyed(by_head, _MEGATRON_NAMES),
        stacks_tower=True,
        bridge=bridge._replace(entries=entries),
        rebuilt=True,
        fields=[write_only("position_embedding_type", lambda settings: "mrope"), _REPEATED],
    )


_GGUF_NAMES = {"qwen3_vl": "qwen3vl", "qwen3_vl_moe": "qwen3vlmoe"}  # Qwen3.5 has the same with and without its tower.
_GELU, _GGUF_BLOCK = "gelu_pytorch_tanh", "v.blk.{vision_layer}"
_MODULES = {
    "visual.merger.norm": "v.post_ln",
    "visual.merger.linear_fc1": "mm.0",
    "visual.merger.linear_fc2": "mm.2",
    f"{_BLOCK}.norm1": f"{_GGUF_BLOCK}.ln1",
    f"{_BLOCK}.norm2": f"{_GGUF_BLOCK}.ln2",
    f"{_BLOCK}.attn.qkv": f"{_GGUF_BLOCK}.attn_qkv",
    f"{_BLOCK}.attn.proj": f"{_GGUF_BLOCK}.attn_out",
    f"{_BLOCK}.mlp.linear_fc1": f"{_GGUF_BLOCK}.ffn_up",
    f"{_BLOCK}.mlp.linear_fc2": f"{_GGUF_BLOCK}.ffn_down",
}
_FRAMES = {"first_frame": "vision_patch_t[0:1]", "second_frame": "vision_patch_t[1:2]"}
_FRAME = "vision_dim (vision_in {}) vision_patch_h vision_patch_w"
_EMBEDDINGS = (
    Row("v.patch_embd.weight",    "visual.patch_embed.proj.weight", _FRAME.format("first_frame"), dtype=FP32),
    Row("v.patch_embd.weight.1",  "visual.patch_embed.proj.weight", _FRAME.format("second_frame"), dtype=FP32),
    Row("v.patch_embd.bias",      "visual.patch_embed.proj.bias",   "vision_dim"),
    Row("v.position_embd.weight", "visual.pos_embed.weight",        "vision_position vision_dim", dtype=FP32),
)  # fmt: skip


def _in_gguf(config: Config, vision: Config, tower: Block, taps: Sequence[int]) -> Block:
    """A tower changes the language model's file too. One that llama.cpp would compute differently gets no rows."""
    kind = config["model_type"]
    dialect: Dialect = InGguf(tower=["model.visual.*"])
    if kind in _GGUF_NAMES:
        count = write_only("n_deepstack_layers", lambda _: len(taps))
        dialect |= InGguf(name=_GGUF_NAMES[kind], fields=[count], sections=(24, 20, 20), unstated_rope_details=MROPE)
    has_usual_patches = vision["temporal_patch_size"] == vision["spatial_merge_size"] == 2
    if not has_usual_patches or vision.get("hidden_act", _GELU) != _GELU or list(taps) != sorted(set(taps)):
        return Block(dialects={"gguf": dialect})
    side = isqrt(size_field(vision, "num_position_embeddings"))
    settings = towers.mmproj_settings(config["text_config"], tower.sizes, "qwen3vl_merger", side, 1e-6)
    settings["vision.spatial_merge_size"] = 2
    settings["vision.is_deepstack_layers"] = [layer in taps for layer in range(size_field(vision, "depth"))]
    rows = [*_EMBEDDINGS, *towers.in_mmproj(tower.rows, _MODULES)]
    for number, layer in enumerate(taps):
        rows += _tap(tower.rows, number, layer)
    ranges = {f"tap_{number}": f"vision_tap[{number}:{number + 1}]" for number in range(len(taps))}
    own = InGguf(rows, projector=settings, tower_config=partial(_tower_config, kind), image_processor=_image_processor)
    return Block(sizes=_FRAMES | ranges, dialects={"gguf": dialect | own})


def _tap(rows: Sequence[Row], number: int, layer: int) -> list[Row]:
    """The release counts the mergers, and llama.cpp names each after its layer."""
    names = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
    own = towers.in_mmproj(rows, {f"{_TAP}.{old}": f"v.deepstack.{layer}.{new}" for old, new in names.items()})
    patterns = [row.pattern.partition(" ") for row in own]
    return [
        replace(row, pattern=f"(tap_{number} {first}) {rest}")
        for row, (first, _, rest) in zip(own, patterns, strict=True)
    ]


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
