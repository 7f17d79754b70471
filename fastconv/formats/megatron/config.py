"""The Hugging Face config of a Megatron checkpoint: rebuilt from its arguments, or given and checked against them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from fastconv.errors import FastconvError, listed
from fastconv.families import each_family, families_named_by
from fastconv.formats.base import Source
from fastconv.formats.folders import CONFIG, folder_config
from fastconv.formats.megatron.args import BUILT_IN_ROPE_FACTOR, MEGATRON, megatron_fields, padded_vocab, stated_args
from fastconv.formats.megatron.bridge import RUN_CONFIG, read_run_config
from fastconv.formats.megatron.stated import given_names, plain_args, stated, unknown_args
from fastconv.io.location import Location, is_listed
from fastconv.notes import Notes, Risk
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import Config, Model
from fastconv.settings.checks import (
    Entries,
    check_head_count,
    number_field,
    size_field,
)
from fastconv.settings.fields import names_in, read
from fastconv.settings.unknown import Names
from fastconv.settings.values import Settings

_REQUIRED_SIZES = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "max_position_embeddings")
# The tensors settle these, and have their own messages.
_NOT_COMPARED = ("ffn_hidden_size", "vocab_size", "untie_embeddings_and_output_weights", "mtp_num_layers")
# With another value the weights mean something else, even where their shapes fit.
_WEIGHT_LAYOUT = Names("""
    num_query_groups kv_channels rotary_interleaved layernorm_zero_centered_gamma multi_latent_attention
    attention_output_gate qk_head_dim v_head_dim linear_num_key_heads linear_num_value_heads
    moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size
""")
_LAYOUT_DEPENDS_ON = Names("""
    hidden_size num_attention_heads group_query_attention apply_layernorm_1p num_experts
    experimental_attention_variant
""")
_VOCAB_ADVICE = "State the true size with --config or --src-opt vocab_size=N."
_COMMON_TP_SIZES = (1, 2, 4, 8, 16)


class Saved(NamedTuple):
    """A checkpoint's arguments, which may be few or none."""

    args: Entries
    file: Location
    section: str = "args"

    @property
    def origin(self) -> str:
        return f"{self.file}: {self.section}"

    def error(self, message: object) -> FastconvError:
        return FastconvError(f"{self.file}: in {self.section}, {message}")


def read_saved(folder: Location, args: Mapping[Any, Any] | None, file: Location) -> Saved:
    """`args` are those in `file`. Megatron-Bridge's own file, if `folder` has it, comes first, as it does there."""
    path = folder / RUN_CONFIG
    if is_listed(path):
        return Saved(plain_args({**(args or {}), **read_run_config(path)}), path, "model")
    return Saved(plain_args(args or {}), file)


def source_config(source: Source, saved: Saved) -> tuple[Config, Settings | None]:
    """The given config; or else the one that the arguments describe, and the settings that it was made from."""
    settings = None
    if source.config is None and "hidden_size" in saved.args:
        try:
            config, settings = _rebuilt_config(source, saved)
        except FastconvError as error:
            raise saved.error(error) from None
    elif source.config is None and not (source.folder / CONFIG).exists():
        raise FastconvError(f"{saved.file}: no args describe the model. Pass its Hugging Face config with --config.")
    else:
        config = folder_config(source)
    if saved.args.get("num_attention_heads") is not None:
        check_head_count(config, saved.args["num_attention_heads"], f"{saved.origin}.num_attention_heads")
    family = next(families_named_by(config), None)
    named = names_in(megatron_fields(family.sample_model)) if family and MEGATRON in family.dialects else ()
    source.warn_of_unknown(saved.origin, unknown_args(saved.args, named))
    return config, settings


def _rebuilt_config(source: Source, saved: Saved) -> tuple[Config, Settings]:
    args = stated(saved.args)
    for name in _REQUIRED_SIZES:
        size_field(args, name)
    number_field(args, "layernorm_epsilon")
    args["vocab_size"] = source.options["vocab_size"] or args["vocab_size"]
    if args["vocab_size"] is None:
        raise FastconvError(
            "vocab_size is not set, so tokens cannot be told from padding. Pass --src-opt vocab_size=N or --config."
        )
    size_field(args, "vocab_size")
    found = _first_family(args, saved.args)
    if args["rope_scaling_factor"] != BUILT_IN_ROPE_FACTOR and saved.file.name != RUN_CONFIG:
        source.notes.refuse_unless_accepted(
            Risk.GUESSES,
            f"{saved.origin} has the rope factor {args['rope_scaling_factor']}, but Megatron's own training script "
            "always uses 8. Pass the config that the model was trained with as --config.",
        )
    source.notes.remarks.append("args record no token ids, so the config has none. To set them, pass --config.")
    return found


def _first_family(args: Entries, saved: Entries) -> tuple[Config, Settings]:
    """Arguments name no model type. The family is the first whose config, written out again, gives them all back."""
    misfits, errors = [], []
    for family in (family for family in each_family() if MEGATRON in family.dialects):
        try:
            settings = read(megatron_fields(family.sample_model), {**saved, **args})
            config = family.config_for(settings)
            again = stated_args(family.describe(config, f"as a {family.name} model", Headers("args")))
        except FastconvError as error:
            errors.append(error)
            continue
        misfit = [
            f"{name} is {value!r}, not {again[name]!r}"
            for name, value in args.items()
            if name not in _NOT_COMPARED and value != again[name]
        ]
        if not misfit:
            return config, settings
        misfits.append((family.name, misfit))
    if not misfits:
        raise errors[0]
    nearest, misfit = min(misfits, key=lambda pair: len(pair[1]))
    raise FastconvError(
        f"{listed(misfit)} as in {nearest}, the nearest family. To convert anyway, pass a config with --config."
    )


def check_weight_layout(args: Entries, model: Model, origin: str) -> None:
    """A given config may overrule what the model computes, but not how its weights are arranged."""
    own = stated({name: args[name] for name in (*_WEIGHT_LAYOUT, *_LAYOUT_DEPENDS_ON) if name in args})
    wanted = stated_args(model)
    for name in given_names(args):
        if name in _WEIGHT_LAYOUT and own[name] != wanted[name]:
            raise FastconvError(
                f"{origin}: {name} is {own[name]!r}, but a {model.family} model with this config has {wanted[name]!r}. "
                "The weights would be misread. Check that the config belongs to them."
            )


def check_vocabulary(args: Entries, config: Config, stored_rows: int, tp: int | None, notes: Notes) -> None:
    """Rows past the config's vocabulary are dropped as padding, unless something shows that they are more than that.

    tp: The size that the embedding was padded for, if the files show it.
    """
    kept, claimed = config.get("vocab_size"), args.get("vocab_size")
    if type(kept) is not int:
        return
    if type(claimed) is int and kept < claimed:
        fault = f"args.vocab_size is {claimed}, but only the config's {kept} rows are kept."
        notes.refuse_unless_accepted(Risk.LOST_WEIGHTS, f"{fault} {_VOCAB_ADVICE}")
        return
    multiple, tp = args.get("make_vocab_size_divisible_by"), tp or args.get("tensor_model_parallel_size")
    multiple = multiple if type(multiple) is int and multiple > 0 else 128
    sizes = [tp] if type(tp) is int and tp > 0 else _COMMON_TP_SIZES
    paddings = [padded_vocab(kept, multiple, size) for size in sizes]
    if stored_rows > paddings[0] and stored_rows not in paddings:
        notes.refuse_unless_accepted(
            Risk.LOST_WEIGHTS,
            f"the embedding has {stored_rows} rows, but a vocab_size of {kept} is padded to {paddings[0]}. "
            f"All past {kept} are dropped, and some may be trained. {_VOCAB_ADVICE}",
        )
