"""Finds the parameters that a model's own `load_weights` has left unfilled, which servers let pass in silence."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from math import prod
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fastconv.lazy_tensors.regions import ViewPlace, is_plain, unwatched
from fastconv.planning.slicing import Window

# Parameters that only a checkpoint can fill. Others, such as the scales of a KV cache, may have defaults.
_WEIGHT = re.compile(r"(^|\.)(w13_|w2_)?(weight|qweight|weight_packed|scales|weight_scale|weight_scale_inv)$")
_HAS_DEFAULT = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")
_SHARED_BY_DRAFTS = re.compile(r"embed_tokens|lm_head|shared_head")


class RankRole(NamedTuple):
    """What a server does with a model on this rank."""

    is_quantized: bool
    is_draft: bool
    computes_logits: bool


class _Watched(NamedTuple):
    parameter: torch.Tensor
    storage: StorageWeakRef


class Coverage:
    """Notes what is written into a model's parameters. A server calls a fused one loaded once any part of it is."""

    @unwatched
    def __init__(self, model: Any) -> None:
        self._model = model
        plain = {name: tensor for name, tensor in model.named_parameters() if is_plain(tensor)}
        self._watched = {name: _Watched(tensor, _storage_of(tensor)) for name, tensor in plain.items()}
        self._written: dict[int, set[ViewPlace]] = {watched.storage.cdata: set() for watched in self._watched.values()}

    @unwatched
    def note(self, tensor: torch.Tensor) -> None:
        if is_plain(tensor) and (regions := self._written.get(tensor.untyped_storage()._cdata)) is not None:
            regions.add(ViewPlace.of(tensor))

    @unwatched
    def unfilled(self, loaded: Collection[str] | None, role: RankRole) -> list[str]:
        """`loaded` is what `load_weights` returned."""
        found = []
        for name, parameter in self._model.named_parameters():
            watched = self._watched.get(name)
            if watched is None or watched.parameter is not parameter or watched.storage != _storage_of(parameter):
                continue  # The loader has put another in its place.
            if parameter.numel() == 0 or (role.is_draft and _SHARED_BY_DRAFTS.search(name)):
                continue
            if windows := self._windows_in(parameter, watched.storage):
                is_unfilled = _has_holes(name, parameter, windows)
            else:
                is_unfilled = name not in (loaded or ()) and self._is_needed(name, loaded is not None, role)
            if is_unfilled:
                found.append(name)
        return found

    def _is_needed(self, name: str, is_tracked: bool, role: RankRole) -> bool:
        """`is_tracked`: The model reports what it has loaded, and counts in whatever it works out by itself."""
        method = getattr(self._model.get_submodule(name.rpartition(".")[0]), "quant_method", None)
        if getattr(method, "uses_meta_device", False):  # The server quantizes this layer, and makes its scales.
            return name.endswith("weight")
        if role.is_quantized or not is_tracked:
            return bool(_WEIGHT.search(name))
        return not _HAS_DEFAULT.search(name)

    def _windows_in(self, parameter: torch.Tensor, storage: StorageWeakRef) -> list[Window]:
        """The bytes written, counting from the parameter's first."""
        own = ViewPlace.of(parameter).in_bytes()
        windows = [region.in_bytes() for region in self._written[storage.cdata]]
        inside = [window for window in windows if window.offset < own.end and own.offset < window.end]
        return [window._replace(offset=window.offset - own.offset) for window in inside]


def _storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def _has_holes(name: str, parameter: torch.Tensor, written: list[Window]) -> bool:
    if not (_WEIGHT.search(name) or name.endswith("bias")):
        return False
    if re.search(r"\.(w13|w2)_\w+$", name):
        return parameter.dim() > 2 and _experts_differ(parameter, written)
    if parameter.dim() < 2 and "scale" in name.rpartition(".")[2]:  # One for each part, of which one may serve all.
        return False
    return sum(prod(window.shape) for window in written) < parameter.nbytes


def _experts_differ(parameter: torch.Tensor, written: list[Window]) -> bool:
    """Kernels may want experts padded, but then all alike."""
    pitch = parameter.stride(0) * parameter.element_size()
    sizes: Counter[int] = Counter()
    for window in written:
        expert = window.offset // pitch
        if window.end > (expert + 1) * pitch:  # The checkpoint holds them stacked.
            return False
        sizes[expert] += prod(window.shape)
    return len({sizes[expert] for expert in range(len(parameter))}) > 1
