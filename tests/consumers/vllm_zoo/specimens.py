"""A tiny folder of each model that both transformers and vLLM have, with the names of its releases."""

import json
import logging
import os
import re
import tempfile
import traceback
import warnings
from pathlib import Path

from tests.consumers.vllm_oracle import kernels, ranks

# isort: split
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.initialization import no_init_weights
from vllm import ModelRegistry

import fastconv
from fastconv.quant.schemes import SCHEMES
from tests.zoo import models

SERVED = {name: scheme for name, scheme in SCHEMES.items() if scheme.method != "bitsandbytes"}
WIDTH = 256  # At TP 2, each rank still has a whole block of 128.
SIZES = {
    r"kv_lora_rank": 512,  # vLLM's latent attention has no other size.
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_token": 2,
    r"num_dense_layers": 1,
    r"(num_|n_)(key_value_|kv_)heads": 4,
    r"\w*(hidden_size|(mlp|ff|ffn|embed|output|input|projection)_dim)|encoder_hidden_dim": WIDTH,
    r"\w+_token_(id|index)": 1,
}

_DEEPSEEK = {
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 0,
    "first_k_dense_replace": 1,
}
_DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"], "first_k_dense_replace": 1}
_KIMI_DELTA = _DENSE_THEN_SPARSE | {
    "layer_types": ["linear_attention", "full_attention"],
    "mla_use_nope": True,
    "linear_attn_config": {
        "kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 128, "short_conv_kernel_size": 4,
    },
}  # fmt: skip
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 8, 8]}
_QWEN3_VL = {"norm_topk_prob": True, "rope_parameters": _MROPE}
_LFM2 = {
    "block_dim": WIDTH,
    "block_ff_dim": WIDTH,
    "conv_dim": WIDTH,
    "block_auto_adjust_ff_dim": False,
    "layer_types": ["conv", "full_attention"],
}
_GEMMA4 = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
_GEMMA4_TOWER = {
    "model_type": "gemma4_vision",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "position_embedding_size": 16,
}
_RAGGED = {"intermediate_size": 208}  # As the released 4304, it is a multiple of 16 only.

# What the releases have and transformers' defaults lack. After a slash comes the name of a second specimen.
# One that is ragged is loaded, but not observed: what vLLM does with it depends on its sizes.
_BY_TYPES = {
    "deepseek_v3 deepseek_v32 glm_moe_dsa glm4_moe_lite sarvam_mla": _DEEPSEEK,
    "hunyuan_v1_dense hunyuan_v1_moe": {"head_dim": 64},
    "lfm2 lfm2_moe": _LFM2,
    "qwen3_next qwen3_5_text qwen3_5_moe_text": _DELTA,
    "qwen3_5 qwen3_5_moe": {"text_config": _DELTA, "vision_config": _RAGGED},
    "qwen3_vl qwen3_vl_moe": {"text_config": _QWEN3_VL},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {
        "topk_method": "noaux_tc",
        "o_groups": 2,
        "o_lora_rank": 128,
        "index_n_heads": 4,
        "qk_rope_head_dim": 64,
        "num_key_value_heads": 1,
        "num_hidden_layers": 3,
        "num_hash_layers": 1,
        "compress_ratios": [0, 4, 128],
        "layer_types": None,
        "mlp_layer_types": None,
    },
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "glm4v glm_ocr": {"text_config": {"rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}}},
    "gemma3n_text": {
        "num_kv_shared_layers": 0,
        "intermediate_size": [WIDTH] * 2,
        "activation_sparsity_pattern": [0.0] * 2,
    },
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {
        "attention_hidden_size": 2 * WIDTH,
        "attention_head_dim": 128,
        "layers_block_type": ["mamba", "hybrid"],
        "hybrid_layer_ids": [1],
    },
    "lfm2_vl": {"text_config": _LFM2, "vision_config": {"vision_use_head": False}},
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
    "falcon": {"ffn_hidden_size": 4 * WIDTH},
    "paddleocr_vl/ragged gemma3/ragged": {"vision_config": _RAGGED},
    "gemma4": {"text_config": _GEMMA4, "vision_config": _GEMMA4_TOWER},
    "gemma4/moe": {
        "text_config": _GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": WIDTH},
        "vision_config": _GEMMA4_TOWER,
    },
    "gemma4/ragged": {"text_config": _GEMMA4, "vision_config": _GEMMA4_TOWER | _RAGGED},
    "gemma4_text/moe": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": WIDTH},
    "glm4_moe": {"head_dim": 64, "attention_bias": True, "use_qk_norm": True},
    "glm4v_moe": {"text_config": {"head_dim": 64, "use_qk_norm": False}},
    "glm5_next": {
        "text_config": _DEEPSEEK
        | _KIMI_DELTA
        | {
            "mhc": True,
            "indexer_rope_interleave": True,
            "indexer_types": ["full"] * 2,
            "linear_num_heads": 2,
            "index_n_heads": 8,
        }
    },
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 64, "layer_types": ["mamba", "attention"]},
    "kimi_k25": {"text_config": _DEEPSEEK, "tie_word_embeddings": False},
    "kimi_linear": _KIMI_DELTA | {"num_experts": 4, "num_shared_experts": 1},
    "mamba2": {"num_heads": 8, "n_groups": 2, "head_dim": 64},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "minimax_m3_vl": {
        "text_config": _DENSE_THEN_SPARSE
        | {"layer_types": ["full_attention", "minimax_m3_sparse"], "index_n_heads": 4, "head_dim": 128}
    },
    "mistral3/mistral4": {
        "text_config": {
            "model_type": "mistral4",
            "architectures": ["Mistral4ForCausalLM"],
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": WIDTH,
            "q_lora_rank": WIDTH,
            "head_dim": None,
            "rope_parameters": None,
        }
    },
    "nemotron": {"num_key_value_heads": 4},
    "nemotron_h": {"mamba_num_heads": 8, "n_groups": 2},
}
SETTINGS = {name: settings for names, settings in _BY_TYPES.items() for name in names.split()}
# Where transformers saves other keys than the releases have, and vLLM takes only those.
RELEASED_KEYS = {
    "deepseek_v4": {
        r"^model\.": "",
        "embed_tokens": "embed",
        r"hc_head\.hc_": "hc_head_",
        r"attn\.norm": "attn.kv_norm",
    },
    "kimi_k25": {r"^model\.": "", r"model\.blocks": "model.layers", r"encoder\.patch_embed": "patch_embed"},
    "kimi_linear": {r"\.0\.block_sparse_moe": ".0.mlp"},
    r"aya_vision|cohere2_vision|gemma3|lfm2_vl|llava.*|paligemma": {r"tower\.(?!vision_model)": "tower.vision_model."},
}
TRANSPOSED_EXPERTS = ("qwen3_vl_moe",)  # Released as [in, out].


def _classes():
    """By model type: the class that builds it, and vLLM's name for its architecture."""
    served = {name.replace("_", ""): name for name in ModelRegistry.get_supported_archs()}
    found = {}
    for task in ("CausalLM", "MultimodalLM", "ImageTextToText"):
        auto = getattr(transformers, f"AutoModelFor{task}")
        for model_type, name in auto._model_mapping._model_mapping.items():
            if architecture := served.get(name.replace("_", "")):
                found[model_type] = auto, architecture
    return found


CLASSES = _classes()
NAMES = sorted({*CLASSES, *SETTINGS} - {"gpt-sw3"})  # That is another name for gpt2.


def _updated(settings, changes):
    """A setting of None is left to its default."""
    updated = dict(settings)
    for name, value in changes.items():
        is_nested = name.endswith("_config") and isinstance(settings.get(name), dict)
        updated[name] = _updated(settings[name], value) if is_nested else value
        if value is None:
            del updated[name]
    return updated


def write(name, folder, values):
    """`values` is called with each tensor's number and shape."""
    model_type, changes = name.partition("/")[0], SETTINGS.get(name, {})
    auto, architecture = CLASSES[model_type]
    settings = models.tiny_settings(transformers.AutoConfig.for_model(model_type), SIZES | models.sizes(WIDTH) | SIZES)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(_updated(settings, changes))))
    models.check_small(auto, config, most=6e7)
    with no_init_weights():
        model = auto.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    model.save_pretrained(folder)

    tensors = {}
    renames = next((keys for types, keys in RELEASED_KEYS.items() if re.fullmatch(types, model_type)), {})
    for number, (key, saved) in enumerate(load_file(folder / "model.safetensors").items()):
        for old, new in renames.items():
            key = re.sub(old, new, key)
        shape = saved.mT.shape if model_type in TRANSPOSED_EXPERTS and ".experts." in key else saved.shape
        tensors[key] = values(number, shape).to(saved.dtype) if saved.is_floating_point() else torch.zeros_like(saved)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    saved = _updated(json.loads((folder / "config.json").read_text()), changes)
    (folder / "config.json").write_text(json.dumps(saved | {"architectures": [architecture]}))


def engine(folder, tp=1):
    return ranks._config(tp, 1, folder, enable_prefix_caching=False, use_tqdm_on_load=False)


def described(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {' '.join(str(error).split())[:200]}"


def prepare():
    """Call it before forking. Whatever is imported on first use then is imported once, not in every child."""
    warnings.simplefilter("ignore")
    os.environ["PYTHONWARNINGS"] = "ignore"  # Python's resource tracker frees what the ranks leave, and says so.
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    kernels.accept_any_scheme()
    kernels.accept_any_model()
    with tempfile.TemporaryDirectory() as scratch:
        write("olmoe", Path(scratch, "plain"), lambda _, shape: torch.ones(shape))
        fastconv.convert(Path(scratch, "plain"), Path(scratch, "fp8"), "hf", quant="fp8", sync=False)
        engine(Path(scratch, "fp8"))
