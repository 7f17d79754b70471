"""Gemma 2 and 3: four norms in a layer, all of which store their weight less one. Gemma 3 may have a SigLIP tower."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import isclose

from fastconv.families.blocks import Block, Dialect, attention, megatron, mlp, sandwich_norms, towers
from fastconv.families.blocks.attention import layer_types
from fastconv.families.blocks.two_ropes import GEGLU, TWO_ROPES, bridge_entries
from fastconv.families.decoder import decoder
from fastconv.families.gemma_mmproj import siglip_in_gguf
from fastconv.families.multimodal import INSIDE, OUTSIDE, Multimodal
from fastconv.planning.model import Config, Model
from fastconv.planning.table import Kind, Row, rekeyed
from fastconv.settings import known
from fastconv.settings.checks import Entries, flag_field, number_field, size_field, with_defaults
from fastconv.settings.fields import Field, field, fixed, named
from fastconv.settings.rope import with_two_ropes
from fastconv.settings.values import Setting, Settings, Values
from fastconv.settings.windows import SLIDING, stored_window, window

_GELU = "gelu_pytorch_tanh"
_QUERY_SCALAR = Setting("query_pre_attn_scalar", number_field)
_BIDIRECTIONAL = Setting("use_bidirectional_attention", flag_field, False)
_DEFAULTS: Config = {
    "rms_norm_eps": 1e-6,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def _built_in(entries: Entries, settings: Settings) -> Values:
    return {known.EMBEDDING_SCALE: settings[known.WIDTH] ** 0.5, known.CENTERED_NORMS: True}


def _layers(config: Config, period: int, qk_norm: bool) -> list[Block]:
    layer_types(config, SLIDING, period)
    bias = flag_field(config, "attention_bias")
    fields = [
        Field("sliding_window_pattern", _built_in),
        window(lambda _, layer: (layer + 1) % period > 0),
        field("hidden_activation hidden_act", known.ACTIVATION),
        *named(_QUERY_SCALAR, _BIDIRECTIONAL, known.SCORE_CAP, known.LOGIT_CAP),
    ]
    return [sandwich_norms(), attention(config, bias, bias, qk_norm), mlp(config), Block(fields=fields)]


def _gemma2(config: Config) -> list[Block]:
    return _layers(config, 2, qk_norm=False)


def _gemma3(config: Config) -> list[Block]:
    period = size_field({"sliding_window_pattern": 6, **config}, "sliding_window_pattern")
    return _layers(config, period, qk_norm=True)


def _scalar_in_llama_cpp(layers_of_27b: int, entries: Entries, settings: Settings) -> Values:
    """It knows the 27B model, which scales its queries differently, by its layers."""
    if settings[known.LAYERS] == layers_of_27b:
        return {_QUERY_SCALAR: settings[known.WIDTH] // settings[known.HEADS]}
    return {_QUERY_SCALAR: settings[known.HEAD_SIZE]}


_GGUF_FIELDS = (Field(read=_built_in), fixed(known.ACTIVATION, _GELU))
_GGUF_2 = Dialect(
    fields=(
        *_GGUF_FIELDS,
        Field(read=partial(_scalar_in_llama_cpp, 46)),
        stored_window("attention.sliding_window", period=2),
        field("attn_logit_softcapping", known.SCORE_CAP, 50.0),
        field("final_logit_softcapping", known.LOGIT_CAP, 30.0),
    ),
    settings={"name": "gemma2", "rope_types": (), "norm_shift": 1.0},
)
_GGUF_3 = Dialect(
    fields=(
        *_GGUF_FIELDS,
        Field(read=partial(_scalar_in_llama_cpp, 62)),
        stored_window("attention.sliding_window", period=6),
        field("rope.freq_base_swa", known.LOCAL_ROPE_BASE, 1e4),
        field("final_logit_softcapping", known.LOGIT_CAP, quiet=True),
    ),
    settings={"name": "gemma3", "rope_types": ("linear",), "norm_shift": 1.0},
)


def _read_scale(args: Entries, settings: Settings) -> Values:
    scalar = args["softmax_scale"] ** -2 if args["softmax_scale"] else settings[known.HEAD_SIZE]
    return {_QUERY_SCALAR: round(scalar) if isclose(scalar, round(scalar)) else scalar}


_MEGATRON_NORMS = {
    "attn_norm": "input_layernorm",
    "attn_post_norm": "self_attention.linear_proj.post_layernorm",
    "mlp_norm": "pre_mlp_layernorm",
    "mlp_post_norm": "mlp.linear_fc2.post_layernorm",
}
_BRIDGE = megatron.Bridge(
    provider="gemma.gemma3_provider.Gemma3ModelProvider",
    spec="gemma.gemma3_provider.gemma3_layer_spec",
    entries=bridge_entries,
)
_MEGATRON = Dialect(
    [Row(f"{megatron.LAYER}.{name}.weight", f"{part}.weight", "dim") for part, name in _MEGATRON_NORMS.items()],
    settings={"sole_class": True, "bridge": _BRIDGE},
    fields=(
        Field(read=_built_in),
        field("layernorm_zero_centered_gamma apply_layernorm_1p", known.CENTERED_NORMS),
        Field("softmax_scale", _read_scale, lambda settings: {"softmax_scale": settings[_QUERY_SCALAR] ** -0.5}),
        GEGLU,
        TWO_ROPES,
    ),
)

GEMMA2 = decoder(
    "gemma2",
    "Gemma2ForCausalLM",
    _gemma2,
    {"vllm": Dialect(settings={"has_head": False, "on_every_stage": ("embed", "norm")}), "gguf": _GGUF_2},
    **_DEFAULTS,
    theta=1e4,
    vocab_size=256000,
    max_position_embeddings=8192,
    attn_logit_softcapping=50.0,
    final_logit_softcapping=30.0,
)
GEMMA3_TEXT = decoder(
    "gemma3_text",
    "Gemma3ForCausalLM",
    _gemma3,
    {"gguf": _GGUF_3, megatron.PLAIN: _MEGATRON, megatron.LOCAL: megatron.TE_ONLY},
    theta=1e6,
    rope=with_two_ropes,
    **_DEFAULTS,
    vocab_size=262208,
    max_position_embeddings=131072,
)

_TOWER = "vision_tower.vision_model"
_LAYER = f"{_TOWER}.encoder.layers.{{vision_layer}}"
_PATCH = "vision_in vision_patch_h vision_patch_w"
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
    sizes = towers.tower_sizes(vision) | {"vision_in": size_field(vision, "num_channels"), "vision_position": side**2}
    rows = [
        *towers.module(f"{_TOWER}.embeddings.patch_embedding", "vision_dim", _PATCH),
        towers.tensor(f"{_TOWER}.embeddings.position_embedding.weight", "vision_position vision_dim", Kind.EMBEDDING),
        *towers.module(f"{_TOWER}.post_layernorm", "vision_dim"),
        towers.tensor("multi_modal_projector.mm_soft_emb_norm.weight", "vision_dim"),
        towers.tensor("multi_modal_projector.mm_input_projection_weight", "vision_dim dim"),
        *towers.module(f"{_LAYER}.layer_norm1", "vision_dim"),
        *towers.module(f"{_LAYER}.layer_norm2", "vision_dim"),
        *towers.plain_mlp(f"{_LAYER}.mlp.fc1", f"{_LAYER}.mlp.fc2"),
        *towers.module(f"{_LAYER}.self_attn.out_proj", "vision_dim", f"({towers.HEADS})"),
    ]
    qkv = towers.separate_qkv(f"{_LAYER}.self_attn", bias=True)
    # SigLIP's initializer touches the weight of every linear layer.
    rows = [replace(row, needed_to_load=True) for row in rows]
    qkv = replace(qkv, rows=[replace(row, needed_to_load=True) for row in qkv.rows])
    every_row = [*rows, *qkv.rows]
    in_gguf = siglip_in_gguf(config, vision, every_row, sizes)
    return [towers.alike_in_vllm(rows, sizes), qkv, _siglip_in_megatron(every_row), in_gguf]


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


def _siglip_in_megatron(rows: list[Row]) -> Block:
    """The tower is transformers' own. Only the projector is Megatron's."""
    own = rekeyed((row for row in rows if row.key.startswith(_TOWER)), {_TOWER: "vision_tower"})
    projector = "multi_modal_projector"
    projection = [
        Row(f"{projector}.mm_soft_embed_norm.weight", f"{projector}.mm_soft_emb_norm.weight", "vision_dim"),
        Row(f"{projector}.proj.weight", f"{projector}.mm_input_projection_weight", "[dim] vision_dim"),
    ]
    bridge = _BRIDGE._replace(provider="gemma_vl.gemma3_vl_provider.Gemma3VLModelProvider", entries=_siglip_entries)
    plain = Dialect(settings={"bridge": bridge}, fields=[Field("mm_tokens_per_image")])
    return Block(dialects={megatron.PLAIN: plain, **megatron.tower([*megatron.uncut(own), *projection])})


_PROJECTOR_INSIDE = {"multi_modal_projector.": "model.multi_modal_projector."}

GEMMA3 = Multimodal(
    "gemma3",
    [GEMMA3_TEXT],
    _siglip,
    released=OUTSIDE,
    loaded={**INSIDE, f"{_TOWER}.": "model.vision_tower.", **_PROJECTOR_INSIDE},
    # What transformers 5 saves for a new model, and what transformers 4 holds.
    others=[{f"{_TOWER}.": "vision_tower."}, {f"{_TOWER}.": f"model.{_TOWER}."}],
    sample={"mm_tokens_per_image": 49},
)
