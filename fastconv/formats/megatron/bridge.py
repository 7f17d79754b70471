"""Megatron-Bridge saves no `args`. Its `run_config.yaml` holds the same settings, some under other names."""

from __future__ import annotations

from typing import Any

from fastconv.errors import FastconvError
from fastconv.io.location import Location
from fastconv.settings.unknown import Names

RUN_CONFIG = "run_config.yaml"

_ARGS_NAMES = {
    "num_moe_experts": "num_experts",
    "seq_length": "max_position_embeddings",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "rope_scaling": "use_rope_scaling",
    "transformer_layer_spec": "spec",
}
_ACTIVATION_ARGS = {"silu": "swiglu", "quick_gelu": "quick_geglu"}  # With a gated MLP.
# These build their layers from the other settings alone.
_STOCK_SPECS = Names("""
    default_layer_spec local_layer_spec transformer_engine_*layer_spec get_gpt_decoder_block_spec get_gpt_layer_*
    get_transformer_block_with_experimental_attention_variant_spec
""")


def read_run_config(path: Location) -> dict[Any, Any]:
    """The model's settings, as Megatron-LM's arguments."""
    from fastconv.io.yaml_files import read_yaml  # Importing YAML would slow every start.

    model = read_yaml(path).get("model")
    if not isinstance(model, dict):
        raise FastconvError(f"{path}: it has no model section. Restore the file, or remove it and pass --config.")
    if isinstance(model.get("transformer"), dict):
        model = model["transformer"] | model | {"transformer": None}
    args = {_ARGS_NAMES.get(name, name): _named(value) for name, value in model.items() if name != "_target_"}
    if "share_embeddings_and_output_weights" in args:
        args["untie_embeddings_and_output_weights"] = not args.pop("share_embeddings_and_output_weights")
    if "activation_func" in args or "gated_linear_unit" in args:
        activation, gated = args.pop("activation_func", "silu"), args.pop("gated_linear_unit", True)
        args |= {name: bool(gated) and activation == function for function, name in _ACTIVATION_ARGS.items()}
    if args.get("scale_factor"):  # Older providers of Llama 3.1 scale the rope themselves.
        args |= {"use_rope_scaling": True, "rope_scaling_factor": args.pop("scale_factor")}
    if isinstance(args.get("spec"), str) and args["spec"] in _STOCK_SPECS:
        del args["spec"]
    return args


def _named(value: object) -> object:
    """A function or a class is saved as a mapping with its import path. Only its name is kept."""
    target = value.get("_target_") if isinstance(value, dict) else None
    return target.rpartition(".")[2] if isinstance(target, str) else value
