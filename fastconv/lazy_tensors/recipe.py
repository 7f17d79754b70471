"""What makes the elements of a lazy tensor."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fastconv.io.dtypes import CASTABLE, FP32
from fastconv.planning.plan import Output
from fastconv.run.to_tensors.tensors import torch_dtype

CASTABLE_BY_TORCH = {torch_dtype(dtype): dtype for dtype in CASTABLE}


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
        if not self.casts:
            return self.output
        if self.output.dtype not in CASTABLE or not all(dtype in CASTABLE_BY_TORCH for dtype in self.casts):
            return None
        *between, last = self.output.dtype, *(CASTABLE_BY_TORCH[dtype] for dtype in self.casts)
        if all(dtype in (FP32, copy.dtype) for dtype in between for copy in self.output.copies):
            return self.output._replace(dtype=last)
        return None


Pair = tuple[Recipe, torch.Tensor]
