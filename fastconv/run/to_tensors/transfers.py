"""Loads on a GPU that this build has no kernels for: the CPU engine makes the tiles, and torch moves them.

The tiles are in pinned memory. Worker threads call these functions, and each call returns once its bytes have moved.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import cache

import torch

from fastconv.errors import FastconvError
from fastconv.run.lending import CallerStream
from fastconv.run.machine import check_gpu

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_kernels(gpu: int) -> bool:
    try:
        check_gpu(gpu)
    except FastconvError as error:
        _warn_once(str(error))
        return False
    return True


@cache
def _warn_once(cause: str) -> None:
    logging.getLogger("fastconv").warning(
        "loading through the CPU kernels and pinned uploads, which is slower: %s", cause
    )


def uploader(target: torch.Tensor, stream: CallerStream) -> Callable[[int, memoryview], None]:
    """Takes bytes of the tensor, counted as if it were dense."""
    width = target.element_size()

    def upload(offset: int, data: memoryview) -> None:
        with stream.current(), torch.inference_mode():
            values = torch.frombuffer(data, dtype=_INTEGERS[width])
            _put(target.detach().view(values.dtype), offset // width, values)

    return upload


def _put(target: torch.Tensor, begin: int, values: torch.Tensor) -> None:
    """target.flatten()[begin : begin + len(values)] = values, also where flattening would copy."""
    if target.is_contiguous() or target.dim() == 1:
        target.view(-1)[begin : begin + len(values)].copy_(values)
        return
    step = target[0].numel()
    while len(values):
        row, within = divmod(begin, step)
        if within or len(values) < step:
            count = min(step - within, len(values))
            _put(target[row], within, values[:count])
        else:
            count = len(values) // step * step
            rows = target[row : row + count // step]
            rows.copy_(values[:count].view(rows.shape))
        begin, values = begin + count, values[count:]


def downloader(
    source: torch.Tensor, stream: CallerStream
) -> Callable[[Sequence[tuple[int, memoryview, object]]], None]:
    """Reads ranges of the storage behind a tensor."""
    stored = torch.empty(0, dtype=torch.uint8, device=source.device).set_(source.untyped_storage())

    def download(ranges: Sequence[tuple[int, memoryview, object]]) -> None:
        with stream.current():
            for offset, room, _ in ranges:
                torch.frombuffer(room, dtype=torch.uint8).copy_(stored[offset : offset + len(room)])

    return download
