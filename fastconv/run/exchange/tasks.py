"""A job, cut into tasks whose inputs each fit in one round of the exchange."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import lcm, prod
from typing import NamedTuple

import torch

from fastconv.io.view import Shape, dense_strides
from fastconv.planning.plan import Output, Quantization
from fastconv.planning.slicing import Window, selected
from fastconv.quant.schemes import SCHEMES
from fastconv.run.exchange.needs import Catalog, Need, joined

# A cut is worth making if each half reads at most this share, and need not be bettered if each reads about half.
_USEFUL, _CLEAN = 0.9, 0.55
_FIRST_ELEMENTS = 256
_TALLEST_BLOCK = lcm(*(scheme.rows for scheme in SCHEMES.values()))


class Task(NamedTuple):
    """outputs: One tensor, a pair to compare, or the results of one quantization.

    origin: Which of the job's tensors or pairs it is a part of.
    targets: One for each output, if they are written.
    """

    origin: int
    outputs: Sequence[Output]
    targets: Sequence[torch.Tensor] = ()

    @property
    def quantization(self) -> Quantization | None:
        found = self.outputs[0].quantized_from
        return None if found is None else found[0]

    @property
    def inputs(self) -> Sequence[Output]:
        return self.outputs if self.quantization is None else [self.quantization.weights]


class Sized(NamedTuple):
    """`size` is the larger of what must be fetched for the task, and what it must be sent."""

    task: Task
    needs: list[Need]
    size: int

    @classmethod
    def of(cls, task: Task, catalog: Catalog) -> Sized:
        needs = catalog.needs(task.inputs)
        return cls(task, needs, max(sum(need.size for need in needs), sum(span.length for span in joined(needs))))


def written(outputs: Sequence[Output], targets: Sequence[torch.Tensor]) -> list[Task]:
    """A task for each tensor. The results of one quantization stay together."""
    groups: dict[object, list[int]] = {}
    for at, output in enumerate(outputs):
        groups.setdefault(output.quantized_from[0] if output.quantized_from else at, []).append(at)
    return [Task(group[0], [outputs[at] for at in group], [targets[at] for at in group]) for group in groups.values()]


def beginnings(outputs: Sequence[Output]) -> Sequence[Output]:
    """The first few elements of each, if they can be selected."""
    count = prod(outputs[0].shape)
    found = _narrowed(Task(0, outputs), (count,), 0, range(min(count, _FIRST_ELEMENTS)))
    return () if found is None else found.outputs


def cut(whole: Sized, limit: int, catalog: Catalog) -> Iterator[Sized]:
    """Halves it until the parts are within the limit, or cannot be made smaller."""
    best: list[Sized] = []
    largest = whole.size * _USEFUL
    for halves in _ways_to_halve(whole.task) if whole.size > limit else ():
        parts = [Sized.of(half, catalog) for half in halves]
        size = max(part.size for part in parts)
        if size < largest:
            best, largest = parts, size
        if size <= whole.size * _CLEAN:
            break
    if not best:
        yield whole
    for part in best:
        yield from cut(part, limit, catalog)


def _ways_to_halve(task: Task) -> Iterator[list[Task]]:
    """Any axis may be the one along which the source is stored."""
    if task.quantization is not None:
        if halves := _halved_quantization(task, task.quantization):
            yield halves
        return
    shape = tuple(task.targets[0].shape) if task.targets else task.outputs[0].shape
    for axis, count in enumerate(shape):
        parts = [_narrowed(task, shape, axis, half) for half in _halves(count)]
        if parts and None not in parts:
            yield [part for part in parts if part is not None]


def _halves(count: int, unit: int = 1) -> list[range]:
    middle = -(-count // unit) // 2 * unit
    return [range(middle), range(middle, count)] if middle else []


def _narrowed(task: Task, shape: Shape, axis: int, part: range) -> Task | None:
    outputs = []
    for output in task.outputs:
        if (narrow := _part_of(output, shape, axis, part)) is None:
            return None
        outputs.append(narrow)
    targets = [target.detach().narrow(axis, part.start, len(part)) for target in task.targets]
    return Task(task.origin, outputs, targets)


def _part_of(output: Output, shape: Shape, axis: int, part: range) -> Output | None:
    strides, narrow = dense_strides(shape), (*shape[:axis], len(part), *shape[axis + 1 :])
    copies = selected(output, Window(part.start * strides[axis], narrow, strides), Window.dense(narrow))
    return None if copies is None else Output(output.key, output.dtype, narrow, tuple(copies))


def _halved_quantization(task: Task, quantization: Quantization) -> list[Task]:
    """Between rows of blocks, so that every scale sees the weights that it would have seen."""
    *leading, columns = quantization.weights.shape
    rows, scheme = prod(leading), SCHEMES.get(quantization.kernel)
    down = _TALLEST_BLOCK if scheme is None else scheme.rows
    spans_rows = quantization.second is not None or (scheme is None and rows % down != 0)
    if spans_rows or not all(target.is_contiguous() for target in task.targets):
        return []
    halves = []
    for part in _halves(rows, down):
        if (weights := _part_of(quantization.weights, (rows, columns), 0, part)) is None:
            return []
        half = replace(quantization, weights=weights)
        outputs, targets = [], []
        for output, target in zip(task.outputs, task.targets, strict=True):
            assert output.quantized_from is not None
            index = output.quantized_from[1]
            height = down if index > 0 else 1  # Codes have a line for each row, and scales one for each row of blocks.
            line, left_over = divmod(output.size, -(-rows // height))
            if left_over or line % output.dtype.size:
                return []
            begin, end = part.start // height * line, -(-part.stop // height) * line
            outputs.append(Output(output.key, output.dtype, ((end - begin) // output.dtype.size,), (), (half, index)))
            targets.append(target.detach().view(-1).view(torch.uint8)[begin:end])
        halves.append(Task(task.origin, outputs, targets))
    return halves
