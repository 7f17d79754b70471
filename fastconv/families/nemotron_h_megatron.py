"""Nemotron-H in Megatron: a `HybridModel` whose pattern is the config's own, with MLPs that have no gate."""

from __future__ import annotations

from dataclasses import replace

from fastconv.families.blocks import Block, Dialect, megatron
from fastconv.planning.model import Config
from fastconv.planning.table import Row, linear
from fastconv.settings import known
from fastconv.settings.checks import Entries, any_field
from fastconv.settings.fields import Field, field
from fastconv.settings.values import Role, Setting, Settings, Values

LETTERS = Setting("hybrid_override_pattern", any_field, role=Role.SHOWN)
PREDICTION_LETTERS = Setting("mtp_hybrid_override_pattern", any_field, role=Role.SHOWN)
LATENT_WIDTH = known.size("moe_latent_size", None)


def mlp_rows(module: str, kind: str, side: str = "dim") -> list[Row]:
    return [
        *linear(f"{module}.linear_fc1", f"{kind}up", f"[{kind}ffn]", side),
        *linear(f"{module}.linear_fc2", f"{kind}down", side, f"[{kind}ffn]"),
    ]


def expert_rows(side: str) -> list[Row]:
    """`side` is the width in which the routed experts work."""
    return [
        Row(f"{megatron.MLP}.router.weight", "router.weight", "route dim"),
        Row(f"{megatron.MLP}.router.expert_bias", "router_correction", "route"),
        Row(f"{megatron.MLP}.fc1_latent_proj.weight", "latent_in.weight", f"{side} dim"),
        Row(f"{megatron.MLP}.fc2_latent_proj.weight", "latent_out.weight", f"dim {side}"),
        *mlp_rows(f"{megatron.MLP}.experts.{megatron.ONE_EXPERT}", "expert_", side),
        *mlp_rows(f"{megatron.MLP}.shared_experts", "shared_"),
    ]


def in_prediction_layer(layer: Block, number: int) -> dict[str, Dialect]:
    key = f"mtp.layers.0.mtp_model_layer.layers.{number}"
    return {
        name: Dialect([replace(row, key=row.key.replace(megatron.LAYER, key)) for row in dialect.rows])
        for name, dialect in layer.dialects.items()
        if name in (megatron.PLAIN, megatron.DIST)
    }


def _read_activation(args: Entries, settings: Settings) -> Values:
    return {known.ACTIVATION: "relu2" if args["squared_relu"] else "another than relu2"}


def _config(args: Entries) -> Config:
    """A config has the sizes of experts even if no layer has any."""
    own = {
        "mtp_hybrid_override_pattern": args["mtp_hybrid_override_pattern"],
        "num_nextn_predict_layers": args["mtp_num_layers"] or 0,
        "n_routed_experts": args.get("num_experts"),
        "n_shared_experts": 1,
        "num_experts_per_tok": args.get("moe_router_topk"),
        "moe_intermediate_size": args.get("moe_ffn_hidden_size"),
        "moe_shared_expert_intermediate_size": args.get("moe_shared_expert_intermediate_size"),
        "moe_latent_size": args.get("moe_latent_size"),
        "routed_scaling_factor": args.get("moe_router_topk_scaling_factor"),
        "use_conv_bias": True,
    }
    return {name: value for name, value in own.items() if value is not None}


def _write_prediction(settings: Settings) -> Entries:
    letters = settings[PREDICTION_LETTERS]
    return {"mtp_hybrid_override_pattern": letters} if letters else {}


_FIELDS = (
    field("hybrid_layer_pattern", LETTERS),
    Field("mtp_hybrid_override_pattern", write=_write_prediction),
    field("moe_latent_size", LATENT_WIDTH, quiet=True),
    Field("is_hybrid_model", write=lambda _: {"is_hybrid_model": True}),
    Field(
        "swiglu squared_relu", _read_activation, lambda _: {"swiglu": False, "squared_relu": True}, [known.ACTIVATION]
    ),
)
_TRAITS = {
    "model_class": megatron.HYBRID,
    "sole_class": True,
    "whole_layers": True,
    "irregular": True,
    "config": _config,
}
_HOSTS = {"self_attention.linear_qkv": "input_layernorm", "mlp.linear_fc1": "pre_mlp_layernorm"}
MEGATRON = {
    megatron.PLAIN: Dialect(settings=_TRAITS, fields=_FIELDS),
    megatron.TE: megatron.fused_norms(_HOSTS),
    megatron.LOCAL: megatron.TE_ONLY,
}
