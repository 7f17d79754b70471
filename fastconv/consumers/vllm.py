"""vLLM. `make test-vllm` checks what is said here."""

from __future__ import annotations

import re
from functools import cached_property

from fastconv.consumers.server import RankFiles, Server
from fastconv.structure import module_of

NEWEST = "0.35.0"

# By the type of a vision tower, what vLLM quantizes only if the tower's widths are multiples of 64.
_PLAIN_UNLESS_64 = {"siglip_vision_model": r"vision.*\.mlp\.fc[12]$", "gemma4_vision": r"vision_tower\."}


class Vllm(Server):
    name = "vLLM"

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

    def why_plain(self, key: str) -> str | None:
        return "a layer that vLLM keeps unquantized" if self._plain.search(module_of(key)) else None

    @cached_property
    def _plain(self) -> re.Pattern[str]:
        patterns = [r"\.(eh_proj|weights_proj)$"]
        model_type, vision = self.model.config.get("model_type"), self.model.config.get("vision_config")
        if model_type == "llama4":
            patterns.append(r"^vision_model\.")
        if isinstance(vision, dict):
            tower = "siglip_vision_model" if model_type == "gemma3" else str(vision.get("model_type"))
            widths = [vision.get(name) for name in ("hidden_size", "intermediate_size")]
            if tower in _PLAIN_UNLESS_64 and any(isinstance(width, int) and width % 64 for width in widths):
                patterns.append(_PLAIN_UNLESS_64[tower])
        return re.compile("|".join(patterns))
