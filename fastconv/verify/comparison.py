"""Compares two logical models, tile by tile, under their Hugging Face names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastconv.io.dtypes import CASTABLE, FP32, DType
from fastconv.io.view import Shape, dense_strides
from fastconv.pipeline.source import Opened
from fastconv.pipeline.stacked_experts import apart
from fastconv.planning.binding import Weights
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import TensorId
from fastconv.planning.placement import Placement, RankMap, Slot
from fastconv.planning.plan import Copy, Decoding, Dequantized, Output
from fastconv.planning.slicing import Window
from fastconv.planning.tensors import copies_into
from fastconv.planning.transformed import INDICES, Transformed
from fastconv.quant.quantization_config import QUANTIZATION
from fastconv.run.jobs import Runner
from fastconv.verify.activations import differing_activations
from fastconv.verify.configs import SettingDifference, differing_settings
from fastconv.verify.consumers import misreadings
from fastconv.verify.containers import check_offsets, damaged_records
from fastconv.verify.torch_executor import TILE_ELEMENTS, Boxes, PlainReader, ToleranceReader, bits, tiles

Progress = Callable[[int, int], None]  # The bytes done, and the total.

DAMAGED = "it fails its CRC32, so the file is damaged"


class Discrepancy(NamedTuple):
    """`position`, `a` and `b` are those of the first element that differs."""

    tensor: str
    reason: str
    position: list[int] | None = None
    a: Any = None
    b: Any = None

    def __str__(self) -> str:
        where = "" if self.position is None else f"; at {self.position}: {self.a} and {self.b}"
        return f"{self.tensor}: {self.reason}{where}"


class Approximation(NamedTuple):
    """A cast, quantized or merged copy that is within its bound. The relative error is that of the L2 norm."""

    tensor: str
    kind: str
    max_error: float
    relative_error: float


@dataclass
class Comparison:
    tensors: int = 0
    differences: list[Discrepancy] = field(default_factory=list)
    settings: list[SettingDifference] = field(default_factory=list)
    approximations: list[Approximation] = field(default_factory=list)

    @property
    def same(self) -> bool:
        return not self.differences and not self.settings


class PlainRunner(Runner):
    """Also settles ties and replicas, while a checkpoint is opened, without the kernels."""

    def _compare(self, pairs: Sequence[tuple[Output, Output]]) -> list[int]:
        return [self._difference(*pair) for pair in pairs]

    def _difference(self, a: Output, b: Output) -> int:
        reader, count = PlainReader(self), prod(a.shape)
        for start in range(0, count, TILE_ELEMENTS):
            window = Window(start, (min(TILE_ELEMENTS, count - start),), (1,))
            x, y = reader.window(a, window), reader.window(b, window)
            if x.dtype != y.dtype:
                x, y = x.float(), y.float()
            unequal = bits(x) != bits(y)
            if unequal.any():
                return start + _first(unequal)
        return -1


def _first(flags: Tensor) -> int:
    return int(flags.flatten().byte().argmax())


def compare(
    a: Opened,
    b: Opened,
    runner: PlainRunner,
    a_is_truth: bool = False,
    boxes: Boxes = tiles,
    progress: Progress | None = None,
) -> Comparison:
    """a_is_truth: `b` was made from `a`, so values that `a` dequantizes are no approximation but the goal.

    Otherwise two copies under the same scheme must be equal.
    """
    result = Comparison(settings=differing_settings(a, b))
    for opened in (a, b):
        check_offsets(opened.weights, PlainReader(runner))
        result.differences += _unequal_replicas(opened.weights, runner)
    loaded = {"B": b} if a_is_truth else {"A": a, "B": b}
    for label, opened in loaded.items():
        if not opened.adapters:  # No consumer reads a base's config beside merged weights.
            result.differences += [Discrepancy(QUANTIZATION, f"in {label}, {text}") for text in misreadings(opened)]
    if a.weights.model.untabled and b.weights.model.untabled and (a.packing or b.packing):
        a, b = (replace(opened, weights=apart(opened.weights)) for opened in (a, b))  # Quantizing unstacks experts.
    unmatched = _unmatched(a.weights, b.weights, result)
    model = a.weights.model
    rank_map = RankMap(model, model.table, Layout().fitted(model.counts), Rank())
    slots = list(_shared_slots(rank_map, b.weights, unmatched))
    result.tensors = len(slots)

    element_size = a.weights.main_dtype().size
    done, total = 0, sum(prod(rank_map.shape(slot.row)) for slot in slots) * element_size
    for slot in slots:
        tally = _Tally(runner, a_is_truth)
        for start, shape in boxes(rank_map.shape(slot.row)):
            placements = rank_map.placements(slot.row, start, shape, dense_strides(shape))
            tally.add(start, shape, [_Side.of(opened.weights, rank_map, slot, placements) for opened in (a, b)])
            done += prod(shape) * element_size
            if progress:
                progress(done, total)
        tally.report(slot.key, result)
    has_same_weights = not result.approximations and not result.differences
    result.differences += _unequal_activation_scales(a, b, runner, has_same_weights)
    if has_same_weights:
        result.settings += differing_activations(a, b)
    if boxes is tiles:  # A spot check must not read everything.
        damaged = dict.fromkeys(record for opened in (a, b) for record in damaged_records(opened.weights))
        result.differences += [Discrepancy(record, DAMAGED) for record in damaged]
    runner.check_sources_unchanged()
    return result


def _unequal_replicas(weights: Weights, runner: PlainRunner) -> Iterator[Discrepancy]:
    pairs = [(equality.first, equality.second) for equality in weights.equalities]
    for (first, second), index in zip(pairs, runner.differences(pairs), strict=True):
        if index >= 0:
            yield Discrepancy(second.key, f"differs from {first.key} at element {index}")


def _unequal_activation_scales(
    a: Opened, b: Opened, runner: PlainRunner, has_same_weights: bool
) -> Iterator[Discrepancy]:
    """They change what a server computes. A model whose weights were dequantized has lost them for good reason."""
    first, second = (opened.packing.activation_scales if opened.packing else {} for opened in (a, b))
    are_both_quantized = has_same_weights and a.packing and b.packing
    for key in {**first, **second} if are_both_quantized or (first and second) else ():
        if key not in first or key not in second:
            yield Discrepancy(key, f"only in {'A' if key in first else 'B'}")
            continue
        x, y = (Output.of(key, scales[key].first) for scales in (first, second))
        if x.shape != y.shape or not runner.same([(x, y)]):
            yield Discrepancy(key, "the scales of activations differ")


def _shared_slots(rank_map: RankMap, other: Weights, unmatched: set[TensorId]) -> Iterator[Slot]:
    """The tensors that both models have. One that both tie to another is compared as that other."""
    for slot in rank_map.slots():
        held = {rank_map.tensor(slot, placed) for placed in rank_map.dense_placements(slot.row)}
        tied = slot.row.part in rank_map.model.ties and slot.row.part in other.model.ties
        if held and not tied and not held & unmatched:
            yield slot


def _inventory(weights: Weights) -> dict[TensorId, tuple[tuple[str, ...], Shape]]:
    model = weights.model
    return {id: (model.parts[id.part].axes, model.parts[id.part].shape) for id in model.tensor_ids()}


def _unmatched(a: Weights, b: Weights, result: Comparison) -> set[TensorId]:
    first, second = _inventory(a), _inventory(b)
    unmatched = [tensor for tensor in first | second if first.get(tensor) != second.get(tensor)]
    for tensor in unmatched:
        if tensor not in first:
            owner, reason = b, "only in B"
        elif tensor not in second:
            owner, reason = a, "only in A"
        else:
            owner, reason = a, "the shapes differ"
        result.differences.append(Discrepancy(owner.model.key_of(tensor), reason))
    return set(unmatched)


class _Side(NamedTuple):
    """One model's share of a tile.

    kind: How its values are stored, for reports.
    decoding: That of its codes, if it is dequantized.
    """

    copies: list[Copy]
    dtype: DType
    kind: str
    computed: bool = True
    decoding: Decoding | None = None

    @classmethod
    def of(cls, weights: Weights, rank_map: RankMap, slot: Slot, placements: Sequence[Placement]) -> _Side:
        copies: list[Copy] = []
        dtypes = set()
        for placed in placements:
            part, position = rank_map.tensor(slot, placed)
            tensor = weights.tensors[TensorId(weights.model.ties.get(part, part), position)]
            copies += copies_into(placed, tensor.pieces.values())
            dtypes.add(tensor.dtype)
        dtype = dtypes.pop() if len(dtypes) == 1 else FP32
        match storage := next((copy.storage for copy in copies if copy.storage.inputs()), None):
            case None:
                return cls(copies, dtype, dtype.name, computed=False)
            case Dequantized():
                return cls(copies, dtype, storage.scheme, decoding=storage.decoding)
            case Transformed():
                return cls(copies, dtype, f"{storage.transform.name} in {storage.source.dtype}")
        return cls(copies, dtype, "merged")

    def is_stored_like(self, other: _Side) -> bool:
        """Codes of one kind round differently if other weights share their scales."""
        if self.decoding and other.decoding and self.decoding.block != other.decoding.block:
            return False
        return self.kind == other.kind


class _Tally:
    """What the tiles of one tensor have shown so far."""

    def __init__(self, runner: Runner, a_is_truth: bool) -> None:
        self._values, self._tolerances, self._a_is_truth = PlainReader(runner), ToleranceReader(runner), a_is_truth
        self._sides: Sequence[_Side] = ()  # Of the last tile that was not equal.
        self._wrong = 0
        self._first_wrong: tuple[list[int], Any, Any] | None = None  # Its position, and both values.
        self._largest_error = self._squared_error = self._squared_size = 0.0

    def add(self, start: Shape, shape: Shape, sides: Sequence[_Side]) -> None:
        x, y = (self._values.assemble(side.copies, shape, side.dtype) for side in sides)
        if x.dtype == y.dtype and torch.equal(bits(x), bits(y)):
            return
        self._sides = sides
        wrong = self._beyond_bound(sides, x, y)
        if wrong.any():
            self._wrong += int(wrong.sum())
            at = tuple(map(int, torch.unravel_index(torch.tensor(_first(wrong)), shape)))
            position = [corner + offset for corner, offset in zip(start, at, strict=True)]
            if self._first_wrong is None or position < self._first_wrong[0]:
                self._first_wrong = position, x[at].item(), y[at].item()
            return
        error = (x.float() - y.float()).nan_to_num(0, 0, 0)
        self._largest_error = max(self._largest_error, float(error.abs().max()))
        self._squared_error += _squared_norm(error)
        self._squared_size += _squared_norm(x.float().nan_to_num(0, 0, 0))

    def report(self, key: str, result: Comparison) -> None:
        kinds = " and ".join(dict.fromkeys(side.kind for side in self._sides))
        if self._first_wrong is not None:
            a, b = self._sides
            how = "differ" if a.is_stored_like(b) else f"differ by more than {kinds} allow"
            result.differences.append(Discrepancy(key, f"{self._wrong:,} values {how}", *self._first_wrong))
        elif self._largest_error:
            relative = (self._squared_error / (self._squared_size or 1)) ** 0.5
            result.approximations.append(Approximation(key, kinds, self._largest_error, relative))

    def _beyond_bound(self, sides: Sequence[_Side], x: Tensor, y: Tensor) -> Tensor:
        """Which elements are further apart than the way in which the two are stored explains."""
        a, b = sides
        if inexact := self._inexact(a, b):
            bound = sum(self._tolerances.assemble(side.copies, tuple(x.shape), FP32) for side in inexact)
            for side, other, values in ((a, b, x), (b, a, y)):
                if not side.computed and side.dtype in CASTABLE and side.dtype != other.dtype:
                    bound = bound + _half_spacing(values)
            distance = (x.float() - y.float()).abs()
            within = (distance <= bound) & distance.isfinite()  # An infinite scale makes the bound infinite too.
            beyond = ~(within | (x.float() == y.float()))  # Equal infinities have no difference to bound.
            outliers = sum(side.decoding.error.outliers for side in inexact if side.decoding)
            are_excused = outliers and beyond.sum() <= outliers * beyond.numel()
            return beyond & ~distance.isfinite() if are_excused else beyond
        if x.dtype == y.dtype:
            return bits(x) != bits(y)
        if a.dtype in INDICES and b.dtype in INDICES:
            return x != y
        if not (a.dtype in CASTABLE and b.dtype in CASTABLE):
            return torch.ones(x.shape, dtype=torch.bool)
        # Between bf16 and fp16 either may be the copy.
        casts = [_misrounded(original, copy) for original, copy in ((x, y), (y, x)) if copy.element_size() == 2]
        return min(casts, key=lambda wrong: int(wrong.sum()))

    def _inexact(self, a: _Side, b: _Side) -> list[_Side]:
        """The sides whose tolerances add up to the bound."""
        if not self._a_is_truth and a.is_stored_like(b):
            return []
        a_is_the_goal = self._a_is_truth and a.decoding is not None
        return [side for side in ([b] if a_is_the_goal else [a, b]) if side.computed]


def _half_spacing(values: Tensor) -> Tensor:
    """How far rounding to their dtype may have moved them."""
    number = torch.finfo(values.dtype)
    return (values.float().abs() + number.tiny) * (number.eps / 2)


def _misrounded(original: Tensor, copy: Tensor) -> Tensor:
    return (bits(original.to(copy.dtype)) != bits(copy)) & ~(original.isnan() & copy.isnan())


def _squared_norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) ** 2
