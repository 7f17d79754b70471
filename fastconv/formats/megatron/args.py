"""Megatron's training arguments, to and from a Hugging Face config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fastconv.errors import FastconvError
from fastconv.families.config import (
    LLAMA3_ROPE,
    check_head_count,
    describe_scaling,
    number_field,
    rope_scaling,
    size_field,
    unusual_settings,
)
from fastconv.formats.base import Notes, Source, Target
from fastconv.formats.folders import CONFIG, folder_config
from fastconv.formats.megatron.rank_files import CHECKPOINT_VERSION
from fastconv.io.dtypes import BF16, FP16
from fastconv.io.pickle_reader import Global, Instance, kind_of
from fastconv.planning.layout import Layout
from fastconv.planning.model import Config

Args = Mapping[str, Any]

_LLAMA = {"swiglu": True, "normalization": "RMSNorm", "position_embedding_type": "rope", "rotary_percent": 1.0}
# With any other value the weights mean something else, even where their shapes fit.
_WEIGHT_LAYOUT = {
    "rotary_interleaved": False,
    "layernorm_zero_centered_gamma": False,
    "apply_layernorm_1p": False,
    "multi_latent_attention": False,
    "attention_output_gate": False,
    "moe_mlp_glu_interleave_size": None,
}
# With any other value the model computes what no config of these families can say.
_COMPUTATION = {
    **_LLAMA,
    "apply_residual_connection_post_layernorm": False,
    "softmax_type": "vanilla",
    "qk_l2_norm": False,
    "no_rope_freq": None,
    "window_attn_skip_freq": None,
    "glu_linear_offset": 0.0,
    "activation_func_clamp_value": None,
    "use_mup": False,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
    "moe_router_group_topk": None,
    "moe_apply_probs_on_input": False,
}
_SAME_WINDOW_IN_EVERY_LAYER = ("mistral", "mixtral", "qwen3_moe")
_BUILT_IN_ROPE_FACTOR = 8.0  # pretrain_gpt.py does not pass rope_scaling_factor on to the model.


def padded_vocab(vocab: int, multiple: int, tp: int) -> int:
    return vocab + -vocab % (multiple * tp)


def source_config(source: Source, saved: Args | None, origin: object) -> Config:
    """The given config, checked against `args`, or else the one that `args` describe."""
    args = _plain_args(saved or {})
    try:
        _require(args, _WEIGHT_LAYOUT, "fastconv has no table for such weights.")
        if source.config is None and "hidden_size" in args:
            _require(args, _COMPUTATION, "No Hugging Face config says that. To convert anyway, pass one with --config.")
            return _config_from(args, source.options["vocab_size"], source.notes)
    except FastconvError as error:
        raise FastconvError(f"{origin}: in args, {error}") from None
    if source.config is None and not (source.folder / CONFIG).exists():
        raise FastconvError(f"{origin}: no args describe the model. Pass its Hugging Face config with --config.")
    config = folder_config(source)
    if "num_attention_heads" in args:
        check_head_count(config, args["num_attention_heads"], f"{origin}: args.num_attention_heads")
    stated, kept = args.get("vocab_size"), config.get("vocab_size")
    if type(stated) is int and type(kept) is int and kept < stated:
        source.notes.warnings.append(f"args.vocab_size is {stated}, but only the config's {kept} rows are kept.")
    return config


def stated_config(saved: Args, vocab: int) -> Config:
    """What `args` say of the model, and nothing of its training. `vocab` serves if they have none."""
    args = _plain_args(saved)
    if "hidden_size" not in args:
        return {}
    config = _config_from(args, args.get("vocab_size", vocab), Notes())
    config["head_dim"] = config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]
    return {"sliding_window": None} | config | {name: args.get(name, usual) for name, usual in _COMPUTATION.items()}


def _plain_args(saved: Args) -> Args:
    return {name: _plain(value) for name, value in saved.items() if value is not None}


def _plain(value: object) -> object:
    """Scalars and pairs of them as they are, and for anything else the name of its type."""
    if isinstance(value, list | tuple) and len(value) == 2 and all(type(item) is int for item in value):
        return tuple(value)
    return value if isinstance(value, str | int | float) else kind_of(value)


def _require(args: Args, values: Args, advice: str) -> None:
    for name, value in values.items():
        if args.get(name, value) != value:
            raise FastconvError(f"{name} is {args[name]!r}, not {value!r}. {advice}")


def _config_from(args: Args, vocab: int | None, notes: Notes) -> Config:
    vocab = vocab or args.get("vocab_size")
    if vocab is None:
        raise FastconvError(
            "vocab_size is not set, so tokens cannot be told from padding. Pass --src-opt vocab_size=N or --config."
        )
    heads = size_field(args, "num_attention_heads")
    epsilon = "layernorm_epsilon" if "layernorm_epsilon" in args else "norm_epsilon"
    config = {
        "hidden_size": size_field(args, "hidden_size"),
        "intermediate_size": size_field(args, "ffn_hidden_size"),
        "num_hidden_layers": size_field(args, "num_layers"),
        "num_attention_heads": heads,
        "num_key_value_heads": size_field(args, "num_query_groups") if args.get("group_query_attention") else heads,
        "head_dim": args.get("kv_channels"),
        "vocab_size": vocab,
        "rms_norm_eps": number_field(args, epsilon),
        "max_position_embeddings": size_field(args, "max_position_embeddings"),
        "rope_theta": float(number_field({"rotary_base": 10000, **args}, "rotary_base")),
        "rope_scaling": _scaling_from(args, notes),
        "tie_word_embeddings": not args.get("untie_embeddings_and_output_weights"),
    }
    notes.warnings.append("args record no token ids, so the config has none. To set them, pass --config.")
    return config | _family_from(args)


def _scaling_from(args: Args, notes: Notes) -> dict[str, Any] | None:
    linear = "rotary_seq_len_interpolation_factor"
    if not args.get("use_rope_scaling"):
        return {"rope_type": "linear", "factor": float(number_field(args, linear))} if linear in args else None
    _require(args, {linear: None}, "A Hugging Face config cannot combine it with use_rope_scaling.")
    factor = float(number_field({"rope_scaling_factor": _BUILT_IN_ROPE_FACTOR, **args}, "rope_scaling_factor"))
    if factor != _BUILT_IN_ROPE_FACTOR:
        notes.warnings.append(
            f"the config gets the rope factor {factor} from args, but Megatron's own training script always uses 8."
        )
    return {**LLAMA3_ROPE, "factor": factor}


def _family_from(args: Args) -> Config:
    """`args` have no model type, so the features decide."""
    window, biases = args.get("window_size"), bool(args.get("add_bias_linear"))
    if window is not None and not (isinstance(window, tuple) and window[1] == 0):
        raise FastconvError(f"window_size is {window!r}, which is not a causal window. Pass a config with --config.")
    # Megatron counts the tokens before the current one, and transformers includes it.
    sliding = {"sliding_window": window[0] + 1} if window and window[0] >= 0 else {}
    qwen = {**sliding, "use_sliding_window": True, "max_window_layers": 0} if sliding else {}
    if args.get("num_experts"):
        width = args.get("moe_ffn_hidden_size", args["ffn_hidden_size"])
        experts = {"num_local_experts": args["num_experts"], "num_experts_per_tok": size_field(args, "moe_router_topk")}
        if args.get("qk_layernorm"):
            routing = {"moe_intermediate_size": width, "norm_topk_prob": not args.get("moe_router_pre_softmax")}
            return {"model_type": "qwen3_moe", **experts, **routing, **qwen}
        _require(args, {"moe_router_pre_softmax": False}, "Mixtral does not route that way. Pass --config to go on.")
        return {"model_type": "mixtral", "intermediate_size": width, **experts, **sliding}
    if args.get("qk_layernorm"):
        return {"model_type": "qwen3", **qwen}
    if args.get("add_qkv_bias") and not biases:
        return {"model_type": "qwen2", **qwen}
    if sliding:
        return {"model_type": "mistral", **sliding}
    return {"model_type": "llama", "attention_bias": biases, "mlp_bias": biases}


def common_entries(target: Target) -> dict[str, object]:
    """What Megatron saves beside the weights. Its loader takes nothing but builtins, dtypes and a Namespace."""
    iteration = target.options["iteration"]
    return {
        "args": Instance(Global("argparse", "Namespace"), state=args_for(target), called=False),
        "checkpoint_version": CHECKPOINT_VERSION,
        "iteration": iteration if isinstance(iteration, int) else 0,
    }


def args_for(target: Target) -> dict[str, Any]:
    model, config, layout, options = target.model, target.config, target.layout, target.options
    multiple, theta = options["make_vocab_size_divisible_by"], config["rope_theta"]
    args = {
        **_LLAMA,
        "num_layers": model.size("layer"),
        "hidden_size": model.size("dim"),
        "ffn_hidden_size": size_field(config, "intermediate_size"),
        "num_attention_heads": model.size("head"),
        "group_query_attention": model.size("group") > 1,
        "num_query_groups": model.size("kv_head"),
        "kv_channels": model.size("channel"),
        "layernorm_epsilon": config["rms_norm_eps"],
        "norm_epsilon": config["rms_norm_eps"],
        "max_position_embeddings": config["max_position_embeddings"],
        "rotary_base": int(theta) if theta == int(theta) else theta,
        "untie_embeddings_and_output_weights": not model.ties,
        "add_bias_linear": "down.bias" in model.parts,
        "add_qkv_bias": "q.bias" in model.parts,
        "qk_layernorm": "q_norm.weight" in model.parts,
        "vocab_size": model.size("vocab"),
        "make_vocab_size_divisible_by": multiple,
        "padded_vocab_size": padded_vocab(model.size("vocab"), multiple, layout.tp),
        "params_dtype": Global("torch", target.dtype.torch),
        "bf16": target.dtype == BF16,
        "fp16": target.dtype == FP16,
        "transformer_impl": "local" if options["norm_names"] == "local" else "transformer_engine",
        "num_experts": model.counts.get("expert"),
        **_position_args(target),
        **_parallel_args(layout),
    }
    if "expert" in model.counts:
        args |= {
            "moe_ffn_hidden_size": model.size("expert_ffn"),
            "moe_router_topk": size_field(config, "num_experts_per_tok"),
            "moe_router_pre_softmax": model.family == "qwen3_moe" and not config["norm_topk_prob"],
        }
    return args


def _position_args(target: Target) -> dict[str, Any]:
    """Rope scaling and the attention window. Warns of whatever `args` cannot hold."""
    config, args = target.config, dict[str, Any](use_rope_scaling=False)
    lost, scaling = unusual_settings(config), rope_scaling(config)
    window = f"sliding_window={config.get('sliding_window')}"
    if window in lost and target.model.family in _SAME_WINDOW_IN_EVERY_LAYER:
        lost.remove(window)
        args["window_size"] = (size_field(config, "sliding_window") - 1, 0)
    if scaling and scaling == {**LLAMA3_ROPE, "factor": scaling.get("factor")}:
        args |= {"use_rope_scaling": True, "rope_scaling_factor": number_field(scaling, "factor")}
        if scaling["factor"] != _BUILT_IN_ROPE_FACTOR:
            target.notes.warnings.append(
                f"args hold the rope factor {scaling['factor']}, but Megatron's own training script always uses 8. "
                "Pass rope_scaling_factor to GPTModel."
            )
    elif scaling and scaling["rope_type"] == "linear":
        args["rotary_seq_len_interpolation_factor"] = number_field(scaling, "factor")
    elif scaling:
        lost.append(describe_scaling(scaling))
    target.warn_of_lost("Megatron's args", lost)
    return args


def _parallel_args(layout: Layout) -> dict[str, Any]:
    args: dict[str, Any] = {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.tp,
    }
    layers = layout.layers or ()
    if len(set(layers)) == 1:
        return args | {"num_layers_per_virtual_pipeline_stage": layers[0] if layout.vpp > 1 else None}
    if layout.vpp == 1 and all(layers) and len(set(layers[1:-1])) <= 1:
        return args | {"decoder_first_pipeline_num_layers": layers[0], "decoder_last_pipeline_num_layers": layers[-1]}
    return args | {"pipeline_model_parallel_layout": f"E{'|'.join('t' * count for count in layers)}L"}
