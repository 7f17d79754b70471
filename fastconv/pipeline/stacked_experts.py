"""Some models keep all of a layer's experts in two tensors. Servers take them quantized only as a matrix each.

A family's tables know both spellings. A model that has none gets other tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from fastconv.families import untabled
from fastconv.io.view import Shape
from fastconv.planning.binding import Weights
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import HF, Spellings, TensorId
from fastconv.planning.placement import Box, offset_within, overlap
from fastconv.planning.tensors import Tensor, Tensors

_T = TypeVar("_T")

# How the keys end: that of gate and up, and that of down.
_STACKS = {"experts.gate_up_proj": "experts.down_proj", "input_linear.weight": "output_linear.weight"}


class Matrix(NamedTuple):
    """One expert's gate, up or down, as [out, in], and where it lies in its stack."""

    key: str
    shape: Shape
    stack: str
    expert: int
    first_row: int
    transposed: bool  # The stack holds it as [in, out].

    @property
    def box(self) -> Box:
        axes = (self.first_row, self.first_row + self.shape[0]), (0, self.shape[1])
        return (self.expert, self.expert + 1), *self.oriented(axes)

    def oriented(self, axes: tuple[_T, ...]) -> tuple[_T, ...]:
        return axes[::-1] if self.transposed else axes


def matrices_in(shapes: Mapping[str, Shape]) -> Iterator[Matrix]:
    for ending, down_ending in _STACKS.items():
        for key in [key for key in shapes if key.endswith(f".{ending}")]:
            parent = key.removesuffix(ending)
            gate_up, down = shapes[key], shapes.get(parent + down_ending, ())
            if len(down) != 3 or 1 in down:
                continue
            count, rows, columns = down
            if gate_up == (count, 2 * columns, rows):
                yield from _matrices(parent, ending, count, columns, rows, transposed=False)
            elif gate_up == (count, columns, 2 * rows):
                yield from _matrices(parent, ending, count, rows, columns, transposed=True)


def _matrices(parent: str, ending: str, count: int, width: int, dim: int, transposed: bool) -> Iterator[Matrix]:
    gate_up, down = parent + ending, parent + _STACKS[ending]
    for expert in range(count):
        module = f"{parent}experts.{expert}"
        yield Matrix(f"{module}.gate_proj.weight", (width, dim), gate_up, expert, 0, transposed)
        yield Matrix(f"{module}.up_proj.weight", (width, dim), gate_up, expert, width, transposed)
        yield Matrix(f"{module}.down_proj.weight", (dim, width), down, expert, 0, transposed)


def apart(weights: Weights) -> Weights:
    """With a tensor for each expert's matrix."""
    model = weights.model
    if not model.untabled:
        return replace(weights, model=replace(model, spellings=Spellings(model.table, model.table)))
    matrices = list(matrices_in(_shapes(weights)))
    made = {}
    for matrix in matrices:
        stack = weights.tensors[TensorId(matrix.stack, ())]
        tensor = Tensor(stack.dtype)
        for piece in stack.pieces.values():
            if common := overlap(piece.box, matrix.box):
                (top, bottom), columns = matrix.oriented(common[1:])
                box = (top - matrix.first_row, bottom - matrix.first_row), columns
                offset = piece.offset + offset_within(common, piece.box, piece.strides)
                tensor.pieces[box] = piece._replace(box=box, offset=offset, strides=matrix.oriented(piece.strides[1:]))
        made[matrix.key] = matrix.shape, tensor
    return _exchanged(weights, {matrix.stack for matrix in matrices}, made)


def stacked(weights: Weights, ending: str, transposed: bool) -> Weights:
    """The inverse of `apart`, for a model without a table. `ending` is that of the key of gate and up."""
    shapes, first = _shapes(weights), "experts.0.gate_proj.weight"
    made: dict[str, tuple[Shape, Tensor]] = {}
    removed = set()
    for parent in [key.removesuffix(first) for key in shapes if key.endswith(f".{first}")]:
        count = next(n for n in range(len(shapes) + 1) if f"{parent}experts.{n}.gate_proj.weight" not in shapes)
        width, dim = shapes[parent + first][0], shapes[parent + first][-1]
        matrices = list(_matrices(parent, ending, count, width, dim, transposed))
        if 1 in (count, width, dim) or any(shapes.get(matrix.key) != matrix.shape for matrix in matrices):
            continue
        for matrix in matrices:
            tensor = weights.tensors[TensorId(matrix.key, ())]
            whole = (2 * width, dim) if matrix.stack == parent + ending else (dim, width)
            _, stack = made.setdefault(matrix.stack, ((count, *matrix.oriented(whole)), Tensor(tensor.dtype)))
            for piece in tensor.pieces.values():
                (top, bottom), columns = piece.box
                box = matrix.box[0], *matrix.oriented(((top + matrix.first_row, bottom + matrix.first_row), columns))
                stack.pieces[box] = piece._replace(box=box, strides=(0, *matrix.oriented(piece.strides)))
            removed.add(matrix.key)
    return _exchanged(weights, removed, made)


def _shapes(weights: Weights) -> dict[str, Shape]:
    model = weights.model
    return {row.key: tuple(map(model.size, row.pattern.split())) for row in model.table.rows}


def _exchanged(weights: Weights, removed: set[str], made: Mapping[str, tuple[Shape, Tensor]]) -> Weights:
    if not removed:
        return weights
    old = weights.model
    shapes = {key: shape for key, shape in _shapes(weights).items() if key not in removed}
    shapes |= {key: shape for key, (shape, _) in made.items()}
    model = untabled.describe(old.config, Headers(old.family, HF, [shapes]), old.why_untabled)
    tensors = Tensors()
    tensors.update((id, weights.tensors[id]) for id in weights.tensors if id.part not in removed)
    tensors.update((TensorId(key, ()), tensor) for key, (_, tensor) in made.items())
    return replace(weights, model=replace(model, full_precision=old.full_precision), tensors=tensors)
