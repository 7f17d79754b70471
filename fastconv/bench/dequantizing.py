"""Dequantizing one matrix in memory, by the job that a conversion runs. `ops` has no such function."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastconv import ops
from fastconv.bench import plain
from fastconv.io.dtypes import BF16
from fastconv.io.view import Memory
from fastconv.planning.plan import Output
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


def dequantizers(x: Tensor, runner: TensorRunner) -> Iterator[Dequantizer]:
    for name in ("fp8-block", "int4", "nf4", "nvfp4", "mxfp4"):
        yield _of_scheme(x, SCHEMES[name], runner)
    yield _of_gptq(x, runner)


def _of_scheme(x: Tensor, scheme: Scheme, runner: TensorRunner) -> Dequantizer:
    stored = ops.quantize(x, scheme.name)
    by_suffix = {key.removeprefix("weight"): tensor for key, tensor in stored.items()}
    ours = _filler(scheme, by_suffix, scheme.config(BF16, []), runner)
    return Dequantizer(f"from {scheme.name}", ours, lambda: plain.dequantize(stored, x.dtype))


def _of_gptq(x: Tensor, runner: TensorRunner) -> Dequantizer:
    """int4's tensors, transposed. So the result is transposed once more."""
    stored = ops.quantize(x, "int4")
    rows, columns = x.shape
    by_suffix = {
        ".qweight": stored["weight_packed"].T.contiguous(),
        ".scales": stored["weight_scale"].T.contiguous(),
        ".qzeros": torch.full((columns // _GROUP, rows // 8), 0x77777777, dtype=torch.int32),
    }
    ours = _filler(Gptq(), by_suffix, {"bits": 4, "group_size": _GROUP}, runner)
    return Dequantizer("from gptq", ours, lambda: plain.dequantize(stored, x.dtype))


def _filler(scheme: Scheme, stored: plain.Tensors, settings: Settings, runner: TensorRunner) -> Callable[..., Tensor]:
    storages: dict[tuple[int, int], Memory] = {}
    views = {suffix: runner.view_of(suffix, tensor, storages) for suffix, tensor in stored.items()}
    form = PackedLayout.of(scheme, Module("weight", views, settings), BF16, is_conv1d=False)
    output = Output.of("weight", Packed(form, "memory", "weight", views).view())

    def fill(out: Tensor | None = None) -> Tensor:
        out = runner.empty(output) if out is None else out
        runner.fill([(output, out)])
        return out

    return fill
