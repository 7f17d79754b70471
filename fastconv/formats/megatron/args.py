"""Megatron's arguments for a model, and the warnings about what they cannot say."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastconv.families.megatron_args import MEGATRON, SOFTMAX_ROUTER, Args, Translation, experts, period
from fastconv.formats.base import Target
from fastconv.formats.megatron.rank_files import CHECKPOINT_VERSION
from fastconv.formats.megatron.rope import rope_args, scaling_from
from fastconv.formats.megatron.rows import is_latent, layers_with, prediction_layers
from fastconv.formats.megatron.stated import plain_args, stated
from fastconv.io.dtypes import BF16, FP16
from fastconv.io.pickle_reader import Global, Instance
from fastconv.planning.dialect import Dialect
from fastconv.planning.layout import Layout
from fastconv.planning.model import Config, Model
from fastconv.settings.checks import size_field
from fastconv.settings.rope import describe_scaling, spelled_scaling
from fastconv.settings.unknown import unusual_settings

BUILT_IN_ROPE_FACTOR = 8.0  # pretrain_gpt.py does not pass rope_scaling_factor on to the model.
_LATENT_EPSILON = 1e-6  # transformers fixes it for the norms inside latent attention.
_SCORES_PER_GROUP = 2  # transformers ranks a group of experts by the sum of this many.


def padded_vocab(vocab: int, multiple: int, tp: int) -> int:
    return vocab + -vocab % (multiple * tp)


def translations(model: Model) -> Sequence[Translation]:
    """The family's. One that lists none has the usual router, if it has experts."""
    usual = (experts("num_experts"), SOFTMAX_ROUTER) if "expert" in model.counts else ()
    found: Sequence[Translation] = model.dialects.get(MEGATRON, Dialect()).settings.get("translations", usual)
    return found


def translated(translations: Sequence[Translation], args: Args) -> Config:
    return {name: value for translation in translations for name, value in translation.to_config(args).items()}


def model_args(model: Model) -> dict[str, Any]:
    """Those that define the model, whatever its layout."""
    config = model.config
    args = {
        "num_layers": model.size("layer"),
        "hidden_size": model.size("dim"),
        "ffn_hidden_size": size_field(config, "intermediate_size"),
        "swiglu": True,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config["rms_norm_eps"],
        "norm_epsilon": config["rms_norm_eps"],
        "max_position_embeddings": size_field(config, "max_position_embeddings"),
        "vocab_size": model.size("vocab"),
        "untie_embeddings_and_output_weights": not model.tied,
        "add_bias_linear": "attn_out.bias" in model.parts,
        "mtp_num_layers": len(prediction_layers(model)) or None,
        **rope_args(config, is_latent(model)),
        **_attention_args(model),
        **_expert_args(model),
    }
    for translation in translations(model):
        args |= translation.to_args(config)
    return args


def stated_args(model: Model) -> dict[str, Any]:
    return stated(plain_args(model_args(model)))


def _attention_args(model: Model) -> dict[str, Any]:
    parts = model.parts
    args: dict[str, Any] = {
        "num_attention_heads": model.size("head"),
        "group_query_attention": model.size("group") > 1,
        "num_query_groups": model.size("kv_head"),
        "kv_channels": model.size("channel"),
        "add_qkv_bias": "q.bias" in parts,
        "qk_layernorm": "q_norm.weight" in parts or is_latent(model),
    }
    if "q_gate.weight" in parts:
        args["attention_output_gate"] = True
    if "sinks" in parts:
        args["softmax_type"] = "learnable"
    if is_latent(model):
        rotary = model.size("kv_latent") - model.size("kv_rank")
        args |= {
            "multi_latent_attention": True,
            "q_lora_rank": model.size("q_rank") if "q_down.weight" in parts else None,
            "kv_lora_rank": model.size("kv_rank"),
            "qk_head_dim": model.size("qk_channel") - rotary,
            "qk_pos_emb_head_dim": rotary,
            "v_head_dim": model.size("channel"),
        }
    if "delta_q.weight" in parts:
        args |= {
            "experimental_attention_variant": "gated_delta_net",
            "linear_attention_freq": period(layers_with(model, "delta_q.weight"), model.size("layer")),
            "linear_conv_kernel_dim": model.size("conv_width"),
            "linear_key_head_dim": model.size("key_channel"),
            "linear_value_head_dim": model.size("value_channel"),
            "linear_num_key_heads": model.size("delta_head"),
            "linear_num_value_heads": model.size("delta_head") * model.size("delta_group"),
        }
    return args


def _expert_args(model: Model) -> dict[str, Any]:
    if "router.weight" not in model.parts:
        return {"num_experts": None}
    sparse = layers_with(model, "router.weight")
    flags = [int(layer in sparse) for layer in range(model.size("layer"))]
    args = {
        "num_experts": model.size("expert"),
        "moe_ffn_hidden_size": model.size("expert_ffn"),
        "moe_layer_freq": 1 if all(flags) else flags,
        "moe_router_pre_softmax": False,
    }
    if "router_correction" in model.parts:
        args["moe_router_enable_expert_bias"] = True
    if "shared_up.weight" in model.parts:
        args["moe_shared_expert_intermediate_size"] = model.size("shared_ffn")
    if "shared_router.weight" in model.parts:
        args["moe_shared_expert_gate"] = True
    return args


def common_entries(target: Target, spec: str) -> dict[str, object]:
    """What Megatron saves beside the weights. Its loader takes nothing but builtins, dtypes and a Namespace."""
    model, layout, iteration = target.model, target.layout, target.options["iteration"]
    multiple = target.options["make_vocab_size_divisible_by"]
    args = {
        **model_args(model),
        "make_vocab_size_divisible_by": multiple,
        "padded_vocab_size": padded_vocab(model.size("vocab"), multiple, layout.tp),
        "params_dtype": Global("torch", target.dtype.torch),
        "bf16": target.dtype == BF16,
        "fp16": target.dtype == FP16,
        "transformer_impl": "local" if spec == "local" else "transformer_engine",
        "tensor_model_parallel_size": layout.tp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": 1 if "expert_down.bias" in model.parts else layout.tp,
        **_pipeline_args(layout, len(prediction_layers(model))),
    }
    return {
        "args": Instance(Global("argparse", "Namespace"), state=args, called=False),
        "checkpoint_version": CHECKPOINT_VERSION,
        "iteration": iteration if isinstance(iteration, int) else 0,
    }


def _pipeline_args(layout: Layout, predictions: int) -> dict[str, Any]:
    args: dict[str, Any] = {
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
    }
    layers = layout.layers or ()
    if len(set(layers)) == 1:
        return args | {"num_layers_per_virtual_pipeline_stage": layers[0] if layout.vpp > 1 else None}
    if layout.vpp == 1 and all(layers) and len(set(layers[1:-1])) <= 1:
        return args | {"decoder_first_pipeline_num_layers": layers[0], "decoder_last_pipeline_num_layers": layers[-1]}
    chunks = "|".join("t" * count for count in layers)
    return args | {"pipeline_model_parallel_layout": f"E{chunks}{'m' * predictions}L"}


def warn_of_differences(target: Target) -> None:
    """Reads the arguments back, and reports whatever of the config does not return."""
    model, args = target.model, stated_args(target.model)
    own = translations(model)
    respelled = [name for translation in own for name in translation.respelled]
    lost = unusual_settings(model.config, translated(own, args), respelled)
    scaling = spelled_scaling(model.config)
    if scaling and scaling != scaling_from(args):
        lost.append(describe_scaling(scaling))
    target.warn_of_lost("Megatron's args", lost)

    warnings = target.notes.warnings
    warnings += differences_in_code(args)
    if args["rope_scaling_factor"] != BUILT_IN_ROPE_FACTOR:
        warnings.append(
            f"args hold the rope factor {args['rope_scaling_factor']}, but Megatron's own training script always "
            "uses 8. Pass rope_scaling_factor to GPTModel."
        )
    if args["position_embedding_type"] == "yarn" and not args["multi_latent_attention"]:
        warnings.append(
            "args hold the rope scaling yarn as Megatron-LM 0.20 names it. The training script of 0.16 has no such "
            "arguments: there, set the yarn_* fields of the TransformerConfig."
        )


def differences_in_code(args: Args) -> list[str]:
    """Where Megatron and transformers compute different things from the same settings."""
    found = []
    if args["multi_latent_attention"] and args["layernorm_epsilon"] != _LATENT_EPSILON:
        found.append(
            f"the norms inside latent attention have an epsilon of {args['layernorm_epsilon']} in Megatron, "
            f"but of {_LATENT_EPSILON} in transformers, whatever rms_norm_eps says."
        )
    groups = args["moe_router_group_topk"]
    if type(groups) is int and args["moe_router_topk"] // groups != _SCORES_PER_GROUP:
        found.append(
            f"Megatron ranks a group of experts by its {args['moe_router_topk'] // groups} best scores "
            f"(num_experts_per_tok over topk_group) and transformers by {_SCORES_PER_GROUP}, so they route differently."
        )
    return found
