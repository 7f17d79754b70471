"""Gives each tensor of a table the type in which a GGUF file stores it."""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Sequence

from fastconv.errors import FastconvError, listed
from fastconv.formats.base import Target
from fastconv.formats.gguf.config import gguf_fields
from fastconv.formats.gguf.importance import importance_of
from fastconv.formats.gguf.mixes import MIXES, Mix, ModelFacts, fitting, is_quantized
from fastconv.formats.gguf.rope import Vectors
from fastconv.io.dtypes import BF16, FP16, FP32
from fastconv.io.gguf import BY_DTYPE, F16, MXFP4, Entry, TensorType
from fastconv.planning.layout import Rank
from fastconv.planning.placement import RankMap, Slot
from fastconv.planning.plan import Dequantized, Output
from fastconv.planning.table import Table
from fastconv.quant.ggml import quantized
from fastconv.quant.scheme import constant
from fastconv.settings.fields import written

_PLAIN_FILE_TYPES = {FP32: 0, FP16: 1, BF16: 32}
_MXFP4_EXPERTS = 38


def file_type(target: Target) -> int:
    if target.mix is not None:
        return MIXES[target.mix].file_type
    if any(_is_moved(target, output) for output in target.outputs[Rank()]):
        return _MXFP4_EXPERTS
    matrices = [output for output in target.outputs[Rank()] if len(output.shape) > 1]
    return _PLAIN_FILE_TYPES[max(matrices, key=lambda output: output.size).dtype]


def stored_tensors(target: Target, table: Table, vectors: Vectors, is_70b: bool) -> dict[Entry, Output]:
    """In the order of the file. `vectors` follow from the config, and come first."""
    outputs = target.outputs[Rank()]
    for output in outputs:
        if output.dtype not in BY_DTYPE:
            raise FastconvError(f"{output.key} is {output.dtype}, but GGUF needs weights in bf16, fp16 or fp32.")
    mixed = _mixed_types(target, table, MIXES[target.mix], is_70b) if target.mix else {}
    importance = {}
    if target.imatrix is not None:
        matrices = [output for output in outputs if output.key in mixed]
        importance = importance_of(matrices, target.imatrix, target.notes)
    derived = [constant(name, FP32, struct.pack(f"<{len(values)}f", *values)) for name, values in vectors.items()]
    tensors = {}
    for output in (*derived, *outputs):
        kind = MXFP4 if _is_moved(target, output) else mixed.get(output.key, BY_DTYPE[output.dtype])
        sums = importance.get(output.key)
        stored = output._replace(dtype=kind.dtype) if kind.dtype else quantized(output, kind, sums)
        tensors[Entry(output.key, kind, output.shape)] = stored
    return tensors


def _is_moved(target: Target, output: Output) -> bool:
    """Whether its weights are stored in MXFP4, and stay so. An adapter that changes them ends that."""
    storages = (copy.storage for copy in output.copies)
    return target.moved and all(isinstance(one, Dequantized) and one.scheme == MXFP4.name for one in storages)


def _mixed_types(target: Target, table: Table, mix: Mix, is_70b: bool) -> dict[str, TensorType]:
    """Of the tensors that --quant does not leave alone."""
    outputs, left_alone = target.outputs[Rank()], target.notes.unquantized
    slots = {slot.key: slot for slot in RankMap(target.model, table, target.layout, Rank()).slots()}
    matrices = [output.key for output in outputs if is_quantized(output.key, output.shape)]
    wanted, types = mix.wanted_types(matrices, _facts(target, is_70b)), {}
    fallbacks = defaultdict(list)
    for output in outputs:
        key = output.key
        if _is_moved(target, output):
            left_alone[key] = "it stays in the source's MXFP4"
        elif slots[key].row.dtype is not None or key not in wanted:
            left_alone[key] = "llama.cpp does not quantize vectors, routers and the like"
        elif target.skip is not None and any(re.search(target.skip, name) for name in _names(target, slots[key])):
            left_alone[key] = "matched by --skip"
        else:
            types[key] = fitting(wanted[key], output.shape[-1])
            if types[key] == F16:
                left_alone[key] = "its rows are no multiple of 32, so it is fp16"
            elif types[key] != wanted[key]:
                fallbacks[wanted[key], types[key]].append(key)
    for (meant, taken), keys in fallbacks.items():
        target.notes.remarks.append(
            f"{taken.name} takes the place of {meant.name}, whose blocks of {meant.weights} do not divide the rows of "
            f"{listed(keys)}."
        )
    return types


def _facts(target: Target, is_70b: bool) -> ModelFacts:
    """llama.cpp goes by the file's settings. One that is a list has an entry for each layer."""
    stated = written(gguf_fields(target.model), target.model.settings)

    def in_first_layer(name: str) -> int:
        value = stated.get(name) or 0
        return int(value[0] if isinstance(value, Sequence) else value)

    heads = in_first_layer("attention.head_count")
    shared = in_first_layer("attention.head_count_kv") if "attention.head_count_kv" in stated else heads
    group = heads // shared if shared else 0
    layers, experts = in_first_layer("block_count"), in_first_layer("expert_count")
    return ModelFacts(layers, experts, group, is_70b, weighted=target.imatrix is not None)


def _names(target: Target, slot: Slot) -> list[str]:
    """Those of a weight and its module, in GGUF and in Hugging Face's files. Experts go by the first."""
    row = target.model.parts[slot.row.parts[0]].row
    keys = slot.key, row.key.format(**{**dict.fromkeys(row.fields, 0), **slot.position})
    return [*keys, *(key.removesuffix(".weight") for key in keys)]
