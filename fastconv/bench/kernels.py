"""The kernels on one matrix, beside a plain copy and beside torch, on the CPU or a GPU."""

from __future__ import annotations

import ctypes
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastconv import ops
from fastconv.bench import plain
from fastconv.bench.dequantizing import computing_jobs, dequantizers
from fastconv.bench.events import GpuTimer, kernel_time
from fastconv.bench.models import random_weights
from fastconv.bench.timing import OURS, Contender, Sample, Section, race, timed
from fastconv.bench.workload import BenchOptions
from fastconv.io.dtypes import BF16
from fastconv.planning.plan import Output
from fastconv.quant.schemes import scheme_named
from fastconv.run.to_tensors.filling import TensorRunner
from fastconv.run.to_tensors.kernels import quantize_into

Work = Callable[[], Any]
Agree = Callable[[Any, Any], bool]
Timer = Callable[[Work], Sample]

_KV_HEADS, _GROUP = 16, 5  # With k and v, a group is 7 heads, so that 14336 rows make heads of 128.
_HEADS = _KV_HEADS * _GROUP


class Kernel(NamedTuple):
    """`ours` may, and `torch_into` must, be given an earlier result as `out`."""

    name: str
    ours: Callable[..., Any]
    torch: Work
    torch_into: Callable[..., object]


def _layout_kernels(x: Tensor) -> Iterator[Kernel]:
    heads, columns = _HEADS + 2 * _KV_HEADS, x.shape[1]

    def grouped(fused: Tensor) -> Sequence[Tensor]:
        head = len(fused) // heads
        return torch.split(fused.view(_KV_HEADS, -1, columns), [_GROUP * head, head, head], 1)

    def split() -> list[Tensor]:
        return [part.reshape(-1, columns) for part in grouped(x)]

    q, k, v = split()
    groups = [part.view(_KV_HEADS, -1, columns) for part in (q, k, v)]
    pairs = plain.interleaved_pairs(x, heads)
    yield Kernel(
        "rotary permute",
        partial(ops.rotary_permute, x, heads),
        lambda: pairs.reshape(x.shape),
        lambda out: out.view(pairs.shape).copy_(pairs),
    )
    yield Kernel(
        "qkv split",
        partial(ops.qkv_split, x, _HEADS, _KV_HEADS),
        split,
        lambda out: [to.view(part.shape).copy_(part) for to, part in zip(out, grouped(x), strict=True)],
    )
    yield Kernel(
        "qkv interleave",
        partial(ops.qkv_interleave, q, k, v, _HEADS, _KV_HEADS),
        lambda: torch.cat(groups, 1).view(x.shape),
        lambda out: torch.cat(groups, 1, out=out.view(_KV_HEADS, -1, columns)),
    )
    yield Kernel("transpose", partial(ops.transpose, x), lambda: x.T.contiguous(), lambda out: out.copy_(x.T))
    yield Kernel(
        "qkv split + transpose",
        partial(ops.qkv_split, x, _HEADS, _KV_HEADS, transposed=True),
        lambda: [part.T.contiguous() for part in split()],
        lambda out: [to.copy_(part.T) for to, part in zip(out, split(), strict=True)],
    )


def _listed(result: Any) -> list[Tensor]:
    if isinstance(result, dict):
        return [result[key] for key in sorted(result)]
    return [result] if isinstance(result, Tensor) else list(result)


def _same(got: Any, answer: Any) -> bool:
    return all(plain.same_bits(a, b) for a, b in zip(_listed(got), _listed(answer), strict=True))


def _nearly_same(got: Any, answer: Any) -> bool:
    """Compiled code skips the roundings to bf16 between steps, and a GPU divides by multiplying."""
    pairs = ((a.cpu()[::37].float(), b.cpu()[::37].float()) for a, b in zip(_listed(got), _listed(answer), strict=True))
    return all((a - b).abs().mean() <= 0.02 * b.abs().mean() for a, b in pairs)


class _Entries:
    """The contenders for one kernel. They share an output, and are checked against one answer."""

    def __init__(self, kernel: Kernel, answer: Any, timer: Timer, size: int) -> None:
        self._kernel, self._answer, self._timer, self._size = kernel, answer, timer, size
        self._out = kernel.ours()

    def entry(self, tool: str, work: Callable[..., Any], preallocated: bool, agree: Agree) -> Contender:
        """If `preallocated`, the work takes `out`."""
        work = partial(work, out=self._out) if preallocated else work

        def check() -> bool:
            for tensor in _listed(self._out):
                if tensor.dim() > 1:  # The rest may be constants, which are not written again.
                    tensor.view(torch.uint8).zero_()
            with warnings.catch_warnings():  # The compiler warns of its own internals.
                warnings.simplefilter("ignore")
                result = work()
            return agree(self._out if preallocated else result, self._answer)

        return Contender(self._kernel.name, tool, partial(self._timer, work), check, self._size)

    def peers(self, full: bool, agree: Agree) -> Iterator[Contender]:
        yield self.entry("torch, preallocated", self._kernel.torch_into, True, agree)
        if full:
            compiled = partial(torch.compile, dynamic=False)
            yield self.entry("torch", self._kernel.torch, False, agree)
            yield self.entry("torch.compile, preallocated", compiled(self._kernel.torch_into), True, agree)
            yield self.entry("torch.compile", compiled(self._kernel.torch), False, agree)


def _quantizer(x: Tensor, scheme: str) -> Kernel:
    def into(out: dict[str, Tensor]) -> None:
        for key, tensor in plain.quantize(x, scheme).items():
            out[key].copy_(tensor)

    return Kernel(scheme, partial(ops.quantize, x, scheme), lambda: plain.quantize(x, scheme), into)


def _launch_alone(x: Tensor, scheme: str, out: dict[str, Tensor]) -> None:
    """Without `ops.quantize`'s wait for the fault bits, and its uploads of constants."""
    outputs = scheme_named(scheme).outputs(Output("weight", BF16, tuple(x.shape), ()), measured=0.0)
    products = {output.quantized_from: out[output.key] for output in outputs if output.quantized_from}
    in_order = sorted(products, key=lambda product: product[1])
    quantize_into(in_order[0][0], x, [products[product] for product in in_order], None, checked=False)


def _job_kernels(x: Tensor, runner: TensorRunner) -> Iterator[Contender]:
    """On a GPU. Each must give the bits of the same job on the CPU."""
    with TensorRunner(torch.device("cpu"), None, None) as cpu:
        for (name, ours, read), on_cpu in zip(computing_jobs(x, runner), computing_jobs(x.cpu(), cpu), strict=True):
            answer = on_cpu.ours()
            entries = _Entries(Kernel(name, ours, on_cpu.ours, ours), answer, kernel_time, read + answer.nbytes)
            yield entries.entry(f"{OURS}, kernel alone", ours, True, _same)


class _Race(NamedTuple):
    """by_gpu_clock: Sizes then count both directions, since a quantizer moves fewer bytes than a copy does."""

    title: str
    timer: Timer
    settings: BenchOptions
    on_gpu: bool = False
    by_gpu_clock: bool = False
    runner: TensorRunner | None = None  # With one, the kernels that only a job launches race too.

    def _entries(self, x: Tensor, kernel: Kernel, answer: Any) -> _Entries:
        written = sum(tensor.nbytes for tensor in _listed(answer)) if self.by_gpu_clock else 0
        return _Entries(kernel, answer, self.timer, x.nbytes + written)

    def _contenders(self, x: Tensor) -> Iterator[Contender]:
        threads, full = self.settings.threads, self.settings.full
        for kernel in _layout_kernels(x):
            entries = self._entries(x, kernel, kernel.torch())
            yield entries.entry(OURS, partial(kernel.ours, threads=threads), True, _same)
            yield from entries.peers(full, _same)
        for scheme in ("fp8", "int8", "fp8-block", "int4", "nf4", "nvfp4", "mxfp4", "mxfp8"):
            kernel = _quantizer(x, scheme)
            entries = self._entries(x, kernel, plain.quantize(x.cpu(), scheme))
            yield entries.entry(OURS, partial(kernel.ours, threads=threads), True, _same)
            if self.by_gpu_clock and scheme_named(scheme).statistic is None:  # Otherwise it takes two kernels.
                yield entries.entry(f"{OURS}, kernel alone", partial(_launch_alone, x, scheme), True, _same)
            if scheme in ("fp8", "int8"):
                yield from entries.peers(full, _nearly_same)
        if self.runner is not None and self.by_gpu_clock:
            yield from _job_kernels(x, self.runner)
        elif self.runner is not None:
            for name, ours, in_torch, _ in dequantizers(x, self.runner):
                yield self._entries(x, Kernel(name, ours, in_torch, ours), in_torch()).entry(OURS, ours, True, _same)

    def run(self, x: Tensor, tool: str, copy: Callable[[Tensor], object]) -> Section:
        """`copy`, which `tool` names, is the baseline."""
        out = torch.zeros_like(x)

        def check() -> bool:
            copy(out)
            return plain.same_bits(out, x)

        size = 2 * x.nbytes if self.by_gpu_clock else x.nbytes
        baseline = Contender("copy", tool, partial(self.timer, partial(copy, out)), check, size)
        title = f"{self.title}: a {x.shape[0]} x {x.shape[1]} bf16 matrix"
        contenders, effort = [baseline, *self._contenders(x)], self.settings.effort(kernel=True)
        return race(title, contenders, effort, keep_going=self.on_gpu)


def _matrix(small: bool) -> Tensor:
    rows, columns = (896, 512) if small else (14336, 4096)
    return random_weights(rows * columns).view(rows, columns).clone()


def cpu_kernels(settings: BenchOptions) -> Section:
    x, threads = _matrix(settings.quick), settings.threads
    edges = [x.nbytes * n // threads // 64 * 64 for n in range(threads + 1)]

    def memcpy(out: Tensor) -> None:
        def share(n: int) -> None:
            ctypes.memmove(out.data_ptr() + edges[n], x.data_ptr() + edges[n], edges[n + 1] - edges[n])

        list(pool.map(share, range(threads)))

    def timer(work: Work) -> Sample:
        time.sleep(0.005)  # torch's threads spin for a while after their work, on the cores that the next one needs.
        return timed(work)

    with ThreadPoolExecutor(threads) as pool, TensorRunner(x.device, threads, None) as runner:
        contest = _Race(f"Kernels on {threads} CPU threads", timer, settings, runner=runner)
        return contest.run(x, "memcpy", memcpy)


def gpu_kernels(settings: BenchOptions) -> Section:
    x = _matrix(settings.quick).to(settings.gpu)
    title = f"Kernels on {torch.cuda.get_device_name()}, with GB/s of bytes read and written"
    with TensorRunner(x.device, 1, None) as runner:  # One stream, so that its kernels do not overlap.
        contest = _Race(title, GpuTimer(settings.gpu), settings, on_gpu=True, by_gpu_clock=True, runner=runner)
        return contest.run(x, "device to device", lambda out: out.copy_(x))


def gpu_calls(settings: BenchOptions) -> Section:
    """On a small tensor the time is Python's and the driver's, which the GPU's clock does not see."""
    x, calls = _matrix(small=True).to(settings.gpu), 2 if settings.quick else 50

    def repeatedly(work: Work) -> None:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()

    def timer(work: Work) -> Sample:
        return Sample(timed(partial(repeatedly, work)).seconds / calls)

    title = f"Time per call on {torch.cuda.get_device_name()}"
    return _Race(title, timer, settings, on_gpu=True).run(x, "device to device", lambda out: out.copy_(x))
