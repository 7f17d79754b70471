"""Times work on a GPU by that GPU's own clock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fastconv.bench.timing import Sample

_BALLAST = 256 << 20


class GpuTimer:
    def __init__(self, device: str) -> None:
        self._ballast = torch.empty(_BALLAST, dtype=torch.uint8, device=device)

    def __call__(self, work: Callable[[], object]) -> Sample:
        event: Any = torch.cuda.Event
        start, end = event(enable_timing=True), event(enable_timing=True)
        # This empties the L2 cache, and keeps the GPU busy while Python prepares the launch.
        for _ in range(16):
            self._ballast.zero_()
        start.record()
        work()
        end.record()
        end.synchronize()
        return Sample(start.elapsed_time(end) / 1000)
