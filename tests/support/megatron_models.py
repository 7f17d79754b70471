"""Tiny models that Megatron-Bridge can build, with any layers for multi-token prediction."""

import torch

import fastconv
from fastconv.families import describe
from fastconv.planning.pattern import extents
from tests.support.checkpoints import read_hf, read_json
from tests.support.families import MULTIMODAL_MODELS, tiny_model
from tests.support.models import save_hf

_PREDICTS = {"mtp_num_hidden_layers": 1}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
_WHOLE = {"vocab_size": 128}  # Bridge cannot import a dense Gemma 4 whose vocabulary needs padding.
_PAIRS = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
# Each one's family, and changes to its language model's settings.
BRIDGE_MODELS = {
    "llama": ("llama", {}),
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    "deepseek_v3": ("deepseek_v3", {"num_nextn_predict_layers": 1}),
    "glm4_moe": ("glm4_moe", {"num_nextn_predict_layers": 0}),
    "qwen3_next": ("qwen3_next", {}),
    "qwen3_5_text": ("qwen3_5_text", _PAIRS | {"mtp_num_hidden_layers": 0}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _PREDICTS),
    "qwen3_5": ("qwen3_5", _PREDICTS),
    "qwen3_5_moe": ("qwen3_5_moe", _PAIRS | _PREDICTS),
    "qwen3_vl": ("qwen3_vl", {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", {}),
    "nemotron_h": ("nemotron_h", {"moe_latent_size": 28, "num_nextn_predict_layers": 1}),
    "minimax_m2": ("minimax_m2", {}),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        {"num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2, "num_nextn_predict_layers": 0},
    ),
    "deepseek_v32": ("deepseek_v32", {"num_nextn_predict_layers": 0}),
    "deepseek_v4": ("deepseek_v4", {"num_nextn_predict_layers": 1}),
    "gemma3_text": ("gemma3_text", {"sliding_window_pattern": 6, "num_hidden_layers": 6, "sliding_window": 8}),
    "gemma3": ("gemma3", {"sliding_window_pattern": 6, "sliding_window": 8}),
    "gemma4_experts": ("gemma4_text", _KEYS_AS_VALUES),
    "gemma4_sharing": (
        "gemma4_text",
        _KEYS_AS_VALUES | {"enable_moe_block": False, "num_kv_shared_layers": 2} | _WHOLE,
    ),
    "gemma4": ("gemma4", _WHOLE),
}


def write_bridge_model(name, folder):
    """In the spelling of its release. transformers leaves out the optional tensors, so they are added."""
    family, settings = BRIDGE_MODELS[name]
    saved = folder.with_name(f"{folder.name}-saved")
    own = {"text_settings": settings} if family in MULTIMODAL_MODELS else settings
    tiny_model(family, **own).save_pretrained(saved)
    config = read_json(saved / "config.json")
    config.get("text_config", {})["dtype"] = "bfloat16"  # Or Bridge builds it in fp32.
    model, tensors = describe(config, name), read_hf(saved)
    predicts = settings.get("num_nextn_predict_layers") or settings.get("mtp_num_hidden_layers")
    groups = tuple(start for start in model.optional if predicts or not start.startswith("mtp."))
    for tensor in model.tensor_ids():
        if tensor.part.startswith(groups):
            shape = [axis.size for axis in extents(model.parts[tensor.part].row.pattern, model.sizes)]
            tensors[model.key_of(tensor)] = torch.randn(shape).bfloat16()
    for copy, original in model.ties.items():
        if copy.startswith(groups):
            tensors[model.parts[copy].row.key] = tensors[model.parts[original].row.key].clone()
    save_hf(saved, config, tensors)
    fastconv.convert(saved, folder, "hf", sync=False)
    return folder
