"""transformers 5. It looks modules up by their names in memory. `make test-zoo` checks what is said here."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from fastconv.consumers.consumer import Consumer, Misread
from fastconv.consumers.ignore_list import BITSANDBYTES, BLOCK_FP8, COMPRESSED_TENSORS, IgnoreList
from fastconv.consumers.vllm_models import observed
from fastconv.errors import listed
from fastconv.io.dtypes import BF16
from fastconv.io.location import Location
from fastconv.planning.model import Config, Model
from fastconv.quant.quantization_config import QUANTIZATION
from fastconv.structure import Kind, module_of
from fastconv.structure.structure import Region

# Released with stacked experts, but loaded with a linear layer for each expert's matrix under these methods.
_EXPERTS_APART = {"llama4_text": (COMPRESSED_TENSORS, BITSANDBYTES)}
# Where it would find no experts, it would make up random ones and only log that. It stops at an unknown fusion, and
# prints its name. Servers do not read this field.
GUARD = {"fusion_config": {"stacking quantized experts, which only servers such as vLLM can do for this model": True}}
# Formats of compressed-tensors.
_FP8, _MXFP8 = "float-quantized", "mxfp8-quantized"
_STACKABLE = (_FP8, "pack-quantized", "mxfp4-pack-quantized")
_ONLY_BF16 = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", _MXFP8)  # It unpacks these to bf16 in any model.


def needs_experts_apart(model: Model, method: object) -> bool:
    return method in _EXPERTS_APART.get(str(model.text_config.get("model_type")), ())


class Transformers(Consumer):
    name = "transformers"
    methods = (COMPRESSED_TENSORS, BLOCK_FP8, BITSANDBYTES)

    def why_plain(self, key: str) -> str | None:
        structure = self.structure
        if key in structure.fp32:
            return "a layer that transformers keeps in fp32"
        if structure.kinds[key] is not Kind.LINEAR:
            is_stacked = self.method == BITSANDBYTES and not needs_experts_apart(self.model, self.method)
            return "an expert's matrix, which transformers cannot stack in NF4" if is_stacked else None
        if key in structure.rearranged and not self._survives_rearranging(key):
            return "split or rearranged by transformers as it loads"
        # Under the other methods it swaps the whole layer for one that holds codes.
        for name in map(module_of, structure.names_of(key)) if self.method != COMPRESSED_TENSORS else ():
            if name.endswith("weight"):
                return "named like a weight, which transformers takes it for"
            if name in structure.subclassed:
                return "a linear layer of the model's own, which transformers does not replace"
            if name in structure.read_directly:
                return "read directly by the model's code, which would get the codes"
        return None

    def _survives_rearranging(self, key: str) -> bool:
        """It splits or joins a weight's scales as it does the weight, which is right only for whole rows."""
        if self.method != COMPRESSED_TENSORS or "pack" in self.layout or self.has_blocks:
            return False
        regions = [self.structure.regions.get(name) for name in self.structure.names_of(key)]
        return all(boxes and all(map(_keeps_rows, boxes)) for boxes in regions)

    def mismatches(self, quantized: Collection[str], ignored: IgnoreList) -> Iterator[Misread]:
        structure, keys_by_name, endings = self.structure, self.structure.keys_by_name(), tuple(ignored.names)
        for name in sorted(structure.linears):
            keys = keys_by_name.get(f"{name}.weight", [])
            is_quantized = any(key in quantized for key in keys)
            if self.method == COMPRESSED_TENSORS:
                is_selected = ignored.selects(name) and "Linear" not in ignored.names
            elif not is_quantized and self._skips_anyway(name, keys, ignored):
                continue
            else:
                # Only under `fp8` does it translate the list's names from those in the files.
                names = [name, *map(module_of, keys)] if self.method == BLOCK_FP8 else [name]
                is_selected = not any(name.endswith(endings) or _is_within(name, ignored) for name in names)
            if is_selected != is_quantized:
                yield Misread(self.name, name, keys, is_quantized)

    def _skips_anyway(self, name: str, keys: list[str], ignored: IgnoreList) -> bool:
        if name in self.structure.subclassed or any(key in self.structure.fp32 for key in keys):
            return True
        return not ignored.is_given and all(self.structure.kinds[key] is Kind.HEAD for key in keys)

    def amended(self, config: Config, quantized: Collection[str], source: Location | None) -> Config:
        if self._lacks_experts(quantized):
            config = config | GUARD
        if self.method == COMPRESSED_TENSORS and self._must_unpack_at_once(config, quantized, source):
            config = config | {QUANTIZATION: config[QUANTIZATION] | {"dequantize": True}}
        return config

    def _must_unpack_at_once(self, config: Config, quantized: Collection[str], source: Location | None) -> bool:
        """Otherwise compressed-tensors unpacks the weights when the whole model is first called."""
        if config.get("is_encoder_decoder"):  # generate() calls the encoder first.
            return True
        if source is not None and (source / "modules.json").is_file():  # sentence-transformers calls forward().
            return True
        if self.layout in _ONLY_BF16 and config.get("dtype") != BF16.torch:
            return True
        needed = self.structure.needed_to_load if "pack" in self.layout else ()
        return any(module_of(self.structure.names_of(key)[0]) in needed for key in quantized if needed)

    def _lacks_experts(self, quantized: Collection[str]) -> bool:
        """Whether the experts are written apart, although it has no rule for stacking them."""
        structure, record = self.structure, observed(self.model.config)
        if record is None or not record.stacked_as or needs_experts_apart(self.model, self.method):
            return False
        return any(structure.kinds[key] is Kind.EXPERT and key not in structure.rearranged for key in quantized)

    def warnings(self, quantized: Collection[str]) -> list[str]:
        obstacles = self._obstacles(quantized)
        return [f"transformers 5 fails on this quantized model, or misreads it: {why}." for why in obstacles]

    def _obstacles(self, quantized: Collection[str]) -> Iterator[str]:
        """Each with a way around it."""
        structure, method, layout = self.structure, self.method, self.layout
        plain = {key: kind for key, kind in structure.kinds.items() if key not in quantized}
        if self._lacks_experts(quantized):
            yield "it takes these experts only unquantized. --skip experts works"
        elif method == COMPRESSED_TENSORS and not needs_experts_apart(self.model, method):
            joined = [key for key in structure.kinds if key in structure.rearranged and key.endswith(".weight")]
            experts = [key for key in joined if key in quantized and structure.kinds[key] is Kind.EXPERT]
            lost = [key for key in joined if key in plain and len(structure.names_of(key)) == 1]
            if experts and (layout not in _STACKABLE or self.has_blocks):
                yield "it cannot stack experts in this format. --quant fp8 and int4 work"
            elif lost and layout not in (_FP8, _MXFP8):
                yield f"it loses {listed(lost, 2)}, which it rearranges and is not quantized. --quant fp8 works"
        split = [key for key in plain if key in structure.split_with_scales]
        if split and method != BITSANDBYTES and layout != _MXFP8:
            yield f"it fails to split {listed(split, 2)} unless that is fp8 or int8. --quant nf4 works"
        if method == BLOCK_FP8 and (scales := [key for key in plain if key.endswith(".scale")]):
            yield f"it takes {listed(scales, 2)} for the scale of a weight. --quant fp8 works"


def _keeps_rows(region: Region) -> bool:
    return region.axes == (0, 1) and region.start[1] == region.offset[1] == 0


def _is_within(name: str, ignored: IgnoreList) -> bool:
    parents = (name[: dot.start()] for dot in re.finditer(r"\.", name))
    return name in ignored or not ignored.names.isdisjoint(parents)
