"""Mistral's `params.json`."""

from __future__ import annotations

from fastconv.errors import FastconvError
from fastconv.formats.meta.params import PARAMS
from fastconv.notes import Notes, Risk
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, any_field, number_field, size_field
from fastconv.settings.fields import Field, field, named, names_in, read, read_only
from fastconv.settings.rope import ORIGINAL, normalized, scaling_of
from fastconv.settings.unknown import switched_on
from fastconv.settings.values import Setting, Settings, Values, by_layer

_EXPERTS = ("num_experts", "num_experts_per_tok")
_YARN = {"factor": "factor", ORIGINAL: ORIGINAL, "beta": "beta_fast", "alpha": "beta_slow"}
_USUAL_CONTEXT = 131072  # That of a Mistral's config.
_HARMLESS = ("max_batch_size", "dtype", "model_type")
_OTHER_LAYOUTS = ("quantization", "quantization_config", "vision_encoder", "multimodal", "lora", "qk_nope_head_dim")


def _section(params: Entries, name: str) -> Config:
    section = params.get(name) or {}
    if not isinstance(section, dict):
        raise FastconvError(f"{name} is {section!r}, but must be an object.")
    return section


def _read_window(params: Entries, settings: Settings) -> Values:
    """A list is a pattern that repeats over the layers."""
    count, value = settings[known.LAYERS], params.get("sliding_window") or params.get("_sliding_window") or None
    pattern = value if isinstance(value, list) else [value]
    sizes = [None if size is None else size_field({"sliding_window": size}, "sliding_window") for size in pattern]
    if len(set(sizes) - {None}) > 1 or count % len(pattern):
        raise FastconvError(f"sliding_window is {value!r}, but must have one size, and repeat over {count} layers.")
    return {known.WINDOW: by_layer(sizes * (count // len(pattern)))}


def _write_window(settings: Settings) -> Entries:
    sizes = settings.each(known.WINDOW)
    if not any(sizes):
        return {}
    return {"sliding_window": sizes[0] if len(set(sizes)) == 1 else sizes}


def _read_yarn(params: Entries, settings: Settings) -> Values:
    yarn = _section(params, "yarn")
    if not yarn:
        return {known.ROPE_SCALING: None}
    scaling: Config = {"rope_type": "yarn", "factor": number_field(yarn, "factor")}
    scaling |= {theirs: number_field(yarn, name) for name, theirs in _YARN.items() if name in yarn}
    if not yarn.get("apply_scale", True):
        scaling["attention_factor"] = 1.0
    return {known.ROPE_SCALING: normalized(scaling, settings.values.get(known.CONTEXT, _USUAL_CONTEXT))}


def _write_yarn(settings: Settings) -> Entries:
    scaling = scaling_of(settings, "yarn")
    if not scaling:
        return {}
    yarn = {name: scaling[theirs] for name, theirs in _YARN.items()}
    return {"yarn": yarn | {"apply_scale": scaling.get("attention_factor") != 1}}


def _read_experts(params: Entries, settings: Settings) -> Values:
    moe = _section(params, "moe")
    if not moe:
        return {}
    count, chosen = (size_field(moe, name) for name in _EXPERTS)
    width = settings[known.MLP_WIDTH]
    return {known.SPARSE: True, known.EXPERTS: count, known.EXPERTS_PER_TOKEN: chosen, known.EXPERT_WIDTH: width}


def _write_experts(settings: Settings) -> Entries:
    if not settings[known.SPARSE]:
        return {}
    moe = {"num_experts": settings[known.EXPERTS], "num_experts_per_tok": settings[known.EXPERTS_PER_TOKEN]}
    return {"hidden_dim": settings[known.EXPERT_WIDTH], "moe": moe}


FIELDS = (
    field("dim",                     known.WIDTH),
    field("n_layers",                known.LAYERS),
    field("head_dim",                known.HEAD_SIZE),
    field("hidden_dim",              known.MLP_WIDTH),
    field("n_heads",                 known.HEADS),
    field("n_kv_heads",              known.KV_HEADS),
    field("norm_eps",                known.EPSILON),
    field("vocab_size",              known.VOCABULARY),
    field("rope_theta",              known.ROPE_BASE),
    read_only(field("max_seq_len",   known.CONTEXT)),
    field("max_position_embeddings", known.CONTEXT),
    field("tied_embeddings",         known.TIED, quiet=True),
    read_only(field("activation",    known.ACTIVATION)),
    *named(Setting("llama_4_scaling", any_field), quiet=True),
    Field("moe", _read_experts, _write_experts),
    Field("sliding_window _sliding_window", _read_window, _write_window),
    Field("yarn", _read_yarn, _write_yarn),
)  # fmt: skip


def unknown_params(params: Entries) -> list[str]:
    """Refuses those that mark other tensors."""
    for name in _OTHER_LAYOUTS:
        if params.get(name):
            raise FastconvError(f"{name} marks a layout that fastconv does not read. Use the Hugging Face files.")
    found = switched_on(params, names_in(FIELDS), _HARMLESS)
    found += switched_on(_section(params, "moe"), _EXPERTS)
    found += switched_on(_section(params, "yarn"), _YARN, ["apply_scale"])
    return found


def settings_from(params: Entries, notes: Notes) -> Settings:
    for name in ("dim", "n_layers", "n_heads", "hidden_dim", "vocab_size"):
        size_field(params, name)
    number_field(params, "norm_eps")
    settings = read(FIELDS, params, {known.KV_HEADS: params["n_heads"], known.FIRST_TOKEN: 1, known.END_TOKENS: 2})
    if known.ROPE_BASE in settings:
        return settings
    # Two releases leave it out: Mistral 7B, which has a window, and the first Mixtral, which has none.
    has_window = settings[known.WINDOW] is not None
    base = 1e4 if has_window else 1e6
    message = f"{PARAMS} has no rope_theta, so {base:g} is used. To choose, add it or pass --config."
    if has_window == settings[known.SPARSE]:
        notes.refuse_unless_accepted(Risk.GUESSES, message)
    else:
        notes.remarks.append(message)
    return settings | {known.ROPE_BASE: base}
