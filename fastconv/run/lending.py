"""The engines' buffers, from torch's caching allocators.

A second load then allocates, pins and frees nothing. Freeing GPU memory would wait for every stream, and
allocating it would fail beside a trainer whose cache fills the card.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch

from fastconv.errors import SystemFailure


class CallerStream:
    """The caller's current stream on a device, for use on any thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self.follow()

    def follow(self) -> None:
        """Call it on the caller's thread, whose stream may have changed between two batches."""
        if self._device.type == "cuda":
            self._stream = torch.cuda.current_stream(self._device)

    def current(self) -> AbstractContextManager[object]:
        """Only for worker threads, whose device it changes."""
        if self._stream is None:
            return nullcontext()
        torch.cuda.set_device(self._stream.device)  # Leaving the context would otherwise start up the first GPU.
        return torch.cuda.stream(self._stream)

    def wait(self) -> None:
        if self._stream is not None:
            event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            event.record(self._stream)
            event.synchronize()


class TorchLender:
    def __init__(self, device: torch.device, stream: CallerStream | None = None) -> None:
        self._device = device
        self._stream = stream or CallerStream(device)
        self._lent: dict[int, torch.Tensor] = {}

    def lend(self, key: int, size: int, pinned: bool, /) -> int:
        self._lent.pop(key, None)
        with self._stream.current():
            try:
                self._lent[key] = self._allocate(size, pinned)
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                raise SystemFailure(f"no memory for buffers. Try a smaller max_memory.\n  {reason}") from None
            if not pinned:
                self._stream.wait()  # torch hands out memory that work on that stream may still be using.
        return self._lent[key].data_ptr()

    def _allocate(self, size: int, pinned: bool) -> torch.Tensor:
        if pinned:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def take_back_all(self) -> None:
        self._lent.clear()
