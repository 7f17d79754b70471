"""Meta's `params.json`, and what each generation's code assumes beyond it."""

from __future__ import annotations

from typing import NamedTuple

from fastconv.errors import FastconvError, naming
from fastconv.formats.base import Options, Source, Target
from fastconv.io.dtypes import FP16, DType
from fastconv.io.json_files import read_json
from fastconv.notes import Risk
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, flag_field, number_field, size_field
from fastconv.settings.fields import Field, Fields, field, names_in, read, write_only, written
from fastconv.settings.rope import llama3_scaling, scaling_of
from fastconv.settings.unknown import Names, switched_on
from fastconv.settings.values import Settings, Values

PARAMS = "params.json"


class Version(NamedTuple):
    """What a generation's code assumes, and params.json does not say."""

    embedding: str  # Its pattern.
    context: int
    rope_factor: float
    fields: tuple[str, ...]  # Beyond Llama 1's. Older loaders reject any other.


_SINCE_2 = ("n_kv_heads", "ffn_dim_multiplier")
VERSIONS = {
    "1": Version("vocab [dim]", 2048, 8.0, ()),
    "2": Version("vocab [dim]", 4096, 8.0, _SINCE_2),
    "code": Version("vocab [dim]", 16384, 8.0, (*_SINCE_2, "rope_theta")),
    "3": Version("[vocab] dim", 8192, 8.0, (*_SINCE_2, "rope_theta")),
    "3.1": Version("[vocab] dim", 131072, 8.0, (*_SINCE_2, "rope_theta", "use_scaled_rope")),
    "3.2": Version("[vocab] dim", 131072, 32.0, (*_SINCE_2, "rope_theta", "use_scaled_rope")),
    "3.3": Version("[vocab] dim", 131072, 8.0, (*_SINCE_2, "rope_theta", "use_scaled_rope")),
}
_HARMLESS = Names("head_dim vision_* max_batch_size max_seq_len")  # The tensors confirm them, or they size a cache.
_BUILT_IN_SCALING = llama3_scaling(8.0)
_BASE_SINCE_3 = 500_000


def parse_version(value: object) -> str:
    text = str(value).removesuffix(".0")
    if text not in VERSIONS:
        raise ValueError(f"one of {', '.join(VERSIONS)}")
    return text


def _mlp_width(dim: int, multiple_of: int, multiplier: float | None) -> int:
    width = int((multiplier or 1) * (8 * dim // 3))
    return width + -width % multiple_of


def _write_width(settings: Settings) -> Entries:
    dim, ffn = settings[known.WIDTH], settings[known.MLP_WIDTH]
    for multiple_of in (256, ffn):
        if _mlp_width(dim, multiple_of, None) == ffn:
            return {"multiple_of": multiple_of}
    # The half keeps the product from truncating to one less.
    return {"multiple_of": min(ffn & -ffn, 256), "ffn_dim_multiplier": (ffn + 0.5) / (8 * dim // 3)}


def _read_scaling(params: Entries, settings: Settings) -> Values:
    return {known.ROPE_SCALING: _BUILT_IN_SCALING if params.get("use_scaled_rope") else None}


def _write_scaling(settings: Settings) -> Entries:
    return {"use_scaled_rope": True} if scaling_of(settings, "llama3") else {}


FIELDS = (
    field("dim",        known.WIDTH),
    field("n_layers",   known.LAYERS),
    field("n_heads",    known.HEADS),
    field("n_kv_heads", known.KV_HEADS),
    field("norm_eps",   known.EPSILON, 1e-5),
    field("rope_theta", known.ROPE_BASE, 1e4),
    write_only("vocab_size", lambda settings: settings[known.VOCABULARY]),
    Field("multiple_of ffn_dim_multiplier hidden_dim", write=_write_width),
    Field("use_scaled_rope", _read_scaling, _write_scaling),
)  # fmt: skip


def read_params(source: Source) -> Config:
    """Checked, and with every default filled in."""
    path = source.folder / PARAMS
    if not path.exists():
        raise FastconvError(f"{path}: this file is missing. Restore it, or pass a Hugging Face config with --config.")
    found = read_json(path)
    found = found["model"] if isinstance(found.get("model"), dict) else found
    defaults = {"norm_eps": 1e-5, "multiple_of": 256, "rope_theta": 1e4, "n_kv_heads": found.get("n_heads")}
    defaults |= {"vocab_size": -1, "ffn_dim_multiplier": 1}
    params = defaults | {name: value for name, value in found.items() if value is not None}
    with naming(path):
        for name, value in params.items():
            if name in ("quantization_args", "lora_args", "moe_args") or (name == "vision_chunk_size" and value != -1):
                raise FastconvError(f"{name} marks a layout that fastconv does not read. Use the plain text model.")
        for name in ("dim", "n_layers", "n_heads", "n_kv_heads", "multiple_of"):
            params[name] = size_field(params, name)
        for name in ("norm_eps", "rope_theta", "ffn_dim_multiplier"):
            number_field(params, name)
        params["use_scaled_rope"] = flag_field(params, "use_scaled_rope")
    source.warn_of_unknown(path, switched_on(params, names_in(FIELDS), _HARMLESS))
    return params


def _guess_version(params: Config, tied: bool, dtype: DType) -> str:
    if params["use_scaled_rope"]:
        return "3.2" if tied else "3.1"
    if params["rope_theta"] != 10000:
        return "code" if params["rope_theta"] == 1e6 else "3"
    return "1" if dtype == FP16 and params["n_kv_heads"] == params["n_heads"] else "2"


def settings_from(params: Config, source: Source, vocab: int, ffn: int, tied: bool, dtype: DType) -> Settings:
    """`vocab` and `ffn` are the sizes that the tensors have."""
    stated = params.get("hidden_dim") or _mlp_width(params["dim"], params["multiple_of"], params["ffn_dim_multiplier"])
    if stated != ffn or params["vocab_size"] not in (-1, vocab):
        raise FastconvError(
            f"{source.folder / PARAMS}: it gives an MLP width of {stated} and vocab_size {params['vocab_size']}, "
            f"but feed_forward.w1 has {ffn} rows and output.weight {vocab}.\n  Check that it belongs to these weights."
        )
    name = source.options["llama_version"] or _guess_version(params, tied, dtype)
    version = VERSIONS[name]
    if not source.options["llama_version"]:
        _note_guess(name, params, source)
    first, end = (128000, 128001) if name.startswith("3") and vocab > 128001 else (1, 2)
    return read(FIELDS, params) | {
        known.VOCABULARY: vocab,
        known.MLP_WIDTH: ffn,
        known.TIED: tied,
        known.ROPE_SCALING: llama3_scaling(version.rope_factor) if params["use_scaled_rope"] else None,
        known.CONTEXT: version.context,
        known.FIRST_TOKEN: first,
        known.END_TOKENS: end,
    }


def _note_guess(name: str, params: Options, source: Source) -> None:
    """Only the rope factor changes what is computed, and only for 3.2 is it not the one in Meta's code."""
    message = (
        f"{PARAMS} records no context length, rope factor or token ids; those of Llama {name} are used. "
        "To choose, pass --src-opt llama_version=... or --config."
    )
    if name == "3.2" and params["rope_theta"] != _BASE_SINCE_3:
        source.notes.refuse_unless_accepted(Risk.GUESSES, message)
    else:
        source.notes.remarks.append(message)


def is_like_llama_3_2(settings: Settings) -> bool:
    """Its rope factor is not in Meta's own files either. It is known by its tied head."""
    return settings[known.TIED] and settings[known.ROPE_SCALING] == llama3_scaling(VERSIONS["3.2"].rope_factor)


def params_for(target: Target, fields: Fields) -> Config:
    params, name = written(fields, target.model.settings), target.options["llama_version"]
    params["n_kv_heads"] = max(params["n_kv_heads"], target.layout.tp)
    accepted = VERSIONS[name or "3.1"].fields
    for key, default in (("n_kv_heads", params["n_heads"]), ("rope_theta", 1e4)):
        if params[key] == default and key not in accepted:
            del params[key]
    if too_new := [key for key in VERSIONS["3.1"].fields if key in params and key not in accepted]:
        target.notes.warnings.append(f"this model needs {', '.join(too_new)}, which the code of Llama {name} rejects.")
    if is_like_llama_3_2(target.model.settings):
        target.notes.warnings.append("Meta's code has the rope factor 8 built in, even for Llama 3.2, which has 32.")
    return params
