"""vLLM. Most of what it does with each architecture was observed; the few rules here are beyond observing."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from fastconv.consumers.consumer import Misread
from fastconv.consumers.ignore_list import BLOCK_FP8, IgnoreList
from fastconv.consumers.server import RankFiles, Server
from fastconv.consumers.vllm_models import Observed, numbers_in, observed, outline, pattern_for, unwrapped
from fastconv.io.location import Location
from fastconv.io.view import Shape
from fastconv.planning.model import Config, Model
from fastconv.quant.module import Settings
from fastconv.structure import Kind, Structure, module_of

NEWEST = "0.35.0"

_USUALLY_PLAIN = r"\.(eh_proj|weights_proj)$"
_TOWER_MLP = re.compile(r"vis(ion|ual).*\.mlp\.")
_USUAL_PARTS = {"qkv": "qkv", "qkv_proj": "qkv", "gate_up_proj": "halves"}
# By model type: modules whose loader takes only a plain weight, and the formats under which that matters.
_LOADED_PLAIN = {
    # It reorders each tensor as if that had the weight's rows.
    "bloom": (r"\.query_key_value$", "^(fp8|blocks|pack|nvfp4)"),
    "glmasr": (r"audio_tower\..*\.k_proj$", "pack"),  # It makes up a bias only on seeing `weight`.
    **dict.fromkeys(("llama4", "llama4_text"), (r"\.[qk]_proj$", "blocks")),  # It reorders scales as it does rows.
    "minimax_m3_vl": (r"\.index_[qk]_proj$", "nvfp4"),  # Their fused layer has too few global scales.
}
# By model type: what the config must say under `quant_method` fp8.
_FP8_SETTINGS = {"deepseek_v4": {"expert_dtype": "fp8"}}  # Otherwise the experts are taken for FP4.
# By the type of a vision tower, what vLLM quantizes only if the tower's widths are multiples of 64.
_PLAIN_UNLESS_64 = {
    **dict.fromkeys(("siglip_vision_model", "paddleocr_vl_vision"), r"vision.*\.mlp\.fc[12]$"),
    "gemma4_vision": r"vision_tower\.",
}


class Vllm(Server):
    name = "vLLM"

    def __init__(self, model: Model, structure: Structure, settings: Settings) -> None:
        super().__init__(model, structure, settings)
        self._model_type = str(model.config.get("model_type"))
        tower = model.config.get("vision_config")
        self._tower: Config = tower if isinstance(tower, dict) else {}
        self._observed = observed(model.config)
        # A multimodal class takes any language model.
        records = [record or Observed() for record in (observed(model.text_config), self._observed)]
        self._layers = {module: layer[0] for record in records for layer in record.fused for module in layer}
        self._parts = {module: how for record in records for module, how in record.parts.items()}
        self._prefixes = records[-1].prefixes
        self._plain = {module for record in records for module in record.plain}
        self._plain |= {module for r in records for module, layouts in r.plain_under.items() if self.layout in layouts}
        self._plain_by_rule = re.compile("|".join(self._rules()))

    @staticmethod
    def rank_files(version: str) -> RankFiles:
        release = tuple(map(int, version.split(".")[:2]))
        return RankFiles(
            release,
            cache_scales=release >= (0, 14),
            routed_experts=release >= (0, 24),
            stages=release >= (0, 32),
            quantized=release >= (0, 32),  # The oldest that was tried.
            newer_scales=release >= (0, 35),
            every_family=release >= (0, 35),
        )

    def _rules(self) -> Iterator[str]:
        yield _USUALLY_PLAIN
        pattern, layouts = _LOADED_PLAIN.get(self._model_type, (None, ""))
        if pattern and re.search(layouts, "blocks" if self.has_blocks else self.layout):
            yield pattern
        pattern = _PLAIN_UNLESS_64.get(str(self._tower.get("model_type")))
        if pattern and any(self._tower_width(name) % 64 for name in ("hidden_size", "intermediate_size")):
            yield pattern

    def _tower_width(self, name: str) -> int:
        width = self._tower.get(name)
        return width if isinstance(width, int) else 0

    def _module(self, key: str) -> str:
        return self.structure.experts_holding(key) or module_of(key)

    def fused_layer(self, key: str) -> str | None:
        if "*" in (prefix := self._prefix(key) or ""):
            return prefix  # An ignore list can name these layers only all at once.
        first = self._layers.get(outline(module_of(key))) if self._layers else None
        return f"{first} {numbers_in(key)}" if first else super().fused_layer(key)

    def keeps_plain(self, key: str) -> bool:
        module = self._module(key)
        return outline(module) in self._plain or self._plain_by_rule.search(module) is not None

    def why_plain(self, key: str) -> str | None:
        if self.keeps_plain(key):
            return "a layer that vLLM keeps unquantized"
        # Most towers are 4304 wide there, which NVFP4's groups of 16 divide only once.
        if self.layout.startswith("nvfp4") and self._tower_width("intermediate_size") % 32 and _TOWER_MLP.search(key):
            return "a layer whose groups vLLM would cut at TP 2"
        return None

    def row_parts(self, key: str, shape: Shape) -> list[int]:
        if self.structure.kinds[key] is not Kind.LINEAR:
            return super().row_parts(key, shape)
        module, (rows, columns) = module_of(key), shape
        how = self._parts.get(outline(module)) or _USUAL_PARTS.get(module.rpartition(".")[2])
        if how == "qkv":  # q is square, unless heads have a size of their own. Those are multiples of a block.
            return [rows, columns, (rows - columns) // 2]
        if how == "halves":
            return [rows // 2]
        return [rows] if how else super().row_parts(key, shape)

    def _prefix(self, key: str) -> str | None:
        template = self._prefixes.get(outline(self._module(key))) if self._prefixes else None
        if template is None or self.structure.kinds[key] is Kind.UNUSED:
            return None
        numbers, depth = numbers_in(self._module(key)), self.model.text_config.get("num_hidden_layers")
        after_last = numbers[0] + depth if numbers and isinstance(depth, int) else 0
        return template.format(*numbers, after_last=after_last)

    def other_name(self, key: str) -> str | None:
        prefix = self._prefix(key)
        return prefix if prefix is None or self.method == BLOCK_FP8 else pattern_for(prefix)

    def mismatches(self, quantized: Collection[str], ignored: IgnoreList) -> Iterator[Misread]:
        yield from super().mismatches(quantized, ignored)
        listed = set(map(unwrapped, ignored.for_servers))
        for key in sorted(self.structure.matrices) if self._prefixes else ():
            prefix, module = self._prefix(key), self._module(key)
            if key in quantized or not prefix or unwrapped(prefix) in listed:
                continue
            # It renames what it finds in a pattern, so one that matches the module may do as well.
            if not any(pattern.match(name) for pattern in ignored.patterns for name in (prefix, module)):
                yield Misread(self.name, module, [key], False)

    def amended(self, config: Config, quantized: Collection[str], source: Location | None) -> Config:
        return config | _FP8_SETTINGS.get(self._model_type, {}) if self.method == BLOCK_FP8 else config

    def warnings(self, quantized: Collection[str]) -> list[str]:
        if not self._observed and not self.model.is_diffusers:
            return [
                f"vLLM {NEWEST} was not seen to load a {self._model_type} model. It is taken to fuse and quantize the "
                "same layers as in most models, so check the result if you serve it there."
            ]
        # Each rank needs a copy of a Mamba layer's only group, which it makes only of a tensor called `weight`.
        has_one_group = any(self.model.text_config.get(name) == 1 for name in ("mamba_n_groups", "n_groups"))
        if has_one_group and "pack" in self.layout and any(key.endswith(".in_proj.weight") for key in quantized):
            return [
                "vLLM fails on a packed in_proj of this model above TP 1. --skip in_proj works, as does --quant fp8."
            ]
        return []
