"""Gives each tensor of a table the type in which a GGUF file stores it."""

from __future__ import annotations

import re
import struct

from fastconv.errors import FastconvError
from fastconv.formats.base import Target
from fastconv.formats.gguf.mixes import MIXES, Traits
from fastconv.formats.gguf.rope import Vectors
from fastconv.io.dtypes import BF16, FP16, FP32
from fastconv.io.gguf import BY_DTYPE, F16, Entry, TensorType
from fastconv.planning.layout import Rank
from fastconv.planning.placement import RankMap, Slot
from fastconv.planning.plan import Output
from fastconv.planning.table import Table
from fastconv.quant.ggml import quantized
from fastconv.quant.scheme import constant

_PLAIN_FILE_TYPES = {FP32: 0, FP16: 1, BF16: 32}


def file_type(target: Target) -> int:
    if target.mix is not None:
        return MIXES[target.mix].file_type
    matrices = [output for output in target.outputs[Rank()] if len(output.shape) > 1]
    return _PLAIN_FILE_TYPES[max(matrices, key=lambda output: output.size).dtype]


def stored_tensors(target: Target, table: Table, vectors: Vectors, is_70b: bool) -> dict[Entry, Output]:
    """In the order of the file. `vectors` follow from the config, and come first."""
    model = target.model
    traits = Traits(model.counts["layer"], model.counts.get("expert", 0), model.tied, is_70b)
    slots = {slot.key: slot for slot in RankMap(model, table, target.layout, Rank()).slots()}
    derived = [constant(name, FP32, struct.pack(f"<{len(values)}f", *values)) for name, values in vectors.items()]
    tensors = {Entry(output.key, BY_DTYPE[FP32], output.shape): output for output in derived}
    for output in target.outputs[Rank()]:
        kind = _type_of(target, slots[output.key], output, traits)
        stored = output._replace(dtype=kind.dtype) if kind.dtype else quantized(output, kind)
        tensors[Entry(output.key, kind, output.shape)] = stored
    return tensors


def _type_of(target: Target, slot: Slot, output: Output, traits: Traits) -> TensorType:
    if output.dtype not in BY_DTYPE:
        raise FastconvError(f"{output.key} is {output.dtype}, but GGUF needs weights in bf16, fp16 or fp32.")
    if target.mix is None:
        return BY_DTYPE[output.dtype]
    left_alone = target.notes.unquantized
    if slot.row.dtype is not None:
        left_alone[output.key] = "llama.cpp keeps vectors and routers in fp32"
    elif target.skip is not None and any(re.search(target.skip, name) for name in _names(target, slot)):
        left_alone[output.key] = "matched by --skip"
    else:
        kind = MIXES[target.mix].type_of(output.key, output.shape[-1], traits)
        if kind == F16:
            left_alone[output.key] = "its rows are no multiple of 32, so it is fp16"
        return kind
    return BY_DTYPE[output.dtype]


def _names(target: Target, slot: Slot) -> list[str]:
    """Those of a weight and its module, in GGUF and in Hugging Face's files. Experts go by the first."""
    row = target.model.parts[slot.row.parts[0]].row
    keys = slot.key, row.key.format(**{**dict.fromkeys(row.fields, 0), **slot.position})
    return [*keys, *(key.removesuffix(".weight") for key in keys)]
