"""Codes and scales that do not exist yet. Views treat them as memory, of which only what is copied is ever made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fastconv.io.view import Memory, dense_view
from fastconv.lazy_tensors.recipe import Pair
from fastconv.planning.plan import Copy, Output, Quantization
from fastconv.planning.quantized_slices import Quantized
from fastconv.planning.slicing import Area
from fastconv.quant.schemes import SCHEMES
from fastconv.run.to_tensors.filling import TensorRunner


@dataclass(frozen=True, eq=False)
class _Unmade(Memory):
    weight: Quantized
    index: int  # Among its results.


class _Need(NamedTuple):
    """A copy, and the blocks that it reads. `unmade` is None if it reads something else."""

    copy: Copy
    unmade: _Unmade | None = None
    blocks: Area = Area(range(0), range(0))


class _Made(NamedTuple):
    tensor: torch.Tensor
    area: Area


_Key = tuple[Quantized, Area, int]  # Blocks of a weight, and one of their results.


class Products:
    def __init__(self, outputs: Sequence[Output]) -> None:
        results: dict[Quantization, dict[int, Output]] = defaultdict(dict)
        for output in outputs:
            if output.quantized_from is not None:
                quantization, index = output.quantized_from
                results[quantization][index] = output
        self._weights = {}
        for quantization, found in results.items():
            scheme, ordered = SCHEMES[quantization.kernel], [found[index] for index in sorted(found)]
            self._weights[quantization] = Quantized(quantization, ordered, (scheme.rows, scheme.columns))
        # Scales are made along with their codes, and a loader asks for one after the other.
        self._last_scales: dict[_Key, _Made] = {}

    def stand_in(self, output: Output) -> Output:
        """The same tensor, made of copies, so that views of it can be worked out."""
        if output.quantized_from is None:
            return output
        quantization, index = output.quantized_from
        unmade = _Unmade(0, output.size, None, None, self._weights[quantization], index)
        return Output.of(output.key, dense_view(unmade, 0, output.dtype, output.shape))

    def forget(self) -> None:
        self._last_scales = {}

    def resolved(self, pairs: Sequence[Pair], runner: TensorRunner) -> Iterator[Sequence[Pair]]:
        """Quantizes what the pairs need, a batch at a time. Yields what then remains to be copied."""
        if not self._weights:
            yield pairs
            return
        by_weight: dict[Quantized | None, list[Pair]] = defaultdict(list)
        for pair in pairs:
            storages = (copy.storage for copy in pair[0].output.copies)
            by_weight[next((storage.weight for storage in storages if isinstance(storage, _Unmade)), None)].append(pair)
        yield by_weight.pop(None, [])
        batch: list[Pair] = []
        size = 0
        for group in by_weight.values():
            batch += group
            size += sum(target.nbytes for _, target in group)
            if size >= runner.machine.memory:
                yield self._quantize(batch, runner)
                batch, size = [], 0
        if batch:
            yield self._quantize(batch, runner)

    def _quantize(self, pairs: Sequence[Pair], runner: TensorRunner) -> list[Pair]:
        needs = [list(_needs_of(recipe.output)) for recipe, _ in pairs]
        known = {key: made for key, made in self._last_scales.items() if made.tensor.device == runner.device}
        needs = _with_columns(needs, known)
        readers: dict[_Key, list[int]] = defaultdict(list)
        for at, own in enumerate(needs):
            for _, unmade, blocks in own:
                if unmade is not None:
                    readers[unmade.weight, blocks, unmade.index].append(at)
        job, done, scales = [], set(), {}
        for weight, blocks in dict.fromkeys(key[:2] for key in readers if key not in known):
            part = weight.part(blocks)
            for index, (output, area) in enumerate(zip(part.outputs, part.areas, strict=True)):
                key = weight, blocks, index
                users = readers.get(key, [])
                if len(users) == 1 and _is_all_of(output, area, pairs[users[0]], needs[users[0]]):
                    job.append((output, pairs[users[0]][1]))
                    done.add(users[0])
                    continue
                known[key] = _Made(runner.empty(output), area)
                job.append((output, known[key].tensor))
                if index > 0:
                    scales[key] = known[key]
        if job:
            runner.fill(job)
            self._last_scales = scales
        return [_from_memory(pair, needs[at], known, runner) for at, pair in enumerate(pairs) if at not in done]


def _needs_of(output: Output) -> Iterator[_Need]:
    for copy in output.copies:
        if isinstance(unmade := copy.storage, _Unmade):
            yield from (_Need(piece, unmade, blocks) for piece, blocks in unmade.weight.needs(unmade.index, copy))
        else:
            yield _Need(copy)


def _with_columns(needs: list[list[_Need]], known: dict[_Key, _Made]) -> list[list[_Need]]:
    """The scale of a row comes with any of its codes, so it takes the columns of some that are made anyway."""
    wanted = [(unmade.weight, blocks) for own in needs for _, unmade, blocks in own if unmade is not None]
    offered = [*(key[:2] for key in known), *wanted]
    by_rows = {(weight, blocks.rows): blocks for weight, blocks in offered if blocks.columns}

    def completed(need: _Need) -> _Need:
        if need.unmade is None or need.blocks.columns:
            return need
        return need._replace(blocks=by_rows.get((need.unmade.weight, need.blocks.rows), need.blocks))

    return [list(map(completed, own)) for own in needs]


def _is_all_of(made: Output, area: Area, pair: Pair, needs: Sequence[_Need]) -> bool:
    """Whether a target wants just these results, in their order. The quantizer then writes straight into it."""
    (recipe, target), (copy, unmade, _) = pair, needs[0]
    if unmade is None or len(needs) > 1 or recipe.casts or recipe.output.dtype != made.dtype:
        return False
    if not target.is_contiguous() or target.nbytes != made.size:
        return False
    moved = unmade.weight.moved(unmade.index, copy, area)
    return moved.source == 0 and all(count == 1 or step == to * made.dtype.size for count, step, to in moved.axes)


def _from_memory(pair: Pair, needs: Sequence[_Need], known: dict[_Key, _Made], runner: TensorRunner) -> Pair:
    recipe, target = pair
    copies = []
    for copy, unmade, blocks in needs:
        if unmade is not None:
            tensor, area = known[unmade.weight, blocks, unmade.index]
            memory = runner.view_of(recipe.output.key, tensor, {}).storage
            copy = unmade.weight.moved(unmade.index, copy, area)._replace(storage=memory)
        copies.append(copy)
    return recipe._replace(output=recipe.output._replace(copies=tuple(copies))), target
