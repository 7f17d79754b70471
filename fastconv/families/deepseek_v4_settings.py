"""The settings of DeepSeek-V4, and how a config and Megatron's arguments state them."""

from __future__ import annotations

from fastconv.errors import FastconvError
from fastconv.families.blocks import indexer
from fastconv.families.blocks.latent import Q_RANK, ROTARY_SIZE
from fastconv.families.dialects import megatron
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, count_field, number_field, size_field
from fastconv.settings.fields import Field, field, named, write_only
from fastconv.settings.rope import ORIGINAL, normalized, scaling_of
from fastconv.settings.values import REQUIRED, Role, Setting, Settings, Values

# How many tokens each layer compresses into one. With the first it does not, and with the second it has an indexer.
PLAIN, SPARSE, HEAVY = 0, 4, 128
_KINDS = {PLAIN: "sliding_attention", SPARSE: "compressed_sparse_attention", HEAVY: "heavily_compressed_attention"}
_RATES = {_KINDS[ratio]: ratio for ratio in (SPARSE, HEAVY)}


def _checked_ratios(entries: Entries, name: str) -> tuple[int, ...]:
    found = entries[name]
    if not isinstance(found, list | tuple) or not all(ratio in tuple(_KINDS) for ratio in found):
        raise FastconvError(f"{name} must give {PLAIN}, {SPARSE} or {HEAVY} for each layer.")
    return tuple(found)


RATIOS = Setting("compress_ratios", _checked_ratios, REQUIRED, Role.SHOWN)
HASHED = Setting("num_hash_layers", count_field, 0, Role.SHOWN)
STREAMS, OUT_GROUPS, OUT_RANK = known.size("hc_mult"), known.size("o_groups"), known.size("o_lora_rank")
_ROUNDS, _MIX_EPSILON = Setting("hc_sinkhorn_iters", size_field), Setting("hc_eps", number_field, 1e-6)
_LIMIT, _WINDOW = Setting("swiglu_limit", number_field), Setting("sliding_window", size_field)
_COMPRESSED_BASE = Setting("compress_rope_theta", number_field)  # `ROPE_SCALING` is for those layers alone.


def ratios(config: Entries) -> tuple[int, ...]:
    count, kinds = size_field(config, "num_hidden_layers"), config.get("layer_types")
    if config.get("compress_rates") not in (None, _RATES) or {"compress_rate_csa", "compress_rate_hca"} & set(config):
        raise FastconvError(f"fastconv has no table for compress_rates other than {SPARSE} and {HEAVY}.")
    found = config.get(RATIOS.name) or [SPARSE if n > 2 and n % 2 else HEAVY for n in range(count)]
    if isinstance(kinds, list):
        found = [next((ratio for ratio in _KINDS if _KINDS[ratio] == kind), None) for kind in kinds]
    found = _checked_ratios({RATIOS.name: found}, RATIOS.name)
    if len(found) < count:
        raise FastconvError(f"layer_types or compress_ratios must describe each of the {count} layers.")
    return found[:count]


def hashed_layers(config: Entries) -> int:
    """In these first layers, a token's id picks its experts."""
    count, kinds = size_field(config, "num_hidden_layers"), config.get("mlp_layer_types")
    if not isinstance(kinds, list):
        return min(count_field({HASHED.name: 3, **config}, HASHED.name), count)
    hashed = kinds[:count].count("hash_moe")
    if kinds[:count] != ["hash_moe"] * hashed + ["moe"] * (count - hashed):
        raise FastconvError("fastconv has no table for mlp_layer_types in which hash_moe follows moe.")
    return hashed


def _read_layers(config: Entries, settings: Settings) -> Values:
    return {RATIOS: ratios(config), HASHED: hashed_layers(config)}


def _write_layers(settings: Settings) -> Entries:
    """In the words of the release, and in those of transformers."""
    own, hashed, predictions = settings[RATIOS], settings[HASHED], settings[known.PREDICTION_LAYERS]
    return {
        RATIOS.name: [*own, *[PLAIN] * predictions],
        HASHED.name: hashed,
        "layer_types": [_KINDS[ratio] for ratio in own],
        "mlp_layer_types": ["hash_moe"] * hashed + ["moe"] * (len(own) - hashed),
        "num_nextn_predict_layers": predictions,
    }


def _read_ropes(config: Entries, settings: Settings) -> Values:
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(stated, dict):
        raise FastconvError(f"the rope settings must be an object, not {stated!r}.")
    main, compressed = stated.get("main"), stated.get("compress")
    if not isinstance(main, dict) or not isinstance(compressed, dict):
        main = {"rope_theta": config["rope_theta"]}
        compressed = {"rope_type": stated.get("type", "default"), **stated, "rope_theta": config[_COMPRESSED_BASE.name]}
        if compressed["rope_type"] == "yarn":
            compressed.setdefault("attention_factor", 1.0)
    rotary = config.get(ROTARY_SIZE.name, 64 * settings[known.HEAD_SIZE] // 512)
    if config.get("partial_rotary_factor"):
        rotary = int(settings[known.HEAD_SIZE] * number_field(config, "partial_rotary_factor"))
    return {
        known.ROPE_BASE: number_field(main, "rope_theta"),
        known.LOCAL_ROPE_SCALING: normalized(main),
        _COMPRESSED_BASE: number_field(compressed, "rope_theta"),
        known.ROPE_SCALING: normalized(compressed, settings.values.get(known.CONTEXT)),
        ROTARY_SIZE: rotary,
    }


def _write_ropes(settings: Settings) -> Entries:
    scaling = settings[known.ROPE_SCALING]
    return {
        "rope_theta": settings[known.ROPE_BASE],
        _COMPRESSED_BASE.name: settings[_COMPRESSED_BASE],
        "rope_scaling": scaling and {"type": scaling["rope_type"], **scaling},
        ROTARY_SIZE.name: settings[ROTARY_SIZE],
    }


_ROPE_NAMES = "rope_theta compress_rope_theta rope_scaling rope_parameters qk_rope_head_dim partial_rotary_factor"
_LAYER_NAMES = "compress_ratios compress_rates layer_types num_hash_layers mlp_layer_types num_nextn_predict_layers"
CONFIG_FIELDS = (
    *named(known.HEADS, known.HEAD_SIZE, Q_RANK, STREAMS, OUT_GROUPS, OUT_RANK, _ROUNDS, _MIX_EPSILON, _LIMIT, _WINDOW),
    *named(indexer.HEADS, indexer.HEAD_SIZE, indexer.TOKENS),
    Field(_LAYER_NAMES, _read_layers, _write_layers),
    Field(_ROPE_NAMES, _read_ropes, _write_ropes, (known.ROPE_BASE, known.ROPE_SCALING)),
    Field("num_key_value_heads n_shared_experts expert_dtype"),
    Field(holds=[known.MLP_WIDTH]),  # transformers would take an intermediate_size for the experts' width.
)


def _read_yarn(args: Entries, settings: Settings) -> Values:
    scaling: Config = {}
    if args["position_embedding_type"] == "yarn":
        scaling = {name: args[name] for name in (ORIGINAL, "beta_fast", "beta_slow")}
        scaling |= {"rope_type": "yarn", "factor": args["rotary_scaling_factor"], "attention_factor": 1.0}
    return {known.ROPE_BASE: args["rotary_base"], known.ROPE_SCALING: normalized(scaling)}


def _write_yarn(settings: Settings) -> Entries:
    args = {"rotary_base": settings[known.ROPE_BASE], "rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
    scaling = scaling_of(settings, "yarn")
    ramp = {name: scaling[name] for name in (ORIGINAL, "beta_fast", "beta_slow") if name in scaling}
    return args | ramp | {"position_embedding_type": "rope", "rotary_scaling_factor": scaling.get("factor", 1.0)}


_BUILT_IN = {
    "experimental_attention_variant": "dsv4_hybrid",
    "multi_latent_attention": True,
    "enable_mhc_connections": True,
    "mhc_norm_eps_inside_sqrt": True,
    "mhc_learned_output_contract": True,
    "csa_dense_mode": False,
}
_YARN_NAMES = f"""
    position_embedding_type rotary_base rotary_scaling_factor {ORIGINAL} beta_fast beta_slow mscale mscale_all_dim
"""
MEGATRON_FIELDS = (
    *named(Q_RANK),
    *indexer.MEGATRON_SIZES,
    field("v_head_dim kv_channels",        known.HEAD_SIZE),
    field("qk_pos_emb_head_dim",           ROTARY_SIZE),
    field("csa_compress_ratios",           RATIOS),
    field("csa_compress_rotary_base",      _COMPRESSED_BASE),
    field("csa_window_size",               _WINDOW),
    field("moe_num_hash_layers",           HASHED),
    field("mhc_num_residual_streams",      STREAMS),
    field("mhc_sinkhorn_iterations",       _ROUNDS),
    field("output_projection_groups",      OUT_GROUPS),
    field("output_projection_lora_rank",   OUT_RANK),
    field("activation_func_clamp_value",   _LIMIT),
    field("layernorm_epsilon attention_latent_norm_epsilon", known.EPSILON),
    Field(_YARN_NAMES, _read_yarn, _write_yarn, (known.ROPE_BASE, known.ROPE_SCALING)),
    write_only("kv_lora_rank", lambda own: own[known.HEAD_SIZE] - own[ROTARY_SIZE]),
    write_only("qk_head_dim",  lambda own: own[known.HEAD_SIZE] - own[ROTARY_SIZE]),
    write_only("qk_layernorm", lambda own: True),
    write_only("hash_moe_vocab_size", lambda own: own[known.VOCABULARY]),
    megatron.expected("DeepSeek-V4", _BUILT_IN),
)  # fmt: skip
