"""What a lazy tensor and all its views show. It plays the part of their storage."""

from __future__ import annotations

from math import prod

import torch

from fastconv.lazy_tensors.reader import Reader
from fastconv.lazy_tensors.recipe import Recipe
from fastconv.lazy_tensors.regions import ViewPlace, unwatched
from fastconv.planning.plan import Output
from fastconv.planning.slicing import Window, reinterpreted, selected
from fastconv.run.to_tensors.tensors import DTYPES

_ALIGNMENT = 64  # Of torch's allocations. Some kernels add in another order at another alignment.


class Contents:
    """A recipe, until something may write to it. From then on it has memory, which every view sees."""

    __slots__ = ("_filled", "_memory", "device", "reader", "recipe")

    def __init__(
        self, reader: Reader, recipe: Recipe, device: torch.device, memory: torch.UntypedStorage | None = None
    ) -> None:
        self.reader, self.recipe, self.device = reader, recipe, device
        self._memory = memory
        self._filled: ViewPlace | None = None  # If only this part of the memory has been read yet.

    def recipe_for(self, region: ViewPlace, places: Window | None = None) -> Recipe | None:
        """What makes a region, densely or at `places`. None if it has to be read."""
        output, casts = self.recipe
        self.reader.used.add(output.key)
        if self._memory is not None:
            return None
        if region.dtype != self.recipe.dtype:
            dtype = DTYPES.get(region.dtype)
            if casts or dtype is None or (relabelled := reinterpreted(output, dtype)) is None:
                return None
            output = relabelled
        shape = region.window.shape
        if places is None and region.window == Window.dense(output.shape):
            return Recipe(output, casts)
        copies = selected(output, region.window, places or Window.dense(shape))
        return None if copies is None else Recipe(Output(output.key, output.dtype, shape, tuple(copies)), casts)

    @unwatched
    def to_read(self, region: ViewPlace) -> torch.Tensor:
        """A plain tensor with the region's values and strides, which need not see later changes."""
        if self._memory is not None:
            return self.to_write(region)
        if self.reader.closed:  # A tensor that has outlived its block is likely to be used again and again.
            return self.to_share(region)
        distinct = region.without_repeats()
        recipe = self.recipe_for(distinct) if distinct.window.is_nested else None
        if recipe is None:
            return region.on(self._read_all(self._allocate()))
        # The gaps between the elements are never touched, so the system need not provide memory for them.
        window, size = region.window, region.dtype.itemsize
        skipped = window.offset - window.offset % (_ALIGNMENT // size)
        memory = self._allocate((window.end - skipped) * size)
        self.reader.fill([(recipe, _moved(distinct, -skipped).on(memory))])
        return _moved(region, -skipped).on(memory)

    @unwatched
    def to_write(self, region: ViewPlace) -> torch.Tensor:
        """A plain tensor that shares the region's memory. The rest of its storage may not have been read."""
        with self.reader.lock:
            if region.window.is_nested and (recipe := self.recipe_for(region)) is not None:
                memory = self._allocate()
                self.reader.fill([(recipe, region.on(memory))])
                self._memory, self._filled = memory, region
            if self._memory is not None and self._filled is not None and self._filled.contains(region):
                return region.on(self._memory)
            return self.to_share(region)

    @unwatched
    def to_share(self, region: ViewPlace) -> torch.Tensor:
        """A plain tensor that shares the region's memory, and may go anywhere."""
        with self.reader.lock:
            if self._memory is None:
                self._memory = self._read_all(self._allocate())
            elif self._filled is not None and not self._filled.contains(self._whole()):
                complete = self._read_all(self._allocate())
                self._filled.on(complete).copy_(self._filled.on(self._memory))
                self._memory.copy_(complete)
            self._filled = None
            return region.on(self._memory)

    def _whole(self) -> ViewPlace:
        return ViewPlace(self.recipe.dtype, Window.dense(self.recipe.output.shape))

    def _allocate(self, size: int | None = None) -> torch.UntypedStorage:
        if size is None:
            size = prod(self.recipe.output.shape) * self.recipe.dtype.itemsize
        return torch.empty(size, dtype=torch.uint8, device=self.device).untyped_storage()

    def _read_all(self, memory: torch.UntypedStorage) -> torch.UntypedStorage:
        self.reader.used.add(self.recipe.output.key)
        self.reader.fill([(self.recipe, self._whole().on(memory))])
        return memory


def _moved(region: ViewPlace, elements: int) -> ViewPlace:
    return ViewPlace(region.dtype, region.window._replace(offset=region.window.offset + elements))
