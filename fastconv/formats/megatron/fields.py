"""The settings among Megatron's arguments. A block or a family adds its own in its dialect.

Fields read arguments as `stated` spells them: each is present, and a period is a flag for each layer.
"""

from __future__ import annotations

from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, count_field, flag_field, number_field
from fastconv.settings.fields import Field, field, read_only, write_only
from fastconv.settings.rope import ORIGINAL, llama3_scaling, normalized, scaling_of
from fastconv.settings.values import Setting, Settings, Values, by_layer
from fastconv.settings.windows import as_period

_SWIGLU = Setting("swiglu", flag_field, True)  # No config says which activation its absence stands for.
_LINEAR = "rotary_seq_len_interpolation_factor"
_RAMP = (ORIGINAL, "beta_fast", "beta_slow")
_INTERLEAVED = "mrope_interleaved"  # Megatron-Bridge has no such argument, and always interleaves.
_UNTIED = "untie_embeddings_and_output_weights"


def _read_rope(args: Entries, settings: Settings) -> Values:
    scaling: Config = {}
    if args["use_rope_scaling"]:
        scaling = llama3_scaling(args["rope_scaling_factor"])
    elif args[_LINEAR]:
        scaling = {"rope_type": "linear", "factor": args[_LINEAR]}
    elif args["position_embedding_type"] == "yarn":
        scaling = {name: args[name] for name in (*_RAMP, "mscale", "mscale_all_dim")}
        scaling |= {"rope_type": "yarn", "factor": args["rotary_scaling_factor"]}
        scaling["truncate"] = args["correction_range_round_to_int"]
    if args["mrope_section"]:
        scaling |= {"mrope_section": list(args["mrope_section"]), _INTERLEAVED: args.get(_INTERLEAVED, True)}
    has_rope = args["position_embedding_type"] in ("rope", "yarn", "mrope")
    base = number_field(args, "rotary_base") if has_rope else None
    return {known.ROPE_BASE: base, known.ROPE_SCALING: normalized(scaling)}


def _write_rope(settings: Settings) -> Entries:
    """Latent attention has arguments of its own."""
    base = settings[known.ROPE_BASE]
    if base is None:
        return {"position_embedding_type": "none"}
    args: Config = {"position_embedding_type": "rope", "rotary_base": int(base) if base == int(base) else base}
    args["use_rope_scaling"] = False
    if sections := (settings[known.ROPE_SCALING] or {}).get("mrope_section"):
        args |= {"mrope_section": sections, _INTERLEAVED: (settings[known.ROPE_SCALING] or {}).get(_INTERLEAVED)}
    if scaling := scaling_of(settings, "yarn"):
        return args | _yarn_args(scaling, settings[known.LATENT])
    if settings[known.LATENT]:
        return args | {"rope_type": "rope", "rotary_scaling_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0}
    if scaling := scaling_of(settings, "linear"):
        return args | {_LINEAR: scaling["factor"]}
    if scaling := scaling_of(settings, "llama3"):
        return args | {"use_rope_scaling": True, "rope_scaling_factor": scaling["factor"]}
    return args


def _yarn_args(scaling: Config, latent: bool) -> Config:
    args = {"rotary_scaling_factor": scaling["factor"], "mscale": 1.0, "mscale_all_dim": 0.0}
    if scaling.get("mscale"):
        args |= {name: number_field(scaling, name) for name in ("mscale", "mscale_all_dim")}
    ramp = {name: number_field(scaling, name) for name in _RAMP} | {ORIGINAL: scaling[ORIGINAL]}
    if latent:
        return args | ramp | {"rope_type": "yarn"}
    ramp["correction_range_round_to_int"] = bool(scaling["truncate"])
    return args | {f"yarn_{name}": value for name, value in ramp.items()} | {"position_embedding_type": "yarn"}


def _read_window(args: Entries, settings: Settings) -> Values:
    """Megatron counts the tokens before the current one, and transformers includes it."""
    size = args["window_size"][0] + 1 if args["window_size"] else None
    flags = args["window_attn_skip_freq"]
    return {known.WINDOW: by_layer(size if flag else None for flag in flags) if flags else size}


def _write_window(settings: Settings) -> Entries:
    size, layers = settings[known.WINDOW], [size is not None for size in settings.each(known.WINDOW)]
    args: Config = {"window_size": (size - 1, 0)} if size else {}
    if size and not all(layers):
        args["window_attn_skip_freq"] = as_period(layers)
    return args


def _read_router(args: Entries, settings: Settings) -> Values:
    """A softmax over the chosen experts alone is the same as normalizing their shares of a softmax over all."""
    if not args["num_experts"]:
        return {}
    chosen, groups = args["moe_router_topk"], count_field(args, "moe_router_group_topk")
    is_softmax = args["moe_router_score_function"] == "softmax"
    return {
        known.SPARSE: by_layer(map(bool, args["moe_layer_freq"])),
        known.EXPERTS_PER_TOKEN: chosen,
        known.SCORING: args["moe_router_score_function"],
        known.NORMALIZED: not args["moe_router_pre_softmax"] if is_softmax else chosen > 1,
        known.ROUTER_SCALE: args["moe_router_topk_scaling_factor"] or 1.0,
        known.GROUPS: count_field(args, "moe_router_num_groups") or 1,
        known.CHOSEN_GROUPS: groups or 1,
        known.GROUP_SCORES: chosen // groups if groups else None,
    }


def _write_router(settings: Settings) -> Entries:
    sparse = settings.each(known.SPARSE)
    if not any(sparse):
        return {}
    args: Config = {
        "moe_layer_freq": 1 if all(sparse) else list(map(int, sparse)),
        "moe_router_topk": settings[known.EXPERTS_PER_TOKEN],
        "moe_router_pre_softmax": not settings[known.NORMALIZED],
    }
    if settings[known.CORRECTED]:
        scoring = "sqrtsoftplus" if settings[known.SCORING] == "sqrtsoftplus" else "sigmoid"
        args |= {"moe_router_score_function": scoring, "moe_router_dtype": "fp32", "moe_router_pre_softmax": False}
        args["moe_router_topk_scaling_factor"] = settings[known.ROUTER_SCALE]
    if settings[known.GROUPS] > 1:
        args["moe_router_num_groups"] = settings[known.GROUPS]
        args["moe_router_group_topk"] = settings[known.CHOSEN_GROUPS]
    return args


def _write_width(settings: Settings) -> Entries:
    """Megatron wants one even if every layer has experts."""
    return {"ffn_hidden_size": settings.values.get(known.MLP_WIDTH, 4 * settings[known.WIDTH])}


def _read_activation(args: Entries, settings: Settings) -> Values:
    return {known.ACTIVATION: "silu", _SWIGLU: bool(args["swiglu"])}


_ROPE_NAMES = f"""
    position_embedding_type rotary_base use_rope_scaling rope_scaling_factor {_LINEAR} rotary_scaling_factor {ORIGINAL}
    beta_fast beta_slow mscale mscale_all_dim correction_range_round_to_int mrope_section {_INTERLEAVED}
"""
_ROUTER_NAMES = """
    moe_layer_freq moe_router_topk moe_router_score_function moe_router_pre_softmax moe_router_topk_scaling_factor
    moe_router_num_groups moe_router_group_topk
"""
FIELDS = (
    field("num_layers",                          known.LAYERS),
    field("hidden_size",                         known.WIDTH),
    field("ffn_hidden_size",                     known.MLP_WIDTH)._replace(write=_write_width),
    field("vocab_size",                          known.VOCABULARY),
    field("max_position_embeddings",             known.CONTEXT),
    field("layernorm_epsilon norm_epsilon",      known.EPSILON),
    field("mtp_num_layers",                      known.PREDICTION_LAYERS),
    field("num_attention_heads",                 known.HEADS),
    field("num_query_groups",                    known.KV_HEADS),
    field("kv_channels",                         known.HEAD_SIZE),
    field("add_qkv_bias",                        known.QKV_BIAS),
    field("add_bias_linear",                     known.OUT_BIAS),
    field("qk_layernorm",                        known.QK_NORM),
    field("rotary_percent",                      known.ROTARY_SHARE),
    field("num_experts",                         known.EXPERTS),
    field("moe_ffn_hidden_size",                 known.EXPERT_WIDTH, quiet=True),
    field("moe_router_enable_expert_bias",       known.CORRECTED, quiet=True),
    field("moe_shared_expert_intermediate_size", known.SHARED_WIDTH, quiet=True),
    field("moe_shared_expert_gate",              known.SHARED_GATE, quiet=True),
    read_only(field("add_bias_linear",           known.MLP_BIAS)),
    write_only("group_query_attention", lambda settings: settings[known.KV_HEADS] != settings[known.HEADS]),
    Field(_UNTIED, lambda args, _: {known.TIED: not args[_UNTIED]}, lambda own: {_UNTIED: not own[known.TIED]}),
    Field(write=lambda _: {"normalization": "RMSNorm"}),
    Field("swiglu", _read_activation, lambda _: {"swiglu": True}, [known.ACTIVATION]),
    Field(_ROPE_NAMES, _read_rope, _write_rope, (known.ROPE_BASE, known.ROPE_SCALING)),
    Field("window_size window_attn_skip_freq", _read_window, _write_window, [known.WINDOW]),
    Field(_ROUTER_NAMES, _read_router, _write_router),
)  # fmt: skip
