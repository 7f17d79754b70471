"""What vLLM's `load_weights` lets pass in silence: a parameter left unfilled, and a head left unused."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from math import prod
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fastconv.errors import FastconvError
from fastconv.lazy_tensors.reader import Reader
from fastconv.lazy_tensors.regions import Region, is_plain, unwatched
from fastconv.planning.slicing import Window

# Parameters that only a checkpoint can fill. Others, such as the scales of a KV cache, may have defaults.
_WEIGHT = re.compile(r"(^|\.)(w13_|w2_)?(weight|qweight|weight_packed|scales|weight_scale|weight_scale_inv)$")
_HAS_DEFAULT = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")
_SHARED_BY_DRAFTS = re.compile(r"embed_tokens|lm_head|shared_head")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")


class _Watched(NamedTuple):
    parameter: torch.Tensor
    storage: StorageWeakRef


class Coverage:
    """Notes what is written into a model's parameters. vLLM calls a fused one loaded once any part of it is."""

    @unwatched
    def __init__(self, model: Any) -> None:
        self._model = model
        plain = {name: tensor for name, tensor in model.named_parameters() if is_plain(tensor)}
        self._watched = {name: _Watched(tensor, _storage_of(tensor)) for name, tensor in plain.items()}
        self._written: dict[int, set[Region]] = {watched.storage.cdata: set() for watched in self._watched.values()}

    @unwatched
    def note(self, tensor: torch.Tensor) -> None:
        if is_plain(tensor) and (regions := self._written.get(tensor.untyped_storage()._cdata)) is not None:
            regions.add(Region.of(tensor))

    @unwatched
    def unfilled(self, loaded: Collection[str] | None, model_config: Any) -> list[str]:
        """`loaded` is what `load_weights` returned."""
        found = []
        for name, parameter in self._model.named_parameters():
            watched = self._watched.get(name)
            if watched is None or watched.parameter is not parameter or watched.storage != _storage_of(parameter):
                continue  # The loader has put another in its place.
            if parameter.numel() == 0 or (model_config.runner_type == "draft" and _SHARED_BY_DRAFTS.search(name)):
                continue
            if windows := self._windows_in(parameter, watched.storage):
                is_unfilled = _has_holes(name, parameter, windows)
            else:
                is_unfilled = name not in (loaded or ()) and self._is_needed(name, loaded is not None, model_config)
            if is_unfilled:
                found.append(name)
        return found

    def _is_needed(self, name: str, is_tracked: bool, model_config: Any) -> bool:
        """`is_tracked`: The model reports what it has loaded, and counts in whatever it works out by itself."""
        method = getattr(self._model.get_submodule(name.rpartition(".")[0]), "quant_method", None)
        if getattr(method, "uses_meta_device", False):  # The server quantizes this layer, and makes its scales.
            return name.endswith("weight")
        if model_config.quantization or not is_tracked:
            return bool(_WEIGHT.search(name))
        return not _HAS_DEFAULT.search(name)

    def _windows_in(self, parameter: torch.Tensor, storage: StorageWeakRef) -> list[Window]:
        """The bytes written, counting from the parameter's first."""
        own = Region.of(parameter).in_bytes()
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


def has_tied_head(model: Any) -> bool:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(map(id, parameters.values()))
    return any(_HEAD.search(name) and uses[id(parameter)] > 1 for name, parameter in parameters.items())


def has_used_head(reader: Reader) -> bool:
    return any(_HEAD.search(key) for key in reader.used)


def check_head_is_spare(reader: Reader) -> None:
    """For a model that computes its logits with its embedding."""
    heads = [output for key, output in reader.outputs.items() if _HEAD.search(key)]
    for head in sorted(heads, key=lambda output: len(output.key))[:1]:  # Any others belong to a tower.
        alike = [output for key, output in reader.outputs.items() if output.shape == head.shape and key != head.key]
        if alike and not any(reader.same(head, other) for other in alike):
            raise FastconvError(
                f"{head.key} differs from the embedding, but the server would use the embedding in its place. "
                "Set tie_word_embeddings to false in the server's config."
            )
