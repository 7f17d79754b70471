"""DeepSpeed's ZeRO checkpoints. The weights are the optimizer's masters, of which the model holds a rounded copy."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import prod

from fastconv.errors import FastconvError
from fastconv.formats.base import Source
from fastconv.formats.chunks import Placed, flat_chunks, joined
from fastconv.formats.megatron.rank_files import OPTIMIZER_STATE
from fastconv.formats.ranks import names_matching
from fastconv.formats.training.format import RUN_FILES, Saved, TrainingFormat
from fastconv.formats.training.zero_files import (
    MODEL_FILE,
    Masters,
    ModelFile,
    read_masters,
    read_model_file,
    read_model_files,
)
from fastconv.io.location import Location
from fastconv.io.view import Shape, View
from fastconv.planning.binding import Stored
from fastconv.planning.plan import Output

_ANY_FILE = re.compile(r"(.*_)?mp_rank_[0-9]+_(model|optim)_states\.pt")
_SAMPLE = 1024  # Elements of each partition that are compared with the model's copy.


class DeepSpeed(TrainingFormat):
    name = "deepspeed"
    summary = "DeepSpeed's ZeRO 1, 2 and 3 checkpoints, from their fp32 masters. Read only"
    own_files = (*RUN_FILES, "*_model_states.pt", "*_optim_states.pt")

    def holds(self, folder: Location) -> bool:
        return bool(names_matching(folder, _ANY_FILE))

    def is_own_file(self, name: str) -> bool:
        """The model's own file holds whole weights, and is read like any other torch file."""
        return name != MODEL_FILE and _ANY_FILE.fullmatch(name) is not None

    def read_step(self, folder: Location, source: Source) -> Saved:
        model = read_model_file(folder)
        if model.groups is None:  # Without ZeRO.
            return Saved({name: Stored.whole(model.path, view) for name, view in model.module.items()})
        ranks = read_masters(folder, model)
        source.notes.dropped["optimizer"] = OPTIMIZER_STATE
        if model.is_partitioned:
            return _of_stage_3(folder, model, model.groups, ranks)
        return _of_stage_1_or_2(folder, model, model.groups, ranks, source)


class _Flat:
    """Vectors end to end, from which tensors are taken in turn."""

    def __init__(self, vectors: Sequence[View]) -> None:
        self._left = [vector for vector in reversed(vectors) if vector.shape[0]]

    def take(self, count: int) -> list[View]:
        pieces = []
        while count:
            vector = self._left.pop()
            length = min(count, vector.shape[0])
            pieces.append(vector.narrow(0, 0, length))
            if length < vector.shape[0]:
                self._left.append(vector.narrow(0, length, vector.shape[0] - length))
            count -= length
        return pieces


def _chunks(shape: Shape, pieces: Sequence[View]) -> list[Placed]:
    """The pieces follow each other in the flattened tensor. What goes beyond it is padding."""
    chunks: list[Placed] = []
    begin, total = 0, prod(shape)
    for piece in pieces:
        length = min(piece.shape[0], total - begin)
        chunks += flat_chunks(shape, begin, piece.narrow(0, 0, length))
        begin += length
    return chunks


def _of_stage_1_or_2(
    folder: Location, model: ModelFile, groups: Sequence[Mapping[str, Shape]], ranks: Sequence[Masters], source: Source
) -> Saved:
    """A group's tensors lie end to end, and each rank has a range of that. Only their order says where each is."""
    tensors: dict[str, Stored] = {}
    for rank in ranks:
        if len(rank.vectors) != len(groups):
            raise _misfit(rank, f"{len(rank.vectors)} groups of masters", model, str(len(groups)))
    for number, shapes in enumerate(groups):
        gaps = ranks[0].gaps(number, len(shapes))
        _check_partitions(number, sum(map(prod, shapes.values())) + sum(gaps), sum(gaps[-1:]), ranks, model)
        flat, gap_before = _Flat([rank.vectors[number] for rank in ranks]), 0
        last_pieces: dict[object, tuple[str, Placed]] = {}
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            flat.take(gap_before)
            chunks, gap_before = _chunks(shape, flat.take(prod(shape))), gap
            tensors[name] = joined(name, shape, chunks, folder)
            last_pieces |= {view.storage: (name, (start, view)) for start, view in chunks}
        if source.options["replicas"] == "check":
            for name, chunk in last_pieces.values():
                _check_against_model(name, tensors[name].shape, chunk, model, ranks, source)
    # The rest of the model is frozen weights, buffers, and second names for tied weights, which the config decides.
    trained = {model.module.get(name) for name in tensors}
    for name, view in model.module.items():
        owner = tensors.get(model.aliases.get(name, ""))
        is_alias = view in trained or (owner is not None and owner.shape == view.shape)
        if name not in tensors and not is_alias:
            tensors[name] = Stored.whole(model.path, view)
    return Saved(tensors)


def _check_partitions(group: int, needed: int, last_gap: int, ranks: Sequence[Masters], model: ModelFile) -> None:
    """A group is padded to a multiple of twice the ranks and cut evenly. Some optimizers save that padding."""
    lengths = [rank.vectors[group].shape[0] for rank in ranks]
    padded = needed + -needed % (2 * len(ranks))
    if needed - last_gap <= sum(lengths) <= padded:
        return
    even = padded // len(ranks)
    odd = next((number for number, length in enumerate(lengths) if length != even), 0)
    raise _misfit(ranks[odd], f"{lengths[odd]:,} of {sum(lengths):,} masters in group {group}", model, f"{needed:,}")


def _misfit(rank: Masters, held: str, model: ModelFile, wanted: str) -> FastconvError:
    return FastconvError(
        f"{rank.path}: it holds {held}, but {model.path.name} calls for {wanted}. Check that the files belong together."
    )


def _check_against_model(
    name: str, shape: Shape, chunk: Placed, model: ModelFile, ranks: Sequence[Masters], source: Source
) -> None:
    """Nothing else shows a rank's file to be from another step. At a partition's end, any slip has added up."""
    rounded, (start, master) = model.module.get(name), chunk
    if source.compare is None or rounded is None or rounded.shape != shape:
        return
    room = _SAMPLE
    for axis in reversed(range(len(shape))):
        length = min(master.shape[axis], room)
        master, rounded = master.narrow(axis, 0, length), rounded.narrow(axis, start[axis], length)
        room //= length
    narrowest = min(master.dtype, rounded.dtype, key=lambda dtype: dtype.size)
    pair = Output.of(name, master)._replace(dtype=narrowest), Output.of(name, rounded)._replace(dtype=narrowest)
    if not source.compare([pair]):
        path = next(rank.path for rank in ranks if any(view.storage is master.storage for view in rank.vectors))
        raise FastconvError(
            f"{path}: its masters of {name} do not round to the weights in {model.path.name}. Check that the files "
            "are from one step.\n  To go on from the masters, pass --src-opt replicas=first."
        )


def _of_stage_3(
    folder: Location, model: ModelFile, groups: Sequence[Mapping[str, Shape]], ranks: Sequence[Masters]
) -> Saved:
    """Each tensor is padded and cut evenly on its own, so every rank has a piece of each, in the same order."""

    def share(shape: Shape) -> int:
        return -(-prod(shape) // len(ranks))

    needed = sum(share(shape) for shapes in groups for shape in shapes.values())
    for rank in ranks:
        if (held := sum(vector.shape[0] for vector in rank.vectors)) != needed:
            raise _misfit(rank, f"{held:,} masters", model, f"{needed:,}")
    flats = [_Flat(rank.vectors) for rank in ranks]
    tensors: dict[str, Stored] = {}
    for name, shape in (item for shapes in groups for item in shapes.items()):
        pieces = [piece for flat in flats for piece in flat.take(share(shape))]
        tensors[name] = joined(name, shape, _chunks(shape, pieces), folder)
    files = read_model_files(folder, model, len(ranks)) if model.frozen else []
    for name, shape in model.frozen.items():
        pieces = [file.fragment(name, share(shape)) for file in files]
        tensors.setdefault(name, joined(name, shape, _chunks(shape, pieces), folder))
    tensors |= {name: Stored.whole(model.path, model.module[name]) for name in model.buffers if name in model.module}
    # Some releases recorded ties wrongly or not at all. So the config decides, and an alias is only excused here.
    return Saved(tensors, [name for name in model.module if name not in tensors and name not in model.aliases])
