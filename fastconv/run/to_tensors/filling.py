"""Fills torch tensors from a plan's outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch

from fastconv import _native
from fastconv.errors import FastconvError
from fastconv.io.view import Memory, View
from fastconv.planning.plan import Output
from fastconv.run.jobs import Job, Progress, Runner
from fastconv.run.machine import Machine
from fastconv.run.to_tensors import tensors
from fastconv.run.to_tensors.tensors import copy_views, dtype_of, region, torch_dtype


def torch_device(device: object) -> torch.device:
    try:
        chosen = torch.device(device) if isinstance(device, int | torch.device) else torch.device(str(device))
    except RuntimeError:
        raise FastconvError(f"device {device}: choose cpu, cuda or cuda:N.") from None
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise FastconvError(f"device {device}: torch sees no GPU. Check the driver, and that torch is a CUDA build.")
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return chosen


class TensorRunner(Runner):
    """Runs jobs whose results stay on one device. They are complete, for any stream, when a call returns."""

    def __init__(self, device: torch.device, threads: int | None, max_memory: int | str | None) -> None:
        gpu = tensors.gpu_stream(device, "device")
        super().__init__(Machine.choose("cpu" if gpu is None else f"cuda:{gpu[0]}", threads, max_memory))
        self.device = device

    def empty(self, output: Output) -> torch.Tensor:
        tensor = torch.empty(output.shape, dtype=torch_dtype(output.dtype), device=self.device)
        if self.device.type == "cpu":
            _native.prefer_huge_pages(region(tensor))
        return tensor

    def make(self, outputs: Sequence[Output], progress: Progress | None = None) -> list[torch.Tensor]:
        made = [self.empty(output) for output in outputs]
        self.fill(list(zip(outputs, made, strict=True)), progress)
        return made

    def fill(self, pairs: Sequence[tuple[Output, torch.Tensor]], progress: Progress | None = None) -> None:
        job = Job(self)
        for output, tensor in pairs:
            if tensor.is_contiguous():
                buffer = job.native.add_memory(tensor.data_ptr(), tensor.nbytes, self.machine.gpu is not None)
                job.add(output, (buffer, 0))
        self.wait_for_caller()
        job.write(progress=progress)
        for output, tensor in pairs:
            if not tensor.is_contiguous():  # Rare enough to go through a dense copy, one tensor at a time.
                copy_views(output.key, [(self.make([output])[0], tensor)], self.machine.threads)

    def wait_for_caller(self) -> None:
        """The caller's stream may still be writing a source, or using memory that torch has just handed out again."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def differences(self, pairs: Sequence[tuple[Output, Output]]) -> list[int]:
        """Tensors that are on a GPU are compared there."""
        storages = (copy.storage for pair in pairs for output in pair for copy in output.copies)
        if not any(isinstance(storage, Memory) and storage.gpu is not None for storage in storages):
            return super().differences(pairs)
        return [self._difference(*self.make(pair)) for pair in pairs]

    @staticmethod
    def _difference(a: torch.Tensor, b: torch.Tensor) -> int:
        if a.dtype != b.dtype:
            a, b = a.float(), b.float()
        unequal = a.reshape(-1).view(torch.uint8) != b.reshape(-1).view(torch.uint8)
        return int(unequal.byte().argmax()) // a.element_size() if unequal.any() else -1

    def view_of(self, key: str, tensor: torch.Tensor, storages: dict[tuple[int, int], Memory]) -> View:
        """`storages` lets tensors that share memory be recognised as equal without being read."""
        dtype = dtype_of(tensor, key)
        gpu = tensors.gpu_stream(tensor.device, key)
        if gpu is not None and gpu[0] != self.machine.gpu:
            raise FastconvError(f"{key} is on {tensor.device}, so the result must be too, not on {self.device}.")
        memory = storages.setdefault(region(tensor), Memory(*region(tensor), gpu[0] if gpu else None, tensor))
        strides = tuple(stride * dtype.size for stride in tensor.stride())
        return View(memory, int(tensor.storage_offset()) * dtype.size, dtype, tuple(tensor.shape), strides)


def in_batches(outputs: Iterable[Output], size: int) -> Iterator[list[Output]]:
    """Batches of about `size` bytes. What one quantization makes stays together."""
    batch: list[Output] = []
    filled, unit = 0, None
    for output in outputs:
        continues = unit is not None and output.key.startswith(unit)
        if batch and filled + output.size > size and not continues:
            yield batch
            batch, filled = [], 0
        unit = output.quantized_from[0].weights.key if output.quantized_from else unit
        batch.append(output)
        filled += output.size
    if batch:
        yield batch
