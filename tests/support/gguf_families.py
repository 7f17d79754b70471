"""A tiny model of each family that llama.cpp serves, with the same weights wherever it is made.

tests/data/gguf/families.json has digests of their GGUF files. tests/consumers/llama_cpp/check_llama.py confirms in the
real llama-server that the files with those digests compute what transformers does.
"""

import hashlib
import json
import re
import zlib
from collections import defaultdict

import torch

from tests.support.checkpoints import DATA
from tests.support.families import MULTIMODAL_MODELS, tiny_model
from tests.support.gguf import setting_digests, tensor_digests

REFERENCES = DATA / "gguf/families.json"
VOCABULARY = 283  # That of tests/data/gguf/llama3.
IMAGE_TOKEN = 282
PIXELS = {"image_mean": [0.375, 0.5, 0.625], "image_std": [0.25, 0.5, 0.125]}


def _rope(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, **settings}}


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_SCALED = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
# Its ramp ends on a whole pair, so that `truncate`, which llama.cpp ignores, makes no difference.
_WHOLE_RAMP = _YARN | {"rope_theta": 10770.0, "original_max_position_embeddings": 64}
_DELTA = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_SECTIONS = _rope(mrope_section=[6, 5, 5], mrope_interleaved=True)
_QWEN3_5 = _DELTA | _rope(mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25)
_WINDOW = {"sliding_window": 7}
_GEMMA = _WINDOW | {"query_pre_attn_scalar": 32}
_GEMMA3 = _GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6}
_MAMBA = {"num_hidden_layers": 4, "mamba_head_dim": 8, "ssm_state_size": 16, "chunk_size": 16}
_SCOUT = {"factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0, "original_max_position_embeddings": 8192}
_LLAMA4 = {"num_hidden_layers": 4, "max_position_embeddings": 16384} | _rope(
    rope_type="llama3", rope_theta=5e5, **_SCOUT
)
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4, "num_position_embeddings": 36}
_QWEN_TOKENS = {"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": IMAGE_TOKEN}
_GEMMA_TOKENS = {"boi_token_index": 3, "eoi_token_index": 4, "image_token_index": IMAGE_TOKEN}

# Each one's family, and how its language model, its tower and its outer config differ from the family's tiny model.
SPECIMENS = {
    "qwen3.5": ("qwen3_5", _QWEN3_5, _QWEN_TOWER, _QWEN_TOKENS),
    "qwen3.5-moe": ("qwen3_5_moe", _QWEN3_5, _QWEN_TOWER, _QWEN_TOKENS),
    "qwen3.5-text": ("qwen3_5_text", _DELTA),
    "qwen3-next": ("qwen3_next", _DELTA),
    "qwen3-vl": ("qwen3_vl", _SECTIONS, _QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 2]}, _QWEN_TOKENS),
    "qwen3-vl-moe": ("qwen3_vl_moe", _SECTIONS, _QWEN_TOWER | {"deepstack_visual_indexes": [1]}, _QWEN_TOKENS),
    "qwen2.5-vl": ("qwen2_5_vl", {"rms_norm_eps": 1e-6}),
    "qwen2-moe": ("qwen2_moe", {"decoder_sparse_step": 1}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3", _GEMMA3, {"patch_size": 4, "image_size": 24}, _GEMMA_TOKENS | {"mm_tokens_per_image": 9}),
    "gemma4-moe": ("gemma4_text", _WINDOW | {"final_logit_softcapping": 3.0}),
    "gemma4-small": ("gemma4", _WINDOW | {"vocab_size_per_layer_input": VOCABULARY}),
    "gpt-oss": ("gpt_oss", _WINDOW | _rope(**_WHOLE_RAMP, truncate=False)),
    "glm4.5": ("glm4_moe", {"routed_scaling_factor": 2.5}),
    "glm5": ("glm_moe_dsa", {"rms_norm_eps": 1e-6}),
    "deepseek-v3": ("deepseek_v3", _rope(**_SCALED) | {"n_group": 3, "topk_group": 2}),
    "deepseek-v3-direct-q": ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 2}),
    "kimi-k2.5": ("kimi_k25", _rope(**_SCALED, beta_fast=1.0, beta_slow=1.0)),
    "minimax-m2": ("minimax_m2", {"rotary_dim": 16}),
    "mistral3": ("mistral3", {"sliding_window": None}),
    "ministral3": ("ministral3", _rope(**_SCALED, llama_4_scaling_beta=0.5)),
    "nemotron-h": ("nemotron_h", _MAMBA | {"hybrid_override_pattern": "M-*M"}),
    "nemotron-3": ("nemotron_h", _MAMBA | {"hybrid_override_pattern": "ME*M", "moe_latent_size": 32}),
    "llama4": ("llama4", _LLAMA4),
    "granite": ("granite", {"residual_multiplier": 0.5, "attention_multiplier": 0.125, "logits_scaling": 2.0}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "olmo3": ("olmo3", _WINDOW | {"num_hidden_layers": 4, "rope_scaling": _YARN}),
    "lfm2": ("lfm2", {}),
    "bert": ("bert", {}),
}
WITH_MMPROJ = ("qwen3.5", "qwen3.5-moe", "qwen3-vl", "qwen3-vl-moe", "gemma3")


def _fill(name, tensor):
    """With values that bf16 holds, and at which every tensor matters."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    values = torch.randint(-64, 64, tensor.shape, generator=generator) / 64
    if tensor.ndim > 1:
        values /= 2 ** (tensor[0].numel().bit_length() // 2 if "experts" not in name else 3)
    elif re.search(r"(norm\w*|Norm)\.weight|scal", name):
        values = values / 4 + 0.5
    tensor.copy_(values.bfloat16())


def write_specimen(name, folder):
    """Saves it in fp32, as transformers does, and returns it."""
    family, text, vision, outer = (*SPECIMENS[name], {}, {})[:4]
    text = {"vocab_size": VOCABULARY, "max_position_embeddings": 64} | text
    if family in MULTIMODAL_MODELS:
        model = tiny_model(family, torch.float32, text, vision, **outer)
    else:
        model = tiny_model(family, torch.float32, **text)
    for key, tensor in sorted(model.state_dict().items()):
        _fill(key, tensor)
    model.save_pretrained(folder)
    if name in WITH_MMPROJ:
        (folder / "preprocessor_config.json").write_text(json.dumps(PIXELS))
    return model


def digests(folder):
    """Of each file: its settings but the tokenizer's, and one digest for a tensor in all layers."""
    found = {}
    for file in sorted(folder.glob("*.gguf")):
        layers = defaultdict(list)
        for name, digest in sorted(tensor_digests(file).items()):
            layers[re.sub(r"^(v\.)?blk\.\d+\.", "", name)].append(f"{name} {digest}")
        found[file.name] = {name: hashlib.sha256(str(each).encode()).hexdigest()[:8] for name, each in layers.items()}
        settings = setting_digests(file).items()
        found[file.name] |= {name: value for name, value in settings if not name.startswith("tokenizer.")}
    return found
