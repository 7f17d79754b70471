"""A tiny random model of each family, as transformers builds and saves it."""

import copy

import torch

_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 104,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_DEEPSEEK = {**_ROUTED, "n_routed_experts": 6, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 32,
    "v_head_dim": 14,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_SHARED = {**_ROUTED, "num_experts": 6, "shared_expert_intermediate_size": 40}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
}
_INDEXER = {"index_n_heads": 3, "index_head_dim": 40}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 48,
    "hidden_size_per_layer_input": 0,
}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
_GEMMA4_SMALL = {
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": 104,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
_LLAMA4 = {"num_local_experts": 6, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 40}
_VISION = {"hidden_size": 16, "intermediate_size": 10, "patch_size": 3}
_QWEN_VISION = {**_VISION, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_VISION = {**_QWEN_VISION, "num_position_embeddings": 9}
_DEEPSTACK = {**_QWEN3_VISION, "deepstack_visual_indexes": [0]}
_CLIP_LIKE = {**_VISION, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 12}
_LLAMA4_VISION = {
    **_CLIP_LIKE,
    "intermediate_size": 64,
    "projector_input_dim": 20,
    "projector_output_dim": 20,
    "vision_output_dim": 20,
}


def _rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": list(sections)}}


TEXT_MODELS = {
    "llama": {"head_dim": 16},
    "mistral": {"head_dim": 16, "sliding_window": None},
    "mixtral": {"head_dim": 16, "num_local_experts": 6},
    "qwen2": {"head_dim": 16},
    "qwen3": {},
    "phi3": {"head_dim": 16},
    "deepseek_v3": {**_DEEPSEEK, **_LATENT},
    "glm4_moe": {**_DEEPSEEK, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v32": {**_DEEPSEEK, **_LATENT, **_INDEXER},
    "deepseek_v4": {
        **_ROUTED,
        "n_routed_experts": 6,
        "num_key_value_heads": 1,
        "q_lora_rank": 24,
        "o_groups": 2,
        "o_lora_rank": 10,
        "hc_mult": 3,
        "index_n_heads": 3,
        "index_head_dim": 16,
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1,
        "num_nextn_predict_layers": 0,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
    },
    "glm_moe_dsa": {**_DEEPSEEK, **_LATENT, **_INDEXER},
    "gemma4_text": {**_GEMMA4, **_GEMMA4_EXPERTS, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "minimax_m2": {
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "gpt_oss": {"num_local_experts": 6, "num_experts_per_tok": 2},
    "llama4_text": _LLAMA4,
    "qwen2_moe": {**_SHARED, "decoder_sparse_step": 2, "head_dim": 16},
    "qwen3_moe": {**_ROUTED, "num_experts": 6, "mlp_only_layers": [1]},
    "qwen3_next": {**_SHARED, **_DELTA},
    "qwen3_5_moe_text": {**_SHARED, **_DELTA},
    "qwen3_5_text": {**_DELTA, "tie_word_embeddings": True},
    "gemma2": {},
    "gemma3_text": {"sliding_window_pattern": 3},
    "granite": {"head_dim": 16, "embedding_multiplier": 3.0, "tie_word_embeddings": True},
    "smollm3": {},
    "ministral3": {},
    "olmo3": {"head_dim": 16},
    "lfm2": {"head_dim": 16, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 8},
    "bert": {},
    "nemotron_h": {
        **_ROUTED,
        "hybrid_override_pattern": "ME*E-",
        "num_hidden_layers": 5,
        "n_routed_experts": 6,
        "moe_shared_expert_intermediate_size": 40,
        "mamba_num_heads": 12,
        "mamba_head_dim": 5,
        "n_groups": 4,
        "ssm_state_size": 7,
    },
}
# The language model's settings, and the tower's.
MULTIMODAL_MODELS = {
    "llama4": (_LLAMA4, _LLAMA4_VISION),
    "qwen3_vl_moe": ({**_ROUTED, "norm_topk_prob": True, "num_experts": 6, **_rope(4, 6, 6)}, _DEEPSTACK),
    "qwen3_5_moe": ({**_SHARED, **_DELTA, **_rope(1, 1, 2)}, _QWEN3_VISION),
    "qwen2_5_vl": ({"head_dim": 16, **_rope(2, 3, 3)}, {**_QWEN_VISION, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (_rope(4, 6, 6), _DEEPSTACK),
    "qwen3_5": ({**_DELTA, **_rope(1, 1, 2)}, _QWEN3_VISION),
    "gemma3": ({"sliding_window_pattern": 3}, {**_CLIP_LIKE, "vision_use_head": False}),
    "gemma4": ({**_GEMMA4, **_GEMMA4_SMALL}, {**_CLIP_LIKE, "num_key_value_heads": 2, "position_embedding_size": 6}),
    "kimi_k25": ({**_DEEPSEEK, **_LATENT}, {**_CLIP_LIKE, "pos_emb_height": 3, "pos_emb_width": 3}),
    "mistral3": ({"model_type": "mistral"}, {**_CLIP_LIKE, "model_type": "pixtral"}),
}
_OUTER = {
    "kimi_k25": {"projection_hidden_size": 16, "tie_word_embeddings": False},
    "gemma3": {"mm_tokens_per_image": 4},
    "qwen2_5_vl": {"tie_word_embeddings": True},
    "qwen3_vl": {"tie_word_embeddings": True},
}
ALL_FAMILIES = [*TEXT_MODELS, *MULTIMODAL_MODELS]
_WITHOUT_RANK_FILES = (
    "deepseek_v32",
    "deepseek_v4",
    "glm_moe_dsa",
    "gemma4_text",
    "gemma4",
    "kimi_k25",
    "olmo3",
    "lfm2",
    "bert",
)
FAMILIES = [family for family in ALL_FAMILIES if family not in _WITHOUT_RANK_FILES]


def tiny_model(family, dtype=torch.bfloat16, text_settings=None, vision_settings=None, **settings):
    """With every stored value random, and the router's bias in fp32, as it is released."""
    import transformers

    if family in TEXT_MODELS:
        settings = copy.deepcopy(_TEXT | TEXT_MODELS[family] | settings)
        if family == "bert":
            del settings["head_dim"], settings["num_key_value_heads"]
        config = transformers.AutoConfig.for_model(family, **settings)
        builder = transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM
    else:
        text, vision = MULTIMODAL_MODELS[family]
        text, vision = copy.deepcopy((text | (text_settings or {}), vision | (vision_settings or {})))
        extra = _OUTER.get(family, {})
        config = transformers.AutoConfig.for_model(
            family, text_config=_TEXT | text, vision_config=dict(vision), **extra | settings
        )
        builder = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = builder.from_config(config).to(dtype)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.data = buffer.float()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(std=0.2)
        else:
            tensor.random_(6)  # Numbers of experts.
    return model.eval()
