"""Tensors that data-parallel ranks have cut up, into boxes or into ranges of their flattened elements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from fastconv.errors import FastconvError, listed
from fastconv.io.view import Shape, View, dense_strides
from fastconv.planning.binding import Stored, tiles
from fastconv.planning.pattern import flat_boxes
from fastconv.planning.placement import Box, narrowed, overlap, volume
from fastconv.planning.plan import Copy, Output
from fastconv.structure.structure import Region

Placed = tuple[Shape, View]  # A chunk: its first index in the whole tensor, and its elements.


def flat_chunks(shape: Shape, begin: int, piece: View) -> Iterator[Placed]:
    """`piece` has one axis, and holds the flattened tensor's elements from `begin` on. It may end mid-row."""
    step = piece.strides[0] if piece.strides else 0
    offset = piece.offset
    for box in flat_boxes(shape, begin, begin + prod(piece.shape)):
        sizes = tuple(end - start for start, end in box)
        view = piece._replace(offset=offset, shape=sizes, strides=dense_strides(shape, step))
        yield tuple(start for start, _ in box), view
        offset += prod(sizes) * step


def within_key(region: Region, start: Shape, view: View) -> Placed | None:
    """What a chunk of a parameter holds of a region, as a chunk of that region's key."""
    box = box_of(start, view.shape)
    common = overlap(box, box_of(region.start, region.shape))
    if common is None:
        return None
    steps = zip(region.axes, region.offset, strict=True)
    in_key = tuple(offset + common[axis][0] - region.start[axis] for axis, offset in steps)
    held = narrowed(view, box, common)
    shape, strides = (tuple(values[axis] for axis in region.axes) for values in (held.shape, held.strides))
    return in_key, held._replace(shape=shape, strides=strides)


def box_of(start: Shape, shape: Shape) -> Box:
    return tuple((begin, begin + length) for begin, length in zip(start, shape, strict=True))


def joined(key: str, shape: Shape, chunks: Sequence[Placed], origin: object) -> Stored:
    """The chunks must cover the shape exactly. Those with the same box are replicas, which binding compares."""
    chunks = [(start, view) for start, view in chunks if prod(view.shape)]
    for start, view in chunks:
        has_its_axes = len(start) == len(view.shape) == len(shape)
        if not has_its_axes or any(at + n > size for at, n, size in zip(start, view.shape, shape, strict=True)):
            raise FastconvError(
                f"{_file_of(view)}: its piece of {key}, {list(view.shape)} at {list(start)}, does not fit the whole "
                f"{list(shape)}. Check that the files belong together."
            )
    boxes = tuple(dict.fromkeys(box_of(start, view.shape) for start, view in chunks))
    if prod(shape) and not tiles(boxes, shape):
        fault = "leave gaps" if sum(map(volume, boxes)) < prod(shape) else "overlap"
        files = listed(list(dict.fromkeys(_file_of(view).rpartition("/")[2] for _, view in chunks))) or "no file"
        raise FastconvError(
            f"{origin}: the pieces of {key}, in {files}, {fault}.\n"
            "  Check that no rank's file is missing, or is from another run."
        )
    if len(chunks) == 1:
        return Stored.whole(_file_of(chunks[0][1]), chunks[0][1])
    return Stored(str(origin), shape, chunks)


def _file_of(view: View) -> str:
    file = view.storage.stored_in()
    assert file is not None
    return str(file.path)


def as_output(key: str, stored: Stored) -> Output:
    """The whole of a tensor that is not empty, from the first of any replicas."""
    strides = dense_strides(stored.shape)
    copies: dict[Shape, Copy] = {}
    for start, view in stored.chunks:
        target = sum(at * stride for at, stride in zip(start, strides, strict=True))
        axes = tuple(zip(view.shape, view.strides, strides, strict=True))
        copies.setdefault(start, Copy(view.storage, view.offset, view.dtype, target, axes))
    return Output(key, stored.chunks[0][1].dtype, stored.shape, tuple(copies.values()))


def end_to_end(tensors: Sequence[Stored]) -> Stored:
    """Tensors of one shape, as one with the rows of them all."""
    rows, *others = tensors[0].shape
    chunks = [
        ((number * rows + start[0], *start[1:]), view)
        for number, stored in enumerate(tensors)
        for start, view in stored.chunks
    ]
    return Stored(tensors[0].origin, (len(tensors) * rows, *others), chunks)
