"""The write direction: intersects a target's boxes with the source's, which gives the copies."""

from __future__ import annotations

from collections import Counter

from fastconv.errors import FastconvError, TargetMismatch, listed
from fastconv.io.dtypes import BF16, CASTABLE, FP16, FP32, DType
from fastconv.io.view import Constant, dense_strides
from fastconv.planning.binding import Weights, generated
from fastconv.planning.interleaving import interleaved
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import Model, TensorId
from fastconv.planning.pattern import ZEROS
from fastconv.planning.placement import Placement, RankMap, Slot, Stack, volume
from fastconv.planning.plan import Copy, Output
from fastconv.planning.table import Table
from fastconv.planning.tensors import copies_into
from fastconv.planning.transformed import INDICES, resized, transformed

_ZERO = Constant(8)


def check_table(model: Model, table: Table, layout: Layout, format_name: str) -> None:
    """Raises unless the table has a place for every part, or drops it. Raises `Indivisible` if TP does not fit."""
    rows = [row for row in table.rows if all(part in model.parts for part in row.parts)]
    held = {part for row in rows for part in row.parts} | set(model.ties)
    held |= {name for name, part in model.parts.items() if any(drop.matches(part.row.key) for drop in table.drops)}
    left_out = tuple(model.left_out_by(table))
    homeless = [name for name in model.parts if name not in held and not name.startswith(left_out)]
    if homeless:
        lost = [TensorId(name, model.positions(name)[0]) for name in homeless]
        raise TargetMismatch(
            f"{format_name} has no place for {listed([model.key_of(tensor) for tensor in lost])} of this "
            f"{model.family} model. Choose another format; `fastconv formats` lists them."
        )
    rank_map = RankMap(model, table, layout, Rank())
    for row in rows:
        rank_map.shape(row)


class Composer:
    """Makes the outputs of a table. `dtype` casts every float tensor; without it each keeps its own."""

    def __init__(self, weights: Weights, table: Table, layout: Layout, dtype: DType | None) -> None:
        self.weights, self.table, self.layout, self.dtype = weights, table, layout, dtype
        self.main_dtype = dtype or weights.main_dtype()
        self.widened: list[str] = []  # Keys that fuse parts of different dtypes.
        self.spared: list[str] = []  # Keys that stay fp32 despite `dtype`.

    def rank_map(self, rank: Rank) -> RankMap:
        return RankMap(self.weights.model, self.table, self.layout, rank)

    def slots(self, rank_map: RankMap) -> list[Slot]:
        ties = self.weights.model.ties
        return [slot for slot in rank_map.slots() if not (slot.row.unless_tied and slot.row.part in ties)]

    def held(self, rank_map: RankMap, slot: Slot) -> list[TensorId]:
        """The logical tensors that a stored one draws from."""
        placements = rank_map.dense_placements(slot.row) if slot.row.values is None else ()
        return list(dict.fromkeys(rank_map.tensor(slot, placed) for placed in placements if placed.part != ZEROS))

    def volumes(self, rank_map: RankMap, slot: Slot) -> list[int]:
        """How many elements each of them contributes."""
        found: Counter[TensorId] = Counter()
        for placed in rank_map.dense_placements(slot.row):
            found[rank_map.tensor(slot, placed)] += volume(placed.box)
        return list(found.values())

    def output(self, rank_map: RankMap, slot: Slot) -> Output:
        stacks = rank_map.stacks(slot.row)
        copies: list[Copy] = []
        dtypes: set[DType] = set()
        for stack in stacks:
            if stack.placed.part != ZEROS:
                more, found = self._copies(rank_map, slot, stack)
                copies = interleaved(copies, more) or copies + more
                dtypes |= found
        if not dtypes:  # A rank that holds only padding.
            dtypes = {tensor.dtype for tensor in self.weights.tensors.of_part(self._untied(slot.row.part)).values()}
        dtype = self._dtype(slot, dtypes or {self.main_dtype})
        for stack in stacks:
            if stack.placed.part == ZEROS:
                copies += _zeros(stack, dtype)
        output = Output(slot.key, dtype, rank_map.shape(slot.row), tuple(copies))
        if dtype in INDICES and slot.row.dtype not in (None, dtype):
            return resized(output, slot.row.dtype or dtype)
        if slot.row.transform:
            return Output.of(slot.key, transformed(output, slot.row.transform, reading=False))._replace(dtype=dtype)
        return output

    def _untied(self, part: str) -> str:
        return self.weights.model.ties.get(part, part)

    def _copies(self, rank_map: RankMap, slot: Slot, stack: Stack) -> tuple[list[Copy], set[DType]]:
        placed = stack.placed
        if slot.row.values is None:
            positions = rank_map.stacked_positions(slot, stack)
            return self.weights.tensors.copies(self._untied(placed.part), placed, positions, stack.offsets)
        piece = generated(slot.row, rank_map.part(slot.row, placed.part))
        return [copy for offset in stack.offsets for copy in copies_into(placed, [piece], offset)], {self.main_dtype}

    def _dtype(self, slot: Slot, dtypes: set[DType]) -> DType:
        wanted = slot.row.dtype or self.dtype
        if wanted in (BF16, FP16) and dtypes == {FP32} and slot.row.part in self.weights.model.full_precision:
            self.spared.append(slot.key)
            return FP32
        if all(dtype in CASTABLE for dtype in dtypes):
            if wanted is None and len(dtypes) > 1:
                self.widened.append(slot.key)
                return FP32  # Holds both exactly.
            return wanted or dtypes.pop()
        # Integer tensors are indices and masks, which --dtype leaves alone.
        if len(dtypes) == 1 and dtypes.issubset(INDICES) and slot.row.dtype in INDICES:
            return dtypes.pop()
        if len(dtypes) > 1 or slot.row.dtype or (wanted and any(d.name.startswith("fp") for d in dtypes)):
            names = " and ".join(sorted(map(str, dtypes)))
            raise FastconvError(f"{slot.key} would need a cast from {names}; fastconv casts among bf16, fp16 and fp32.")
        return dtypes.pop()


def _zeros(stack: Stack, dtype: DType) -> list[Copy]:
    axes = tuple((end, 0, stride) for (_, end), stride in zip(stack.placed.box, stack.placed.strides, strict=True))
    return [Copy(_ZERO, 0, dtype, offset, axes) for offset in stack.offsets]


def logical_output(weights: Weights, tensor: TensorId, dtype: DType | None = None) -> Output:
    """One whole logical tensor, as stored or cast to `dtype`."""
    shape, pieces = weights.model.parts[tensor.part].shape, weights.tensors[tensor].pieces.values()
    whole = Placement(tensor.part, {}, tuple((0, size) for size in shape), 0, dense_strides(shape))
    return Output(
        weights.model.key_of(tensor), dtype or next(iter(pieces)).dtype, shape, tuple(copies_into(whole, pieces))
    )
