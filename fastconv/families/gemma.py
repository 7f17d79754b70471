"""Gemma 2 and 3: four norms in a layer, all of which store their weight less one. Gemma 3 may have a SigLIP tower."""

from __future__ import annotations

from fastconv.families.blocks import Block, Dialect, attention, mlp, sandwich_norms, towers
from fastconv.families.blocks.attention import layer_types
from fastconv.families.decoder import decoder
from fastconv.families.multimodal import INSIDE, OUTSIDE, Multimodal, decoder_of
from fastconv.planning.model import Config
from fastconv.planning.table import Row
from fastconv.settings.checks import flag_field, size_field, with_defaults
from fastconv.settings.rope import with_two_ropes
from fastconv.settings.windows import FULL, SLIDING

_FEATURES = ("scaled_embedding", "centered_norms", "layer_types")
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


def _gemma2(config: Config) -> list[Block]:
    layer_types(config, SLIDING, 2)
    bias, features = flag_field(config, "attention_bias"), (*_FEATURES, "logit_softcapping")
    return [sandwich_norms(), attention(config, bias, bias), mlp(config), Block(features=features)]


def _gemma3(config: Config) -> list[Block]:
    layer_types(config, SLIDING, size_field({"sliding_window_pattern": 6, **config}, "sliding_window_pattern"))
    bias = flag_field(config, "attention_bias")
    return [sandwich_norms(), attention(config, bias, bias, qk_norm=True), mlp(config), Block(features=_FEATURES)]


def _in_llama_cpp(config: Config) -> Config:
    """What it assumes of Gemma 3. It knows the 27B model, which scales its queries differently, by its layers."""
    layers, width_per_head = config["num_hidden_layers"], config["hidden_size"] // config["num_attention_heads"]
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": [SLIDING if (layer + 1) % 6 else FULL for layer in range(layers)],
        "query_pre_attn_scalar": width_per_head if layers == 62 else config["head_dim"],
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    }


_GGUF = Dialect(
    (
        Row("blk.{layer}.post_attention_norm.weight", "attn_post_norm.weight", "dim"),
        Row("blk.{layer}.post_ffw_norm.weight", "mlp_post_norm.weight", "dim"),
    ),
    features=_FEATURES,
    settings={
        "name": "gemma3",
        "counts": {"attention.sliding_window": "sliding_window"},
        "reals": {"final_logit_softcapping": "final_logit_softcapping"},
        "assumed": _in_llama_cpp,
        "rope_types": ("linear",),
        "applies_window": True,
        "norm_shift": 1.0,
        "tower": ("vision_tower.*", "multi_modal_projector.*"),
    },
)

GEMMA2 = decoder(
    "gemma2",
    "Gemma2ForCausalLM",
    _gemma2,
    {"vllm": Dialect(settings={"has_head": False, "on_every_stage": ("embed", "norm")})},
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
    {"gguf": _GGUF},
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
        towers.tensor(f"{_TOWER}.embeddings.position_embedding.weight", "vision_position vision_dim"),
        *towers.module(f"{_TOWER}.post_layernorm", "vision_dim"),
        towers.tensor("multi_modal_projector.mm_soft_emb_norm.weight", "vision_dim"),
        towers.tensor("multi_modal_projector.mm_input_projection_weight", "vision_dim dim"),
        *towers.module(f"{_LAYER}.layer_norm1", "vision_dim"),
        *towers.module(f"{_LAYER}.layer_norm2", "vision_dim"),
        *towers.plain_mlp(f"{_LAYER}.mlp.fc1", f"{_LAYER}.mlp.fc2"),
        *towers.module(f"{_LAYER}.self_attn.out_proj", "vision_dim", f"({towers.HEADS})"),
    ]
    return [towers.alike_in_vllm(rows, sizes), towers.separate_qkv(f"{_LAYER}.self_attn", bias=True)]


_PROJECTOR_INSIDE = {"multi_modal_projector.": "model.multi_modal_projector."}

GEMMA3 = Multimodal(
    "gemma3",
    [decoder_of(GEMMA3_TEXT)],
    _siglip,
    released=OUTSIDE,
    loaded={**INSIDE, f"{_TOWER}.": "model.vision_tower.", **_PROJECTOR_INSIDE},
    # What transformers 5 saves for a new model, and what transformers 4 holds.
    others=[{f"{_TOWER}.": "vision_tower."}, {f"{_TOWER}.": f"model.{_TOWER}."}],
).family()
