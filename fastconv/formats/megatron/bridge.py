"""The arguments that a checkpoint has. Megatron-Bridge saves no `args`, but the same settings in `run_config.yaml`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.megatron.stated import plain_args
from fastconv.io.location import Location, is_listed
from fastconv.settings.checks import Config, Entries
from fastconv.settings.unknown import Names

RUN_CONFIG = "run_config.yaml"
SPEC = "transformer_layer_spec"

ARGS_NAMES = {
    "num_moe_experts": "num_experts",
    "seq_length": "max_position_embeddings",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "rope_scaling": "use_rope_scaling",
}
# Each argument's activation, and whether the MLP is gated.
ACTIVATIONS = {
    "swiglu": ("silu", True),
    "quick_geglu": ("quick_gelu", True),
    "geglu": ("fast_gelu", True),
    "squared_relu": ("squared_relu", False),
}
_SPECS = (SPEC, "hybrid_stack_spec", "mamba_stack_spec")
# These build their layers from the other settings alone.
_STOCK_SPECS = Names("""
    default_layer_spec local_layer_spec transformer_engine_*_spec get_gpt_decoder_block_spec get_gpt_layer_*
    get_transformer_block_with_experimental_attention_variant_spec get_default_*_stack_spec
""")
# Megatron-LM copies these from its arguments as they are, so only an edit makes the two differ.
_COPIED = ("swiglu", "rotary_base", "rotary_percent", "layernorm_epsilon", "moe_router_topk")
_OF_EVERY_CONFIG = Names("_* id2label label2id *dtype")  # What transformers adds to any config.


class SavedArgs(NamedTuple):
    """A checkpoint's arguments, which may be few or none, under Megatron-LM's names.

    vision: The tower's config in `run_config.yaml`, and `vision_class` the path of its class in transformers.
    disputed: The saved arguments that this file contradicts.
    """

    args: Entries
    file: Location
    section: str = "args"
    vision: Config | None = None
    vision_class: str = ""
    disputed: Sequence[str] = ()

    @property
    def origin(self) -> str:
        return f"{self.file}: {self.section}"


def read_saved(folder: Location, saved: Entries, file: Location) -> SavedArgs:
    """`saved` are those in `file`. They only fill the gaps of Megatron-Bridge's own file, if `folder` has that."""
    path = folder / RUN_CONFIG
    if not is_listed(path):
        return SavedArgs(plain_args(saved), file)
    from fastconv.io.yaml_files import read_yaml  # Importing YAML would slow every start.

    sections = read_yaml(path)
    model = sections.get("model")
    if not isinstance(model, dict):
        raise FastconvError(f"{path}: it has no model section. Restore the file, or remove it and pass --config.")
    if isinstance(model.get("transformer"), dict):
        model = model["transformer"] | model | {"transformer": None}
    args = {ARGS_NAMES.get(name, name): _named(value) for name, value in model.items() if name != "_target_"}
    if "share_embeddings_and_output_weights" in args:
        args["untie_embeddings_and_output_weights"] = not args.pop("share_embeddings_and_output_weights")
    if "activation_func" in args or "gated_linear_unit" in args:
        activation = args.pop("activation_func", "silu"), bool(args.pop("gated_linear_unit", True))
        args |= {name: activation == own for name, own in ACTIVATIONS.items()}
    if args.get("scale_factor"):  # Older providers of Llama 3.1 scale the rope themselves.
        args |= {"use_rope_scaling": True, "rope_scaling_factor": args.pop("scale_factor")}
    specs = [args.pop(name, None) for name in _SPECS]
    args[SPEC] = next((spec for spec in specs if spec and spec not in _STOCK_SPECS), None)
    if saved.get("max_position_embeddings"):  # The other is the length that was trained on.
        args.pop("max_position_embeddings", None)
    if "vocab_size" in args:
        args["vocab_size"] = _unpadded(args["vocab_size"], [saved, _section(sections, "tokenizer")])
    vision = _section(model, "vision_config")
    vision_class = str(vision.get("_target_", ""))[:200]
    return SavedArgs(
        plain_args({**saved, **args}), path, "model", _tower_config(vision), vision_class, _disputed(saved, args)
    )


def _disputed(saved: Entries, own: Entries) -> list[str]:
    in_both = [name for name in _COPIED if all(isinstance(side.get(name), int | float) for side in (saved, own))]
    return [f"{name}={saved[name]}" for name in in_both if saved[name] != own[name]]


def _section(sections: Entries, name: str) -> Entries:
    found = sections.get(name)
    return found if isinstance(found, dict) else {}


def _unpadded(size: object, witnesses: list[Entries]) -> object:
    """Megatron-LM gives its model the padded size. None if it is that, and nothing has the number of tokens."""
    padding = [witness for witness in witnesses if size is not None and witness.get("padded_vocab_size") == size]
    if not padding:
        return size
    return next((witness["vocab_size"] for witness in witnesses if witness.get("vocab_size")), None)


def _named(value: object) -> object:
    """A function or a class is saved as a mapping with its import path. Only its name is kept."""
    target = value.get("_target_") if isinstance(value, dict) else None
    return target.rpartition(".")[2] if isinstance(target, str) else value


def _tower_config(vision: Entries) -> Config:
    """Only what is flat, since the file's aliases may form circles."""

    def is_flat(value: object) -> bool:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return all(isinstance(item, str | int | float) for item in (items if isinstance(items, list) else [items]))

    own = {name: value for name, value in vision.items() if isinstance(name, str) and name not in _OF_EVERY_CONFIG}
    return {name: value for name, value in own.items() if is_flat(value)}
