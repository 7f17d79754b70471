"""A model's parameters as an adapter knows them, in memory: boxes of them can be read, and overwritten."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.chunks import within_key
from fastconv.io.dtypes import FP32, DType
from fastconv.io.view import Shape, Storage, View, dense_strides
from fastconv.planning.binding import Weights
from fastconv.planning.layout import Rank
from fastconv.planning.model import Model, TensorId
from fastconv.planning.placement import Box, Placement, RankMap, Slot, offset_within, overlap
from fastconv.planning.plan import Copy, Output
from fastconv.planning.table import Table
from fastconv.planning.tensors import Piece, Tensor, copies_into
from fastconv.structure import Kind, structure_of
from fastconv.structure.structure import Region


class _Place(NamedTuple):
    """A region of a parameter, and the table's row for the key that holds it."""

    region: Region
    rank_map: RankMap
    slot: Slot


class EditedWeight:
    def __init__(self, of: EditedWeights, name: str, shape: Shape, kind: Kind | None, places: Sequence[_Place]) -> None:
        self.name, self.shape, self.kind, self.origin = name, shape, kind, of.origin
        self._weights, self._places = of.weights, places

    @cached_property
    def ids(self) -> tuple[TensorId, ...]:
        """The logical tensors that it is made of."""
        found = self._placements((0,) * len(self.shape), self.shape, dense_strides(self.shape))
        return tuple(dict.fromkeys(id for id, _ in found))

    @property
    def dtype(self) -> DType:
        return max((self._tensor(id).dtype for id in self.ids), key=lambda dtype: dtype.size)

    def read(self, start: Shape | None = None, shape: Shape | None = None) -> Output:
        """A box, or all of it. Later writes do not change it."""
        shape = shape or self.shape
        copies: list[Copy] = []
        dtypes = []
        for id, placed in self._placements(start or (0,) * len(shape), shape, dense_strides(shape)):
            copies += copies_into(placed, self._tensor(id).pieces.values())
            dtypes.append(self._tensor(id).dtype)
        return Output(self.name, max(dtypes, key=lambda dtype: dtype.size), shape, tuple(copies))

    def write(self, view: View, start: Shape | None = None) -> None:
        """From now on, `view` stands for the box at `start`. The tensors keep their dtypes."""
        for id, placed in self._placements(start or (0,) * len(view.shape), view.shape, view.strides):
            tensor = self._weights.tensors[id]
            for box in [box for box in tensor.pieces if overlap(box, placed.box) is not None]:
                old = tensor.pieces.pop(box)
                tensor.pieces |= {rest: narrowed(old, rest) for rest in _without(box, placed.box)}
            offset = view.offset + placed.offset
            piece = Piece(placed.box, view.storage, offset, placed.strides, view.dtype, self.origin, self.name)
            tensor.pieces[placed.box] = piece

    def round_to(self, dtype: DType) -> None:
        for id in self.ids:
            self._weights.tensors[id].dtype = dtype

    def _tensor(self, id: TensorId) -> Tensor:
        return self._weights.tensors[TensorId(self._weights.model.ties.get(id.part, id.part), id.position)]

    def _placements(self, start: Shape, shape: Shape, strides: Shape) -> Iterator[tuple[TensorId, Placement]]:
        """Where logical tensors lie within a box of the parameter, if that box is stored with `strides`."""
        addresses = View(Storage(), 0, FP32, shape, strides)
        for region, rank_map, slot in self._places:
            if found := within_key(region, start, addresses):
                in_key, view = found
                for placed in rank_map.placements(slot.row, in_key, view.shape, view.strides):
                    yield rank_map.tensor(slot, placed), placed._replace(offset=view.offset + placed.offset)


def _without(box: Box, hole: Box) -> Iterator[Box]:
    """Boxes that cover what lies outside the hole."""
    for axis, (cut, resume) in enumerate(hole):
        begin, end = box[axis]
        before, after = box[:axis], box[axis + 1 :]
        if begin < cut:
            yield (*before, (begin, cut), *after)
        if resume < end:
            yield (*before, (resume, end), *after)
        box = (*before, (max(begin, cut), min(end, resume)), *after)


def narrowed(piece: Piece, box: Box) -> Piece:
    return piece._replace(box=box, offset=piece.offset + offset_within(box, piece.box, piece.strides))


def _without_wrapper_models(name: str) -> str:
    """transformers has moved these levels of its multimodal models from one version to another."""
    first, *rest = [part for part in name.split(".") if part != "model"] or [name]
    return ".".join([first, *(part for part in rest if part != "vision_model")])


def _as_text_model(name: str) -> str:
    """An adapter may be trained on the language model alone."""
    return _without_wrapper_models(name).removeprefix("language_model.")


def _without_first(name: str) -> str:
    return name.partition(".")[2]


def _slots(model: Model, table: Table) -> dict[str, tuple[RankMap, Slot]]:
    rank_map = RankMap(model, table, model.unsharded, Rank())
    return {slot.key: (rank_map, slot) for slot in rank_map.slots()}


class EditedWeights:
    """Those of the model that `weights` has now, for `origin` to edit. After a change of the model, make new ones."""

    def __init__(self, weights: Weights, origin: object) -> None:
        self.weights, self.origin, model = weights, str(origin), weights.model
        released, *others = model.spellings or (model.table,)
        self.structure = structure_of(model)
        self._stored = _slots(model, released)
        self._keys = self.structure.keys_by_name()
        # Where spellings share a key, that of a loaded model counts.
        self._spelled: dict[str, tuple[RankMap, Slot]] = {}
        for table in (*others, released, model.table):
            self._spelled |= {key: found for key, found in _slots(model, table).items() if key not in self._spelled}
        names = dict.fromkeys([*self.structure.in_memory, *self._spelled, *self._keys])
        self.order = {name: number for number, name in enumerate(names)}  # Within a module, as peft meets them.
        self._aliases: dict[Callable[[str], str], Mapping[str, list[str]]] = {}

    def find(self, name: str) -> EditedWeight | None:
        """Also under the names that other versions of transformers, or other classes of the model, give it."""
        if found := self._named(name):
            return found
        for simplified in (_without_wrapper_models, _as_text_model):
            if found := self._only(self._by(simplified).get(simplified(name), [])):
                return found
        # The adapter, or the checkpoint, may come from a base model, whose names lack the leading component.
        return self._named(_without_first(name)) or self._only(self._by(_without_first).get(name, []))

    def require(self, name: str) -> EditedWeight:
        if found := self.find(name):
            return found
        raise FastconvError(
            f"{self.origin}: it adapts {name}, which this model does not have, so that part would be lost. "
            "Check that the adapter belongs to this model."
        )

    def is_stored(self, key: str) -> bool:
        return key in self._stored and self._stored[key][1].row.part not in self.weights.model.ties

    def stored_as(self, key: str) -> EditedWeight:
        """A tied copy that the files lack has its own name, and the contents of its original."""
        names = self.structure.names_of(key)
        name = names[0] if names and key not in self.structure.rearranged else key
        return self._whole(name, key, *(self._stored.get(key) or self._stored[self.structure.ties[key]]))

    def _whole(self, name: str, key: str, rank_map: RankMap, slot: Slot) -> EditedWeight:
        shape = rank_map.shape(slot.row)
        place = _Place(Region.whole(key, shape), rank_map, slot)
        return EditedWeight(self, name, shape, self.structure.kinds.get(key), [place])

    def _named(self, name: str) -> EditedWeight | None:
        structure = self.structure
        if regions := structure.regions.get(name):
            places = [_Place(region, *self._stored[region.key]) for region in regions]
            return EditedWeight(self, name, structure.in_memory[name], structure.kinds[regions[0].key], places)
        keys = self._keys.get(name) or ([name] if name in structure.kinds else [])
        if keys and keys[0] not in structure.rearranged:
            return self.stored_as(keys[0])
        if keys and name in structure.in_memory:
            raise FastconvError(
                f"transformers rearranges {keys[0]} into {name} in a way that fastconv cannot follow. "
                "Merge this adapter with peft, and convert the result."
            )
        return self._whole(name, name, *self._spelled[name]) if name in self._spelled else None

    def _by(self, simplified: Callable[[str], str]) -> Mapping[str, list[str]]:
        if simplified not in self._aliases:
            self._aliases[simplified] = groups = defaultdict(list)
            for name in self.order:
                groups[simplified(name)].append(name)
        return self._aliases[simplified]

    def _only(self, names: Sequence[str]) -> EditedWeight | None:
        """The parameter that all these names stand for, if they agree."""
        found = [parameter for parameter in map(self._named, names) if parameter]
        return found[0] if len({parameter.ids for parameter in found}) == 1 else None
