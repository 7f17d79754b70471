"""Fills torch tensors from a plan's outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch

from fastconv import _native
from fastconv.descriptors import Place, Strided
from fastconv.errors import FastconvError
from fastconv.io.view import Memory, View, dense_strides
from fastconv.planning.plan import Output
from fastconv.run.cores import local_ranks
from fastconv.run.jobs import Job, Progress, Runner
from fastconv.run.lending import CallerStream, TorchLender
from fastconv.run.machine import MOST_GPU_THREADS, Machine, thread_count
from fastconv.run.native import element
from fastconv.run.to_tensors import tensors, transfers
from fastconv.run.to_tensors.tensors import Elements, check_fillable, mark_changed, region, torch_dtype

# A download from a GPU takes about as long to start as to move this much.
_DOWNLOAD_GAP = 128 << 10

# A series of smaller jobs is better served by the system's read-ahead.
_SMALLEST_LARGE_JOB = 32 << 20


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


def _has_other_ranks() -> bool:
    """A rank that sees only its own GPU cannot tell how many of its group are on this node, so it assumes some."""
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return local_ranks() > 1 or (in_group and torch.distributed.get_world_size() > 1)


class TensorRunner(Runner):
    """Runs jobs whose results stay on one device. They are complete, for any stream, when a call returns.

    shares_sources: Other ranks read the same parts of the same files, and so will want them in the page cache.
    """

    def __init__(
        self, device: torch.device, threads: int | None, max_memory: int | str | None, shares_sources: bool = False
    ) -> None:
        self.device = device
        is_shared = shares_sources or _has_other_ranks()
        self._when_cold = _native.WhenCold.into_cache if is_shared else _native.WhenCold.direct
        self._stream = CallerStream(device)
        found = tensors.gpu_stream(device, "device")
        self._gpu = None if found is None else found.gpu
        if self._gpu is None:
            super().__init__(Machine.choose("cpu", threads, max_memory))
        else:
            kernels = f"cuda:{self._gpu}" if transfers.has_kernels(self._gpu) else "cpu"
            machine = Machine.choose(kernels, thread_count(threads, MOST_GPU_THREADS), max_memory)
            super().__init__(machine, TorchLender(device, self._stream))

    def empty(self, output: Output) -> torch.Tensor:
        tensor = torch.empty(output.shape, dtype=torch_dtype(output.dtype), device=self.device)
        tensors.prefer_huge_pages(tensor)
        return tensor

    def make(self, outputs: Sequence[Output], progress: Progress | None = None) -> list[torch.Tensor]:
        made = [self.empty(output) for output in outputs]
        self._write(outputs, made, progress)
        return made

    def fill(self, pairs: Sequence[tuple[Output, torch.Tensor]], progress: Progress | None = None) -> None:
        """One job, for tensors with any strides. Each must have its output's size and dtype."""
        for output, tensor in pairs:
            check_fillable(tensor, output.key)
        for _, tensor in pairs:
            mark_changed(tensor)
        self._write([output for output, _ in pairs], [tensor for _, tensor in pairs], progress)

    def _write(self, outputs: Sequence[Output], targets: Sequence[torch.Tensor], progress: Progress | None) -> None:
        is_large = sum([tensor.nbytes for tensor in targets]) >= _SMALLEST_LARGE_JOB
        job = Job(self, self._when_cold if is_large else _native.WhenCold.as_needed)
        for output, tensor in zip(outputs, targets, strict=True):
            job.add(output, self._place(job.native, output.key, tensor))
        self.wait_for_caller()
        job.write(progress=progress)

    def _place(self, job: _native.Job, key: str, tensor: torch.Tensor) -> Place:
        on_gpu = self._gpu is not None
        if on_gpu and self.machine.gpu is None:
            return Place(job.add_writer(transfers.uploader(tensor, self._stream), tensor.nbytes), 0)
        if tensor.is_contiguous():
            return Place(job.add_memory(tensor.data_ptr(), tensor.nbytes, on_gpu), 0)
        box = Elements.of(tensor, key)
        axes = list(zip(box.shape, dense_strides(box.shape, box.dtype.size), box.strides, strict=True))
        return Place(job.add_memory(box.region.address, box.region.size, on_gpu), 0, Strided(element(box.dtype), axes))

    def add_memory(self, job: _native.Job, memory: Memory) -> int:
        if memory.gpu is None or self.machine.gpu is not None:
            return super().add_memory(job, memory)
        assert isinstance(memory.owner, torch.Tensor)
        return job.add_remote(transfers.downloader(memory.owner, self._stream), memory.size, gap=_DOWNLOAD_GAP)

    def wait_for_caller(self) -> None:
        """The caller's stream may still be writing a source, or using memory that torch has just handed out again."""
        self._stream.follow()
        self._stream.wait()

    def _compare(self, pairs: Sequence[tuple[Output, Output]]) -> list[int]:
        """Tensors that are on a GPU are compared there."""
        if not any(copy.storage.is_on_gpu for pair in pairs for output in pair for copy in output.copies):
            return super()._compare(pairs)
        return [self._difference(*self.make(pair)) for pair in pairs]

    @staticmethod
    def _difference(a: torch.Tensor, b: torch.Tensor) -> int:
        if a.dtype != b.dtype:
            a, b = a.float(), b.float()
        unequal = a.reshape(-1).view(torch.uint8) != b.reshape(-1).view(torch.uint8)
        return int(unequal.byte().argmax()) // a.element_size() if unequal.any() else -1

    def view_of(self, key: str, tensor: torch.Tensor, storages: dict[tuple[int, int], Memory]) -> View:
        """`storages` lets tensors that share memory be recognised as equal without being read."""
        box, stream = Elements.of(tensor, key), tensors.gpu_stream(tensor.device, key)
        gpu = None if stream is None else stream.gpu
        if gpu is not None and gpu != self._gpu:
            raise FastconvError(f"{key} is on {tensor.device}, so the result must be too, not on {self.device}.")
        whole = region(tensor)
        memory = storages.setdefault(whole, Memory(whole.address, whole.size, gpu, tensor))
        return View(memory, int(tensor.storage_offset()) * box.dtype.size, box.dtype, box.shape, box.strides)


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
