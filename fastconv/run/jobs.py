"""Turns outputs into native jobs, and native failures into errors that name the file or tensor."""

from __future__ import annotations

import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from math import prod

from fastconv import _native
from fastconv._native import acyclic
from fastconv.descriptors import Lender, Place, Read
from fastconv.errors import FastconvError
from fastconv.io.dtypes import CASTABLE, FP32
from fastconv.io.view import Constant, File, Memory, Storage, View, dense_view
from fastconv.io.zips import Deflated
from fastconv.planning.inputs import storages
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
from fastconv.planning.transformed import TYPE_CODES, Transformed
from fastconv.quant.round_trip import Encoded, as_blocks, stored_part
from fastconv.quant.schemes import SCHEMES
from fastconv.run.machine import Machine, translated_native_errors
from fastconv.run.native import (
    add_dequantized,
    element,
    fault_message,
    first_pass,
    measured,
    native_quantization,
    searches_for_scales,
)
from fastconv.run.sources import Sources, changed

Progress = Callable[[int], None]


class Runner(ExitStack):
    """Runs the jobs of one conversion, and owns their buffers and sources."""

    def __init__(self, machine: Machine, lender: Lender | None = None) -> None:
        super().__init__()
        self.machine = machine
        self.sources = self.enter_context(Sources(machine.level, machine.memory_limit))
        self.workers = machine.workers(lender)
        self._lender = lender
        self.callback(self.workers.release)
        self._encoded: dict[tuple[Output, str], dict[str, View]] = {}
        self._factors: dict[Normalized, Constant] = {}
        self.fetched: dict[Output, View] = {}  # Where the remote factors of merges now lie on this machine.

    def take_every_core(self) -> None:
        """For this job and those that follow, unless the caller chose the number of threads."""
        if self.machine.threads < self.machine.computing_threads:
            self.workers.release()
            self.machine = replace(self.machine, threads=self.machine.computing_threads)
            self.workers = self.machine.workers(self._lender)
            self.callback(self.workers.release)

    def add_memory(self, job: _native.Job, memory: Memory) -> int:
        return job.add_memory(memory.address, memory.size, memory.is_on_gpu)

    def differences(self, pairs: Sequence[tuple[Output, Output]]) -> list[int]:
        """The flat index of each pair's first difference, or -1. Floats of different widths are compared widened."""
        comparable = [a.dtype == b.dtype or (a.dtype in CASTABLE and b.dtype in CASTABLE) for a, b in pairs]
        found = iter(self._compare(list(compress(pairs, comparable))) if any(comparable) else ())
        return [next(found) if wanted else 0 for wanted in comparable]

    def _compare(self, pairs: Sequence[tuple[Output, Output]]) -> list[int]:
        job = Job(self)
        for output in chain.from_iterable(pairs):
            job.add_tensor(output, None, [])
        with job.running():
            return self.workers.compare(job.native, None)

    def same(self, pairs: Sequence[tuple[Output, Output]]) -> bool:
        return all(index < 0 for index in self.differences(pairs))

    def check(self, equalities: Sequence[EqualityCheck]) -> None:
        if self.same(bundled(equalities)):
            return
        indices = self.differences([(equality.first, equality.second) for equality in equalities])
        for (first, second, advice, _), index in zip(equalities, indices, strict=True):
            if index >= 0:
                raise FastconvError(f"{second.key} differs from\n  {first.key}, at element {index}.\n  {advice}")

    def measure(self, statistic: Statistic, weights: Sequence[Output]) -> list[float]:
        """The first pass of a scheme that must know this of each tensor before it can lay out a file."""
        job = Job(self)
        for output in weights:
            job.add_tensor(output, first_pass(statistic, output), [])
        with job.running():
            return [measured(statistic, summary) for summary in self.workers.summarize(job.native, None)]

    def norm_factors(self, matrix: Normalized) -> Constant:
        """Each magnitude over the norm of its row or column, in fp32. The first call reads the whole matrix."""
        import numpy as np  # Slow to import, and only DoRA needs it.

        if matrix in self._factors:
            return self._factors[matrix]
        parts = list(partial_sums(matrix))
        outputs = [matrix.magnitudes._replace(dtype=FP32), *(part.sums for part in parts)]
        magnitudes, *sums = (np.frombuffer(data, np.float32) for data in self.made_on_host(outputs))
        squares = np.zeros(len(magnitudes), np.float64)
        for part, values in zip(parts, sums, strict=True):
            squares[part.first : part.first + len(values)] += values
        if not (np.isfinite(squares).all() and squares.all()):
            raise FastconvError(f"{matrix.base.key}: DoRA cannot scale it, since a norm is zero or not finite.")
        self._factors[matrix] = Constant((magnitudes / np.sqrt(squares)).astype(np.float32).tobytes())
        return self._factors[matrix]

    def made_on_host(self, outputs: Sequence[Output]) -> list[bytearray]:
        """Through writers, since a GPU's kernels cannot address the host's memory."""

        def write(result: bytearray, offset: int, data: memoryview) -> None:
            result[offset : offset + len(data)] = data

        results, job = [bytearray(output.size) for output in outputs], Job(self)
        for output, result in zip(outputs, results, strict=True):
            job.add(output, Place(job.native.add_writer(partial(write, result), output.size), 0))
        job.write()
        return results

    def encoded(self, matrix: Encoded) -> Output:
        """The first call for some weights quantizes them all, into a temporary file."""
        key = matrix.weights, matrix.scheme_name
        if key not in self._encoded:
            scheme, blocks = SCHEMES[matrix.scheme_name], as_blocks(matrix.weights)
            number = self.measure(scheme.statistic, [blocks])[0] if scheme.statistic else 0.0
            outputs = scheme.outputs(blocks, measured=number)
            stored = {}
            for output, data in zip(outputs, self.made_on_host(outputs), strict=True):
                file, start = self.sources.keep(data, f"quantize {blocks.key}")
                stored[output.key.removeprefix(blocks.key)] = dense_view(file, start, output.dtype, output.shape)
            self._encoded[key] = stored
        return stored_part(matrix, self._encoded[key])

    def check_sources_unchanged(self) -> None:
        self.sources.check_unchanged()


class Job:
    def __init__(self, runner: Runner, when_cold: _native.WhenCold = _native.WhenCold.as_needed) -> None:
        self._when_cold = when_cold
        self.native = _native.Job()
        self._runner = runner
        self._buffers: dict[Storage, int] = {}
        self._starts: dict[Storage, int] = defaultdict(int)  # Where in its buffer each begins.
        self._merges = False
        self._tensors: list[Output] = []
        self._added: list[int | None] = []  # For each output, its tensor unless it is a product.
        self._products: dict[Quantization, dict[int, Place]] = {}
        self._transformed: dict[Transformed, array[float]] = {}
        self._to_fetch: dict[Output, View] = {}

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
        if self._merges or any(map(searches_for_scales, self._products)):
            self._runner.take_every_core()
        with self.running():
            crcs = self._runner.workers.write(self.native, checksums, write_back, progress)
        return [0 if index is None else crcs[index] for index in self._added]

    def add_tensor(self, output: Output, quantization: Quantization | None, places: Sequence[Place]) -> None:
        row = max(output.shape[-1], 1) if output.shape else 1
        scheme = None
        if quantization is not None:
            scheme = native_quantization(quantization, self._matrix(quantization.sums) if quantization.sums else None)
        self.native.add_tensor(element(output.dtype), prod(output.shape), row, self._reads(output), scheme, places)
        self._tensors.append(output)

    def buffer(self, storage: Storage) -> int:
        if storage not in self._buffers:
            self._buffers[storage] = self._new_buffer(storage)
        return self._buffers[storage]

    def _reads(self, output: Output) -> list[Read]:
        buffers, starts = self._buffers, self._starts
        reads = []
        for storage, source, dtype, target, axes in output.copies:
            if storage not in buffers:  # A model may have 100,000 copies, so even a call counts.
                self.buffer(storage)
            reads.append(acyclic(Read, buffers[storage], starts[storage] + source, element(dtype), target, axes))
        return reads

    def _matrix(self, output: Output) -> int:
        rows, columns = output.shape
        return self.native.add_gathered(element(output.dtype), rows, columns, self._reads(output))

    def _factor(self, factor: Output) -> int:
        """Every tile of a merge reads its factors again, so remote ones are fetched once, into a temporary file."""
        sources = self._runner.sources
        if not any(map(sources.is_remote, storages([factor]))):
            return self._matrix(factor)
        place = self._runner.fetched.get(factor) or self._to_fetch.get(factor)
        if place is None:
            file, start = sources.keep(bytes(factor.size), "hold the adapter")
            place = self._to_fetch[factor] = dense_view(file, start, factor.dtype, factor.shape)
        return self._matrix(Output.of(factor.key, place))

    def _new_buffer(self, storage: Storage) -> int:
        match storage:
            case File() | Deflated():
                _, self._starts[storage] = self._runner.sources.file_of(storage)
                return self._runner.sources.add_to(self.native, storage, self._when_cold)
            case Constant():
                return self.native.add_bytes(storage)
            case Memory():
                return self._runner.add_memory(self.native, storage)
            case Transformed():
                size = storage.dtype.size * prod(storage.source.shape)
                values = self._transformed[storage] = array(TYPE_CODES[storage.dtype], bytes(size))
                return self.native.add_memory(values.buffer_info()[0], size, False)
            case Gathered():
                return self._matrix(storage.source)
            case Encoded():
                return self._matrix(self._runner.encoded(storage))
            case Normalized():
                return self.buffer(scaled(storage, self._runner.norm_factors(storage)))
            case Merged():
                self._merges = True
                b, a = (self._factor(factor._replace(dtype=FP32)) for factor in (storage.b, storage.a))
                base, operation = self._matrix(storage.base), getattr(_native.MergeOperation, storage.operation)
                return self.native.add_merged(element(storage.dtype), base, b, a, storage.scale, operation)
            case Dequantized():
                return add_dequantized(self.native, storage, self._matrix)
        raise TypeError(f"a job cannot read a {type(storage).__name__}")

    def _fetch_factors(self) -> None:
        """In one job, so that they share requests."""
        job = Job(self._runner)
        for factor, place in self._to_fetch.items():
            write = partial(self._runner.sources.overwrite, place.offset)
            job.add(factor, Place(job.native.add_writer(write, factor.size), 0))
        job.write()
        self._runner.fetched |= self._to_fetch

    def _apply_transforms(self) -> None:
        """One job reads the inputs of all, so that many small tensors cost few requests."""
        inputs = self._runner.made_on_host([storage.input for storage in self._transformed])
        for (storage, values), data in zip(self._transformed.items(), inputs, strict=True):
            memoryview(values)[:] = storage.apply(array(TYPE_CODES[storage.input.dtype], data))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the native call that runs the job."""
        if self._to_fetch:
            self._fetch_factors()
        if self._transformed:
            self._apply_transforms()
        try:
            with translated_native_errors():
                yield
        except _native.ShortFile as error:
            raise FastconvError(f"{os.fsdecode(error.args[0])}: it was cut short while it was being read.") from None
        except _native.ReplacedFile as error:
            raise changed(os.fsdecode(error.args[0])) from None
        except _native.BadValue as error:
            index, faults = error.args
            output = self._tensors[index]
            raise FastconvError(fault_message(output.key, faults, output.dtype)) from None
