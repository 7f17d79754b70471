"""Model families. Each turns a config, and for some the stored tensors' names and shapes, into a logical model."""

from __future__ import annotations

from functools import cache

from fastconv.errors import FastconvError
from fastconv.families import (
    bloom,
    deepseek,
    gemma,
    glm,
    gpt_oss,
    granite,
    llama,
    llama4,
    minimax,
    mistral3,
    mixtral,
    phi3,
    qwen,
    qwen3_next,
    qwen_vl,
    smollm3,
    untabled,
    video,
)
from fastconv.families.base import Family
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import HF, Config, Model

ENTRY_POINT = "fastconv.families"
_MOST = 0.5  # Of a checkpoint's tensors.

FAMILIES: list[Family] = [
    llama.LLAMA, llama4.LLAMA4_TEXT, llama4.LLAMA4,
    llama.MISTRAL, mixtral.MIXTRAL, mistral3.MINISTRAL3, mistral3.MISTRAL3,
    qwen.QWEN2, qwen.QWEN2_MOE, qwen.QWEN3, qwen.QWEN3_MOE,
    qwen3_next.QWEN3_NEXT, qwen3_next.QWEN3_5_TEXT, qwen3_next.QWEN3_5_MOE_TEXT,
    qwen_vl.QWEN2_5_VL, qwen_vl.QWEN3_VL, qwen_vl.QWEN3_VL_MOE, qwen_vl.QWEN3_5, qwen_vl.QWEN3_5_MOE,
    deepseek.DEEPSEEK_V3, deepseek.KIMI_K2, glm.GLM4_MOE, minimax.MINIMAX_M2, gpt_oss.GPT_OSS,
    gemma.GEMMA2, gemma.GEMMA3_TEXT, gemma.GEMMA3,
    phi3.PHI3, granite.GRANITE, smollm3.SMOLLM3, bloom.BLOOM,
    *video.FAMILIES,
]  # fmt: skip


def all_families() -> list[Family]:
    """Also those of installed packages. Finding them takes time, so ask only when the others do not suffice."""
    _load_entry_points()
    return FAMILIES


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
    for family in FAMILIES:
        if family.is_named_by(config) and (not family.tables or family.share_of(headers) == 1):
            return family
    named = [family for family in all_families() if family.is_named_by(config)]
    shares = {family.name: family.share_of(headers) for family in FAMILIES}
    likeliest = max(FAMILIES, key=lambda family: shares[family.name])
    recognized = shares[likeliest.name] > _MOST
    if named:
        best = max(named, key=lambda family: shares[family.name])
        if recognized and shares[best.name] <= _MOST:
            raise FastconvError(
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
    return any(family.is_named_by(config) and not family.exhaustive for family in FAMILIES)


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
    model = family.describe(config, origin, headers)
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
    known = ", ".join(family.name for family in FAMILIES)
    return FastconvError(f"{origin}: fastconv has no table for {field} {class_of(config)!r}. It knows {known}.")
