"""Fills real tensors from recipes, with as few native jobs as it can."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch

from fastconv import _native
from fastconv.api import log
from fastconv.descriptors import Region
from fastconv.errors import FastconvError, SystemFailure, translated_os_errors
from fastconv.io.dtypes import CASTABLE, FP32
from fastconv.planning.plan import Output, Quantization
from fastconv.run.to_tensors.filling import TensorRunner
from fastconv.run.to_tensors.tensors import torch_dtype

_CASTABLE = {torch_dtype(dtype): dtype for dtype in CASTABLE}
_CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20


class Recipe(NamedTuple):
    """The elements of an output, cast to one dtype after another."""

    output: Output
    casts: tuple[torch.dtype, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return self.casts[-1] if self.casts else torch_dtype(self.output.dtype)

    def cast(self, dtype: torch.dtype) -> Recipe:
        return self if dtype == self.dtype else Recipe(self.output, (*self.casts, dtype))

    def as_output(self) -> Output | None:
        """None unless the engine gives the same bits. It casts once, so all casts but the last must be exact."""
        if self.output.quantized_from is not None:
            return None
        if not self.casts:
            return self.output
        if self.output.dtype not in CASTABLE or not all(dtype in _CASTABLE for dtype in self.casts):
            return None
        *between, last = self.output.dtype, *(_CASTABLE[dtype] for dtype in self.casts)
        if all(dtype in (FP32, copy.dtype) for dtype in between for copy in self.output.copies):
            return self.output._replace(dtype=last)
        return None


Pair = tuple[Recipe, torch.Tensor]


class Reader:
    """The tensors of one open checkpoint. Any thread may use it, also after `close`.

    used: The names of the tensors that anything was taken from.
    overflowed: Those in which a cast has turned a number into infinity.
    before_unwatched_use: Called when a tensor is used where the guard cannot see it.
    """

    def __init__(
        self,
        outputs: Sequence[Output],
        new_runner: Callable[[torch.device], TensorRunner],
        device: torch.device = _CPU,
        progress: Callable[[int], None] = lambda done: None,
    ) -> None:
        self.outputs = {output.key: output for output in outputs}
        self.device = device
        self.lock = threading.RLock()
        self.closed = False
        self.used: set[str] = set()
        self.overflowed: set[str] = set()
        self.before_unwatched_use: Callable[[], None] = lambda: None
        self._new_runner, self._progress, self._done = new_runner, progress, 0
        self._runners: dict[torch.device, TensorRunner] = {}
        self._products: dict[Quantization, list[Output]] = defaultdict(list)
        self._last_products: dict[str, torch.Tensor] = {}
        for output in outputs:
            if output.quantized_from is not None:
                self._products[output.quantized_from[0]].append(output)

    def fill(self, pairs: Sequence[Pair]) -> None:
        """The targets must be on one device, and must not overlap."""
        device = pairs[0][1].device
        with self.lock, translated_os_errors():
            if device not in self._runners:
                self._runners[device] = self._new_runner(device)
            runner = self._runners[device]
            try:
                for recipe, target in self._fill_natively(runner, pairs):
                    target.copy_(self._cast_by_torch(runner, recipe).view(target.shape))
                if device.type == "cuda":
                    torch.cuda.current_stream(device).synchronize()
                if not self.closed:
                    self._done += sum(target.nbytes for _, target in pairs)
                    self._progress(self._done)
            finally:
                if self.closed:
                    self.close()

    def close(self) -> None:
        """Frees the buffers, and raises if a file has changed since it was opened."""
        with self.lock, translated_os_errors(), ExitStack() as stack:
            runners = [stack.enter_context(runner) for runner in self._runners.values()]
            self.closed, self._runners, self._last_products = True, {}, {}
            for runner in runners:
                runner.check_sources_unchanged()

    def same(self, first: Output, second: Output) -> bool:
        with translated_os_errors(), self._new_runner(self.device) as runner:
            return runner.same([(first, second)])

    def _fill_natively(self, runner: TensorRunner, pairs: Sequence[Pair]) -> Sequence[Pair]:
        """Returns the pairs that are left."""
        native, left = [], []
        for recipe, target in pairs:
            if (output := recipe.as_output()) is None:
                left.append((recipe, target))
            else:
                native.append((output, target))
                _prefer_huge_pages(target)
        try:
            if native:
                runner.fill(native, None if self.closed else lambda done: self._progress(self._done + done))
        except SystemFailure:
            raise
        except FastconvError:
            # The engine refuses a cast that overflows, where torch gives infinity. Any other fault will recur.
            if not any(recipe.casts for recipe, _ in pairs):
                raise
            return pairs
        return left

    def _cast_by_torch(self, runner: TensorRunner, recipe: Recipe) -> torch.Tensor:
        values, key = self._make(runner, recipe.output), recipe.output.key
        for dtype in recipe.casts:
            before, values = values, values.to(dtype)
            both_floats = before.dtype in _CASTABLE and dtype in _CASTABLE
            if both_floats and key not in self.overflowed and (values.isinf() & before.isfinite()).any():
                self.overflowed.add(key)
                log.warning("%s has values too large for %s, which became infinite.", key, _CASTABLE[dtype])
        return values

    def _make(self, runner: TensorRunner, output: Output) -> torch.Tensor:
        if output.quantized_from is None:
            return runner.make([output])[0]
        # Codes and scales are made together, and a loader asks for one after the other.
        if output.key not in self._last_products:
            products = self._products[output.quantized_from[0]]
            self._last_products = {}
            self._last_products = dict(zip((product.key for product in products), runner.make(products), strict=True))
        return self._last_products[output.key]


def _prefer_huge_pages(target: torch.Tensor) -> None:
    """A new parameter has no pages yet, and getting them one at a time takes as long as the copy itself."""
    if target.nbytes >= _HUGE_PAGE and target.is_cpu and target.is_contiguous():
        _native.prefer_huge_pages(Region(target.data_ptr(), target.nbytes))
