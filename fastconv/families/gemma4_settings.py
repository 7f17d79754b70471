"""The settings that only Gemma 4 has."""

from __future__ import annotations

from fastconv.settings import known
from fastconv.settings.checks import count_field, number_field
from fastconv.settings.values import Role, Setting

GLOBAL_HEAD_SIZE, GLOBAL_KV_HEADS = known.size("global_head_dim"), known.size("num_global_key_value_heads")
KEYS_AS_VALUES, DOUBLE_WIDE = known.switch("attention_k_eq_v"), known.switch("use_double_wide_mlp")
HAS_EXPERTS = known.switch("enable_moe_block")
SHARING_LAYERS = Setting("num_kv_shared_layers", count_field, 0)
LAYER_INPUT = Setting("hidden_size_per_layer_input", count_field, 0, Role.SHOWN)
LAYER_VOCABULARY = known.size("vocab_size_per_layer_input")
# Of a global layer's channels. Its frequencies are those of a head that rotates them all.
GLOBAL_ROTARY_SHARE = Setting("partial_rotary_factor in global layers", number_field, 1.0)

UNUSED = "unused."  # The releases keep k and v in the layers that never compute them.
