"""Which parameters of a model in memory are tied. For a family's table, `Model.ties` says so."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import Any


def shared_names(model: Any) -> list[list[str]]:
    """The names of each parameter that has several."""
    names: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return [group for group in names.values() if len(group) > 1]


def tied_names(model: Any, stored: Container[str]) -> dict[str, str]:
    """Each copy, stored or not, and its original: the stored name that the model does not declare to be a copy."""
    declared = getattr(model, "all_tied_weights_keys", None) or ()
    ties: dict[str, str] = {}
    for names in shared_names(model):
        if held := [name for name in names if name in stored]:
            original = next((name for name in held if name not in declared), held[0])
            ties |= {name: original for name in names if name != original}
    return ties
