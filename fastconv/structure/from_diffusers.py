"""A model's structure according to diffusers. Importing this imports torch."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec

import torch

from fastconv.io.view import Shape
from fastconv.planning.model import Config
from fastconv.structure.building import diffusers_class
from fastconv.structure.skeleton import CannotBuild, asking, plain_config
from fastconv.structure.structure import Kind, Structure


def ask(config: Config, shapes: Mapping[str, Shape]) -> Structure:
    """Raises `CannotBuild`."""
    if find_spec("diffusers") is None:
        raise CannotBuild("diffusers is not installed")
    with asking("diffusers"), torch.device("meta"):
        model_class = diffusers_class(config)
        if model_class is None:
            raise CannotBuild("diffusers has no such class")
        model = model_class.from_config(plain_config(config))
    linears = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    kinds = {key: Kind.LINEAR if key.removesuffix(".weight") in linears else Kind.OTHER for key in shapes}
    kept = set(model._keep_in_fp32_modules or ())
    fp32 = {key for key in shapes if not kept.isdisjoint(key.split("."))}
    return Structure("diffusers", shapes, kinds, fp32=fp32, always_fp32=fp32, linears=linears)
