"""A tiny random model of any type in transformers, with inputs that exercise it."""

import re
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

TEXT = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
TYPES = sorted({*TEXT, *IMAGE_TEXT})

VOCAB, LAYERS = 256, 2
WIDTH = 128  # A multiple of every scheme's block.
WIDER = {"minimax_m3_vl": 256}  # Experts of a single FP8 block would load by luck.
PER_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type", "no_rope_layers")
LAYER_CHOICES = ("fullatt_block_indexes", "deepstack_visual_indexes")


def sizes(width):
    """The first pattern that matches a setting's name gives its value."""
    return {
        r"vocab_size(_per_layer_input)?": VOCAB,
        r"(image|video|audio|boi|eoi|vision_start|vision_end)\w*_token_(id|index)": None,  # Each gets an id of its own.
        r"pad_token_id": 0,
        r"(bos|eos|decoder_start)_token_id|n_group|topk_group|first_k_dense_replace": 1,
        r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
        r"(num|n|moe_num)_(local_|routed_)?experts": 3,
        r"(num_|n_)?(hidden_|decoder_|encoder_)?layers|n_layer|depth": LAYERS,
        r"(num_|n_)?(attention_|key_value_|decoder_attention_|encoder_attention_)?heads|n_head": 4,
        r"head_dim": width // 4,
        r"rotary_dim": width // 8,
        r"image_size": 32,
        r"mm_tokens_per_image": 4,
        r"patch_size": 8,
        r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|d_?ff|(q|kv)_lora_rank": width,
        r"(out_|text_|projector_)?hidden_size|n_embd|d_model|dim|emb(ed)?_dim|embedding_size": width,
        r"(word_embed_proj|projection|vision_output|projector_input|projector_output)_dim": width,
    }


class Specimen(NamedTuple):
    model: Any
    inputs: dict[str, Any]

    @property
    def sees_images(self):
        return "pixel_values" in self.inputs

    def logits(self, model=None):
        with torch.no_grad():
            return (model or self.model).eval()(**self.inputs, use_cache=False).logits.float()


def tiny_settings(config, rules):
    """What makes it tiny, by rules such as those of `sizes`."""
    settings, free_ids = {}, iter(range(VOCAB - 1, 0, -1))
    stored = config.to_dict()
    for name, value in stored.items():
        size = next((size for pattern, size in rules.items() if re.fullmatch(pattern, name)), value)
        if name in config.sub_configs and value is not None:
            part = getattr(config, name)
            settings[name] = type(part)(**tiny_settings(part, rules)).to_dict()
        elif type(value) is int and size != value:
            settings[name] = next(free_ids) if size is None else size
        elif name in PER_LAYER and isinstance(value, list):
            settings[name] = (list(dict.fromkeys(value)) * LAYERS)[:LAYERS]
        elif name in LAYER_CHOICES:
            settings[name] = [0]
    if "qk_rope_head_dim" in stored:  # The head size then follows from other settings.
        settings.pop("head_dim", None)
    if re.match(r"qwen.*(vl|3_5).*text|glm(4v|_ocr).*text", config.model_type):
        rope = stored["rope_parameters"]
        pairs = int(rules["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
        settings["rope_parameters"] = rope | {"mrope_section": [pairs // 2, pairs // 4, pairs // 4]}
    return settings


def check_small(auto, config, most=2e7):
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > most:
            raise ValueError("it stays large")


def image_inputs(config):
    """The few ways in which processors hand over one image."""
    vision = config.vision_config
    side, patch = getattr(vision, "image_size", 32), vision.patch_size
    image, size = torch.randn(1, 3, side, side), torch.tensor([[side, side]])
    yield {"pixel_values": image}
    yield {"pixel_values": image, "image_sizes": size}
    yield {"pixel_values": image[None]}
    values = 3 * getattr(vision, "temporal_patch_size", 1) * patch**2
    yield {"pixel_values": torch.randn(16, values), "image_grid_thw": torch.tensor([[1, 4, 4]])}


def with_image(model):
    """The first inputs on which the image changes the logits."""
    for image in image_inputs(model.config):
        for count in (16, 4, 17, 1, 64, 256):
            tokens = torch.tensor([[3, *[model.config.image_token_id] * count, 4, 5, 6]])
            inputs = {"input_ids": tokens, **image}
            if "image_grid_thw" in image:
                inputs["mm_token_type_ids"] = (tokens == model.config.image_token_id).int()
            try:
                other = Specimen(model, inputs | {"pixel_values": -image["pixel_values"]}).logits()
                if not torch.equal(Specimen(model, inputs).logits(), other):
                    return inputs
            except Exception:
                continue
    return None


def build(model_type):
    """Raises whatever transformers does, if the type cannot be shrunk like this."""
    auto = transformers.AutoModelForImageTextToText if model_type in IMAGE_TEXT else transformers.AutoModelForCausalLM
    usual = transformers.AutoConfig.for_model(model_type)
    config = type(usual)(**tiny_settings(usual, sizes(WIDER.get(model_type, WIDTH))))
    check_small(auto, config)
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.ndim > 1 and not parameter.any():  # Zeros would hide any mistake.
            parameter.data.normal_(std=0.02)
    can_see = hasattr(getattr(config, "vision_config", None), "patch_size") and hasattr(config, "image_token_id")
    inputs = with_image(model) if can_see and isinstance(config.vision_config.patch_size, int) else None
    specimen = Specimen(model, inputs or {"input_ids": torch.arange(3, 15)[None]})
    if not specimen.logits().isfinite().all():
        raise ValueError("its logits are not finite")
    return specimen
