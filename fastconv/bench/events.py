"""Times work on a GPU by that GPU's own clock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fastconv.bench.timing import Sample
from fastconv.errors import SystemFailure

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


def kernel_time(work: Callable[[], object]) -> Sample:
    """For a job, which has streams of its own and waits for them: the profiler adds up fastconv's kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    spans = [event.time_range.elapsed_us() for event in profile.events() or () if "fastconv::" in event.name]
    if not spans:
        raise SystemFailure("torch's profiler saw no kernel.")
    return Sample(sum(spans) / 1e6)
