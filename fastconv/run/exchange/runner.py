"""Runs a rank's jobs from what the group has fetched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from fastconv import _native
from fastconv.io.view import File, Storage
from fastconv.io.zips import Deflated
from fastconv.planning.inputs import storages
from fastconv.planning.plan import Copy, Normalized, Output, Statistic
from fastconv.run.exchange.member import Exchange, Order
from fastconv.run.exchange.needs import GAP_BYTES, Catalog
from fastconv.run.exchange.schedule import anchor
from fastconv.run.exchange.tasks import Sized, Task, beginnings, cut, written
from fastconv.run.exchange.transit import TransitBuffer, read_into
from fastconv.run.jobs import Progress
from fastconv.run.machine import Machine
from fastconv.run.sources import Sources
from fastconv.run.to_tensors.filling import TensorRunner
from fastconv.run.to_tensors.tensors import torch_dtype

# Of `max_memory`. Two rounds are being fetched, and the client holds as much. One is sent, one received, one used.
_SHARES, _ENGINES_SHARES = 10, 3
_LEAST_ROOM = 256 << 10
_MOST_TASKS = 4096  # In one order, which every rank keeps.


class _StoredSources(Sources):
    """While there is a store, files are read from there."""

    def __init__(self, machine: Machine, catalog: Catalog) -> None:
        super().__init__(machine.level, machine.memory_limit)
        self.store: TransitBuffer | None = None
        self._catalog = catalog

    def is_remote(self, storage: Storage) -> bool:
        return self.store is None and super().is_remote(storage)

    def add_to(self, job: _native.Job, storage: File | Deflated, when_cold: _native.WhenCold) -> int:
        if self.store is None or isinstance(storage, Deflated) or storage in self._own:
            return super().add_to(job, storage, when_cold)
        self.file_of(storage)
        read = partial(_read, self.store, storage, self._catalog.number_of(storage))
        return job.add_remote(read, storage.size, gap=GAP_BYTES, checksums=self._checksums_of(storage))


def _read(store: TransitBuffer, file: File, number: int, ranges: Sequence[tuple[int, memoryview, object]]) -> None:
    for offset, target, _ in ranges:
        found = store.find(number, offset, len(target))
        if found is None:
            read_into(file, offset, target)
        else:
            np.frombuffer(target, np.uint8)[:] = found  # Without the GIL.


class GroupRunner(TensorRunner):
    """Cuts each job into tasks, orders their needs, and runs the tasks of each delivery as one job."""

    def __init__(self, exchange: Exchange, device: torch.device, threads: int | None, memory: int | str | None) -> None:
        share = Machine.choose("cpu", threads, memory).memory // _SHARES
        super().__init__(device, threads, max(share * _ENGINES_SHARES, _LEAST_ROOM), shares_sources=True)
        self._exchange, self._catalog, self._room = exchange, exchange.catalog, max(share, _LEAST_ROOM)
        self.sources = self._stored = self.enter_context(_StoredSources(self.machine, self._catalog))

    def _write(self, outputs: Sequence[Output], targets: Sequence[torch.Tensor], progress: Progress | None) -> None:
        done, write = 0, super()._write

        def run(tasks: Sequence[Task]) -> None:
            nonlocal done
            own = [output for task in tasks for output in task.outputs]
            report = None if progress is None else lambda made: progress(done + made)
            write(own, [target for task in tasks for target in task.targets], report)
            done += sum(output.size for output in own)

        self._share(written(outputs, targets), run)

    def same(self, pairs: Sequence[tuple[Output, Output]]) -> bool:
        same, verdicts = super().same, []
        if len(pairs) == 1 and (start := beginnings(pairs[0])) and not same([(start[0], start[1])]):
            return False  # As when a format asks whether a head is the embedding. That spares fetching both.

        def run(tasks: Sequence[Task]) -> None:
            verdicts.append(same([(task.outputs[0], task.outputs[1]) for task in tasks]))

        self._share([Task(at, pair) for at, pair in enumerate(pairs)], run)
        return all(verdicts)

    def measure(self, statistic: Statistic, weights: Sequence[Output]) -> list[float]:
        measure, results = super().measure, [0.0] * len(weights)

        def run(tasks: Sequence[Task]) -> None:
            for task, value in zip(tasks, measure(statistic, [task.outputs[0] for task in tasks]), strict=True):
                results[task.origin] = max(results[task.origin], value)

        # The means of parts would add up to other bits.
        self._share([Task(at, [output]) for at, output in enumerate(weights)], run, may_cut=statistic == "largest")
        return results

    def made_on_host(self, outputs: Sequence[Output]) -> list[bytearray]:
        make = super().made_on_host
        if any(output.quantized_from or not output.size for output in outputs):
            return make(outputs)

        def as_tensor(output: Output, data: bytearray) -> torch.Tensor:
            return torch.frombuffer(data, dtype=torch_dtype(output.dtype)).view(output.shape)

        def run(tasks: Sequence[Task]) -> None:
            for task, data in zip(tasks, make([task.outputs[0] for task in tasks]), strict=True):
                task.targets[0].copy_(as_tensor(task.outputs[0], data))

        results = [bytearray(output.size) for output in outputs]
        self._share(written(outputs, list(map(as_tensor, outputs, results))), run)
        return results

    def _share(self, tasks: Sequence[Task], run: Callable[[Sequence[Task]], None], may_cut: bool = True) -> None:
        """A task that stays too large for a round reads for itself, as all do once the exchange has ended."""
        is_within_delivery = self._stored.store is not None  # As a first pass of a task may be.
        if is_within_delivery or not self._exchange.is_open:
            run(tasks)
            return
        for storage in storages(output for task in tasks for output in task.inputs):
            if isinstance(storage, Normalized):
                self.norm_factors(storage)  # Now, since no order can be placed in the middle of another.
        parts = [Sized.of(task, self._catalog) for task in tasks]
        if may_cut:
            parts = [part for whole in parts for part in cut(whole, self._room // 2, self._catalog)]
        shared = sorted((part for part in parts if 0 < part.size <= self._room), key=lambda part: anchor(part.needs))
        for start in range(0, len(shared), _MOST_TASKS):
            self._order(shared[start : start + _MOST_TASKS], run)
        if others := [part.task for part in parts if not 0 < part.size <= self._room]:
            run(others)

    def _order(self, parts: Sequence[Sized], run: Callable[[Sequence[Task]], None]) -> None:
        with closing(self._exchange.deliveries(Order(self._room, [part.needs for part in parts]))) as deliveries:
            for numbers, store in deliveries:
                self._stored.store = store
                try:
                    run([self._redirected(parts[number].task, store) for number in numbers])
                finally:
                    self._stored.store = None
                del store  # Before the next arrives.

    def _redirected(self, task: Task, store: TransitBuffer) -> Task:
        """The same task, with its packed copies pointed at the store."""

        def moved(copy: Copy) -> Copy:
            if (packed := self._catalog.packed(copy)) is None:
                return copy
            need, axes = packed
            self.sources.file_of(self._catalog.files[need.file])  # So that it is checked to be unchanged.
            return Copy(store.memory, store.starts[need], copy.dtype, copy.target, axes)

        inputs = [output._replace(copies=tuple(map(moved, output.copies))) for output in task.inputs]
        if task.quantization is None:
            return task._replace(outputs=inputs)
        quantization, outputs = replace(task.quantization, weights=inputs[0]), []
        for output in task.outputs:
            assert output.quantized_from is not None
            outputs.append(output._replace(quantized_from=(quantization, output.quantized_from[1])))
        return task._replace(outputs=outputs)
