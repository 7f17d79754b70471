"""Tensors that a model works out for itself, such as rotary frequencies. Built on the meta device, it has lost them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple

import torch

from fastconv.errors import listed
from fastconv.notes import Notes, Risk
from fastconv.run.to_tensors.parameters import Holder, Parameter
from fastconv.structure.building import without_weights


class Remade(NamedTuple):
    """The value for a key of a module's buffers or attributes."""

    mapping: MutableMapping[str, Any]
    key: str
    value: torch.Tensor


def remade_buffers(target: Holder, matched: Sequence[Parameter], device: torch.device, notes: Notes) -> list[Remade]:
    """For every tensor that would stay on the meta device. The `matched` ones have their outputs."""
    if not isinstance(target, torch.nn.Module):
        return []
    filled = {id(entry.mapping[entry.key]) for p in matched if p.outputs for entry in p.entries}
    rebuilt = cache(_rebuilt)
    remade, lost = [], []
    for path, module in target.named_modules():
        for mapping, key in _on_meta(module, filled):
            name, empty = f"{path}.{key}".removeprefix("."), mapping[key]
            value = _from_twin(target, name, rebuilt)
            if isinstance(value, torch.Tensor) and not value.is_meta and value.shape == empty.shape:
                remade.append(Remade(mapping, key, value.to(device, empty.dtype)))
            else:
                lost.append(name)
    if lost:
        notes.refuse_unless_accepted(
            Risk.UNLOADABLE,
            f"{listed(lost)} would stay on the meta device, since no checkpoint holds it. Give it its value first.",
        )
    return remade


def _on_meta(module: torch.nn.Module, filled: set[int]) -> Iterator[tuple[MutableMapping[str, Any], str]]:
    for mapping in (module._buffers, vars(module)):
        for key, value in mapping.items():
            is_empty = isinstance(value, torch.Tensor) and value.is_meta and value.numel() > 0
            if is_empty and id(value) not in filled:
                yield mapping, key


def _from_twin(root: torch.nn.Module, name: str, rebuilt: Callable[[Any], torch.nn.Module | None]) -> object:
    """The same attribute, in a new instance of the innermost model that can be built from its config."""
    *steps, key = name.split(".")
    for depth in range(len(steps), -1, -1):
        twin = rebuilt(root.get_submodule(".".join(steps[:depth])))
        if twin is not None:
            return getattr(dict(twin.named_modules(remove_duplicate=False)).get(".".join(steps[depth:])), key, None)
    return None


def _rebuilt(model: Any) -> torch.nn.Module | None:
    """A model of transformers or diffusers, with real buffers and with parameters that take no memory."""
    bases = {kind.__name__ for kind in type(model).__mro__}
    if bases.isdisjoint({"PreTrainedModel", "ConfigMixin"}):
        return None
    with without_weights():
        build = type(model).from_config if "ConfigMixin" in bases else type(model)
        try:
            twin: torch.nn.Module = build(deepcopy(model.config))
        except TypeError:  # Its constructor needs more than a config.
            return None
    return twin
