"""Meta's `params.json`, to and from a Hugging Face config."""

from __future__ import annotations

from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.base import Options, Source, Target
from fastconv.io.dtypes import FP16, DType
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.planning.model import Config
from fastconv.settings.checks import flag_field, number_field, size_field
from fastconv.settings.rope import LLAMA3_ROPE, describe_scaling, rope_scaling
from fastconv.settings.unknown import Names, switched_on, unusual_settings

PARAMS = "params.json"


class Version(NamedTuple):
    """What a generation's code assumes, and params.json does not say."""

    embedding_split: str
    context: int
    rope_factor: float
    fields: tuple[str, ...]  # Beyond Llama 1's. Older loaders reject any other.


_SINCE_2 = ("n_kv_heads", "ffn_dim_multiplier")
VERSIONS = {
    "1": Version("dim", 2048, 8.0, ()),
    "2": Version("dim", 4096, 8.0, _SINCE_2),
    "code": Version("dim", 16384, 8.0, (*_SINCE_2, "rope_theta")),
    "3": Version("vocab", 8192, 8.0, (*_SINCE_2, "rope_theta")),
    "3.1": Version("vocab", 131072, 8.0, (*_SINCE_2, "rope_theta", "use_scaled_rope")),
    "3.2": Version("vocab", 131072, 32.0, (*_SINCE_2, "rope_theta", "use_scaled_rope")),
    "3.3": Version("vocab", 131072, 8.0, (*_SINCE_2, "rope_theta", "use_scaled_rope")),
}
# Those that are read, those that the tensors' shapes confirm, and the sizes of the loader's cache.
_KNOWN = Names("""
    dim n_layers n_heads n_kv_heads vocab_size multiple_of ffn_dim_multiplier norm_eps rope_theta use_scaled_rope
    hidden_dim head_dim vision_* max_batch_size max_seq_len
""")


def unknown_params(params: Options) -> list[str]:
    return switched_on(params, _KNOWN)


def parse_version(value: object) -> str:
    text = str(value).removesuffix(".0")
    if text not in VERSIONS:
        raise ValueError(f"one of {', '.join(VERSIONS)}")
    return text


def _mlp_width(dim: int, multiple_of: int, multiplier: float | None) -> int:
    width = int((multiplier or 1) * (8 * dim // 3))
    return width + -width % multiple_of


def _stated_width(params: Options) -> object:
    return params.get("hidden_dim") or _mlp_width(params["dim"], params["multiple_of"], params["ffn_dim_multiplier"])


def _with_defaults(found: Options) -> dict[str, Any]:
    params = {name: value for name, value in found.items() if value is not None}
    defaults = {"norm_eps": 1e-5, "multiple_of": 256, "rope_theta": 10000.0, "n_kv_heads": params.get("n_heads")}
    return defaults | {"vocab_size": -1, "ffn_dim_multiplier": 1, "use_scaled_rope": False} | params


def model_params(found: Options) -> Config:
    """What they say of the model, however it is spelled."""
    params = _with_defaults(found)
    names = ["dim", "n_layers", "n_heads", "n_kv_heads", "norm_eps", "rope_theta", "use_scaled_rope"]
    names += ["vocab_size"] if params["vocab_size"] != -1 else []
    width = _stated_width(params)
    return {name: params[name] for name in names} | {"the MLP width of multiple_of and ffn_dim_multiplier": width}


def read_params(path: Location) -> dict[str, Any]:
    """Checked, and with every default filled in."""
    if not path.exists():
        raise FastconvError(f"{path}: this file is missing. Restore it, or pass a Hugging Face config with --config.")
    found = read_json(path)
    found = found["model"] if isinstance(found.get("model"), dict) else found
    params = _with_defaults(found)
    try:
        for name, value in params.items():
            if name in ("quantization_args", "lora_args", "moe_args") or (name == "vision_chunk_size" and value != -1):
                raise FastconvError(f"{name} marks a layout that fastconv does not read. Use the plain text model.")
        for name in ("dim", "n_layers", "n_heads", "n_kv_heads", "multiple_of"):
            params[name] = size_field(params, name)
        for name in ("norm_eps", "rope_theta", "ffn_dim_multiplier"):
            number_field(params, name)
        params["use_scaled_rope"] = flag_field(params, "use_scaled_rope")
    except FastconvError as error:
        raise FastconvError(f"{path}: {error}") from None
    return params


def _guess_version(params: dict[str, Any], tied: bool, dtype: DType) -> str:
    if params["use_scaled_rope"]:
        return "3.2" if tied else "3.1"
    if params["rope_theta"] != 10000:
        return "code" if params["rope_theta"] == 1e6 else "3"
    return "1" if dtype == FP16 and params["n_kv_heads"] == params["n_heads"] else "2"


def config_from(params: dict[str, Any], source: Source, vocab: int, ffn: int, tied: bool, dtype: DType) -> Config:
    """`vocab` and `ffn` are the sizes that the tensors have."""
    stated = _stated_width(params)
    if stated != ffn or params["vocab_size"] not in (-1, vocab):
        raise FastconvError(
            f"{source.folder / PARAMS}: it gives an MLP width of {stated} and vocab_size {params['vocab_size']}, "
            f"but feed_forward.w1 has {ffn} rows and output.weight {vocab}.\n  Check that it belongs to these weights."
        )
    name = source.options["llama_version"] or _guess_version(params, tied, dtype)
    version = VERSIONS[name]
    if not source.options["llama_version"]:
        source.notes.warnings.append(
            f"{PARAMS} records no context length, rope factor or token ids; those of Llama {name} are used. "
            "To choose, pass --src-opt llama_version=... or --config."
        )
    bos, eos = (128000, 128001) if name.startswith("3") and vocab > 128001 else (1, 2)
    return {
        "model_type": "llama",
        "hidden_size": params["dim"],
        "intermediate_size": ffn,
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params["n_kv_heads"],
        "vocab_size": vocab,
        "rms_norm_eps": params["norm_eps"],
        "rope_theta": params["rope_theta"],
        "rope_scaling": {**LLAMA3_ROPE, "factor": version.rope_factor} if params["use_scaled_rope"] else None,
        "max_position_embeddings": version.context,
        "tie_word_embeddings": tied,
        "bos_token_id": bos,
        "eos_token_id": eos,
    }


def _width_fields(dim: int, ffn: int) -> dict[str, Any]:
    for multiple_of in (256, ffn):
        if _mlp_width(dim, multiple_of, None) == ffn:
            return {"multiple_of": multiple_of}
    # The half keeps the product from truncating to one less.
    return {"multiple_of": min(ffn & -ffn, 256), "ffn_dim_multiplier": (ffn + 0.5) / (8 * dim // 3)}


def params_for(target: Target) -> dict[str, Any]:
    model, config, name = target.model, target.config, target.options["llama_version"]
    scaling = rope_scaling(config)
    scaled = scaling is not None and scaling["rope_type"] == "llama3"
    params = {
        "dim": model.size("dim"),
        "n_layers": model.size("layer"),
        "n_heads": model.size("head"),
        "vocab_size": model.size("vocab"),
        "norm_eps": config["rms_norm_eps"],
        **_width_fields(model.size("dim"), model.size("ffn")),
    }
    known = VERSIONS[name or "3.1"].fields
    for field, value, default in (
        ("n_kv_heads", max(model.size("kv_head"), target.layout.tp), params["n_heads"]),
        ("rope_theta", float(config["rope_theta"]), 10000.0),
    ):
        if value != default or field in known:
            params[field] = value
    if scaled:
        params["use_scaled_rope"] = True

    if too_new := [field for field in VERSIONS["3.1"].fields if field in params and field not in known]:
        target.notes.warnings.append(f"this model needs {', '.join(too_new)}, which the code of Llama {name} rejects.")
    lost = unusual_settings(config)
    if scaling is not None and scaling != {**LLAMA3_ROPE, "factor": 8.0}:
        lost.append(describe_scaling(scaling))
    target.warn_of_lost(PARAMS, lost)
    return params
