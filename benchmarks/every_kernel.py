"""Launches every kernel on small and ragged shapes, for a sanitizer to watch, and compares each with the CPU's.

The schemes and codes come from the extension's own lists. tests/kernels/test_pipeline.py holds that none is missed.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import fastconv
from fastconv import _native
from fastconv.bench import models, plain
from fastconv.descriptors import Place, Read
from fastconv.io.dtypes import CASTABLE, FP32, INT32, INT64, UINT8, DType
from fastconv.run.jobs import Runner
from fastconv.run.machine import Machine
from fastconv.run.native import element
from fastconv.run.to_tensors.filling import TensorRunner
from fastconv.run.to_tensors.tensors import torch_dtype


class Sample:
    """One job, whose operands are each an allocation of exactly their size."""

    def __init__(self, runner: Runner, device: str) -> None:
        self.job = _native.Job()
        self.results: list[torch.Tensor] = []
        self._runner, self._device = runner, device
        self._operands: list[torch.Tensor] = []

    def _buffer(self, data: torch.Tensor) -> int:
        self._operands.append(data.to(self._device))
        return self.job.add_memory(self._operands[-1].data_ptr(), data.nbytes, self._runner.machine.gpu is not None)

    def read(self, dtype: DType, rows: int, columns: int, transposed: bool = False, skew: int = 0) -> Read:
        """A random matrix that begins `skew` bytes into its buffer. As codes, its bytes give small finite numbers."""
        values = torch.rand(rows * columns, generator=torch.Generator().manual_seed(len(self._operands)))
        values = (values - 0.5 if dtype in CASTABLE else values * 48).to(torch_dtype(dtype))
        buffer = self._buffer(torch.cat([torch.zeros(skew, dtype=torch.uint8), values.view(torch.uint8)]))
        down, across = (1, rows) if transposed else (columns, 1)
        return Read(
            buffer, skew, element(dtype), 0, [(rows, down * dtype.size, columns), (columns, across * dtype.size, 1)]
        )

    def matrix(self, dtype: DType, rows: int, columns: int) -> int:
        return self.job.add_gathered(element(dtype), rows, columns, [self.read(dtype, rows, columns)])

    def sums(self, rows: int, columns: int) -> int:
        """A matrix of positive fp32."""
        read = self.read(FP32, rows, columns)
        self._operands[-1].view(torch.float32).abs_()
        return self.job.add_gathered(element(FP32), rows, columns, [read])

    def make(self, dtype: DType, read: Read, quantization: _native.Quantization | None = None) -> None:
        (rows, _, _), (columns, _, _) = read.axes
        count = rows * columns
        sizes = quantization.sizes(element(dtype), count, columns) if quantization else [count * dtype.size]
        places = [Place(self._buffer(torch.zeros(size, dtype=torch.uint8)), 0) for size in sizes]
        self.results += self._operands[-len(places) :]
        self.job.add_tensor(element(dtype), count, columns, [read], quantization, places)

    def make_computed(self, dtype: DType, matrix: int, rows: int, columns: int) -> None:
        self.make(dtype, Read(matrix, 0, element(dtype), 0, [(rows, 1 << 32, columns), (columns, dtype.size, 1)]))


def copies(old: DType, new: DType, sample: Sample) -> None:
    for skew in (0, 8, 4, 2, 1):  # Each allows narrower accesses than the last.
        sample.make(new, sample.read(old, 9, 48, skew=skew))
    for rows, columns in ((16, 144), (13, 7)):
        sample.make(new, sample.read(old, rows, columns, transposed=True))


def quantizing(scheme: str, dtype: DType, sample: Sample) -> None:
    unit_rows, unit_columns = _native.schemes[scheme]
    may_be_ragged = unit_rows > 1 or unit_columns == 0
    for columns in (256, 77) if may_be_ragged else (256,):
        # Five matrices of one row, of which one has no importance.
        importance = (sample.sums(5, columns), [3, 0, 1, 1, 2], 1) if scheme.endswith("-weighted") else None
        quantization = _native.Quantization(
            scheme, keep_begin=0, keep_end=columns, number=1, second=None, second_row=0, importance=importance
        )
        sample.make(dtype, sample.read(dtype, 5, columns), quantization)


def dequantizing(code: str, dtype: DType, block: int, sample: Sample) -> None:
    """`block` weights of a row share a scale."""
    cell_rows, cell_columns, cell_bytes, table_size = _native.codes[code]
    rows, columns = 8, 256
    matrix = sample.job.add_dequantized(
        element=element(dtype),
        rows=rows,
        columns=columns,
        code=code,
        codes=sample.matrix(UINT8, rows // cell_rows, columns // cell_columns * cell_bytes),
        scales=None
        if cell_columns >= 32
        else sample.matrix(FP32, rows, -(-columns // block)),  # A block holds its own.
        zeros=None,
        groups=None,
        table=sample.matrix(FP32, 1, table_size) if table_size else None,
        block_rows=1,
        block_columns=block,
        zero=0,
        divides=False,
        factor=1,
        offset=0,
    )
    sample.make_computed(dtype, matrix, rows, columns)


def merging(old: DType, new: DType, sample: Sample) -> None:
    for rows, columns, rank in ((11, 37, 3), (67, 132, 35)):  # The second takes several blocks and rounds.
        base, b, a = (
            sample.matrix(old, rows, columns),
            sample.matrix(FP32, rows, rank),
            sample.matrix(FP32, rank, columns),
        )
        matrix = sample.job.add_merged(element(new), base, b, a, 2, _native.MergeOperation.add)
        sample.make_computed(new, matrix, rows, columns)


def cases() -> Iterator[partial[None]]:
    for dtype in (UINT8, INT32, INT64):
        yield partial(copies, dtype, dtype)
    for old, new in product(CASTABLE, repeat=2):
        yield partial(copies, old, new)
        yield partial(merging, old, new)
    for scheme, dtype in product(_native.schemes, CASTABLE):
        if scheme != "nf4-scales" or dtype == FP32:
            yield partial(quantizing, scheme, dtype)
    for code, dtype in product(_native.codes, CASTABLE):
        for block in (16, 1, 13):  # One scale for a thread's run, one for each weight, and neither.
            yield partial(dequantizing, code, dtype, block)


def results_of(case: Callable[[Sample], None], runner: Runner, device: str) -> list[list[int]]:
    sample = Sample(runner, device)
    case(sample)
    if isinstance(runner, TensorRunner):
        runner.wait_for_caller()
    runner.workers.write(sample.job, False, False, None)
    return [result.tolist() for result in sample.results]


def launch_all(device: str) -> None:
    with TensorRunner(torch.device(device), 1, "1M") as gpu, Runner(Machine.choose("cpu")) as cpu:
        assert device == "cpu" or gpu.machine.gpu is not None, "this build has no kernels for the GPU"
        for case in cases():
            assert results_of(case, gpu, device) == results_of(case, cpu, "cpu"), case


def check_pipeline(device: str, folder: Path) -> None:
    """Several threads merge, quantize, dequantize and transpose, through buffers small enough to be reused."""
    config = models.TINY | {"hidden_size": 256, "intermediate_size": 1536, "num_hidden_layers": 1}
    models.write_model(folder / "hf", config)
    models.write_adapter(folder / "adapter", models.shapes(config))
    limits = {"threads": 2, "max_memory": "4M"}
    keywords = {"quant": "fp8", "lora": folder / "adapter", **limits}
    fastconv.convert(folder / "hf", folder / "fp8", "hf", device=device, **keywords)
    assert plain.same_tensors(fastconv.load(folder / "fp8"), fastconv.load(folder / "hf", **keywords))
    got, want = (fastconv.load(folder / "fp8", "rtp-llm", dtype="bf16", device=on, **limits) for on in (device, "cpu"))
    assert plain.same_tensors(got, want)


if __name__ == "__main__":
    chosen = sys.argv[1] if len(sys.argv) > 1 else "cuda:0"
    launch_all(chosen)
    with tempfile.TemporaryDirectory(prefix="fastconv-") as scratch:
        check_pipeline(chosen, Path(scratch))
    print(f"every kernel gave the right bits on {chosen}")
