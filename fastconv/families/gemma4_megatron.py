"""Gemma 4 in Megatron. Megatron-Bridge builds it in one way if it is dense, and in another if it has experts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fastconv.families import gemma4_settings as own
from fastconv.families.blocks.attention import MEGATRON_NORM
from fastconv.families.blocks.mlp import megatron_mlp
from fastconv.families.dialects import InMegatron, megatron
from fastconv.families.dialects.megatron import ATTENTION, LAYER, MLP
from fastconv.families.gemma import GEGLU, SCALED_EMBEDDING, bridge_entries
from fastconv.planning.model import Config, Model
from fastconv.planning.table import Row
from fastconv.settings import known
from fastconv.settings.checks import Entries, flag_field, number_field
from fastconv.settings.fields import Field, field, fixed, named
from fastconv.settings.values import Setting, Settings, Values
from fastconv.settings.windows import FULL, SLIDING

_SCALED = Setting("a softmax_scale other than 1", flag_field, False)
_KINDS = {SLIDING: ("", "self_attention_sliding"), FULL: ("global_", "self_attention_global")}
_DENSE_NORMS = {
    "attn_norm": "input_layernorm",
    "attn_post_norm": "post_self_attn_layernorm",
    "mlp_norm": "pre_mlp_layernorm",
    "mlp_post_norm": "post_mlp_layernorm",
    "input_post_norm": "post_per_layer_input_norm",
}
_SPARSE_NORMS = {
    "attn_norm": "input_layernorm",
    "attn_post_norm": "self_attention.linear_proj.post_layernorm",
    "mlp_norm": "pre_shared_expert_layernorm",
    "mlp_post_norm": "post_ffn_layernorm",
    "dense_post_norm": "mlp.post_shared_expert_layernorm",
    "expert_norm": "pre_mlp_layernorm",
    "expert_post_norm": "mlp.post_moe_layernorm",
}
_INPUTS = "input_layer layer_input"
_DENSE_ROWS = (
    Row("per_layer_embedding.weight",           "layer_embed.weight",       f"[layer_vocab] ({_INPUTS})", "first"),
    Row("per_layer_model_proj.weight",          "layer_inputs.weight",      f"[{_INPUTS}] dim", "first"),
    Row("per_layer_proj_norm.weight",           "layer_inputs_norm.weight", "layer_input", "first"),
    Row(f"{LAYER}.per_layer_input_gate.weight", "input_gate.weight",        "layer_input dim"),
    Row(f"{LAYER}.per_layer_projection.weight", "input_out.weight",         "dim layer_input"),
)  # fmt: skip
_SPARSE_ROWS = (
    *megatron_mlp(f"{MLP}.shared_experts", ""),
    Row(f"{MLP}.router.scale",            "router_input_scale", "dim"),
    Row(f"{MLP}.router.per_expert_scale", "expert_scale",       "route"),
)  # fmt: skip


def _layers(model: Model, part: str) -> frozenset[int]:
    return frozenset(layer for (layer,) in model.positions(part)) if part in model.parts else frozenset()


def _attention_rows(model: Model, reading: bool) -> Iterator[Row]:
    """Megatron has k and v in every layer, even in one that never uses them."""
    for kind, _ in _KINDS.values():
        channel, layers = f"{kind}channel", _layers(model, f"{kind}q.weight")
        yield Row(f"{ATTENTION}.q_layernorm.weight", f"{kind}q_norm.weight", channel)
        yield Row(f"{ATTENTION}.linear_proj.weight", f"{kind}attn_out.weight", f"dim ([{kind}head] {channel})")
        for start in (kind, own.UNUSED + kind):
            keyed = _layers(model, f"{start}k.weight")
            layers -= keyed
            copy = "_" if reading else f"{start}k"  # Training leaves the copy behind, since only k is used.
            values = f"{start}v" if f"{start}v.weight" in model.parts else copy
            yield _qkv(kind, f"{start}k", values, keyed)
            yield Row(f"{ATTENTION}.k_layernorm.weight", f"{start}k_norm.weight", channel, layers=keyed)
        if layers:
            yield _qkv(kind, "_", "_", layers)
            ones = [1.0] * model.size(channel)
            yield Row(f"{ATTENTION}.k_layernorm.weight", f"{kind}idle_norm", channel, values=ones, layers=layers)


def _qkv(kind: str, keys: str, values: str, layers: frozenset[int]) -> Row:
    channel = f"{kind}channel"
    pattern = f"[{kind}kv_head ({kind}q: {kind}group {channel} | {keys}: {channel} | {values}: {channel})] dim"
    return Row(f"{ATTENTION}.linear_qkv.weight", "*.weight", pattern, layers=layers)


_ROPES: list[Setting[Any]] = [known.ROPE_BASE, known.LOCAL_ROPE_BASE, own.GLOBAL_ROTARY_SHARE]
_DENSE_ROPES = ("full_attention_rope_base", "sliding_window_rope_base", "full_attention_rope_partial_factor")
_SPARSE_ROPES = ("rotary_base", "rotary_base_local", "global_rotary_percent")


def _read_ropes(args: Entries, settings: Settings) -> Values:
    names = _SPARSE_ROPES if args["num_experts"] else _DENSE_ROPES
    return {setting: number_field(args, name) for name, setting in zip(names, _ROPES, strict=True)}


def _write_ropes(settings: Settings) -> Entries:
    names = _SPARSE_ROPES if settings[own.HAS_EXPERTS] else _DENSE_ROPES
    usual = {"position_embedding_type": "rope", "rotary_base": 10000}  # That base has no effect on a dense model.
    return usual | {name: settings[setting] for name, setting in zip(names, _ROPES, strict=True)}


def _read_kind(args: Entries, settings: Settings) -> Values:
    is_sparse = bool(args["num_experts"])
    scale = args["softmax_scale"]
    return {own.HAS_EXPERTS: is_sparse, _SCALED: scale != 1 if is_sparse else scale is not None}


def _write_kind(settings: Settings) -> Entries:
    if not settings[own.HAS_EXPERTS]:
        return {"qk_layernorm": False, "scale_embeddings_by_hidden_size": True}  # Its layers bring their own norms.
    shared = settings[known.MLP_WIDTH]
    return {"softmax_scale": 1.0, "moe_router_pre_softmax": True, "moe_shared_expert_intermediate_size": shared}


_FIELDS = (
    GEGLU,
    SCALED_EMBEDDING,
    Field(" ".join(_DENSE_ROPES + _SPARSE_ROPES), _read_ropes, _write_ropes, (known.ROPE_BASE, known.ROPE_SCALING)),
    Field("softmax_scale scale_embeddings_by_hidden_size text_config audio_config", _read_kind, _write_kind),
    *named(own.KEYS_AS_VALUES, own.DOUBLE_WIDE, own.SHARING_LAYERS, known.LOGIT_CAP),
    field("global_kv_channels global_head_dim", own.GLOBAL_HEAD_SIZE),
    field("num_global_query_groups num_global_key_value_heads", own.GLOBAL_KV_HEADS),
    field("per_layer_embed_dim", own.LAYER_INPUT),
    field("per_layer_embed_vocab_size", own.LAYER_VOCABULARY),
    fixed(known.NORMALIZED, True),
)


def _config(args: Entries) -> Config:
    if not args.get("num_experts"):
        return {}
    sizes = {"top_k_experts": args["moe_router_topk"], "moe_intermediate_size": args["moe_ffn_hidden_size"]}
    return {"num_experts": args["num_experts"], **sizes}


def _bridge(is_sparse: bool) -> megatron.Bridge:
    name = "Gemma4" if is_sparse else "Gemma4Dense"

    def entries(model: Model, args: Entries) -> Config:
        found = bridge_entries(model, args) if is_sparse else {}
        if model.text_config is model.config:
            return found
        for part in ("text", "vision", "audio"):
            if config := model.config.get(f"{part}_config"):
                found[f"{part}_config"] = megatron.transformers_config("gemma4", f"Gemma4{part.title()}Config", config)
        return found | megatron.token_ids(model.config, "image audio video")

    return megatron.Bridge(
        f"gemma.gemma4_config.{name}ModelConfig",
        f"gemma.gemma4_builder.{name}ModelBuilder",
        f"gemma.gemma4_config.{name}TransformerConfig",
        spec="gemma.gemma4_builder.gemma4_moe_layer_spec" if is_sparse else "",
        entries=entries,
    )


def _with_towers(bridge: megatron.Bridge) -> megatron.Bridge:
    def renamed(path: str) -> str:
        path = path.replace("gemma.gemma4_", "gemma_vl.gemma4_vl_")
        return path.replace("Model", "VLModel").replace("Transformer", "VLTransformer")

    return bridge._replace(
        config=renamed(bridge.config), builder=renamed(bridge.builder), transformer=renamed(bridge.transformer)
    )


def in_megatron(config: Config) -> InMegatron:
    is_sparse = flag_field(config, own.HAS_EXPERTS.name)
    shares_keys = bool(config.get(own.SHARING_LAYERS.name))
    refusal = "Megatron-Bridge cannot share keys among layers with experts." if is_sparse and shares_keys else ""
    norms = _SPARSE_NORMS if is_sparse else _DENSE_NORMS
    rows = [
        Row(f"{LAYER}.layer_scalar", "layer_scale", "1"),
        *(Row(f"{LAYER}.{name}.weight", f"{part}.weight", "dim") for part, name in norms.items()),
        *(_SPARSE_ROWS if is_sparse else _DENSE_ROWS),
    ]
    kinds = {
        name: [layer for layer, its in enumerate(config["layer_types"]) if its == kind]
        for kind, (_, name) in _KINDS.items()
    }
    return InMegatron(
        rows,
        rows_for=_attention_rows,
        refusal=refusal,
        fields=_FIELDS,
        fused_norms=MEGATRON_NORM,
        norms_apart=() if is_sparse else ("input_layernorm", "pre_mlp_layernorm"),
        needs_te=True,
        sole_class=True,
        irregular=True,
        whole_pipeline=not is_sparse,
        filled=own.UNUSED if shares_keys else "",
        attention_names=kinds,
        numbers_layers=flag_field(config, own.DOUBLE_WIDE.name),
        config=_config,
        bridge=_bridge(is_sparse),
        with_tower=_with_towers,
    )
