"""The DTensors and ShardedTensors in one rank's `torch.save` file: which boxes of the whole tensor it holds."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.allowance import INFLATED_BYTES, STEPS
from fastconv.io.pickle_reader import Instance, fields_of, kind_of
from fastconv.io.torch_files import TorchFile, is_tensor, shape_of
from fastconv.io.view import Shape, View
from fastconv.limits import MAX_RANKS

_SUBCLASS = "torch._tensor._rebuild_from_type_v2"


class Share(NamedTuple):
    """One rank's share of a tensor: each chunk's first index and its view. `ranks` take part, as far as it tells."""

    shape: Shape
    chunks: list[tuple[Shape, View]]
    ranks: int = 1


class _Mesh(NamedTuple):
    shape: Shape
    place: Shape | None  # This rank's, if it is in the mesh.


class _Unsupported(Exception):
    """The text goes on after the tensor's name."""


class RankReader:
    def __init__(self, file: TorchFile, rank: int) -> None:
        self._file, self._rank = file, rank
        self._meshes: dict[Instance, _Mesh] = {}  # Most tensors share one.

    def share(self, key: str, value: Any) -> Share:
        """A plain tensor is whole on every rank."""
        if is_tensor(value) or kind_of(value) != _SUBCLASS:
            view = self._file.view(key, value)
            return Share(view.shape, [((0,) * len(view.shape), view)])
        try:
            _, subclass, arguments, state = value.args
            shape = shape_of(arguments[2])
            if _class_name(subclass) == "DTensor":
                return self._of_dtensor(key, shape, fields_of(state))
            if _class_name(subclass) == "ShardedTensor":
                return self._of_sharded_tensor(key, shape, state)
            raise _Unsupported(f"is a {kind_of(subclass)}, which fastconv cannot read. Save plain tensors.")
        except _Unsupported as error:
            raise FastconvError(f"{self._file.file.path}: {key} {error}") from None
        except (KeyError, TypeError, IndexError, ValueError):
            raise self._file.file.damaged(f"{key} is malformed") from None

    def _of_sharded_tensor(self, key: str, shape: Shape, state: Any) -> Share:
        chunks = []
        for shard in map(fields_of, _sequence(state[0])):
            view, place = self._file.view(key, shard["tensor"]), fields_of(shard["metadata"])
            _check_shape(view, shape_of(place["shard_sizes"]))
            chunks.append((shape_of(place["shard_offsets"]), view))
        (ranks,) = shape_of([fields_of(state[2]).get("local_world_size", 1)])
        return Share(shape, chunks, ranks)

    def _of_dtensor(self, key: str, shape: Shape, state: dict[Any, Any]) -> Share:
        """No offsets are saved. Each axis of the mesh cuts what the earlier ones left, as `torch.chunk` does."""
        spec, view = fields_of(state["_spec"]), self._file.view(key, state["_local_tensor"])
        mesh = self._mesh(spec["mesh"])
        cuts = _cuts(spec, mesh.shape, len(shape))
        if mesh.place is None:
            return Share(shape, [], prod(mesh.shape))
        start, lengths = [0] * len(shape), list(shape)
        for mesh_axis, axis in cuts:
            step = -(-lengths[axis] // mesh.shape[mesh_axis])
            begin = min(step * mesh.place[mesh_axis], lengths[axis])
            start[axis] += begin
            lengths[axis] = min(step, lengths[axis] - begin)
        _check_shape(view, tuple(lengths))
        return Share(shape, [(tuple(start), view)], prod(mesh.shape))

    def _mesh(self, mesh: Any) -> _Mesh:
        if not isinstance(mesh, Instance):
            raise TypeError
        if mesh not in self._meshes:
            self._meshes[mesh] = self._read_mesh(fields_of(mesh))
        return self._meshes[mesh]

    def _read_mesh(self, fields: dict[Any, Any]) -> _Mesh:
        """Older releases keep a tensor of ranks, and newer ones a layout."""
        ranks = self._file.view("the device mesh", fields["mesh"]) if "mesh" in fields else None
        shape = ranks.shape if ranks else _layout_shape(fields_of(fields["_layout"]))
        if not 0 < prod(shape) <= MAX_RANKS:
            raise _Unsupported(f"has a device mesh that is empty, or beyond the limit of {MAX_RANKS:,} ranks.")
        recorded = fields["_coordinate_on_dim"] if ranks is None or "_coordinate_on_dim" in fields else None
        place = None if recorded is None else shape_of(recorded)
        if place is None and ranks is not None:
            self._file.file.spend(STEPS, prod(shape))
            self._file.file.spend(INFLATED_BYTES, ranks.storage.scratch_size)
            place = _place_among(ranks, self._rank)
        if place is not None and not all(at < size for at, size in zip(place, shape, strict=True)):
            raise ValueError
        return _Mesh(shape, place)


def _class_name(value: object) -> str:
    """torch has moved these classes from one of its modules to another."""
    module, _, name = kind_of(value).rpartition(".")
    return name if module.startswith("torch.") else ""


def _sequence(value: object) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError
    return value


def _check_shape(view: View, expected: Shape) -> None:
    both_empty = 0 in view.shape and 0 in expected
    if view.shape != expected and not both_empty:
        raise _Unsupported(
            f"holds {list(view.shape)} on this rank, but its sharding calls for {list(expected)}. The file is damaged."
        )


def _layout_shape(layout: dict[Any, Any]) -> Shape:
    """An axis that was flattened from several keeps their lengths."""
    axes = [fields_of(axis)["shape"] for axis in _sequence(layout["axes"])] if "axes" in layout else layout["shape"]
    lengths = [shape_of(axis if isinstance(axis, tuple) else [axis]) for axis in _sequence(axes)]
    return tuple(map(prod, lengths))


def _place_among(ranks: View, rank: int) -> Shape | None:
    """Where a number stands in a small tensor of whole numbers."""
    size = ranks.dtype.size
    if ranks.span > MAX_RANKS * size:
        raise ValueError
    data = ranks.storage.read(ranks.offset, ranks.span)
    for place in product(*map(range, ranks.shape)):
        at = sum(index * stride for index, stride in zip(place, ranks.strides, strict=True))
        if int.from_bytes(data[at : at + size], "little") == rank:
            return place
    return None


def _cuts(spec: dict[Any, Any], mesh: Shape, axes: int) -> list[tuple[int, int]]:
    """Each axis of the mesh that cuts the tensor, with the axis that it cuts, in the order in which they apply."""
    placements = _sequence(spec["placements"])
    if len(placements) != len(mesh):
        raise ValueError
    cuts: list[tuple[int, int]] = []
    for mesh_axis, placement in reversed(list(enumerate(placements))):
        kind, fields = _class_name(placement), fields_of(placement)
        if kind == "Replicate":
            continue
        if kind not in ("Shard", "_StridedShard"):
            raise _Unsupported(
                f"is placed as {kind_of(placement)}, so no rank holds its true values. Redistribute it before saving."
            )
        axis = range(axes)[_whole_number(fields["dim"])]
        # FSDP over tensor parallelism is strided: it cuts what later axes of the mesh have cut into that many.
        before = 1 if kind == "Shard" else _whole_number(fields.get("split_factor", fields.get("_split_factor")))
        cuts.insert(_position_after(before, cuts, axis, mesh), (mesh_axis, axis))
    if spec.get("shard_order") and all(_class_name(placement) != "_StridedShard" for placement in placements):
        entries = [entry for entry in _sequence(spec["shard_order"]) if isinstance(entry, Instance)]
        stated = [(mesh_axis, entry.args[0]) for entry in entries for mesh_axis in shape_of(entry.args[1])]
        cuts.sort(key=stated.index)
    return cuts


def _position_after(pieces: int, cuts: Sequence[tuple[int, int]], axis: int, mesh: Shape) -> int:
    """How many of the cuts it takes to divide an axis into that many pieces."""
    for position in range(len(cuts) + 1):
        if prod(mesh[mesh_axis] for mesh_axis, cut in cuts[:position] if cut == axis) == pieces:
            return position
    raise _Unsupported("is a _StridedShard whose pieces are not boxes. Save it with torch.distributed.checkpoint.")


def _whole_number(value: object) -> int:
    if type(value) is not int:
        raise TypeError
    return value
