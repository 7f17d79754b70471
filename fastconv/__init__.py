"""Converts model checkpoints between frameworks and parallel layouts. Importing it does not import torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fastconv.errors import FastconvError, SystemFailure
from fastconv.version import __version__

if TYPE_CHECKING:
    from fastconv import blocks, ops
    from fastconv.api import Report, convert, plan
    from fastconv.lazy_tensors.block import lazy
    from fastconv.loading import convert_state_dict, load, load_into, stream
    from fastconv.pipeline.target import Plan
    from fastconv.planning.table import Drop, Row
    from fastconv.pretrained import from_pretrained
    from fastconv.registration import register

__all__ = [
    "Drop", "FastconvError", "Plan", "Report", "Row", "SystemFailure", "__version__", "blocks", "convert",
    "convert_state_dict", "from_pretrained", "lazy", "load", "load_into", "ops", "plan", "register", "stream",
]  # fmt: skip

# Each is imported on first use: some need torch, and the command sets up its signal handling first.
_MODULES = {
    "api": ("Report", "convert", "plan"),
    "pipeline.target": ("Plan",),
    "lazy_tensors.block": ("lazy",),
    "loading": ("convert_state_dict", "load", "load_into", "stream"),
    "planning.table": ("Drop", "Row"),
    "pretrained": ("from_pretrained",),
    "registration": ("register",),
}


def __getattr__(name: str) -> Any:
    if name in ("blocks", "ops"):
        return importlib.import_module(f"fastconv.{name}")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"fastconv.{module}"), name)
    raise AttributeError(f"module 'fastconv' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
