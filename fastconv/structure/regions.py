"""Where a stored tensor lies within the parameters that transformers stacks, joins, splits or transposes it into.

Its operations are replayed on boxes instead of values.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastconv.io.view import Shape, with_axis
from fastconv.structure.routes import Route
from fastconv.structure.structure import Region


class _Tensor(NamedTuple):
    shape: Shape
    regions: list[Region]


def regions_of(
    routes: Mapping[str, Route], stored: Mapping[str, Shape], in_memory: Mapping[str, Shape]
) -> dict[str, list[Region]]:
    """By the parameter's name. One that is rearranged in any other way is left out."""
    sources: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key, route in routes.items():
        if route.converter and key in stored:
            sources[route.names].append(key)
    found: dict[str, list[Region]] = {}
    for names, keys in sources.items():
        converter = routes[keys[0]].converter
        groups: dict[object, list[_Tensor]] = {pattern: [] for pattern in converter.source_patterns}
        for key in sorted(keys, key=numbers_in):
            groups[routes[key].pattern].append(_Tensor(stored[key], [Region.whole(key, stored[key])]))
        wanted = [in_memory[name] for name in names]
        results = _replayed(converter.operations, [group for group in groups.values() if group], wanted)
        if [result.shape for result in results] == wanted:
            found |= {name: result.regions for name, result in zip(names, results, strict=True)}
    return found


def numbers_in(key: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", key)]


def _replayed(operations: Sequence[Any], groups: list[list[_Tensor]], wanted: Sequence[Shape]) -> list[_Tensor]:
    """A group is what one of the converter's patterns matched: one tensor, or one for each expert."""
    for operation in operations:
        kind, tensors = type(operation).__name__, [tensor for group in groups for tensor in group]
        if kind == "MergeModulelist" and operation.dim == 0:
            groups = [[_joined([_with_leading_axis(tensor) for tensor in group], 0)] for group in groups]
        elif kind == "Concatenate":
            groups = [[_joined(tensors, operation.dim)]]
        elif kind in ("Chunk", "Split") and len(tensors) == len(tensors[0].regions) == 1:
            groups = [_split(tensors[0], operation.dim, wanted)]
        elif kind == "Transpose" and len(tensors) == 1:
            if not (operation.check_dims and tensors[0].shape == wanted[0]):
                groups = [[_transposed(tensors[0], operation.dim0, operation.dim1)]]
        else:
            return []
    return [tensor for group in groups for tensor in group]


def _with_leading_axis(tensor: _Tensor) -> _Tensor:
    regions = [
        region._replace(start=(0, *region.start), shape=(1, *region.shape), axes=tuple(a + 1 for a in region.axes))
        for region in tensor.regions
    ]
    return _Tensor((1, *tensor.shape), regions)


def _joined(tensors: Sequence[_Tensor], axis: int) -> _Tensor:
    regions, length = [], 0
    for tensor in tensors:
        regions += [r._replace(start=with_axis(r.start, axis, r.start[axis] + length)) for r in tensor.regions]
        length += tensor.shape[axis]
    return _Tensor(with_axis(tensors[0].shape, axis, length), regions)


def _split(tensor: _Tensor, axis: int, wanted: Sequence[Shape]) -> list[_Tensor]:
    (region,) = tensor.regions
    stored_axis = region.axes.index(axis % len(tensor.shape))
    pieces, start = [], 0
    for whole in wanted:
        shape = with_axis(tensor.shape, axis, whole[axis])
        offset = with_axis(region.offset, stored_axis, start)
        pieces.append(_Tensor(shape, [region._replace(shape=shape, offset=offset)]))
        start += whole[axis]
    return pieces if start == tensor.shape[axis] else []


def _transposed(tensor: _Tensor, first: int, second: int) -> _Tensor:
    order = list(range(len(tensor.shape)))
    order[first], order[second] = order[second], order[first]

    def swapped(values: Shape) -> Shape:
        return tuple(values[axis] for axis in order)

    regions = [
        r._replace(start=swapped(r.start), shape=swapped(r.shape), axes=tuple(order[axis] for axis in r.axes))
        for r in tensor.regions
    ]
    return _Tensor(swapped(tensor.shape), regions)
