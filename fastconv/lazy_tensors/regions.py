"""Which part of its storage a torch tensor shows, and a way to handle tensors without being intercepted."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from math import prod
from typing import NamedTuple, ParamSpec, TypeVar

import torch

from fastconv.planning.slicing import Window

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_VERSION_COUNTING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)


def unwatched(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Runs a function as if every tensor were a plain one: below modes, subclasses and autograd."""

    @wraps(function)
    def call(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        internals = torch._C
        with (
            internals.DisableTorchFunction(),
            internals._DisableTorchDispatch(),
            internals._AutoDispatchBelowAutograd(),
            internals._ExcludeDispatchKeyGuard(_VERSION_COUNTING),
        ):
            return function(*args, **keywords)

    return call


def is_unwatched() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is just its storage's elements. A `DTensor` or a sparse one hides others."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return torch._C._has_storage(tensor) and not (tensor.is_nested or tensor.is_quantized)


class ViewPlace(NamedTuple):
    dtype: torch.dtype
    window: Window

    @classmethod
    def of(cls, tensor: torch.Tensor) -> ViewPlace:
        return cls(tensor.dtype, Window(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()))

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.window)

    def in_bytes(self) -> Window:
        offset, shape, strides = self.window
        size = self.dtype.itemsize
        return Window(offset * size, (*shape, size), (*[stride * size for stride in strides], 1))

    def unsqueezed(self, axis: int) -> ViewPlace:
        offset, shape, strides = self.window
        window = Window(offset, (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 1, *strides[axis:]))
        return ViewPlace(self.dtype, window)

    def without_repeats(self) -> ViewPlace:
        """Undoes broadcasting."""
        offset, shape, strides = self.window
        counts = tuple(count if stride else min(count, 1) for count, stride in zip(shape, strides, strict=True))
        return ViewPlace(self.dtype, Window(offset, counts, strides))

    def contains(self, other: ViewPlace) -> bool:
        """Whether this region, which must be nested, surely holds every byte of the other."""
        mine, theirs = self.in_bytes(), other.in_bytes()
        has_gaps = mine.end - mine.offset > prod(mine.shape)
        return mine == theirs or (not has_gaps and mine.offset <= theirs.offset and theirs.end <= mine.end)
