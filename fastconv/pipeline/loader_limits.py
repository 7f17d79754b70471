"""Sound quantized checkpoints that transformers 5 is known not to load. `make test-zoo` finds these."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

from fastconv.errors import listed
from fastconv.pipeline.module_lists import BITSANDBYTES, BLOCK_FP8, COMPRESSED_TENSORS
from fastconv.planning.model import Model
from fastconv.structure import Kind, Structure, module_of

# Released with stacked experts, but loaded with a linear layer for each expert's matrix under these methods.
_EXPERTS_APART = {"llama4_text": (COMPRESSED_TENSORS, BITSANDBYTES)}
# The formats of compressed-tensors in which it can stack experts, and whether some may be left unquantized.
_EXPERT_FORMATS = {"float-quantized": True, "pack-quantized": False}


def needs_experts_apart(model: Model, method: object) -> bool:
    return method in _EXPERTS_APART.get(str(model.text_config.get("model_type")), ())


def is_packed(config: dict[str, Any]) -> bool:
    """Whether a quantized layer has a `weight_packed` instead of a `weight`."""
    return "pack" in config.get("format", "")


def limits(model: Model, structure: Structure, quantized: Collection[str], config: dict[str, Any]) -> Iterator[str]:
    """For each obstacle, what it is and a way around it."""
    method = config["quant_method"]
    plain = {key: kind for key, kind in structure.kinds.items() if key not in quantized}
    if needs_experts_apart(model, method):
        if Kind.STACKED_EXPERTS in plain.values():
            yield "it expects the experts apart. --quant fp8-block works"
    elif method == COMPRESSED_TENSORS and Kind.EXPERT in structure.kinds.values():
        if config["format"] not in _EXPERT_FORMATS:
            yield "it cannot stack experts in this format. --quant fp8 and int4 work"
        elif Kind.EXPERT in plain.values() and not _EXPERT_FORMATS[config["format"]]:
            yield "it expects every expert to be quantized. Skip none of them, or use --quant fp8"
    split = [key for key in plain if key.endswith(".weight") and len(structure.names_of(key)) > 1]
    if split and method != BITSANDBYTES:
        yield f"it fails to split {listed(split, 2)} unless that is fp8 or int8. --quant nf4 works"
    if method == BLOCK_FP8 and (scales := [key for key in plain if key.endswith(".scale")]):
        yield f"it takes {listed(scales, 2)} for the scale of a weight. --quant fp8 works"
    if is_packed(config) and (needed := _needed_to_load(structure, quantized)):
        pattern = _pattern_for(needed)
        yield f"its code needs the plain weight of {listed(needed, 2)}. --skip '{pattern}' works, as does --quant fp8"


def _needed_to_load(structure: Structure, quantized: Collection[str]) -> list[str]:
    needed = structure.needed_to_load
    return sorted(module_of(key) for key in quantized if module_of(structure.names_of(key)[0]) in needed)


def _pattern_for(modules: list[str]) -> str:
    stacks = sorted({re.split(r"\.[0-9]+\.", module)[0] for module in modules})
    ends = sorted({module.rpartition(".")[2] for module in modules})
    return f"({'|'.join(stacks)}).*({'|'.join(ends)})$"
