"""What transformers 5 and vLLM are known not to take quantized. `make test-zoo` and `make test-vllm` find these."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

from fastconv.consumers.quant_methods import BITSANDBYTES, BLOCK_FP8, COMPRESSED_TENSORS
from fastconv.errors import listed
from fastconv.io.dtypes import BF16, DType
from fastconv.planning.model import Config, Model
from fastconv.structure import Kind, Structure, module_of

# Released with stacked experts, but loaded with a linear layer for each expert's matrix under these methods.
_EXPERTS_APART = {"llama4_text": (COMPRESSED_TENSORS, BITSANDBYTES)}
# By the type of a vision tower, what vLLM quantizes only if the tower's widths are multiples of 64.
_PLAIN_UNLESS_64 = {"siglip_vision_model": r"vision.*\.mlp\.fc[12]$", "gemma4_vision": r"vision_tower\."}
# Formats of compressed-tensors.
_FP8, _MXFP8 = "float-quantized", "mxfp8-quantized"
_STACKABLE = (_FP8, "pack-quantized", "mxfp4-pack-quantized")
_ONLY_BF16 = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", _MXFP8)


def needs_experts_apart(model: Model, method: object) -> bool:
    return method in _EXPERTS_APART.get(str(model.text_config.get("model_type")), ())


def plain_in_vllm(config: Config) -> re.Pattern[str]:
    """Finds the model's linear layers that vLLM builds unquantized, whatever the quantization_config says."""
    patterns = [r"\.(eh_proj|weights_proj)$"]
    model_type, vision = config.get("model_type"), config.get("vision_config")
    if model_type == "llama4":
        patterns.append(r"^vision_model\.")
    if isinstance(vision, dict):
        tower = "siglip_vision_model" if model_type == "gemma3" else str(vision.get("model_type"))
        widths = [vision.get(name) for name in ("hidden_size", "intermediate_size")]
        if tower in _PLAIN_UNLESS_64 and any(isinstance(width, int) and width % 64 for width in widths):
            patterns.append(_PLAIN_UNLESS_64[tower])
    return re.compile("|".join(patterns))


def is_packed(config: dict[str, Any]) -> bool:
    """Whether a quantized layer has a `weight_packed` instead of a `weight`."""
    return "pack" in config.get("format", "")


def limits(
    model: Model, structure: Structure, quantized: Collection[str], config: dict[str, Any], dtype: DType
) -> Iterator[str]:
    """For each obstacle, why transformers fails on these weights and a way around it."""
    method, layout = config["quant_method"], config.get("format")
    plain = {key: kind for key, kind in structure.kinds.items() if key not in quantized}
    if needs_experts_apart(model, method):
        if Kind.STACKED_EXPERTS in plain.values():
            yield "it expects the experts apart. --quant fp8-block works"
    elif method == COMPRESSED_TENSORS and layout != _FP8:
        joined = [key for key in structure.kinds if key in structure.rearranged and key.endswith(".weight")]
        experts = [key for key in joined if key in quantized and structure.kinds[key] is Kind.EXPERT]
        lost = [key for key in joined if key in plain and len(structure.names_of(key)) == 1]
        if experts and layout not in _STACKABLE:
            yield "it cannot stack experts in this format. --quant fp8 and int4 work"
        elif lost and layout != _MXFP8:
            yield f"it loses {listed(lost, 2)}, which it rearranges and is not quantized. --quant fp8 works"
    if layout in _ONLY_BF16 and dtype != BF16:
        yield f"it unpacks the weights to bf16, but the model is {dtype}. Add --dtype bf16"
    split = [key for key in plain if key in structure.split_with_scales]
    if split and method != BITSANDBYTES and layout != _MXFP8:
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
