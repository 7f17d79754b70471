"""What `inspect` says of an adapter. It needs no base."""

from __future__ import annotations

from collections import Counter
from math import prod
from typing import Any

from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.io.weights import read_weights
from fastconv.lora.folders import ADAPTER_CONFIG, MLX_WEIGHTS, base_field, folder_of, weights_in
from fastconv.lora.peft import read_adapter
from fastconv.notes import Notes


def adapter_facts(path: Location, notes: Notes) -> dict[str, Any]:
    """Plain data, for JSON."""
    file = weights_in(path) if path.is_dir() else path
    adapter = read_adapter(file, None, notes)
    settings = adapter.settings
    names = [name for f in adapter.factors for name in settings.targeted_parameters(f.module) or [f.module]]
    ranks_and_scales = {settings.rank_and_scale(name) for name in names}
    return {
        "folder": str(folder_of(path)),
        "tool": "mlx-lm" if file.name.endswith(MLX_WEIGHTS) else "peft",
        "kind": "DoRA" if settings.dora else "LoRA",
        "base": read_json(folder_of(path) / ADAPTER_CONFIG).get(base_field(path)),
        "ranks": sorted({rank for rank, _ in ranks_and_scales}),
        "scales": sorted({scale for _, scale in ranks_and_scales}),
        "updates": dict(Counter(factors.module.rpartition(".")[2] for factors in adapter.factors)),
        "replaces": sorted({*adapter.trained, *adapter.copied, *adapter.tokens}),
        "parameters": sum(prod(view.shape) for view in read_weights(file).values()),
    }
