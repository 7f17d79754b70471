"""The read direction: finds every logical tensor in a checkpoint's stored tensors, from headers alone."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from fastconv.errors import FastconvError, listed
from fastconv.io.dtypes import BF16, CASTABLE, FP32, DType
from fastconv.io.view import Computed, Shape, Storage, View, dense_strides
from fastconv.limits import MAX_TENSORS
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Model, Part, TensorId
from fastconv.planning.pattern import ZEROS, Indivisible
from fastconv.planning.placement import Box, RankMap, Slot, volume
from fastconv.planning.plan import EqualityCheck, Output
from fastconv.planning.table import Row, Table

_REPLICAS_ADVICE = "These copies should be equal. To go on from the first, pass --src-opt replicas=first."


class Stored(NamedTuple):
    """A tensor as a format stores it: boxes, each given by its first index and the view that holds it."""

    origin: str  # The file, for messages.
    shape: Shape
    chunks: Sequence[tuple[Shape, View]]

    @classmethod
    def whole(cls, origin: object, view: View) -> Stored:
        return cls(str(origin), view.shape, (((0,) * len(view.shape), view),))


class Shard(NamedTuple):
    """What one rank saved."""

    rank: Rank
    origin: str
    tensors: Mapping[str, Stored]


class Piece(NamedTuple):
    """A box of a logical tensor, and where its elements lie."""

    box: Box
    storage: Storage
    offset: int
    strides: Shape
    dtype: DType
    origin: str
    key: str

    def output(self) -> Output:
        shape = tuple(end - begin for begin, end in self.box)
        return Output.of(f"{self.origin}: {self.key}", View(self.storage, self.offset, self.dtype, shape, self.strides))


@dataclass(slots=True)
class Tensor:
    """Pieces that cover a logical tensor exactly once. They may be stored wider than its `dtype`."""

    dtype: DType
    pieces: dict[Box, Piece] = field(default_factory=dict)


@dataclass
class Weights:
    """A model whose tensors have been found."""

    model: Model
    tensors: dict[TensorId, Tensor] = field(default_factory=dict)
    equalities: list[EqualityCheck] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # Key, and why.

    def main_dtype(self) -> DType:
        """The float dtype that most tensors have."""
        dtypes = Counter(tensor.dtype for tensor in self.tensors.values() if tensor.dtype in CASTABLE)
        return dtypes.most_common(1)[0][0] if dtypes else BF16


def is_computed(tensor: Tensor) -> bool:
    return any(isinstance(piece.storage, Computed) for piece in tensor.pieces.values())


def generated(row: Row, part: Part) -> Piece:
    """The piece that holds a row's own values."""
    values = row.values or ()
    data = struct.pack(f"<{len(values)}f", *values)
    box = tuple((0, size) for size in part.shape)
    return Piece(box, data, 0, dense_strides(part.shape, FP32.size), FP32, "the values that fastconv expects", row.key)


def bind(model: Model, table: Table, layout: Layout, shards: Sequence[Shard], check_replicas: bool = True) -> Weights:
    """Every stored tensor is used or dropped by a rule, and every logical one is covered, or this raises."""
    count = sum(prod(model.counts[axis] for axis in part.row.fields) for part in model.parts.values())
    if count > MAX_TENSORS:
        raise FastconvError(
            f"{shards[0].origin}: its config describes {count:,} tensors, more than the limit of {MAX_TENSORS:,}."
        )
    weights = Weights(model)
    for shard in shards:
        rank_map = RankMap(model, table, layout, shard.rank)
        unused = dict(shard.tensors)
        for slot in rank_map.slots():
            stored = unused.pop(slot.key, None)
            if stored is not None:
                _bind_tensor(weights, rank_map, slot, stored, check_replicas)
            elif slot.row.values is None and slot.row.part not in model.ties and 0 not in _shape(rank_map, slot, shard):
                raise _missing(model, shard, slot)
        for key in list(unused):
            if drop := next((drop for drop in table.drops if drop.matches(key)), None):
                weights.dropped[key] = drop.why
                del unused[key]
        if unused:
            raise FastconvError(
                f"{next(iter(unused.values())).origin}: {listed(list(unused))} would be lost: this config's "
                f"{model.family} model has no such tensor.\n"
                "  Check that the config belongs to these weights, or remove what is not part of the model."
            )
    _check_coverage(weights, shards[0].origin)
    return weights


def _missing(model: Model, shard: Shard, slot: Slot) -> FastconvError:
    advice = "Check that the checkpoint is complete and that the config belongs to it."
    if slot.row.unless_tied:
        advice = "The config does not set tie_word_embeddings. Set it if the model shares its embedding and head."
    return FastconvError(f"{shard.origin}: {slot.key} is missing; a {model.family} model needs it.\n  {advice}")


def _shape(rank_map: RankMap, slot: Slot, source: Shard | Stored) -> Shape:
    try:
        return rank_map.shape(slot.row)
    except Indivisible as error:
        raise FastconvError(
            f"{source.origin}: {slot.key} has {error}, which {rank_map.layout.tp} shards cannot share.\n"
            "  Check that no shard is missing or left over, and that the config belongs to these weights."
        ) from None


def _bind_tensor(weights: Weights, rank_map: RankMap, slot: Slot, stored: Stored, check_replicas: bool) -> None:
    row, expected = slot.row, _shape(rank_map, slot, stored)
    if stored.shape != expected:
        sharing = f" over {rank_map.layout.tp} shards" if rank_map.layout.tp > 1 else ""
        raise FastconvError(
            f"{stored.origin}: {slot.key} has shape {list(stored.shape)}\n"
            f"  expected {list(expected)}, from {rank_map.describe_sizes(row)}{sharing}.\n"
            "  Check that the config belongs to these weights."
        )
    for start, view in stored.chunks:
        for placed in rank_map.placements(row, start, view.shape, view.strides):
            if placed.part == ZEROS:  # Padding, which training fills with anything.
                continue
            where = (view.storage, view.offset + placed.offset, placed.strides, view.dtype, stored.origin, slot.key)
            piece = Piece(placed.box, *where)
            if row.values is not None:
                _expect_generated(weights, piece, generated(row, rank_map.part(row, placed.part)))
                continue
            tensor = weights.tensors.setdefault(rank_map.tensor(slot, placed), Tensor(view.dtype))
            first = tensor.pieces.setdefault(piece.box, piece)
            if view.dtype != tensor.dtype and (first is piece or check_replicas):
                other = next(iter(tensor.pieces.values()))
                raise FastconvError(
                    f"{stored.origin}: {slot.key} is {view.dtype}, but in {other.origin} it is {other.dtype}. "
                    "Check that the files belong together."
                )
            if check_replicas and first[:4] != piece[:4]:
                weights.equalities.append(EqualityCheck(first.output(), piece.output(), _REPLICAS_ADVICE))


def _expect_generated(weights: Weights, piece: Piece, expected: Piece) -> None:
    if piece.dtype not in CASTABLE:
        raise FastconvError(f"{piece.origin}: {piece.key} is {piece.dtype}, but should be bf16, fp16 or fp32.")
    offset = sum(begin * stride for (begin, _), stride in zip(piece.box, expected.strides, strict=True))
    wanted = expected._replace(box=piece.box, offset=offset).output()._replace(dtype=piece.dtype)
    advice = "No other format has a place for this tensor, so other values would be lost."
    weights.equalities.append(EqualityCheck(wanted, piece.output(), advice))
    weights.dropped[piece.key] = "follows from the config"


def _check_coverage(weights: Weights, origin: str) -> None:
    model = weights.model
    for name, part in model.parts.items():
        for position in model.positions(name):
            tensor = weights.tensors.get(TensorId(name, position))
            if tensor is None and name in model.ties:
                continue
            if tensor is None or not _tiles(tuple(tensor.pieces), part.shape):
                fault = "is missing" if tensor is None else "has pieces that overlap or leave gaps"
                raise FastconvError(
                    f"{next(iter(tensor.pieces.values())).origin if tensor else origin}: "
                    f"{model.key_of(TensorId(name, position))} {fault}.\n"
                    "  Check that no shard is missing or left over, and that the config belongs to these weights."
                )


@lru_cache(maxsize=256)
def _tiles(boxes: tuple[Box, ...], shape: Shape) -> bool:
    """Whether the boxes cover the shape exactly once, in time linear in their number.

    A box is a signed sum of the regions that reach from each of its corners to the tensor's far end. In an exact
    cover, all of those cancel but the one that starts at the origin.
    """
    if sum(map(volume, boxes)) != prod(shape):
        return False
    corners: Counter[Shape] = Counter()
    for box in boxes:
        edges = [((a, 1), (b, -1)) if b < size else ((a, 1),) for (a, b), size in zip(box, shape, strict=True)]
        for corner in product(*edges):
            corners[tuple(at for at, _ in corner)] += prod(sign for _, sign in corner)
    return {corner: sign for corner, sign in corners.items() if sign} == {(0,) * len(shape): 1}


def rebind(weights: Weights, rank_map: RankMap, slot: Slot, stored: Stored) -> None:
    """Binds one more stored tensor, to logical ones that the caller has removed."""
    _bind_tensor(weights, rank_map, slot, stored, check_replicas=True)
