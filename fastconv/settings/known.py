"""The settings that most formats have fields for. A block or a family declares any others beside its own code."""

from __future__ import annotations

from typing import Any

from fastconv.settings.checks import Config, Entries, any_field, flag_field, number_field, size_field
from fastconv.settings.values import LAYERS as LAYERS
from fastconv.settings.values import REQUIRED, Role, Setting


def size(name: str, usual: Any = REQUIRED) -> Setting[int]:
    """A length that the tensors show."""
    return Setting(name, size_field, usual, Role.SHOWN)


def switch(name: str) -> Setting[bool]:
    """Whether a model has some tensors."""
    return Setting(name, flag_field, False, Role.SHOWN)


def _activation(entries: Entries, name: str) -> str:
    return "silu" if entries[name] == "swish" else str(entries[name])


WIDTH, VOCABULARY, TIED = size("hidden_size"), size("vocab_size"), switch("tie_word_embeddings")
PREDICTION_LAYERS = size("num_nextn_predict_layers", 0)
CONTEXT = Setting("max_position_embeddings", size_field, REQUIRED, Role.ADVISORY)
FIRST_TOKEN, END_TOKENS, PAD_TOKEN = (
    Setting(f"{name}_token_id", any_field, role=Role.ADVISORY) for name in ("bos", "eos", "pad")
)
EMBEDDING_SCALE = Setting("embedding_multiplier", number_field, 1.0)
LOGIT_CAP: Setting[float | None] = Setting("final_logit_softcapping", number_field)

# Norms.
EPSILON = Setting("rms_norm_eps", number_field, REQUIRED)
CENTERED_NORMS = Setting("norms that store their weight less 1", flag_field, False)

# Attention.
HEADS, KV_HEADS, HEAD_SIZE = size("num_attention_heads"), size("num_key_value_heads"), size("head_dim")
QKV_BIAS, OUT_BIAS, QK_NORM = switch("qkv_bias"), switch("attention_bias"), switch("use_qk_norm")
LATENT = switch("latent attention")
CAUSAL = Setting("is_causal", flag_field, True)
SCORE_CAP: Setting[float | None] = Setting("attn_logit_softcapping", number_field)
# In tokens, the current one included.
WINDOW: Setting[int | None] = Setting("sliding_window", size_field, per_layer=True)

# Rope. A layer without a base has none. A scaling is as `fastconv.settings.rope.normalized` gives it.
ROPE_BASE: Setting[float | None] = Setting("rope_theta", number_field)
ROPE_SCALING: Setting[Config | None] = Setting("rope_scaling", any_field)
ROTARY_SHARE = Setting("partial_rotary_factor", number_field, 1.0)
# For the layers with a window, if they have a rope of their own.
LOCAL_ROPE_BASE: Setting[float | None] = Setting("rope_local_base_freq", number_field)
LOCAL_ROPE_SCALING: Setting[Config | None] = Setting("rope scaling in sliding layers", any_field)

# MLPs.
MLP_WIDTH, MLP_BIAS = size("intermediate_size"), switch("mlp_bias")
ACTIVATION = Setting("hidden_act", _activation, "silu")

# Experts, and their router.
SPARSE = Setting("layers with experts", flag_field, False, per_layer=True)
EXPERTS, EXPERT_WIDTH = size("num_experts", None), size("moe_intermediate_size", None)
SHARED_WIDTH, SHARED_GATE = size("shared_expert_intermediate_size", None), switch("a gate for the shared expert")
CORRECTED = switch("a bias that steers the router")
EXPERTS_PER_TOKEN: Setting[int | None] = Setting("num_experts_per_tok", size_field)
SCORING = Setting("scoring_func", any_field, "softmax")
NORMALIZED = Setting("norm_topk_prob", flag_field, True)
ROUTER_SCALE = Setting("routed_scaling_factor", number_field, 1.0)
GROUPS, CHOSEN_GROUPS = Setting("n_group", size_field, 1), Setting("topk_group", size_field, 1)
GROUP_SCORES: Setting[int | None] = Setting("the number of scores that rank a group of experts", size_field)
