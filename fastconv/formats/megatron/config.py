"""The Hugging Face config of a Megatron checkpoint: rebuilt from its arguments, or given and checked against them."""

from __future__ import annotations

from collections.abc import Iterable

from fastconv.errors import FastconvError, listed
from fastconv.families import each_family, families_named_by, family_named
from fastconv.families.base import Family
from fastconv.families.dialects.megatron import HYBRID, InMegatron
from fastconv.formats.base import Source
from fastconv.formats.folders import CONFIG, folder_config
from fastconv.formats.megatron.args import BUILT_IN_ROPE_FACTOR, megatron_fields, padded_vocab, stated_args
from fastconv.formats.megatron.bridge import RUN_CONFIG, SPEC, SavedArgs
from fastconv.formats.megatron.hybrid import is_hybrid
from fastconv.formats.megatron.rows import dialect_of, has_tower
from fastconv.formats.megatron.stated import USUAL, given, stated, unknown_args
from fastconv.notes import Notes, Risk
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import Config, Model
from fastconv.settings import known
from fastconv.settings.checks import Entries, check_head_count, number_field, size_field
from fastconv.settings.compare import differences, same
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
    mamba_num_groups mamba_state_dim
    moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size
""")
_LAYOUT_DEPENDS_ON = Names("""
    hidden_size num_attention_heads group_query_attention apply_layernorm_1p num_experts
    experimental_attention_variant hybrid_layer_pattern hybrid_override_pattern squared_relu mamba_head_dim
""")
_VOCAB_ADVICE = "State the true size with --config or --src-opt vocab_size=N."
_COMMON_TP_SIZES = (1, 2, 4, 8, 16)


def text_config(config: Config) -> Config:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def _model_of(config: Config) -> Model | None:
    """None if the config is unsound, which is reported when the tensors are bound."""
    family = next(families_named_by(config), None)
    try:
        return family.describe(config, "", Headers("")) if family and family.sample else None
    except FastconvError:
        return None


def counts_halves(config: Config) -> bool:
    """Whether a `HybridModel` of this config counts the attention and the MLP as a layer each."""
    model = _model_of(config)
    return model is None or not dialect_of(model).whole_layers


def source_config(source: Source, saved: SavedArgs, wrapped: bool) -> tuple[Config, Settings | None]:
    """The given config; or else the one that the arguments describe, and the settings that it was made from.

    wrapped: Whether the tensors are those of a language model and a tower.
    """
    if saved.disputed:
        source.notes.refuse_unless_accepted(
            Risk.GUESSES,
            f"{saved.file} disagrees with the saved args, which have {', '.join(saved.disputed)}. "
            f"Correct one of them; otherwise {RUN_CONFIG} wins.",
        )
    settings = None
    wrapper = _wrapper(saved) if wrapped else None
    if source.config is None and "hidden_size" in saved.args and (wrapper or not wrapped):
        try:
            config, settings = _rebuilt_config(source, saved, wrapper)
        except FastconvError as error:
            raise FastconvError(f"{saved.file}: in {saved.section}, {error}") from None
    elif source.config is None and not (source.folder / CONFIG).exists():
        what = "the model's tower" if wrapped else "the model"
        raise FastconvError(f"{saved.file}: no args describe {what}. Pass its Hugging Face config with --config.")
    else:
        config = folder_config(source)
    if saved.args.get("num_attention_heads") is not None:
        check_head_count(text_config(config), saved.args["num_attention_heads"], f"{saved.origin}.num_attention_heads")
    if model := _model_of(config):
        named = names_in(megatron_fields(model)) | ({SPEC} if _has_spec(dialect_of(model), saved.args) else set())
        source.warn_of_unknown(saved.origin, unknown_args(saved.args, named))
    return config, settings


def _has_spec(dialect: InMegatron, args: Entries) -> bool:
    return bool((args.get(SPEC) or "") == dialect.bridge.spec.rpartition(".")[2])


def _wrapper(saved: SavedArgs) -> Family | None:
    """transformers keeps the class of a tower's config in a module that is named for the whole model."""
    modules = saved.vision_class.split(".")
    family = family_named(modules[2]) if len(modules) > 2 else None
    return family if family and family.sample and dialect_of(family.sample_model).rebuilt else None


def _config_for(family: Family, settings: Settings, args: Config, saved: SavedArgs) -> Config:
    model, idle = family.sample_model, {}
    if not settings[known.EXPERTS]:
        idle = {name: value for name, value in saved.args.items() if name.startswith(("moe_", "num_experts"))}
    config = family.config_for(settings) | dialect_of(model).config(args | idle)
    if not saved.vision_class or not has_tower(model):
        return config
    ids = {name: value for name, value in saved.args.items() if name.endswith("_token_id") and type(value) is int}
    text_ids = {name: ids.pop(name) for name in ("bos_token_id", "eos_token_id") if name in ids}
    architecture = saved.vision_class.rpartition(".")[2].replace("VisionConfig", "ForConditionalGeneration")
    outer = {"model_type": config.pop("model_type"), "architectures": [architecture], **ids}
    return outer | {"text_config": config | text_ids, "vision_config": saved.vision}


def _rebuilt_config(source: Source, saved: SavedArgs, wrapper: Family | None) -> tuple[Config, Settings]:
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
    families = (family for family in each_family() if InMegatron.format in family.dialects)
    found = _first_family([wrapper] if wrapper else families, args, saved)
    if args["rope_scaling_factor"] != BUILT_IN_ROPE_FACTOR and saved.file.name != RUN_CONFIG:
        source.notes.refuse_unless_accepted(
            Risk.GUESSES,
            f"{saved.origin} has the rope factor {args['rope_scaling_factor']}, but Megatron's own training script "
            "always uses 8. Pass the config that the model was trained with as --config.",
        )
    if wrapper is None:
        source.notes.remarks.append("args record no token ids, so the config has none. To set them, pass --config.")
    return found


def _first_family(families: Iterable[Family], args: Config, saved: SavedArgs) -> tuple[Config, Settings]:
    """Arguments name no model type. The family is one whose config, written out again, gives them all back.

    Among several, it is the first that has the same layer spec, loses no setting, and is built as the same class.
    """
    misfits, errors, fits = [], [], []
    for family in families:
        try:
            settings = read(megatron_fields(family.sample_model), args)
            config = _config_for(family, settings, args, saved)
            model = family.describe(config, f"as a {family.name} model", Headers("args"))
            again, lost = stated_args(model), differences(settings, model.settings)
        except FastconvError as error:
            errors.append(error)
            continue
        differing = [name for name in USUAL if name not in _NOT_COMPARED and not same(args[name], again[name])]
        if differing:
            misfits.append((family.name, [f"{name} is {args[name]!r}, not {again[name]!r}" for name in differing]))
            continue
        dialect = dialect_of(model)
        if not args["num_experts"] and "expert" in model.counts:  # In its prediction layer.
            continue
        flaws = not _has_spec(dialect, saved.args), bool(lost), is_hybrid(saved.args) != (dialect.model_class == HYBRID)
        if not any(flaws):
            return config, settings
        fits.append((flaws, (config, settings)))
    if fits:
        return min(fits, key=lambda fit: fit[0])[1]
    if not misfits:
        raise errors[0]
    nearest, misfit = min(misfits, key=lambda pair: len(pair[1]))
    raise FastconvError(
        f"{listed(misfit)} as in {nearest}, the nearest family. To convert anyway, pass a config with --config."
    )


def check_weight_layout(args: Entries, model: Model, origin: str) -> None:
    """A given config may overrule what the model computes, but not how its weights are arranged."""
    own = given({name: args[name] for name in (*_WEIGHT_LAYOUT, *_LAYOUT_DEPENDS_ON) if name in args})
    wanted = stated_args(model)
    for name in own:
        if name in _WEIGHT_LAYOUT and own[name] != wanted[name]:
            raise FastconvError(
                f"{origin}: {name} is {own[name]!r}, but a {model.family} model with this config has {wanted[name]!r}. "
                "The weights would be misread. Check that the config belongs to them."
            )


def check_vocabulary(args: Entries, config: Config, stored_rows: int, tp: int | None, notes: Notes) -> None:
    """Rows past the config's vocabulary are dropped as padding, unless something shows that they are more than that.

    tp: The size that the embedding was padded for, if the files show it.
    """
    kept, claimed = text_config(config).get("vocab_size"), args.get("vocab_size")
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
