"""SGLang, as of 0.5.23."""

from __future__ import annotations

from itertools import combinations

from fastconv.consumers.ignore_list import COMPRESSED_TENSORS, IgnoreList
from fastconv.consumers.server import RankFiles, Server
from fastconv.planning.model import Model


class Sglang(Server):
    name = "SGLang"
    rank_files = RankFiles()
    # The families whose parameters it names, cuts and pads as early vLLM did. Of others it refuses the files, or
    # loads them wrongly, as it does Gemma 3's embedding.
    loads_rank_files_of = (
        "llama",
        "mistral",
        "mixtral",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "granite",
        "ministral3",
    )

    @classmethod
    def loads_rank_files(cls, model: Model) -> bool:
        has_mixed_layers = "router.weight" in model.parts and "gate.weight" in model.parts  # It builds only experts.
        return model.family in cls.loads_rank_files_of and not has_mixed_layers

    def selects(self, module: str, ignored: IgnoreList) -> bool:
        """An entry also stands for the end of a name, and under `fp8` for any run of its components."""
        parts = module.split(".")
        if self.method == COMPRESSED_TENSORS:
            others = (".".join(parts[start:]) for start in range(len(parts)))
        else:
            others = (".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2))
        return super().selects(module, ignored) and ignored.for_servers.isdisjoint(others)
