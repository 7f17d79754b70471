"""Turns outputs into native jobs, and native failures into errors that name the file or tensor."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import Path
from typing import BinaryIO

from fastconv import _native
from fastconv.errors import FastconvError, SystemFailure
from fastconv.io.dtypes import CASTABLE, FP32
from fastconv.io.remote.path import local_file
from fastconv.io.view import Deflated, File, Memory, Storage
from fastconv.io.zips import inflate
from fastconv.planning.norms import partial_sums, scaled
from fastconv.planning.plan import (
    Dequantized,
    EqualityCheck,
    Gathered,
    Merged,
    Normalized,
    Output,
    Quantization,
    Statistic,
)
from fastconv.planning.replicas import bundled
from fastconv.run.codes import element, fault_message
from fastconv.run.machine import Machine, translated_cuda_errors
from fastconv.run.schemes import add_dequantized, first_pass, measured, native_quantization

Progress = Callable[[int], None]
Place = tuple[int, int]  # A buffer of the job, and an offset in it.


class Runner(ExitStack):
    """Runs the jobs of one conversion. It owns their buffers, and the temporary file of compressed sources."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self.workers = machine.workers()
        self.callback(self.workers.release)
        self._sources: set[File] = set()
        self._inflated: dict[Deflated, tuple[File, int]] = {}
        self._factors: dict[Normalized, bytes] = {}
        self._scratch: BinaryIO | None = None

    def file_of(self, storage: File | Deflated) -> tuple[File, int]:
        """The file that holds a storage's plain bytes, and where in it they begin."""
        self._sources.add(storage if isinstance(storage, File) else storage.file)
        if isinstance(storage, File):
            return storage, 0
        if storage not in self._inflated:
            self._inflated[storage] = self._inflate(storage)
        return self._inflated[storage]

    def _inflate(self, record: Deflated) -> tuple[File, int]:
        """All records share one file, which has no name, so that not even a kill leaves it behind."""
        import tempfile  # Slow to import, and rarely needed.

        self._scratch = self._scratch or self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        descriptor = self._scratch.fileno()
        try:
            with open(descriptor, "ab", closefd=False) as output:
                start = output.tell()
                inflate(record, output)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise SystemFailure(
                f"{tempfile.gettempdir()}: there is no room to inflate {record.file.path}. Set TMPDIR to a larger disk."
            ) from None
        return File.at(Path(f"/dev/fd/{descriptor}")), start

    def differences(self, pairs: Sequence[tuple[Output, Output]]) -> list[int]:
        """The flat index of each pair's first difference, or -1. Floats of different widths are compared widened."""
        comparable = [a.dtype == b.dtype or (a.dtype in CASTABLE and b.dtype in CASTABLE) for a, b in pairs]
        job = Job(self)
        for pair, wanted in zip(pairs, comparable, strict=True):
            for output in pair if wanted else ():
                job.add_tensor(output, None, [])
        with job.translated_errors():
            found = iter(self.workers.compare(job.native, None) if any(comparable) else ())
        return [next(found) if wanted else 0 for wanted in comparable]

    def same(self, pairs: Sequence[tuple[Output, Output]]) -> bool:
        return all(index < 0 for index in self.differences(pairs))

    def check(self, equalities: Sequence[EqualityCheck]) -> None:
        if self.same(bundled(equalities)):
            return
        for equality, index in zip(
            equalities, self.differences([equality[:2] for equality in equalities]), strict=True
        ):
            if index >= 0:
                raise FastconvError(
                    f"{equality.second.key} differs from\n  {equality.first.key}, at element {index}.\n"
                    f"  {equality.advice}"
                )

    def measure(self, statistic: Statistic, weights: Sequence[Output]) -> list[float]:
        """The first pass of a scheme that must know this of each tensor before it can lay out a file."""
        job = Job(self)
        for output in weights:
            job.add_tensor(output, first_pass(statistic, output), [])
        with job.translated_errors():
            return [measured(statistic, summary) for summary in self.workers.summarize(job.native, None)]

    def norm_factors(self, matrix: Normalized) -> bytes:
        """Each magnitude over the norm of its row or column, in fp32. The first call reads the whole matrix."""
        import numpy as np  # Slow to import, and only DoRA needs it.

        if matrix in self._factors:
            return self._factors[matrix]
        parts = list(partial_sums(matrix))
        outputs = [matrix.magnitudes._replace(dtype=FP32), *(part.sums for part in parts)]
        arrays = [np.empty(output.shape[1], np.float32) for output in outputs]
        job = Job(self)
        for output, array in zip(outputs, arrays, strict=True):
            job.add(output, (job.buffer(Memory(array.ctypes.data, array.nbytes, None, array)), 0))
        job.write()
        magnitudes, *sums = arrays
        squares = np.zeros(len(magnitudes), np.float64)
        for part, values in zip(parts, sums, strict=True):
            squares[part.first : part.first + len(values)] += values
        if not (np.isfinite(squares).all() and squares.all()):
            raise FastconvError(f"{matrix.base.key}: DoRA cannot scale it, since a norm is zero or not finite.")
        self._factors[matrix] = (magnitudes / np.sqrt(squares)).astype(np.float32).tobytes()
        return self._factors[matrix]

    def check_sources_unchanged(self) -> None:
        for file in self._sources:
            now = File.at(file.path)
            if (now.size, now.modified) != (file.size, file.modified):
                raise FastconvError(f"{file.path}: it changed while it was being read. Run again once it is complete.")


class Job:
    def __init__(self, runner: Runner) -> None:
        self.native = _native.Job()
        self._runner = runner
        self._buffers: dict[Storage, int] = {}
        self._tensors: list[Output] = []
        self._added: list[int | None] = []  # For each output, its tensor unless it is a product.
        self._products: dict[Quantization, dict[int, Place]] = {}

    def add(self, output: Output, place: Place) -> None:
        """All products of one quantization must go into the same job."""
        if output.quantized_from is None:
            self._added.append(len(self._tensors))
            self.add_tensor(output, None, [place])
        else:
            self._added.append(None)
            self._products.setdefault(output.quantized_from[0], {})[output.quantized_from[1]] = place

    def write(self, checksums: bool = False, write_back: bool = False, progress: Progress | None = None) -> list[int]:
        """Returns the CRC32 of each output, in the order in which they were added."""
        for quantization, places in self._products.items():
            self.add_tensor(quantization.weights, quantization, [places[index] for index in sorted(places)])
        with self.translated_errors():
            crcs = self._runner.workers.write(self.native, checksums, write_back, progress)
        return [0 if index is None else crcs[index] for index in self._added]

    def add_tensor(self, output: Output, quantization: Quantization | None, places: Sequence[Place]) -> None:
        row = max(output.shape[-1], 1) if output.shape else 1
        scheme = native_quantization(quantization) if quantization else None
        self.native.add_tensor(element(output.dtype), prod(output.shape), row, self._reads(output), scheme, places)
        self._tensors.append(output)

    def buffer(self, storage: Storage) -> int:
        if storage not in self._buffers:
            self._buffers[storage] = self._new_buffer(storage)
        return self._buffers[storage]

    def _reads(self, output: Output) -> list[tuple[int, int, int, int, Sequence[tuple[int, int, int]]]]:
        return [
            (self.buffer(c.storage), self._start(c.storage) + c.source, element(c.dtype), c.target, c.axes)
            for c in output.copies
        ]

    def _start(self, storage: Storage) -> int:
        return self._runner.file_of(storage)[1] if isinstance(storage, Deflated) else 0

    def _matrix(self, output: Output) -> int:
        rows, columns = output.shape
        return self.native.add_gathered(element(output.dtype), rows, columns, self._reads(output))

    def _new_buffer(self, storage: Storage) -> int:
        if isinstance(storage, File | Deflated):
            file, _ = self._runner.file_of(storage)
            local = local_file(file.path)
            if local is None:
                raise FastconvError(f"{file.path}: only its headers can be read in place. Download it first.")
            return self.native.add_file(os.fsencode(local), file.size)
        if isinstance(storage, bytes):
            return self.native.add_bytes(storage)
        if isinstance(storage, Memory):
            return self.native.add_memory(storage.address, storage.size, storage.gpu is not None)
        if isinstance(storage, Gathered):
            return self._matrix(storage.source)
        if isinstance(storage, Normalized):
            return self.buffer(scaled(storage, self._runner.norm_factors(storage)))
        if isinstance(storage, Merged):
            b, a = (self._matrix(factor._replace(dtype=FP32)) for factor in (storage.b, storage.a))
            base, operation = self._matrix(storage.base), getattr(_native.MergeOperation, storage.operation)
            return self.native.add_merged(element(storage.dtype), base, b, a, storage.scale, operation)
        assert isinstance(storage, Dequantized)
        return add_dequantized(self.native, storage, self._matrix)

    @contextmanager
    def translated_errors(self) -> Iterator[None]:
        try:
            with translated_cuda_errors():
                yield
        except EOFError as error:
            raise FastconvError(f"{os.fsdecode(error.args[0])}: it was cut short while it was being read.") from None
        except ArithmeticError as error:
            if type(error) is not ArithmeticError:  # Raised by the caller's progress function.
                raise
            output = self._tensors[error.args[0]]
            raise FastconvError(fault_message(output.key, error.args[1], output.dtype)) from None
