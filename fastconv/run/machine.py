"""Which back end, instruction set and share of the machine a job gets."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fastconv import _native
from fastconv.descriptors import Lender
from fastconv.errors import FastconvError, SystemFailure, no_thread
from fastconv.run.cores import local_rank, own_cores
from fastconv.units import parse_size

DEFAULT_MEMORY = 256 << 20

# By default. Storage is saturated long before 8 threads, but the bus to a GPU takes more to fill.
_MOST_THREADS, MOST_GPU_THREADS = 8, 16


def instruction_set() -> str:
    levels = _native.levels()
    chosen = os.environ.get("FASTCONV_ISA") or levels[0]
    if chosen not in levels:
        raise FastconvError(f"FASTCONV_ISA={chosen}: this CPU runs {', '.join(levels)}.")
    return chosen


def thread_count(threads: int | None, most: int = _MOST_THREADS) -> int:
    if threads is None:
        return min(own_cores(), most)
    if type(threads) is not int or not 1 <= threads <= 1024:
        raise FastconvError(f"--threads must be a whole number from 1 to 1024, not {threads!r}.")
    return threads


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def gpu_names() -> list[str]:
    """Raises, with the cause and the remedy, if CUDA cannot be used."""
    if _native.cuda_architectures is None:
        raise FastconvError(
            "this fastconv was built without CUDA. Install it again with nvcc 11.8 or later on PATH, "
            "and with pip's --no-cache-dir."
        )
    try:
        return _native.cuda_devices()
    except _native.CudaError as error:
        runtime, driver = _native.cuda_versions()
        if 0 < driver // 1000 < runtime // 1000:
            raise FastconvError(
                f"this fastconv was built with CUDA {_release(runtime)}, but the driver runs only up to "
                f"{_release(driver)}. Update the driver, or install fastconv again with nvcc {driver // 1000}."
            ) from None
        raise FastconvError(f"no usable GPU ({error}). Check the driver with nvidia-smi.") from None


def check_gpu(index: int) -> None:
    """Raises, with the cause and the remedy, unless this build's kernels run on that GPU."""
    names = gpu_names()
    if index >= len(names):
        raise FastconvError(f"this machine has {len(names)} GPUs, numbered from 0.")
    with translated_native_errors():
        reason = _native.why_no_kernels(index)
    if reason is not None:
        runtime, driver = map(_release, _native.cuda_versions())
        raise FastconvError(
            f"{names[index]} cannot run this fastconv, which was built with CUDA {runtime} for "
            f"{_native.cuda_architectures}, under a driver for CUDA {driver} ({reason}). "
            "Install it again with FASTCONV_CUDA_ARCHS set to the card's compute capability, such as 75."
        )


def _current_gpu() -> int:
    """What `cuda` means to torch, if that has started on a GPU. Otherwise the ranks of a node take one each."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return local_rank() % max(len(gpu_names()), 1)  # A launcher may show each rank only its own.


def _gpu_index(device: str) -> int | None:
    if device in ("auto", "cpu"):  # A copy between files gains nothing from two trips over PCIe.
        return None
    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", device)
    if not match:
        raise FastconvError(f"--device {device}: choose auto, cpu, cuda or cuda:N.")
    try:
        index = int(match[1]) if match[1] else _current_gpu()
        check_gpu(index)
    except FastconvError as error:
        raise type(error)(f"--device {device}: {error}") from None
    return index


@dataclass(frozen=True)
class Machine:
    """computing_threads: For merges and K-quants, which are bound by arithmetic and not by storage.
    memory_limit: `memory`, if the caller chose it. Otherwise a remote source's client gets buffers besides.
    """

    level: str
    gpu: int | None
    threads: int
    memory: int
    computing_threads: int
    memory_limit: int | None = None

    @classmethod
    def choose(
        cls, device: object = "auto", threads: int | None = None, max_memory: int | str | None = None
    ) -> Machine:
        memory = DEFAULT_MEMORY if max_memory is None else min(parse_size(max_memory, "--max-memory"), 2**60)
        gpu = _gpu_index(str(device))
        if gpu is None:
            usual, computing = thread_count(threads), thread_count(threads, own_cores())
        else:
            usual = computing = thread_count(threads, MOST_GPU_THREADS)
        return cls(instruction_set(), gpu, usual, memory, computing, None if max_memory is None else memory)

    def __str__(self) -> str:
        return f"cpu ({self.level})" if self.gpu is None else f"cuda:{self.gpu}"

    def workers(self, lender: Lender | None) -> _native.Workers:
        torch = sys.modules.get("torch")
        if lender is None and self.gpu is not None and torch and torch.cuda.is_available():
            from fastconv.run.lending import TorchLender

            lender = TorchLender(torch.device("cuda", self.gpu))
        device = -1 if self.gpu is None else self.gpu
        return _native.Workers(
            level=self.level, device=device, threads=self.threads, max_memory=self.memory, lender=lender
        )


@contextmanager
def translated_native_errors() -> Iterator[None]:
    try:
        yield
    except _native.CudaError as error:
        raise SystemFailure(f"CUDA failed while {error}") from None
    except _native.NoThread as error:
        raise no_thread(error) from None
