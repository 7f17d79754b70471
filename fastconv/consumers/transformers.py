"""transformers 5. It looks modules up by their names in memory. `make test-zoo` checks what is said here."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from fastconv.consumers.consumer import Consumer, Mismatch
from fastconv.consumers.ignore_list import BITSANDBYTES, BLOCK_FP8, COMPRESSED_TENSORS, IgnoreList
from fastconv.errors import listed
from fastconv.io.dtypes import BF16, DType
from fastconv.planning.model import Model
from fastconv.structure import Kind, module_of
from fastconv.structure.structure import Region

# Released with stacked experts, but loaded with a linear layer for each expert's matrix under these methods.
_EXPERTS_APART = {"llama4_text": (COMPRESSED_TENSORS, BITSANDBYTES)}
# Formats of compressed-tensors.
_FP8, _MXFP8 = "float-quantized", "mxfp8-quantized"
_STACKABLE = (_FP8, "pack-quantized", "mxfp4-pack-quantized")
_ONLY_BF16 = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", _MXFP8)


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
        if self.method != COMPRESSED_TENSORS or "pack" in self.layout:
            return False
        regions = [self.structure.regions.get(name) for name in self.structure.names_of(key)]
        return all(boxes and all(map(_keeps_rows, boxes)) for boxes in regions)

    def mismatches(self, quantized: Collection[str], ignored: IgnoreList) -> Iterator[Mismatch]:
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
                yield Mismatch(self.name, name, keys, is_quantized)

    def _skips_anyway(self, name: str, keys: list[str], ignored: IgnoreList) -> bool:
        if name in self.structure.subclassed or any(key in self.structure.fp32 for key in keys):
            return True
        return not ignored.is_given and all(self.structure.kinds[key] is Kind.HEAD for key in keys)

    def warnings(self, quantized: Collection[str], dtype: DType) -> list[str]:
        obstacles = self._obstacles(quantized, dtype)
        return [f"transformers 5 fails on this quantized model, or misreads it: {why}." for why in obstacles]

    def _obstacles(self, quantized: Collection[str], dtype: DType) -> Iterator[str]:
        """Each with a way around it."""
        structure, method, layout = self.structure, self.method, self.layout
        plain = {key: kind for key, kind in structure.kinds.items() if key not in quantized}
        if needs_experts_apart(self.model, method):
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
        if "pack" in layout and (needed := self._needed_to_load(quantized)):
            advice = f"--skip '{_pattern_for(needed)}' works, as does --quant fp8"
            yield f"its code needs the plain weight of {listed(needed, 2)}. {advice}"

    def _needed_to_load(self, quantized: Collection[str]) -> list[str]:
        names_of, needed = self.structure.names_of, self.structure.needed_to_load
        return sorted(module_of(key) for key in quantized if module_of(names_of(key)[0]) in needed)


def _keeps_rows(region: Region) -> bool:
    return region.axes == (0, 1) and region.start[1] == region.offset[1] == 0


def _is_within(name: str, ignored: IgnoreList) -> bool:
    parents = (name[: dot.start()] for dot in re.finditer(r"\.", name))
    return name in ignored or not ignored.names.isdisjoint(parents)


def _pattern_for(modules: list[str]) -> str:
    stacks = sorted({re.split(r"\.[0-9]+\.", module)[0] for module in modules})
    ends = sorted({module.rpartition(".")[2] for module in modules})
    return f"({'|'.join(stacks)}).*({'|'.join(ends)})$"
