"""Megatron's arguments for a model, and the settings that arguments state."""

from __future__ import annotations

from typing import Any

from fastconv.families.dialects.megatron import HYBRID
from fastconv.formats.base import Target
from fastconv.formats.megatron.bridge import SPEC
from fastconv.formats.megatron.fields import FIELDS
from fastconv.formats.megatron.hybrid import PATTERN, paired, staged
from fastconv.formats.megatron.rank_files import CHECKPOINT_VERSION
from fastconv.formats.megatron.rows import dialect_of, model_class, prediction_layers
from fastconv.formats.megatron.stated import USUAL, given, plain_args, stated
from fastconv.io.dtypes import BF16, FP16
from fastconv.io.pickle_reader import Global, Instance
from fastconv.planning.layout import Layout
from fastconv.planning.model import Model
from fastconv.settings.checks import Entries, any_field
from fastconv.settings.fields import Fields, names_in, read, written
from fastconv.settings.values import Setting, Settings

FILLED = "checkpoint_has_filler"  # So that reading leaves it out again. Megatron ignores this.
BUILT_IN_ROPE_FACTOR = 8.0  # pretrain_gpt.py does not pass rope_scaling_factor on to the model.
# For the arguments that no field accounts for, so that a change to one is seen too.
_OTHERS = {name: Setting(name, any_field, value) for name, value in USUAL.items()}


def padded_vocab(vocab: int, multiple: int, tp: int) -> int:
    return vocab + -vocab % (multiple * tp)


def megatron_fields(model: Model) -> Fields:
    return (*FIELDS, *dialect_of(model).fields)


def model_args(model: Model) -> dict[str, Any]:
    """Those that define the model, whatever its layout."""
    return written(megatron_fields(model), model.settings) | {"mtp_num_layers": len(prediction_layers(model)) or None}


def stated_args(model: Model) -> dict[str, Any]:
    return stated(plain_args(model_args(model)))


def settings_in(args: Entries, model: Model) -> Settings:
    """What the arguments state. Converters save only a few, so any others are taken to be the model's."""
    fields, whole = megatron_fields(model), stated_args(model) | given(plain_args(args))
    named = names_in(fields)
    others = {setting: whole[name] for name, setting in _OTHERS.items() if name not in named}
    return read(fields, whole) | others


def written_args(target: Target, spec: str, layout: Layout) -> dict[str, Any]:
    """All arguments, for the class that is written and for this layout."""
    model, multiple = target.model, target.options["make_vocab_size_divisible_by"]
    dialect, args = dialect_of(model), model_args(model)
    if model_class(model, target.options) == HYBRID and not dialect.whole_layers:
        args = paired(args, stated_args(model))
    args["pipeline_model_parallel_size"] = layout.pp
    args["virtual_pipeline_model_parallel_size"] = layout.vpp if layout.vpp > 1 else None
    if PATTERN in args:
        args[PATTERN] = staged(args, layout)
    else:
        args |= _pipeline_args(layout, len(prediction_layers(model)))
    if dialect.bridge.spec:
        args[SPEC] = dialect.bridge.spec.rpartition(".")[2]
    if dialect.filled and dialect.filled not in model.optional:
        args[FILLED] = True
    return args | {
        "make_vocab_size_divisible_by": multiple,
        "padded_vocab_size": padded_vocab(model.size("vocab"), multiple, layout.tp),
        "bf16": target.dtype == BF16,
        "fp16": target.dtype == FP16,
        "transformer_impl": "local" if spec == "local" else "transformer_engine",
        "tensor_model_parallel_size": layout.tp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": 1 if dialect.whole_experts else layout.tp,
    }


def common_entries(target: Target, spec: str) -> dict[str, object]:
    """What Megatron saves beside the weights. Its loader takes nothing but builtins, dtypes and a Namespace."""
    args = written_args(target, spec, target.layout) | {"params_dtype": Global("torch", target.dtype.torch)}
    iteration = target.options["iteration"]
    return {
        "args": Instance(Global("argparse", "Namespace"), state=args, called=False),
        "checkpoint_version": CHECKPOINT_VERSION,
        "iteration": iteration if isinstance(iteration, int) else 0,
    }


def _pipeline_args(layout: Layout, predictions: int) -> dict[str, Any]:
    layers = layout.layers or ()
    if len(set(layers)) == 1:
        return {"num_layers_per_virtual_pipeline_stage": layers[0] if layout.vpp > 1 else None}
    if layout.vpp == 1 and all(layers) and len(set(layers[1:-1])) <= 1:
        return {"decoder_first_pipeline_num_layers": layers[0], "decoder_last_pipeline_num_layers": layers[-1]}
    chunks = "|".join("t" * count for count in layers)
    return {"pipeline_model_parallel_layout": f"E{chunks}{'m' * predictions}L"}


def script_caveats(args: Entries) -> list[str]:
    """Where Megatron's own training script departs from what `stated` arguments say."""
    found = []
    if args["rope_scaling_factor"] != BUILT_IN_ROPE_FACTOR:
        found.append(
            f"args hold the rope factor {args['rope_scaling_factor']}, but Megatron's own training script always "
            "uses 8. Pass rope_scaling_factor to GPTModel."
        )
    if args["position_embedding_type"] == "yarn" and not args["multi_latent_attention"]:
        found.append(
            "args hold the rope scaling yarn as Megatron-LM 0.20 names it. The training script of 0.16 has no such "
            "arguments: there, set the yarn_* fields of the TransformerConfig."
        )
    return found
