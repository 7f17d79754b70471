"""MindSpeed-MM's LoRA adapters: a checkpoint's layout, holding only each adapted module's A and B."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from fastconv.errors import FastconvError, listed
from fastconv.formats.megatron.rank_files import Ranks, iteration_folder, read_ranks
from fastconv.formats.mindspeed.format import ADAPTER_KEY, MindSpeedMM
from fastconv.io.dtypes import DType
from fastconv.io.location import Location
from fastconv.io.view import View
from fastconv.lora.updates import merged, note_idle
from fastconv.notes import Notes
from fastconv.pipeline.source import Opened
from fastconv.planning.binding import Shard, Stored, rebind
from fastconv.planning.compose import Composer
from fastconv.planning.infer_sizes import Headers, layer_counts
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import MINDSPEED_MM, Model
from fastconv.planning.pattern import Indivisible
from fastconv.planning.placement import RankMap, Slot
from fastconv.planning.plan import Output, computed_view


class RankUpdate(NamedTuple):
    """One rank's share of a module's update: `b @ a` has the shape of that rank's `slot`, and is added to it."""

    rank: Rank
    slot: Slot  # The module's weight in the model's MindSpeed-MM table.
    a: View  # [r, columns]
    b: View  # [rows, r]
    origin: str


class ShardedAdapter(NamedTuple):
    """`modules` are named as in an unsplit checkpoint. A factor that its layer does not split is on every rank."""

    layout: Layout
    modules: dict[str, list[RankUpdate]]
    alpha: float | None  # From the training arguments, if they were saved.


def merge_mindspeed(opened: Opened, folder: Location, alpha: float | None, dtype: DType | None) -> None:
    weights = opened.weights
    adapter = open_adapter(folder, weights.model, opened.notes, opened.layout)
    alpha_is_given = alpha is not None
    alpha = alpha if alpha_is_given else adapter.alpha
    if alpha is None:
        raise FastconvError(f"{folder}: the adapter does not record its alpha. Pass it with --lora-alpha.")
    composer = Composer(weights, weights.model.tables[MINDSPEED_MM], adapter.layout, None)
    maps = {rank: composer.rank_map(rank) for rank in adapter.layout.ranks()}
    for shares in adapter.modules.values():
        bases = [composer.output(maps[share.rank], share.slot) for share in shares]
        for tensor in {tensor for share in shares for tensor in composer.held(maps[share.rank], share.slot)}:
            del weights.tensors[tensor]
        for share, base in zip(shares, bases, strict=True):
            b, a = Output.of(base.key, share.b), Output.of(base.key, share.a)
            matrix = merged(base, b, a, alpha / a.shape[0], dtype or base.dtype)
            rebind(weights, maps[share.rank], share.slot, Stored.whole(share.origin, computed_view(matrix)))
    factors = [(share.b, share.a, alpha) for shares in adapter.modules.values() for share in shares]
    note_idle(opened, folder, factors, alpha_is_given)


def open_adapter(folder: Location, model: Model, notes: Notes, base: Layout | None = None) -> ShardedAdapter:
    """Every tensor is half of a pair that fits a weight of the model, or this raises.

    base: The base checkpoint's layout. It places an adapter that leaves out the last blocks of a pipeline chunk.
    """
    format = MindSpeedMM()
    format.check(model)
    ranks = read_ranks(iteration_folder(folder), notes)
    layout = format.arrange(model, _with_layers(folder, ranks, model, base))
    table = format.table(model, layout, {})
    modules: dict[str, list[RankUpdate]] = defaultdict(list)
    for shard in ranks.shards:
        rank_map = RankMap(model, table, layout, shard.rank)
        slots = {slot.key: slot for slot in rank_map.slots()}
        for key, pair in _pairs(shard).items():
            if key not in slots:
                raise FastconvError(
                    f"{shard.origin}: it adapts {key}, which this {model.family} model does not have there. "
                    "Check that the adapter belongs to this model."
                )
            factors = RankUpdate(shard.rank, slots[key], *pair, shard.origin)
            _check_shapes(rank_map, factors)
            name = factors.slot.row.global_key.format(**factors.slot.position)
            modules[name.removesuffix(".weight")].append(factors)
    if not modules:
        raise FastconvError(f"{folder}: the adapter holds no tensors.")
    for name, shares in modules.items():
        if len({f.rank.tp for f in shares}) < layout.tp or len({f.a.shape[0] for f in shares}) > 1:
            raise FastconvError(
                f"{shares[0].origin}: {name} is not adapted alike on all {layout.tp} tensor-parallel ranks. "
                "Check that the files belong together."
            )
    return ShardedAdapter(layout, dict(modules), _alpha(folder, ranks))


def _pairs(shard: Shard) -> dict[str, tuple[View, View]]:
    """A and B, by the key of the weight that they adapt."""
    halves: dict[str, dict[str, View]] = defaultdict(dict)
    for key, stored in shard.tensors.items():
        if not (match := ADAPTER_KEY.fullmatch(key)):
            raise FastconvError(f"{shard.origin}: {key} is not a LoRA factor. An adapter must hold nothing else.")
        halves[match[1]][match[2]] = stored.first
    if missing := [
        f"{name}.lora_{half}.default.weight" for name in halves for half in "AB" if half not in halves[name]
    ]:
        raise FastconvError(f"{shard.origin}: {listed(missing)} is missing. Each module needs both A and B.")
    return {f"{name}.weight": (pair["A"], pair["B"]) for name, pair in halves.items()}


def _with_layers(folder: Location, ranks: Ranks, model: Model, base: Layout | None) -> Layout:
    """Block numbers restart in each chunk, so the size of every chunk must be certain."""
    layout, layers = ranks.layout, model.counts.get("layer")
    if layout.pp * layout.vpp == 1 or layers is None:
        return layout
    chunks = [dict.fromkeys(_pairs(shard), ()) for shard in ranks.shards if shard.rank.tp == 0]
    counts = layer_counts(model.tables[MINDSPEED_MM], Headers(str(folder), MINDSPEED_MM, chunks))
    if sum(counts) == layers:
        return replace(layout, layers=counts)
    if sum(counts) < layers and base is not None and (base.pp, base.vpp) == (layout.pp, layout.vpp):
        return replace(layout, layers=base.layers)
    raise FastconvError(
        f"{folder}: its pipeline chunks adapt {list(counts)} blocks, which does not place them among the model's "
        f"{layers}. Merge it into a base checkpoint that has the same pipeline stages."
    )


def _check_shapes(rank_map: RankMap, factors: RankUpdate) -> None:
    key, a, b = factors.slot.key, factors.a.shape, factors.b.shape
    try:
        weight = rank_map.shape(factors.slot.row)
    except Indivisible as error:
        raise FastconvError(
            f"{factors.origin}: {key} has {error}, which {rank_map.layout.tp} shards cannot share."
        ) from None
    if len(a) != 2 or len(b) != 2 or not 0 < a[0] == b[1] or (b[0], a[1]) != weight:
        raise FastconvError(
            f"{factors.origin}: A {list(a)} and B {list(b)} do not multiply to the shape {list(weight)} of {key}. "
            "Check that the adapter belongs to this model."
        )


def _alpha(folder: Location, ranks: Ranks) -> float | None:
    alpha = (ranks.args or {}).get("lora_alpha")
    if alpha is None:
        return None
    if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
        raise FastconvError(f"{folder}: args.lora_alpha is not a number. The file is damaged.")
    return float(alpha)
