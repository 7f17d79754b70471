"""Merging an adapter: each adapted weight becomes a computed matrix, which is then read like the original."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.families.passthrough import is_conv1d
from fastconv.formats.megatron.rank_files import first_rank_file
from fastconv.io.dtypes import CASTABLE, DType
from fastconv.io.location import Location
from fastconv.io.view import View
from fastconv.lora.mindspeed import open_adapter
from fastconv.lora.peft import ADAPTER_CONFIG, Factors, PeftAdapter, read_peft
from fastconv.pipeline.reading import Opened
from fastconv.planning.binding import Stored, Tensor, rebind
from fastconv.planning.compose import Composer
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import MINDSPEED_MM, Model, TensorId
from fastconv.planning.placement import RankMap, Slot
from fastconv.planning.plan import Merged, Output, computed_view


class _Update(NamedTuple):
    """Adds `(b @ a) * scale` to one rank's stored tensor."""

    rank_map: RankMap
    slot: Slot
    b: View
    a: View
    scale: float
    origin: object


def merge_adapter(opened: Opened, path: Location, alpha: float | None, dtype: DType | None) -> None:
    """Sums are rounded once, to `dtype` or else to each weight's own."""
    folder, file = (path.parent, path) if path.is_file() else (path, None)
    if opened.packing is not None and (dtype is None or opened.packing.unsupported):
        raise FastconvError("an adapter cannot be merged into quantized weights. Dequantize them with --dtype bf16.")
    if alpha is not None and not abs(alpha) < 1e30:
        raise FastconvError(f"--lora-alpha must be a finite number, not {alpha}.")
    if (folder / ADAPTER_CONFIG).exists():
        _merge_peft(opened, read_peft(folder, file, alpha, opened.notes), dtype)
    elif folder.is_dir() and first_rank_file(folder) is not None:
        _merge_mindspeed(opened, folder, alpha, dtype)
    else:
        raise FastconvError(f"{path}: no adapter is here. Pass a folder with {ADAPTER_CONFIG}, or a MindSpeed-MM one.")


def _apply(composer: Composer, updates: Sequence[_Update], dtype: DType | None) -> None:
    """`updates` are all ranks' shares of one module."""
    merged = []
    for rank_map, slot, b, a, scale, origin in updates:
        base = composer.output(rank_map, slot)
        if (b.shape[0], a.shape[1]) != base.shape or not {base.dtype, a.dtype, b.dtype} <= set(CASTABLE):
            raise FastconvError(
                f"{origin}: its update for {slot.key} is {b.dtype} {[b.shape[0], a.shape[1]]}, but that weight is "
                f"{base.dtype} {list(base.shape)}. Check that the adapter belongs to this model."
            )
        matrix = Merged(dtype or base.dtype, base.shape, base, Output.of(slot.key, b), Output.of(slot.key, a), scale)
        merged.append((rank_map, slot, Stored.whole(origin, computed_view(matrix))))
    _replace(composer, merged)


def _replace(composer: Composer, shares: Sequence[tuple[RankMap, Slot, Stored]]) -> None:
    for tensor in {tensor for rank_map, slot, _ in shares for tensor in composer.held(rank_map, slot)}:
        del composer.weights.tensors[tensor]
    for share in shares:
        rebind(composer.weights, *share)


def _merge_mindspeed(opened: Opened, folder: Location, alpha: float | None, dtype: DType | None) -> None:
    model = opened.weights.model
    adapter = open_adapter(folder, model, opened.notes, opened.layout)
    alpha = adapter.alpha if alpha is None else alpha
    if alpha is None:
        raise FastconvError(f"{folder}: the adapter does not record its alpha. Pass it with --lora-alpha.")
    composer = Composer(opened.weights, model.tables[MINDSPEED_MM], adapter.layout, None)
    maps = {rank: composer.rank_map(rank) for rank in adapter.layout.ranks()}
    for shares in adapter.modules.values():
        _apply(
            composer, [_Update(maps[f.rank], f.slot, f.b, f.a, alpha / f.a.shape[0], f.origin) for f in shares], dtype
        )


def _merge_peft(opened: Opened, adapter: PeftAdapter, dtype: DType | None) -> None:
    weights = opened.weights
    composer = Composer(weights, weights.model.table, Layout().fitted(weights.model.counts), None)
    rank_map = composer.rank_map(Rank())
    slots = {slot.key: slot for slot in rank_map.slots()}
    found = _find_slots(adapter, slots)
    _settle_ties(opened, adapter, {slot.row.part for slot in found.values()})
    for key, view in adapter.replacements.items():
        slot = found[key]
        if view.shape != rank_map.shape(slot.row):
            raise FastconvError(
                f"{adapter.origin}: {key} has shape {list(view.shape)}, but the model's is "
                f"{list(rank_map.shape(slot.row))}.\n  If training added tokens, resize the embeddings first."
            )
        own = {tensor: weights.tensors[tensor].dtype for tensor in composer.held(rank_map, slot)}
        _replace(composer, [(rank_map, slot, Stored.whole(adapter.origin, view))])
        for tensor, base_dtype in own.items():  # peft loads it into the base model's parameter.
            weights.tensors[tensor].dtype = base_dtype
    for key, factors in adapter.factors.items():
        b, a = factors.b, factors.a
        if _is_transposed(weights.model, adapter, key, factors, rank_map.shape(found[key].row)):
            b, a = (view._replace(shape=view.shape[::-1], strides=view.strides[::-1]) for view in (a, b))
        _apply(composer, [_Update(rank_map, found[key], b, a, factors.scale, adapter.origin)], dtype)


def _find_slots(adapter: PeftAdapter, slots: dict[str, Slot]) -> dict[str, Slot]:
    """The adapter, or the checkpoint, may come from a base model, whose keys lack the leading component."""
    shortened = defaultdict(list)
    for key, slot in slots.items():
        shortened[key.partition(".")[2]].append(slot)
    found = {}
    for key in (*adapter.replacements, *adapter.factors):
        exact = slots.get(key) or slots.get(key.partition(".")[2])
        if exact is None and len(shortened[key]) != 1:
            raise FastconvError(
                f"{adapter.origin}: it adapts {key}, which this model does not have, so that part would be lost. "
                "Check that the adapter belongs to this model."
            )
        found[key] = exact or shortened[key][0]
    return found


def _is_transposed(model: Model, adapter: PeftAdapter, key: str, factors: Factors, shape: tuple[int, ...]) -> bool:
    """peft corrects `fan_in_fan_out` from the layer's type, so the flag decides only when nothing else does."""
    update = (factors.b.shape[0], factors.a.shape[1])
    if factors.embedding or not model.generic:
        return factors.embedding
    if update[0] != update[1]:
        return shape != update
    return is_conv1d(model.config, key.removesuffix(".weight")) or adapter.fan_in_fan_out


def _settle_ties(opened: Opened, adapter: PeftAdapter, parts: Collection[str]) -> None:
    """An adapter on the embedding does not act on a head that shares its weight, nor the reverse."""
    weights = opened.weights
    for copy, original in weights.model.ties.items():
        if copy in parts or (original in parts and not adapter.keeps_ties):
            shared = weights.tensors[TensorId(original, ())]
            weights.tensors[TensorId(copy, ())] = Tensor(shared.dtype, dict(shared.pieces))
            weights.model = weights.model.untied()
            opened.notes.warnings.append(
                "the adapter changes the embedding or the head, so the two are no longer tied."
            )
