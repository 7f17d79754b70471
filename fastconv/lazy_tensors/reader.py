"""Fills real tensors from recipes, with as few native jobs as it can."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from fastconv.api import log
from fastconv.calls import new_runner
from fastconv.errors import FastconvError, SystemFailure, translated_os_errors
from fastconv.lazy_tensors.products import Products
from fastconv.lazy_tensors.recipe import CASTABLE_BY_TORCH, Pair, Recipe
from fastconv.planning.plan import Output
from fastconv.run.to_tensors.filling import TensorRunner
from fastconv.run.to_tensors.tensors import prefer_huge_pages

_CPU = torch.device("cpu")


class Reader:
    """The tensors of one open checkpoint. Any thread may use it, also after `close`.

    keywords: Those of the call that opened it.
    batches: Whether copies may be put off. None: while there is no other thread.
    bytes_made: Of all that was filled so far.
    is_complete: Whether a family's table has checked that they are all that the config calls for.
    used: The names of the tensors that anything was taken from.
    overflowed: Those in which a cast has turned a number into infinity.
    before_unwatched_use: Called when a tensor is used where the guard cannot see it.
    on_unwatched_copy: Called with each target that is filled there.
    """

    def __init__(
        self,
        outputs: Sequence[Output],
        keywords: Mapping[str, Any],
        device: torch.device = _CPU,
        progress: Callable[[int], None] = lambda done: None,
    ) -> None:
        self._products = Products(outputs)
        self.outputs = {output.key: self._products.stand_in(output) for output in outputs}
        self.batches: bool | None = None
        self.bytes_made = 0
        self.is_complete = False
        self.device = device
        self.lock = threading.RLock()
        self.closed = False
        self.used: set[str] = set()
        self.overflowed: set[str] = set()
        self.before_unwatched_use: Callable[[], None] = lambda: None
        self.on_unwatched_copy: Callable[[torch.Tensor], None] = lambda target: None
        self._keywords, self._progress = keywords, progress
        self._runners: dict[torch.device, TensorRunner] = {}

    def fill(self, pairs: Sequence[Pair]) -> None:
        """The targets must be on one device, and must not overlap."""
        device = pairs[0][1].device
        with self.lock, translated_os_errors():
            if device not in self._runners:
                self._runners[device] = new_runner(self._keywords, device)
            runner = self._runners[device]
            try:
                for ready in self._products.resolved(pairs, runner):
                    for recipe, target in self._fill_natively(runner, ready):
                        target.copy_(self._cast_by_torch(runner, recipe).view(target.shape))
                if device.type == "cuda":
                    torch.cuda.current_stream(device).synchronize()
                self.bytes_made += sum(target.nbytes for _, target in pairs)
                if not self.closed:
                    self._progress(self.bytes_made)
            finally:
                if self.closed:
                    self.close()

    def close(self) -> None:
        """Frees the buffers, and raises if a file has changed since it was opened."""
        with self.lock, translated_os_errors(), ExitStack() as stack:
            runners = [stack.enter_context(runner) for runner in self._runners.values()]
            self.closed, self._runners = True, {}
            self._products.forget()
            for runner in runners:
                runner.check_sources_unchanged()

    def same(self, first: Output, second: Output) -> bool:
        with translated_os_errors(), new_runner(self._keywords, self.device) as runner:
            return runner.same([(first, second)])

    def _fill_natively(self, runner: TensorRunner, pairs: Sequence[Pair]) -> Sequence[Pair]:
        """Returns the pairs that are left."""
        native, left = [], []
        for recipe, target in pairs:
            if (output := recipe.as_output()) is None:
                left.append((recipe, target))
            else:
                native.append((output, target))
                prefer_huge_pages(target)
        try:
            if native:
                runner.fill(native, None if self.closed else lambda done: self._progress(self.bytes_made + done))
        except SystemFailure:
            raise
        except FastconvError:
            # The engine refuses a cast that overflows, where torch gives infinity. Any other fault will recur.
            if not any(recipe.casts for recipe, _ in pairs):
                raise
            return pairs
        return left

    def _cast_by_torch(self, runner: TensorRunner, recipe: Recipe) -> torch.Tensor:
        values, key = runner.make([recipe.output])[0], recipe.output.key
        for dtype in recipe.casts:
            before, values = values, values.to(dtype)
            both_floats = before.dtype in CASTABLE_BY_TORCH and dtype in CASTABLE_BY_TORCH
            if both_floats and key not in self.overflowed and (values.isinf() & before.isfinite()).any():
                self.overflowed.add(key)
                log.warning("%s has values too large for %s, which became infinite.", key, CASTABLE_BY_TORCH[dtype])
        return values
