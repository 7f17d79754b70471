"""Model families. Each turns a config, and for some the stored tensors' names and shapes, into a logical model."""

from __future__ import annotations

from functools import cache

from fastconv.errors import FastconvError
from fastconv.families import bloom, llama, moe, passthrough, video
from fastconv.families.measured import TabledFamily
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import HF, Config, Family, Model

ENTRY_POINT = "fastconv.families"

FAMILIES: list[Family | TabledFamily] = [*llama.FAMILIES, *moe.FAMILIES, bloom.FAMILY, *video.FAMILIES]


def all_families() -> list[Family | TabledFamily]:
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


def is_named(family: Family | TabledFamily, config: Config) -> bool:
    return any(config.get(field) in tuple(family.model_types) for field in ("model_type", "_class_name"))


def _share(family: Family | TabledFamily, headers: Headers) -> float:
    return family.share_of(headers) if isinstance(family, TabledFamily) else 0


def family_of(config: Config, headers: Headers) -> Family | TabledFamily | None:
    """The family that the config names, else the one whose table accounts for most of the tensors."""
    for family in FAMILIES:
        if is_named(family, config) and (isinstance(family, Family) or _share(family, headers) == 1):
            return family
    named = [family for family in all_families() if is_named(family, config)]
    shares = {family.name: _share(family, headers) for family in FAMILIES}
    best = max(named or FAMILIES, key=lambda family: shares[family.name])
    if named and shares[best.name] <= 0.5 < shares[found := max(shares, key=shares.__getitem__)]:
        raise FastconvError(
            f"{headers.origin}: these are the tensors of a {found} model, but the config is a {best.name} model's. "
            "Pass the right one with --config."
        )
    if not named and len(equals := [name for name, share in shares.items() if share == 1]) > 1:
        raise FastconvError(f"{headers.origin}: this could be {' or '.join(equals)}. Pass its config with --config.")
    return best if named or shares[best.name] > 0.5 else None


def describe(config: Config, origin: object, headers: Headers | None = None, opaque: bool = False) -> Model:
    """`origin` is where the config came from or would be, for messages. An empty config stands for none.

    opaque: The tensors are packed in a way that no table describes.
    """
    headers = headers or Headers(str(origin))
    family = None if opaque else family_of(config, headers)
    if headers.table == HF and config and (family is None or passthrough.has_other_head(config)):
        return passthrough.describe(config, headers)
    if isinstance(family, TabledFamily):
        return family.describe(config, origin, headers)
    if family is None and not config:
        raise FastconvError(
            f"{headers.origin}: there is no config.json, and the tensors' names do not reveal the model. "
            "Pass its config with --config. For a model of your own, see fastconv.register."
        )
    if family is None:
        field, known = "_class_name" if "_class_name" in config else "model_type", ", ".join(f.name for f in FAMILIES)
        raise FastconvError(f"{origin}: fastconv has no table for {field} {class_of(config)!r}. It knows {known}.")
    if family.unsupported_reason and (unsupported_reason := family.unsupported_reason(config)):
        if headers.table != HF:
            raise FastconvError(f"{origin}: only hf holds {family.name} models {unsupported_reason}. Check the config.")
        return passthrough.describe(config, headers, unsupported_reason)
    try:
        model = family.describe(config)
    except FastconvError as error:
        raise FastconvError(f"{origin}: {error}") from None
    if headers.table == HF and passthrough.is_headless(model, headers):
        return passthrough.describe(config, headers, "without a head")
    return model
