"""What Megatron's arguments say of a model, in one spelling, so that two sets of them can be compared."""

from __future__ import annotations

from collections.abc import Container, Mapping
from math import isclose
from typing import Any

from fastconv.errors import FastconvError
from fastconv.formats.megatron.harmless import HARMLESS
from fastconv.formats.megatron.hybrid import PATTERN, PREDICTION_PATTERN, unpaired
from fastconv.io.pickle_reader import kind_of
from fastconv.limits import MAX_LAYERS
from fastconv.settings.checks import Entries, number_field, size_field
from fastconv.settings.unknown import Names, switched_on
from fastconv.settings.windows import SLIDING

# Each table gives the value of an argument that is not set. For the first four, that is a Llama's.
_ALWAYS = {
    "swiglu": True,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "rotary_percent": 1.0,
    "rotary_base": 10000,
    "softmax_type": "vanilla",
    "glu_linear_offset": 0.0,
    "mup_embedding_mult": 1.0,
    "mup_output_mult": 1.0,
    **dict.fromkeys(
        Names("""
            untie_embeddings_and_output_weights add_bias_linear add_qkv_bias qk_layernorm qk_l2_norm quick_geglu
            squared_relu openai_gelu use_rope_scaling rotary_interleaved layernorm_zero_centered_gamma
            apply_layernorm_1p attention_output_gate multi_latent_attention apply_residual_connection_post_layernorm
            use_mup is_hybrid_model enable_mhc_connections geglu
        """),
        False,
    ),
    **dict.fromkeys(
        Names("""
            num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels vocab_size
            max_position_embeddings layernorm_epsilon rotary_seq_len_interpolation_factor no_rope_freq window_size
            softmax_scale attn_logit_softcapping activation_func_clamp_value experimental_attention_variant
            num_experts mtp_num_layers hybrid_layer_pattern mtp_hybrid_override_pattern mrope_section rotary_base_local
        """)
    ),
}
_WINDOW = {"window_attn_skip_freq": None}
_LLAMA3_ROPE = {"rope_scaling_factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}
_YARN = {
    "rotary_scaling_factor": 1.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "correction_range_round_to_int": True,
}
_LATENT = {"q_lora_rank": None, "kv_lora_rank": 32, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128}
_DELTA_NET = {
    "linear_attention_freq": None,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MAMBA = {"mamba_num_heads": None, "mamba_head_dim": 64, "mamba_num_groups": 8, "mamba_state_dim": 128}
_EXPERTS = {
    "moe_router_topk": 2,
    "moe_router_score_function": "softmax",
    "moe_router_pre_softmax": False,
    "moe_router_enable_expert_bias": False,
    "moe_shared_expert_gate": False,
    "moe_apply_probs_on_input": False,
    **dict.fromkeys(
        Names("""
            moe_layer_freq moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_router_topk_scaling_factor
            moe_router_num_groups moe_router_group_topk moe_router_load_balancing_type moe_mlp_glu_interleave_size
            moe_shared_expert_glu_interleave_size moe_latent_size
        """)
    ),
}
USUAL: dict[str, Any] = {**_ALWAYS, **_WINDOW, **_LLAMA3_ROPE, **_YARN, **_LATENT, **_DELTA_NET, **_MAMBA, **_EXPERTS}

_OTHER_SPELLINGS = Names("""
    norm_epsilon group_query_attention rope_type yarn_* hybrid_override_pattern mtp_use_repeated_layer
    interleaved_attn_pattern
""")
_SIZES = Names("""
    hidden_size ffn_hidden_size num_attention_heads kv_channels max_position_embeddings num_experts
    moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_router_topk moe_latent_size mamba_head_dim
""")
_NUMBERS = Names("""
    layernorm_epsilon rotary_base rotary_seq_len_interpolation_factor rope_scaling_factor rotary_scaling_factor
    softmax_scale rotary_base_local
""")
_ZERO_IS_OFF = ("num_experts", "mtp_num_layers", "moe_shared_expert_intermediate_size", "rotary_scaling_factor")
_BALANCED_BY_A_LOSS = ("aux_loss", "seq_aux_loss", "global_aux_loss", "none", "noaux_tc")


def plain_args(saved: Mapping[Any, Any]) -> dict[str, Any]:
    return {name: _plain(value) for name, value in saved.items() if isinstance(name, str)}


def _plain(value: object) -> object:
    """Scalars and lists of them as they are, and for anything else the name of its type."""
    if value is None or isinstance(value, str | int | float):
        return value
    if value == {}:
        return ()
    if isinstance(value, list | tuple) and all(isinstance(item, str | int | float) for item in value):
        return tuple(value)
    return kind_of(value)


def unknown_args(args: Entries, named: Container[str]) -> list[str]:
    return switched_on(args, named, USUAL, _OTHER_SPELLINGS, HARMLESS)


def stated(args: Entries) -> dict[str, Any]:
    """With every argument of `USUAL`, in one spelling. One that has no effect gets its usual value."""
    args = _respelled(args)
    found = USUAL | {name: args[name] for name in USUAL if args.get(name) is not None}
    found |= {name: USUAL[name] for name in _ZERO_IS_OFF if found[name] == 0}
    _check(found)
    _settle_attention(found)
    _settle_window(found)
    _settle_rope(found, args.get("rope_type") or "yarn")
    _settle_mamba(found)
    _settle_experts(found)
    return args | found


def given(args: Entries) -> dict[str, Any]:
    """Those of `stated` that the arguments speak of. Converters save only a few."""
    spoken = _respelled(args)
    if spoken.get("multi_latent_attention") and spoken.keys().isdisjoint(("rotary_scaling_factor", "rope_type")):
        spoken.pop("position_embedding_type", None)  # Alone, it does not say whether that rope is scaled.
    return {name: value for name, value in stated(args).items() if name in spoken}


def _respelled(args: Entries) -> dict[str, Any]:
    found = unpaired(args)
    _respell_two_ropes(found)
    if found.get("mrope_section") is None:  # Text alone gets the same rope with any.
        found.pop("mrope_section", None)
    if found.get("layernorm_epsilon") is None and "norm_epsilon" in found:
        found["layernorm_epsilon"] = found["norm_epsilon"]
    if not found.get("group_query_attention", True):
        found["num_query_groups"] = None
    if found.get("apply_layernorm_1p") or found.get("layernorm_zero_centered_gamma"):
        found["apply_layernorm_1p"] = found["layernorm_zero_centered_gamma"] = True
    if not found.get("multi_latent_attention"):
        found |= {name: found[f"yarn_{name}"] for name in _YARN if found.get(f"yarn_{name}") is not None}
    return found


def _respell_two_ropes(found: dict[str, Any]) -> None:
    """Megatron-Bridge has words of its own for a model whose sliding layers have another rope."""
    bases, period = found.get("rotary_base"), found.get("interleaved_attn_pattern")
    if isinstance(bases, tuple) and len(bases) == 2:
        found["rotary_base_local"], found["rotary_base"] = bases
    if not isinstance(period, tuple):
        return
    if type(found.get("window_size")) is int:
        found["window_size"] = (found["window_size"] - 1, 0)
    if all(isinstance(kind, str) for kind in period):
        found["window_attn_skip_freq"] = tuple(int(kind == SLIDING) for kind in period)
    elif len(period) == 2 and all(type(count) is int and count >= 0 for count in period) and sum(period):
        layers = range(size_field(found, "num_layers", MAX_LAYERS))
        found["window_attn_skip_freq"] = tuple(int(layer % sum(period) < period[0]) for layer in layers)
    else:
        raise FastconvError(f"interleaved_attn_pattern is {period!r}, but must be two counts, or each layer's kind.")
    if (found.get("rope_scaling_factor") or 1) != 1 and not found.get("use_rope_scaling"):
        found["rotary_seq_len_interpolation_factor"] = found["rope_scaling_factor"]


def _check(found: Entries) -> None:
    for name, value in found.items():
        if value is None:
            continue
        if name in _SIZES:
            size_field(found, name)
        elif name in _NUMBERS:
            number_field(found, name)
        elif name == "num_layers":
            size_field(found, name, MAX_LAYERS)


def _settle_attention(found: dict[str, Any]) -> None:
    heads = found["num_attention_heads"]
    found["add_qkv_bias"] = bool(found["add_qkv_bias"] or found["add_bias_linear"])
    found["num_query_groups"] = found["num_query_groups"] or heads
    if found["kv_channels"] is None and found["hidden_size"] and heads:
        found["kv_channels"] = found["hidden_size"] // heads
    if found["multi_latent_attention"]:
        found |= {"num_query_groups": heads, "kv_channels": None}
    else:
        found |= _LATENT
    scale, channels = found["softmax_scale"], found["kv_channels"]
    if scale and channels and isclose(scale, channels**-0.5):
        found["softmax_scale"] = None
    if found["experimental_attention_variant"] in ("gdn", "gated_delta_net"):
        found["experimental_attention_variant"] = "gated_delta_net"
        found["linear_attention_freq"] = _all_but_every_nth(found, "linear_attention_freq")
    else:
        found |= _DELTA_NET


def _settle_window(found: dict[str, Any]) -> None:
    window = found["window_size"]
    if window is not None and not (isinstance(window, tuple) and window[1:] == (0,) and type(window[0]) is int):
        raise FastconvError(f"window_size is {window!r}, which is not a causal window. Pass a config with --config.")
    flags = _all_but_every_nth(found, "window_attn_skip_freq") if window else None
    if window is None or window[0] < 0 or (flags and not any(flags)):
        found |= {"window_size": None, **_WINDOW}
    else:
        found["window_attn_skip_freq"] = None if flags is None or all(flags) else flags


def _settle_rope(found: dict[str, Any], latent_kind: object) -> None:
    """Latent attention has a rope of its own, which is YaRN unless `rope_type` says otherwise."""
    latent, scaled = found["multi_latent_attention"], found["rotary_scaling_factor"] > 1
    if latent and found["position_embedding_type"] in ("rope", "yarn", "none"):
        found["position_embedding_type"] = latent_kind
    if found["position_embedding_type"] == "yarn" and not scaled:
        found["position_embedding_type"] = "rope"
    scales_scores = latent and scaled and found["mscale_all_dim"]  # Whatever the kind of rope.
    if found["position_embedding_type"] != "yarn" and not scales_scores:
        found |= _YARN
    if not found["use_rope_scaling"]:
        found |= _LLAMA3_ROPE


def _settle_mamba(found: dict[str, Any]) -> None:
    if "M" not in (found[PATTERN] or ""):
        found |= _MAMBA
    elif found["mamba_num_heads"] is None and found["hidden_size"]:
        found["mamba_num_heads"] = 2 * found["hidden_size"] // found["mamba_head_dim"]


def _settle_experts(found: dict[str, Any]) -> None:
    if found[PATTERN] and "E" not in f"{found[PATTERN]}{found[PREDICTION_PATTERN]}":
        found["num_experts"] = None
    if not found["num_experts"]:
        found |= _EXPERTS
        return
    found["moe_ffn_hidden_size"] = found["moe_ffn_hidden_size"] or found["ffn_hidden_size"]
    step = 1 if found["moe_layer_freq"] is None else found["moe_layer_freq"]
    if type(step) is int and step > 0:
        found["moe_layer_freq"] = tuple(int(layer % step == 0) for layer in range(found["num_layers"] or 0))
    _check_flags(found, "moe_layer_freq")
    if found["moe_router_score_function"] != "softmax":
        found["moe_router_pre_softmax"] = False
    if found["moe_router_topk_scaling_factor"] in (0, 1):
        found["moe_router_topk_scaling_factor"] = None
    if found["moe_router_group_topk"] in (None, 0, found["moe_router_num_groups"]):
        found["moe_router_group_topk"] = found["moe_router_num_groups"] = None
    balancing = found["moe_router_load_balancing_type"]
    if all(kind in _BALANCED_BY_A_LOSS for kind in (balancing if isinstance(balancing, tuple) else [balancing])):
        found["moe_router_load_balancing_type"] = None


def _all_but_every_nth(found: Entries, name: str) -> Any:
    """A flag for each layer, or None if the argument is not set."""
    step = found[name]
    if type(step) is int and step > 0:
        return tuple(int((layer + 1) % step > 0) for layer in range(found["num_layers"] or 0))
    if step is not None:
        _check_flags(found, name)
    return step


def _check_flags(found: Entries, name: str) -> None:
    flags = found[name]
    if not isinstance(flags, tuple) or not set(flags) <= {0, 1} or found["num_layers"] not in (None, len(flags)):
        raise FastconvError(f"{name} is {flags!r}, but must be a positive whole number, or 0 or 1 for each layer.")
