"""Model families. Each turns a config, and for some the stored tensors' names and shapes, into a logical model."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from pkgutil import resolve_name

from fastconv.errors import FastconvError, Misfit
from fastconv.families import untabled
from fastconv.families.base import Family
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import HF, Config, Model

ENTRY_POINT = "fastconv.families"
_MOST = 0.5  # Of a checkpoint's tensors.

# Each family's name, and where it is in this package. One that is named for its `model_type` is found at once.
FAMILIES = {
    "llama": "llama:LLAMA",
    "llama4_text": "llama4:LLAMA4_TEXT",
    "llama4": "llama4:LLAMA4",
    "mistral": "llama:MISTRAL",
    "mixtral": "mixtral:MIXTRAL",
    "ministral3": "mistral3:MINISTRAL3",
    "mistral3": "mistral3:MISTRAL3",
    "qwen2": "qwen:QWEN2",
    "qwen2_moe": "qwen:QWEN2_MOE",
    "qwen3": "qwen:QWEN3",
    "qwen3_moe": "qwen:QWEN3_MOE",
    "qwen3_next": "qwen3_next:QWEN3_NEXT",
    "qwen3_5_text": "qwen3_next:QWEN3_5_TEXT",
    "qwen3_5_moe_text": "qwen3_next:QWEN3_5_MOE_TEXT",
    "qwen2_5_vl": "qwen_vl:QWEN2_5_VL",
    "qwen3_vl": "qwen_vl:QWEN3_VL",
    "qwen3_vl_moe": "qwen_vl:QWEN3_VL_MOE",
    "qwen3_5": "qwen_vl:QWEN3_5",
    "qwen3_5_moe": "qwen_vl:QWEN3_5_MOE",
    "deepseek_v3": "deepseek:DEEPSEEK_V3",
    "deepseek_v4": "deepseek_v4:DEEPSEEK_V4",
    "kimi_k2": "deepseek:KIMI_K2",
    "kimi_k25": "deepseek:KIMI_K25",
    "deepseek_v32": "deepseek:DEEPSEEK_V32",
    "glm4_moe": "glm:GLM4_MOE",
    "glm_moe_dsa": "glm:GLM_MOE_DSA",
    "minimax_m2": "minimax:MINIMAX_M2",
    "gpt_oss": "gpt_oss:GPT_OSS",
    "gemma2": "gemma:GEMMA2",
    "gemma3_text": "gemma:GEMMA3_TEXT",
    "gemma3": "gemma_vl:GEMMA3",
    "gemma4_text": "gemma4:GEMMA4_TEXT",
    "gemma4": "gemma4:GEMMA4",
    "phi3": "phi3:PHI3",
    "granite": "granite:GRANITE",
    "nemotron_h": "nemotron_h:NEMOTRON_H",
    "smollm3": "smollm3:SMOLLM3",
    "olmo3": "olmo3:OLMO3",
    "lfm2": "lfm2:LFM2",
    "bert": "bert:BERT",
    "bloom": "bloom:BLOOM",
    "wan": "video.wan:FAMILY",
    "cogvideox": "video.cogvideox:COGVIDEOX",
    "cogvideox-1.5": "video.cogvideox:COGVIDEOX_1_5",
    "opensoraplan-v1.3": "video.pixart:OPEN_SORA_PLAN",
    "hunyuanvideo": "video.hunyuan:FAMILY",
    "stepvideo": "video.pixart:STEP_VIDEO",
}
REGISTERED: list[Family] = []


def each_family() -> Iterator[Family]:
    """Imports each when its turn comes, and those of installed packages last. That takes time, so stop early."""
    yield from map(_imported, FAMILIES)
    known = len(REGISTERED)
    yield from REGISTERED[:known]
    _load_entry_points()
    yield from REGISTERED[known:]


def family_named(name: object) -> Family | None:
    """Among those that are built in, or registered so far."""
    if isinstance(name, str) and name in FAMILIES:
        return _imported(name)
    return next((family for family in REGISTERED if family.name == name), None)


def families_named_by(config: Config) -> Iterator[Family]:
    """The likeliest comes first, without the others being imported."""
    namesake = family_named(class_of(config))
    if namesake is not None and namesake.is_named_by(config):
        yield namesake
    yield from (family for family in each_family() if family is not namesake and family.is_named_by(config))


@cache
def _imported(name: str) -> Family:
    family: Family = resolve_name(f"{__name__}.{FAMILIES[name]}")
    return family


@cache
def _load_entry_points() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT):
        try:
            if callable(loaded := entry.load()):
                loaded()
        except Exception as error:  # Another package's code.
            raise FastconvError(
                f"the {ENTRY_POINT} entry point {entry.name} = {entry.value} failed: {error}\n"
                "  Repair or uninstall the package that has it."
            ) from error


def class_of(config: Config) -> object:
    """What a transformers or a diffusers config calls its model."""
    return config.get("_class_name", config.get("model_type"))


def family_of(config: Config, headers: Headers) -> Family | None:
    """The family that the config names, else the one whose table accounts for most of the tensors."""
    for family in families_named_by(config):
        if not family.tables or family.share_of(headers) == 1:
            return family
    named = list(families_named_by(config))
    shares = {family.name: family.share_of(headers) for family in each_family()}
    likeliest = max(each_family(), key=lambda family: shares[family.name])
    recognized = shares[likeliest.name] > _MOST
    if named:
        best = max(named, key=lambda family: shares[family.name])
        if recognized and shares[best.name] <= _MOST:
            raise Misfit(
                f"{headers.origin}: these are the tensors of a {likeliest.name} model, but the config is a "
                f"{best.name} model's. Pass the right one with --config."
            )
        return best
    exact = [name for name, share in shares.items() if share == 1]
    if len(exact) > 1:
        raise FastconvError(f"{headers.origin}: this could be {' or '.join(exact)}. Pass its config with --config.")
    return likeliest if recognized else None


def may_not_fit(config: Config) -> bool:
    """Whether a sound checkpoint of this config may differ from its family's table."""
    family = next(families_named_by(config), None)
    return family is not None and not family.exhaustive


def describe(config: Config, origin: object, headers: Headers | None = None, opaque: bool = False) -> Model:
    """`origin` is where the config came from or would be, for messages. An empty config stands for none.

    opaque: The tensors are packed in a way that no table describes.
    """
    headers = headers or Headers(str(origin))
    family = None if opaque else family_of(config, headers)
    if headers.table == HF and config and (family is None or untabled.has_other_head(config)):
        return untabled.describe(config, headers)
    if family is None:
        raise _unknown(config, origin, headers)
    try:
        model = family.describe(config, origin, headers)
    except FastconvError as error:
        raise Misfit(str(error)) from None
    if headers.table == HF and (reason := untabled.why_no_table(model, headers)):
        return untabled.describe(config, headers, reason)
    return model


def _unknown(config: Config, origin: object, headers: Headers) -> FastconvError:
    if not config:
        return FastconvError(
            f"{headers.origin}: there is no config.json, and the tensors' names do not reveal the model. "
            "Pass its config with --config. For a model of your own, see fastconv.register."
        )
    field = "_class_name" if "_class_name" in config else "model_type"
    known = ", ".join(family.name for family in each_family())
    return FastconvError(f"{origin}: fastconv has no table for {field} {class_of(config)!r}. It knows {known}.")
