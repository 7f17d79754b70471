"""Hands lazy tensors to a model's own `load_weights`, and refuses what a server would let pass."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from fastconv.api import log
from fastconv.errors import FastconvError, listed
from fastconv.integrations import heads
from fastconv.integrations.coverage import Coverage, RankRole
from fastconv.integrations.served import ALLOW_UNFILLED, FLAG
from fastconv.lazy_tensors.guard import guarded
from fastconv.lazy_tensors.reader import Reader
from fastconv.lazy_tensors.tensor import LazyTensor, lazy_tensor

Pairs = Iterator[tuple[str, torch.Tensor]]


def tensors_of(reader: Reader) -> Pairs:
    """Sorted, as in a safetensors file: the server takes a module's tensors together."""
    return ((key, lazy_tensor(reader, reader.outputs[key])) for key in sorted(reader.outputs))


def fill(model: Any, reader: Reader, load: Callable[[], Collection[str] | None], role: RankRole) -> list[str]:
    """`load` gives the reader's tensors to the model, and may return the names that it filled. Returns the others."""
    coverage = Coverage(model)
    reader.batches = True  # A server has other threads, but they do not touch a model that is being loaded.
    reader.on_unwatched_copy = coverage.note
    try:
        with guarded(reader) as guard:
            guard.on_write = coverage.note
            loaded = load()
            _replace_lazy_attributes(model)
    finally:
        reader.on_unwatched_copy = lambda target: None
    check_casts(reader)
    if role.computes_logits and (heads.has_tied_head(model) or not heads.has_used_head(reader)):
        heads.check_head_is_spare(reader)
    return coverage.unfilled(loaded, role)


def check_filled(source: str, unfilled: list[str], is_allowed: bool) -> None:
    if not unfilled:
        return
    fault = f"{source} leaves {listed(unfilled)} wholly or partly unfilled."
    if not is_allowed:
        raise FastconvError(
            f"{fault} Check that it is complete and belongs to this config. If the model does not need "
            f'them, add {{"{ALLOW_UNFILLED}": true}} to {FLAG}.'
        )
    log.warning("%s", fault)


def check_casts(reader: Reader) -> None:
    if reader.overflowed:
        raise FastconvError(
            f"{listed(sorted(reader.overflowed))} has values too large for the server's dtype. Use --dtype bfloat16."
        )


def _replace_lazy_attributes(model: Any) -> None:
    """A loader may keep a tensor instead of copying it, and kernels need its memory."""
    for module in model.modules():
        for attributes in (vars(module), module._buffers):
            lazy = {name: value for name, value in attributes.items() if isinstance(value, LazyTensor)}
            attributes.update({name: value.shared() for name, value in lazy.items()})
