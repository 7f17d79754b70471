"""Compares two logical models, tile by tile, under their Hugging Face names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastconv.errors import FastconvError
from fastconv.io.dtypes import CASTABLE, FP32, DType
from fastconv.io.safetensors import read_safetensors
from fastconv.io.view import File, Shape, dense_strides
from fastconv.pipeline.reading import Opened
from fastconv.planning.binding import Weights
from fastconv.planning.compose import copies_into
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import TensorId
from fastconv.planning.placement import Placement, RankMap, Slot
from fastconv.planning.plan import Copy, Dequantized, Merged, Output
from fastconv.run.jobs import Runner
from fastconv.verify.settings import SettingDifference, differing_settings
from fastconv.verify.torch_executor import TILE_ELEMENTS, Boxes, PlainReader, bits, tiles

# Whatever its scales equality, a correct quantizer is off by at most this share of a tensor's largest weight.
_WORST_SHARE = {"e4m3": 0.075, "int8": 0.02, "int4": 0.085, "table4": 0.18}


class Difference(NamedTuple):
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
    differences: list[Difference] = field(default_factory=list)
    settings: list[SettingDifference] = field(default_factory=list)
    approximations: list[Approximation] = field(default_factory=list)

    @property
    def same(self) -> bool:
        return not self.differences and not self.settings


class PlainRunner(Runner):
    """Also settles ties and replicas, while a checkpoint is opened, without the kernels."""

    def differences(self, pairs: Sequence[tuple[Output, Output]]) -> list[int]:
        return [self._difference(*pair) for pair in pairs]

    def _difference(self, a: Output, b: Output) -> int:
        if a.dtype != b.dtype and not (a.dtype in CASTABLE and b.dtype in CASTABLE):
            return 0
        reader, width = PlainReader(self), a.shape[-1] if a.shape else 1
        matrices = [
            output._replace(shape=(output.size // output.dtype.size // max(width, 1), width)) for output in (a, b)
        ]
        step = max(TILE_ELEMENTS // max(width, 1), 1)
        for top in range(0, matrices[0].shape[0], step):
            rows = range(top, min(top + step, matrices[0].shape[0]))
            x, y = (reader.box(matrix, rows, range(width)) for matrix in matrices)
            unequal = bits(x) != bits(y) if x.dtype == y.dtype else bits(x.float()) != bits(y.float())
            if unequal.any():
                return top * width + int(unequal.flatten().byte().argmax())
        return -1


def compare(a: Opened, b: Opened, runner: PlainRunner, a_is_truth: bool = False, boxes: Boxes = tiles) -> Comparison:
    """a_is_truth: `b` was made from `a`, so values that `a` dequantizes are no approximation but the goal.

    Otherwise two copies under the same scheme must be equal.
    """
    result = Comparison(settings=differing_settings(a, b))
    for opened in (a, b):
        _check_offsets(opened.weights, PlainReader(runner))
        equalities = opened.weights.equalities
        for equality, index in zip(
            equalities, runner.differences([equality[:2] for equality in equalities]), strict=True
        ):
            if index >= 0:
                result.differences.append(
                    Difference(equality.second.key, f"differs from {equality.first.key} at element {index}")
                )
    unmatched = _unmatched(a.weights, b.weights, result)
    model = a.weights.model
    rank_map = RankMap(model, model.table, Layout().fitted(model.counts), Rank())
    for slot in rank_map.slots():
        held = {rank_map.tensor(slot, placed) for placed in _placed(rank_map, slot, rank_map.shape(slot.row))}
        repeated = slot.row.part in model.ties and slot.row.part in b.weights.model.ties
        if held and not repeated and not held & unmatched:
            result.tensors += 1
            pairs = _tile_pairs(rank_map, slot, (a.weights, b.weights), boxes)
            _compare_tensor(slot.key, pairs, runner, a_is_truth, result)
    runner.check_sources_unchanged()
    return result


def _check_offsets(weights: Weights, reader: PlainReader) -> None:
    """The safetensors library must find each tensor where fastconv's own parser does."""
    storages = {piece.storage for tensor in weights.tensors.values() for piece in tensor.pieces.values()}
    for file in (s for s in storages if isinstance(s, File) and s.path.suffix == ".safetensors"):
        try:
            with safe_open(file.path, "pt") as library:
                for key, view in read_safetensors(file)[0].items():
                    corner = view._replace(
                        shape=(*(min(n, 1) for n in view.shape[:-1]), *(min(n, 64) for n in view.shape[-1:]))
                    )
                    theirs = library.get_tensor(key)[tuple(map(slice, corner.shape))]
                    if theirs.numel() and not torch.equal(bits(theirs), bits(reader.read(corner))):
                        raise FastconvError(f"{file.path}: the safetensors library reads {key} differently.")
        except SafetensorError as error:
            raise FastconvError(f"{file.path}: the safetensors library refuses it: {error}") from None


def _inventory(weights: Weights) -> dict[TensorId, tuple[tuple[str, ...], Shape]]:
    model = weights.model
    return {id: (model.parts[id.part].axes, model.parts[id.part].shape) for id in model.tensor_ids()}


def _unmatched(a: Weights, b: Weights, result: Comparison) -> set[TensorId]:
    first, second = _inventory(a), _inventory(b)
    unmatched = [tensor for tensor in first | second if first.get(tensor) != second.get(tensor)]
    for tensor in unmatched:
        owner = a if tensor in first else b
        reason = (
            "the shapes differ" if tensor in first and tensor in second else f"only in {'A' if owner is a else 'B'}"
        )
        result.differences.append(Difference(owner.model.key_of(tensor), reason))
    return set(unmatched)


def _placed(rank_map: RankMap, slot: Slot, shape: Shape, start: Shape | None = None) -> list[Placement]:
    return rank_map.placements(slot.row, start or (0,) * len(shape), shape, dense_strides(shape))


class _Side(NamedTuple):
    """One model's share of a tile."""

    copies: list[Copy]
    dtype: DType
    computed: Dequantized | Merged | None

    @classmethod
    def of(cls, weights: Weights, rank_map: RankMap, slot: Slot, placements: Sequence[Placement]) -> _Side:
        copies, dtypes = [], set()
        for placed in placements:
            part, position = rank_map.tensor(slot, placed)
            tensor = weights.tensors[TensorId(weights.model.ties.get(part, part), position)]
            copies += list(copies_into(placed, tensor.pieces.values()))
            dtypes.add(tensor.dtype)
        computed = next((copy.storage for copy in copies if isinstance(copy.storage, Dequantized | Merged)), None)
        return cls(copies, dtypes.pop() if len(dtypes) == 1 else FP32, computed)

    @property
    def kind(self) -> str:
        if isinstance(self.computed, Dequantized):
            return self.computed.scheme
        return "merged" if self.computed else self.dtype.name

    def is_stored_like(self, other: _Side) -> bool:
        """Codes of one kind round differently if other weights share their scales."""
        a, b = self.computed, other.computed
        other_blocks = isinstance(a, Dequantized) and isinstance(b, Dequantized) and a.block != b.block
        return self.kind == other.kind and not other_blocks


_TilePairs = Iterator[tuple[Shape, Shape, list[_Side]]]


def _tile_pairs(rank_map: RankMap, slot: Slot, models: Sequence[Weights], boxes: Boxes) -> _TilePairs:
    for start, shape in boxes(rank_map.shape(slot.row)):
        placements = _placed(rank_map, slot, shape, start)
        yield start, shape, [_Side.of(weights, rank_map, slot, placements) for weights in models]


def _beyond_bound(sides: Sequence[_Side], values: Sequence[Tensor], runner: Runner, a_is_truth: bool) -> Tensor:
    """Which elements are further apart than the way in which the two are stored explains."""
    (a, b), (x, y) = sides, values
    inexact = [side for side in sides if side.computed and not (a_is_truth and side is a and a.kind != "merged")]
    if inexact and (a_is_truth or not a.is_stored_like(b)):
        reader = PlainReader(runner, tolerance=True)
        bound = sum(reader.assemble(side.copies, tuple(x.shape), FP32) for side in inexact)
        return ~(((x.float() - y.float()).abs() <= bound) | (x.float() == y.float()))
    if x.dtype == y.dtype:
        return bits(x) != bits(y)
    if not (a.dtype in CASTABLE and b.dtype in CASTABLE):
        return torch.ones(x.shape, dtype=torch.bool)
    # The narrower must be the other one rounded. Between bf16 and fp16 either may be the copy.
    casts = [
        bits(wide.to(narrow.dtype)) != bits(narrow) for wide, narrow in ((x, y), (y, x)) if narrow.element_size() == 2
    ]
    return min((unequal & ~(x.isnan() & y.isnan()) for unequal in casts), key=lambda unequal: int(unequal.sum()))


def _compare_tensor(key: str, pairs: _TilePairs, runner: Runner, a_is_truth: bool, result: Comparison) -> None:
    reader, first, count = PlainReader(runner), None, 0
    worst = largest = squared_error = squared_size = 0.0
    for start, shape, sides in pairs:
        x, y = (reader.assemble(side.copies, shape, side.dtype) for side in sides)
        if x.dtype == y.dtype and torch.equal(bits(x), bits(y)):
            continue
        wrong = _beyond_bound(sides, (x, y), runner, a_is_truth)
        if wrong.any():
            at = [int(index) for index in torch.unravel_index(wrong.flatten().byte().argmax(), shape)]
            found = ([i + j for i, j in zip(start, at, strict=True)], x[tuple(at)].item(), y[tuple(at)].item())
            first, count = min(first or found, found, key=lambda entry: entry[0]), count + int(wrong.sum())
            continue
        size, error = (t.nan_to_num(0, 0, 0) for t in (x.float(), x.float() - y.float()))
        worst, largest = max(worst, float(error.abs().max())), max(largest, float(size.abs().max()))
        squared_error += float(torch.linalg.vector_norm(error, dtype=torch.float64)) ** 2
        squared_size += float(torch.linalg.vector_norm(size, dtype=torch.float64)) ** 2
    kinds = " and ".join(dict.fromkeys(side.kind for side in sides))
    share = sum(_WORST_SHARE[s.computed.code] for s in sides if isinstance(s.computed, Dequantized))
    if first is not None:
        how = "differ" if sides[0].is_stored_like(sides[1]) else f"differ by more than {kinds} allow"
        result.differences.append(Difference(key, f"{count:,} values {how}", *first))
    elif share and worst > share * largest + 2e-5:  # The constant covers fp16's subnormal scales.
        result.differences.append(Difference(key, f"an error of {worst:.3g} is too large for {kinds}"))
    elif worst:
        result.approximations.append(Approximation(key, kinds, worst, (squared_error / (squared_size or 1)) ** 0.5))
