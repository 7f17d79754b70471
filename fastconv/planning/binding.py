"""The read direction: finds every logical tensor in a checkpoint's stored tensors, from headers alone."""

from __future__ import annotations

import struct
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import filterfalse, product
from math import prod
from typing import NamedTuple

from fastconv._native import acyclic
from fastconv.errors import FastconvError, Misfit, listed
from fastconv.io.dtypes import BF16, CASTABLE, FP32, DType
from fastconv.io.view import Constant, Shape, View, dense_strides
from fastconv.limits import MAX_TENSORS
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Model, Part, TensorId
from fastconv.planning.pattern import ZEROS, Indivisible
from fastconv.planning.placement import Box, Position, RankMap, Slot, narrowed, volume
from fastconv.planning.plan import EqualityCheck, Output
from fastconv.planning.table import Row, Table
from fastconv.planning.tensors import Piece, Series, Tensor, Tensors, UniformTensors
from fastconv.planning.transformed import transformed

_REPLICAS_ADVICE = "These copies should be equal. To go on from the first, pass --src-opt replicas=first."


class Stored(NamedTuple):
    """A tensor as a format stores it: in one view, or in boxes, each given by its first index and its view."""

    origin: str  # The file, for messages.
    shape: Shape
    content: View | Sequence[tuple[Shape, View]]

    @classmethod
    def whole(cls, origin: object, view: View) -> Stored:
        return acyclic(cls, str(origin), view.shape, view)

    @property
    def chunks(self) -> Sequence[tuple[Shape, View]]:
        if isinstance(self.content, View):
            return [((0,) * len(self.shape), self.content)]
        return self.content

    @property
    def first(self) -> View:
        """The only chunk's view, or the first's."""
        return self.content if isinstance(self.content, View) else self.content[0][1]


class Shard(NamedTuple):
    """What one rank saved."""

    rank: Rank
    origin: str
    tensors: Mapping[str, Stored]


@dataclass
class Weights:
    """A model whose tensors have been found."""

    model: Model
    tensors: Tensors = field(default_factory=Tensors)
    equalities: list[EqualityCheck] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # Key, and why.

    def main_dtype(self) -> DType:
        """The float dtype that most tensors have."""
        dtypes = (dtype for dtype, _ in self.tensors.dtype_counts().most_common())
        return next((dtype for dtype in dtypes if dtype in CASTABLE), BF16)


def is_computed(tensor: Tensor) -> bool:
    """Whether it is dequantized or merged."""
    return any(piece.storage.is_computed for piece in tensor.pieces.values())


def generated(row: Row, part: Part) -> Piece:
    """The piece that holds a row's own values."""
    values = row.values or ()
    data = Constant(struct.pack(f"<{len(values)}f", *values))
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
    stored_rows = [stored_row for shard in shards for stored_row in _stored_rows(weights, table, layout, shard)]
    shortcut = _bind_uniform(weights, stored_rows)
    for stored_row in stored_rows:
        if shortcut.isdisjoint(stored_row.row.parts):
            for position, key, stored in zip(stored_row.positions, stored_row.keys, stored_row.tensors, strict=True):
                slot = Slot(stored_row.row, key, dict(zip(stored_row.row.fields, position, strict=True)))
                _bind_tensor(weights, stored_row.rank_map, slot, stored, check_replicas)
    _check_coverage(weights, shards[0].origin, shortcut)
    return weights


class _StoredRow(NamedTuple):
    """What one shard stores for one row. The lists run in step."""

    rank_map: RankMap
    row: Row
    positions: Sequence[Position]
    keys: Sequence[str]
    tensors: Sequence[Stored]


def _stored_rows(weights: Weights, table: Table, layout: Layout, shard: Shard) -> list[_StoredRow]:
    """Raises unless the shard has every tensor that it needs, in the right shape, and no other."""
    rank_map = RankMap(weights.model, table, layout, shard.rank)
    unused = dict(shard.tensors)
    stored_rows = []
    for row in rank_map.rows:
        positions, keys = rank_map.named(row)
        if absent := next(filterfalse(unused.__contains__, keys), None):
            _check_optional(rank_map, row, absent, shard)
            positions = [position for position, key in zip(positions, keys, strict=True) if key in unused]
            keys = [key for key in keys if key in unused]
        if keys:
            stored_rows.append(_StoredRow(rank_map, row, positions, keys, list(map(unused.pop, keys))))
            _check_shapes(stored_rows[-1])
    for key in list(unused):
        if drop := next((drop for drop in table.drops if drop.matches(key)), None):
            weights.dropped[key] = drop.why
            del unused[key]
    if unused:
        raise Misfit(
            f"{next(iter(unused.values())).origin}: {listed(list(unused))} would be lost: this config's "
            f"{weights.model.family} model has no such tensor.\n"
            "  Check that the config belongs to these weights, or remove what is not part of the model."
        )
    return stored_rows


def _check_optional(rank_map: RankMap, row: Row, key: str, shard: Shard) -> None:
    model = rank_map.model
    if row.values is not None or row.part in model.ties or 0 in _shape(rank_map, row, key, shard.origin):
        return
    advice = "Check that the checkpoint is complete and that the config belongs to it."
    if row.unless_tied:
        advice = "The config does not set tie_word_embeddings. Set it if the model shares its embedding and head."
    raise Misfit(f"{shard.origin}: {key} is missing; a {model.family} model needs it.\n  {advice}")


def _shape(rank_map: RankMap, row: Row, key: str, origin: str) -> Shape:
    try:
        return rank_map.shape(row)
    except Indivisible as error:
        raise FastconvError(
            f"{origin}: {key} has {error}, which {rank_map.layout.tp} shards cannot share.\n"
            "  Check that no shard is missing or left over, and that the config belongs to these weights."
        ) from None


def _check_shapes(stored_row: _StoredRow) -> None:
    rank_map, row = stored_row.rank_map, stored_row.row
    expected = _shape(rank_map, row, stored_row.keys[0], stored_row.tensors[0].origin)
    for key, stored in zip(stored_row.keys, stored_row.tensors, strict=True):
        if stored.shape != expected:
            sharing = f" over {rank_map.layout.tp} shards" if rank_map.layout.tp > 1 else ""
            raise Misfit(
                f"{stored.origin}: {key} has shape {list(stored.shape)}\n"
                f"  expected {list(expected)}, from {rank_map.describe_sizes(row)}{sharing}.\n"
                "  Check that the config belongs to these weights."
            )


def _bind_uniform(weights: Weights, stored_rows: Sequence[_StoredRow]) -> set[str]:
    """Binds the parts whose tensors are all stored alike, as experts are, without visiting each. Returns them."""
    by_row = defaultdict(list)
    for stored_row in stored_rows:
        by_row[stored_row.row].append(stored_row)
    rows_per_part = Counter(part for row in by_row for part in row.parts)
    bound: set[str] = set()
    for row, of_row in by_row.items():
        plain = row.fields and row.values is None and not row.transform
        if not plain or any(rows_per_part[part] > 1 for part in row.parts):
            continue
        # Tensor-parallel ranks hold the same positions; pipeline stages and expert ranks hold others.
        peers = defaultdict(list)
        for stored_row in of_row:
            peers[tuple(stored_row.positions)].append(stored_row)
        if sum(map(len, peers)) > len(set().union(*peers)):
            continue
        found = [(part, _uniform(part, together)) for part in row.parts for together in peers.values()]
        regular = [(part, uniform) for part, uniform in found if uniform is not None]
        if len(regular) == len(found):
            for part, uniform in regular:
                weights.tensors.add_uniform(part, uniform)
            bound.update(row.parts)
    return bound


def _uniform(name: str, stored_rows: Sequence[_StoredRow]) -> UniformTensors | None:
    """None for anything irregular: chunks, stacking, replicas or mixed dtypes."""
    series = []
    for rank_map, row, _, keys, tensors in stored_rows:
        views = [stored.content for stored in tensors if isinstance(stored.content, View)]
        if len(views) < len(tensors) or rank_map.model.parts[name].row.fields != row.fields:
            return None
        first = views[0]
        if not _are_alike([view.dtype for view in views]) or not _are_alike([view.strides for view in views]):
            return None
        origins = [stored.origin for stored in tensors]
        placements = rank_map.placements(row, (0,) * len(first.shape), first.shape, first.strides)
        series += [Series(placed, views, origins, keys) for placed in placements if placed.part == name]
    dtypes = {one.views[0].dtype for one in series}
    boxes = tuple(one.placed.box for one in series)
    if len(dtypes) != 1 or not tiles(boxes, stored_rows[0].rank_map.model.parts[name].shape):
        return None
    return UniformTensors(
        dtypes.pop(), {position: number for number, position in enumerate(stored_rows[0].positions)}, series
    )


def _are_alike(values: list[object]) -> bool:
    return values.count(values[0]) == len(values)


def _bind_tensor(weights: Weights, rank_map: RankMap, slot: Slot, stored: Stored, check_replicas: bool) -> None:
    row = slot.row
    for start, view in stored.chunks:
        dtype, origin = view.dtype, stored.origin
        if view is not stored.content and (file := view.storage.stored_in()):  # Each chunk may be in another file.
            origin = str(file.path)
        if row.transform:
            view = transformed(Output.of(slot.key, view), row.transform, reading=True)
        for placed in rank_map.placements(row, start, view.shape, view.strides):
            if placed.part == ZEROS:  # Padding, which training fills with anything.
                continue
            where = (view.storage, view.offset + placed.offset, placed.strides, view.dtype, origin, slot.key)
            piece = Piece(placed.box, *where)
            if row.values is not None:
                _expect_generated(weights, piece, generated(row, rank_map.part(row, placed.part)))
                continue
            id = rank_map.tensor(slot, placed)
            tensor = weights.tensors.setdefault(id, Tensor(dtype))
            first = tensor.pieces.setdefault(piece.box, piece)
            if dtype != tensor.dtype and (first is piece or check_replicas):
                other = next(iter(tensor.pieces.values()))
                raise FastconvError(
                    f"{origin}: {slot.key} is {dtype}, but in {other.origin} it is {tensor.dtype}. "
                    "Check that the files belong together."
                )
            if check_replicas and first is not piece and first.view != piece.view:
                weights.equalities.append(
                    EqualityCheck(first.output(), piece.output(), _REPLICAS_ADVICE, (id, piece.box))
                )


def _expect_generated(weights: Weights, piece: Piece, expected: Piece) -> None:
    if piece.dtype not in CASTABLE:
        raise FastconvError(f"{piece.origin}: {piece.key} is {piece.dtype}, but should be bf16, fp16 or fp32.")
    wanted = Output.of(f"{expected.origin}: {expected.key}", narrowed(expected.view, expected.box, piece.box))
    advice = "No other format has a place for this tensor, so other values would be lost."
    weights.equalities.append(EqualityCheck(wanted._replace(dtype=piece.dtype), piece.output(), advice))
    weights.dropped[piece.key] = "follows from the config"


def _check_coverage(weights: Weights, origin: str, uniform_parts: set[str]) -> None:
    model = weights.model
    for name, part in model.parts.items():
        held, positions = weights.tensors.of_part(name), model.positions(name)
        if name in uniform_parts and all(map(held.__contains__, positions)):
            continue
        for position in positions:
            tensor = held.get(position)
            if isinstance(tensor, UniformTensors) or (tensor is None and name in model.ties):
                continue
            if tensor is None or not tiles(tuple(tensor.pieces), part.shape):
                fault = "is missing" if tensor is None else "has pieces that overlap or leave gaps"
                raise Misfit(
                    f"{next(iter(tensor.pieces.values())).origin if tensor else origin}: "
                    f"{model.key_of(TensorId(name, position))} {fault}.\n"
                    "  Check that no shard is missing or left over, and that the config belongs to these weights."
                )


@lru_cache(maxsize=256)
def tiles(boxes: tuple[Box, ...], shape: Shape) -> bool:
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
    _check_shapes(_StoredRow(rank_map, slot.row, [], [slot.key], [stored]))
    _bind_tensor(weights, rank_map, slot, stored, check_replicas=True)
