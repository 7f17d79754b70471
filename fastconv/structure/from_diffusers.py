"""A model's structure according to diffusers. Importing this imports torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib.util import find_spec

import torch

from fastconv.io.view import Shape
from fastconv.planning.model import Config
from fastconv.structure.building import diffusers_class
from fastconv.structure.skeleton import CannotBuild, plain_config, quietly
from fastconv.structure.structure import Kind, Structure, matrices_among


def ask(config: Config, shapes: Mapping[str, Shape]) -> Structure:
    """Raises `CannotBuild`."""
    if find_spec("diffusers") is None:
        raise CannotBuild("diffusers is not installed")
    with quietly(), torch.device("meta"):
        model_class = diffusers_class(config)
        if model_class is None:
            raise CannotBuild("diffusers has no such class")
        try:
            model = model_class.from_config(plain_config(config))
        except Exception as error:  # Another package's code, on a stranger's config.
            raise CannotBuild(f"diffusers cannot build it ({' '.join(repr(error).split())[:200]})") from error
    linears = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    kinds = {key: Kind.LINEAR if key.removesuffix(".weight") in linears else Kind.OTHER for key in shapes}
    fp32 = _within(model._keep_in_fp32_modules or (), shapes)
    return Structure("diffusers", kinds, matrices_among(kinds, shapes), fp32=fp32, always_fp32=fp32, linears=linears)


def _within(modules: Iterable[str], keys: Iterable[str]) -> set[str]:
    names = set(modules)
    return {key for key in keys if not names.isdisjoint(key.split("."))}
