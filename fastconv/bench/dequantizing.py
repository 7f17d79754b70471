"""Dequantizing or merging one matrix in memory, by the job that a conversion runs. `ops` has no such functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastconv import ops
from fastconv.bench import plain
from fastconv.bench.models import random_weights
from fastconv.io.dtypes import BF16
from fastconv.io.gguf import Q4_0, Q4_K, Q6_K, Q8_0
from fastconv.io.view import Memory
from fastconv.planning.plan import EXACT, Decoding, Dequantized, Merged, Output, computed_view
from fastconv.quant import ggml
from fastconv.quant.gptq import Gptq
from fastconv.quant.module import Module, Settings
from fastconv.quant.packed import Packed, PackedLayout
from fastconv.quant.scheme import Scheme
from fastconv.quant.schemes import SCHEMES
from fastconv.run.to_tensors.filling import TensorRunner

_GROUP = 128


class Dequantizer(NamedTuple):
    """`ours` takes `out`, and makes it if it is not given."""

    name: str
    ours: Callable[..., Tensor]
    torch: Callable[[], Tensor]
    bytes_read: int


class KernelJob(NamedTuple):
    name: str
    ours: Callable[..., Tensor]
    bytes_read: int


def dequantizers(x: Tensor, runner: TensorRunner) -> Iterator[Dequantizer]:
    for name in ("fp8-block", "int4", "nf4", "nvfp4", "mxfp4"):
        yield _of_scheme(x, SCHEMES[name], runner)
    yield _of_gptq(x, runner)


def computing_jobs(x: Tensor, runner: TensorRunner) -> Iterator[KernelJob]:
    """Every kernel that only a job launches."""
    for name, ours, _, read in dequantizers(x, runner):
        yield KernelJob(name, ours, read)
    weights, (rows, columns) = _held(x, runner), x.shape
    for rank in (16, 64):
        b, a = (random_weights(rank * size).float().to(x.device) for size in (rows, columns))
        merged = Merged(
            BF16, weights.shape, weights, _held(b.view(-1, rank), runner), _held(a.view(rank, -1), runner), 2
        )
        yield KernelJob(f"merge rank {rank}", _filling(Output.of("weight", computed_view(merged)), runner), x.nbytes)
    for kind in (Q8_0, Q4_0, Q4_K, Q6_K):
        quantize = _filling(ggml.quantized(weights, kind), runner)
        yield KernelJob(f"to {kind.name}", quantize, x.nbytes)
        blocks = quantize()
        decoding = Decoding(kind.name, _held(blocks, runner), EXACT, block=(1, kind.weights))
        matrix = Dequantized(BF16, weights.shape, kind.name, decoding)
        yield KernelJob(
            f"from {kind.name}", _filling(Output.of("weight", computed_view(matrix)), runner), blocks.nbytes
        )


def _size(stored: plain.Tensors) -> int:
    return sum(tensor.nbytes for tensor in stored.values())


def _held(tensor: Tensor, runner: TensorRunner) -> Output:
    return Output.of("weight", runner.view_of("weight", tensor, {}))


def _of_scheme(x: Tensor, scheme: Scheme, runner: TensorRunner) -> Dequantizer:
    stored = ops.quantize(x, scheme.name)
    by_suffix = {key.removeprefix("weight"): tensor for key, tensor in stored.items()}
    by_suffix |= {suffix: tensor.cpu() for suffix, tensor in by_suffix.items() if "quant_state" in suffix}
    ours = _filler(scheme, by_suffix, scheme.config(BF16, []), runner)
    return Dequantizer(f"from {scheme.name}", ours, lambda: plain.dequantize(stored, x.dtype), _size(stored))


def _of_gptq(x: Tensor, runner: TensorRunner) -> Dequantizer:
    """int4's tensors, transposed. So the result is transposed once more."""
    stored = ops.quantize(x, "int4")
    rows, columns = x.shape
    by_suffix = {
        ".qweight": stored["weight_packed"].T.contiguous(),
        ".scales": stored["weight_scale"].T.contiguous(),
        ".qzeros": torch.full((columns // _GROUP, rows // 8), 0x77777777, dtype=torch.int32, device=x.device),
    }
    ours = _filler(Gptq(), by_suffix, {"bits": 4, "group_size": _GROUP}, runner)
    return Dequantizer("from gptq", ours, lambda: plain.dequantize(stored, x.dtype), _size(stored))


def _filler(scheme: Scheme, stored: plain.Tensors, settings: Settings, runner: TensorRunner) -> Callable[..., Tensor]:
    storages: dict[tuple[int, int], Memory] = {}
    views = {suffix: runner.view_of(suffix, tensor, storages) for suffix, tensor in stored.items()}
    form = PackedLayout.of(scheme, Module("weight", views, settings), BF16, is_conv1d=False)
    return _filling(Output.of("weight", Packed(form, "memory", "weight", views).view()), runner)


def _filling(output: Output, runner: TensorRunner) -> Callable[..., Tensor]:
    def fill(out: Tensor | None = None) -> Tensor:
        out = runner.empty(output) if out is None else out
        runner.fill([(output, out)])
        return out

    return fill
