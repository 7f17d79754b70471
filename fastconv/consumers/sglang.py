"""SGLang, as of 0.5.23."""

from __future__ import annotations

from itertools import combinations

from fastconv.consumers.ignore_list import COMPRESSED_TENSORS, IgnoreList
from fastconv.consumers.server import RankFiles, Server


class Sglang(Server):
    name = "SGLang"
    rank_files = RankFiles()

    def selects(self, module: str, ignored: IgnoreList) -> bool:
        """An entry also stands for the end of a name, and under `fp8` for any run of its components."""
        parts = module.split(".")
        if self.method == COMPRESSED_TENSORS:
            others = (".".join(parts[start:]) for start in range(len(parts)))
        else:
            others = (".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2))
        return super().selects(module, ignored) and ignored.for_servers.isdisjoint(others)
