"""What its consumers would get wrong about a quantized checkpoint, although each of its weights is sound."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice

from fastconv.consumers import consumers_of
from fastconv.consumers.ignore_list import LIST_FIELDS
from fastconv.consumers.vllm import Vllm
from fastconv.errors import listed
from fastconv.pipeline import ignore_lists
from fastconv.pipeline.source import Opened
from fastconv.planning.model import HF
from fastconv.quant.compressed_tensors import declared_block
from fastconv.quant.packed import Packed
from fastconv.structure import Kind, structure_of


def misreadings(opened: Opened) -> Iterator[str]:
    """A sentence for each. Only the methods that fastconv writes are known."""
    packing, weights = opened.packing, opened.weights
    if packing is None or packing.opaque or packing.config.get("quant_method") not in LIST_FIELDS:
        return
    quantized = {
        weights.model.key_of(id): piece.storage
        for id, tensor in weights.tensors.items()
        for piece in tensor.pieces.values()
        if isinstance(piece.storage, Packed)
    }
    structure = structure_of(weights.model, table=weights.model.table)
    consumers = consumers_of(weights.model, structure, packing.config)
    yield from ignore_lists.sentences(ignore_lists.compare(consumers, quantized, packing.config))
    for consumer in consumers:
        if isinstance(consumer, Vllm) and opened.format.name == HF:
            yield from _in_vllm(consumer, quantized)


def _in_vllm(vllm: Vllm, quantized: Mapping[str, Packed]) -> Iterator[str]:
    if plain := [key for key in quantized if vllm.keeps_plain(key)]:
        yield f"{listed(plain, 2)} is quantized, but vLLM has no place for its scales."
    layers: dict[str, list[str]] = defaultdict(list)
    for key, kind in vllm.structure.kinds.items():
        if kind in (Kind.LINEAR, Kind.EXPERT) and (layer := vllm.fused_layer(key)):
            layers[layer].append(key)
    found = (_fault(keys, [quantized[key] for key in keys if key in quantized]) for keys in layers.values())
    yield from islice(filter(None, found), 1)  # The other layers are alike.


def _fault(keys: list[str], weights: list[Packed]) -> str | None:
    if 0 < len(weights) < len(keys):
        return f"vLLM joins {listed(keys)}, but only some of them are quantized."
    # The last of them may end in a ragged block, as in DeepSeek's releases.
    if sum(map(_has_ragged_rows, weights)) > 1:
        return f"vLLM joins {listed(keys)}, but their blocks are ragged."
    if len({weight.module.record("_global_scale") for weight in weights if "_global_scale" in weight.views}) > 1:
        return f"vLLM joins {listed(keys)} under one global scale, but theirs differ."
    return None


def _has_ragged_rows(weight: Packed) -> bool:
    rows, _ = declared_block(weight.form.settings, "float") or (1, 1)
    return weight.shape[0] % rows != 0
