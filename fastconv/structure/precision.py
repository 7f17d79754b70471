"""Which tensors transformers keeps in fp32 when it loads a model in 16 bits.

A cast should not wait seconds for transformers to be imported. Each model declares these in a plain list, so the lists
are read from its source file instead.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from fastconv.io.dtypes import BF16, FP16, FP32, DType
from fastconv.planning.binding import Weights
from fastconv.planning.model import Config, Model

_LIST = re.compile(r"_keep_in_fp32_modules(_strict)? = \[([^\]]*)\]")
_ENTRY = re.compile(r'"([\w.*]+)"')


def sparing_fp32(weights: Weights, dtype: DType | None) -> Model:
    """The model, with the tensors that a cast to `dtype` must spare. A family's table names those itself."""
    model = weights.model
    if not model.generic or dtype not in (BF16, FP16):
        return model
    keys = [tensor.part for tensor in weights.tensors.with_dtype(FP32)]
    return replace(model, full_precision=matching(_entries(model.config, dtype), keys)) if keys else model


def _entries(config: Config, dtype: DType | None) -> set[str]:
    """The strict lists hold for both 16-bit dtypes, the others only for fp16."""
    paths = {path for model_type in _model_types(config) for path in _files(model_type)}
    lists = [found for path in paths for found in _LIST.findall(path.read_text(encoding="utf-8"))]
    return {entry for strict, entries in lists if strict or dtype == FP16 for entry in _ENTRY.findall(entries)}


def matching(entries: Iterable[str], names: Iterable[str]) -> set[str]:
    """An entry may be found anywhere in a name."""
    pattern = "|".join(entry.replace("*", ".*") for entry in entries)
    return set(filter(re.compile(pattern).search, names)) if pattern else set()


def _model_types(config: Config) -> Iterator[str]:
    for name, value in config.items():
        if name == "model_type" and isinstance(value, str) and re.fullmatch(r"[\w-]{1,100}", value):
            yield value.replace("-", "_")
        elif isinstance(value, dict):
            yield from _model_types(value)


def _files(model_type: str) -> list[Path]:
    """A part of a model, such as `gemma3_text`, lives with the whole."""
    package = find_spec("transformers")
    while package and package.origin and model_type:
        folder = Path(package.origin).parent / "models" / model_type
        if folder.is_dir():
            return sorted(folder.glob("modeling_*.py"))
        model_type = model_type.rpartition("_")[0]
    return []
