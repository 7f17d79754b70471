"""Writes the `run_config.yaml` from which Megatron-Bridge builds a model."""

from __future__ import annotations

import json
from dataclasses import replace

from fastconv.families.dialects import megatron as names
from fastconv.formats.base import Target
from fastconv.formats.megatron.args import FILLED, written_args
from fastconv.formats.megatron.bridge import ACTIVATIONS, ARGS_NAMES, RUN_CONFIG, SPEC
from fastconv.formats.megatron.hybrid import PATTERN, is_hybrid
from fastconv.formats.megatron.rows import dialect_of, has_tower
from fastconv.planning.plan import Document
from fastconv.settings.checks import Config, Entries
from fastconv.settings.unknown import Names

_MODELS = "megatron.bridge.models."
_STOCK_GPT = names.Bridge("gpt.model_config.BridgeGPT{}ModelConfig", "gpt.gpt_builder.GPTModelBuilder")
_STOCK_HYBRID = names.Bridge("hybrid.model_config.BridgeHybrid{}ModelConfig", "hybrid.BridgeHybridModelBuilder")
_STOCK_TRANSFORMER = "transformer_config.{}TransformerConfig"
_ARGS_ONLY = Names(f"""
    {" ".join(ACTIVATIONS)} untie_embeddings_and_output_weights group_query_attention norm_epsilon apply_layernorm_1p
    padded_vocab_size rotary_base_local {SPEC} {FILLED} mrope_interleaved num_layers_per_virtual_pipeline_stage
""")
# In the newer form these stay outside `transformer`.
_OUTER = Names("""
    vocab_size make_vocab_size_divisible_by should_pad_vocab seq_length share_embeddings_and_output_weights
    position_embedding_type rotary_base rotary_percent rope_scaling* seq_len_interpolation_factor hybrid_layer_pattern
    *_spec
""")
_OF_TOWERS = Names("*_token_id *_config")
# Training reads these to learn what it may resume.
_CHECKPOINT = {"save_optim": False, "save_rng": False, "fully_parallel_save": True, "ckpt_format": "torch_dist"}


def run_config_files(folder: str, target: Target, spec: str) -> list[Document]:
    """It describes a model with one stage."""
    import yaml  # Importing it would slow every start.

    args = written_args(target, spec, replace(target.model.unsharded, tp=target.layout.tp))
    dialect, stock = dialect_of(target.model), _STOCK_HYBRID if is_hybrid(args) else _STOCK_GPT
    own = dialect.with_tower(dialect.bridge) if has_tower(target.model) else dialect.bridge
    if is_hybrid(args) != (dialect.model_class == names.HYBRID):
        own = names.Bridge()
        if has_tower(target.model):
            target.notes.remarks.append(f"Megatron-Bridge 0.8 builds another class, so there is no {RUN_CONFIG}.")
            return []
    entries = _entries(target, args)
    if own.spec:
        entries["hybrid_stack_spec" if PATTERN in entries else SPEC] = names.imported(_MODELS + own.spec)
    entries |= own.entries(target.model, args)
    if own.provider:
        model = {"_target_": _MODELS + own.provider, **entries, "activation_func": _provider_activation(args)}
    else:
        kind = "MLA" if args.get("multi_latent_attention") else ""
        # Each class takes the entries that it knows. Families differ in where they keep a tower's.
        inner = {name: value for name, value in entries.items() if name not in _OUTER or name in _OF_TOWERS}
        model = {
            "_target_": _MODELS + (own.config or stock.config.format(kind)),
            "_builder_": _MODELS + (own.builder or stock.builder),
            "transformer": {"_target_": _MODELS + (own.transformer or _STOCK_TRANSFORMER.format(kind)), **inner},
            **{name: value for name, value in entries.items() if name in _OUTER or name in _OF_TOWERS},
        }
    text = yaml.safe_dump(json.loads(json.dumps({"model": model, "checkpoint": _CHECKPOINT})))  # Without aliases.
    return [Document(f"{folder}/{RUN_CONFIG}", text.encode())]


def _activation(args: Entries) -> tuple[str, bool]:
    return next(activation for name, activation in ACTIVATIONS.items() if args.get(name))


def _provider_activation(args: Entries) -> Config:
    name, _ = _activation(args)
    return names.imported("torch.nn.functional.silu" if name == "silu" else f"megatron.core.activations.{name}")


def _entries(target: Target, args: Entries) -> Config:
    own_names = {arg: name for name, arg in ARGS_NAMES.items()}
    entries = {own_names.get(name, name): value for name, value in args.items() if name not in _ARGS_ONLY}
    entries["activation_func"], entries["gated_linear_unit"] = _activation(args)
    dtype = f"torch.{target.dtype.torch}"
    return entries | {
        "share_embeddings_and_output_weights": not args["untie_embeddings_and_output_weights"],
        "should_pad_vocab": args["vocab_size"] % target.layout.tp > 0,
        "params_dtype": names.imported(dtype),
        "autocast_dtype": names.imported(dtype),
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "moe_grouped_gemm": args["transformer_impl"] != "local",
    }
