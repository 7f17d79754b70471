"""Which tensors transformers keeps in fp32 when it loads a model in 16 bits.

A cast should not wait seconds for transformers to be imported. Each model declares these in a plain list, so the lists
are read from its source file instead. transformers is asked only if they seem to use other names than the files do.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from fastconv.errors import FastconvError
from fastconv.io.dtypes import BF16, FP16, FP32, DType
from fastconv.planning.binding import Weights
from fastconv.planning.model import Config, Model
from fastconv.structure import structure_of
from fastconv.structure.answer import matching

_LIST = re.compile(r"_keep_in_fp32_modules(_strict)? = \[([^\]]*)\]")
_ENTRY = re.compile(r'"([\w.*]+)"')


def sparing_fp32(weights: Weights, dtype: DType | None) -> Model:
    """The model, with the tensors that a cast to `dtype` must spare. A family's table names those itself."""
    model = weights.model
    if not model.generic or dtype not in (BF16, FP16) or not weights.tensors.with_dtype(FP32):
        return model
    entries, keys = _entries(model.config, dtype), list(model.parts)
    if all(matching([entry], keys) for entry in entries) or not _is_renamed_on_load(model.config):
        return replace(model, full_precision=matching(entries, keys))
    keys_by_name = structure_of(model, []).keys_by_name()
    spared = {key for name in matching(entries, keys_by_name) for key in keys_by_name[name]}
    return replace(model, full_precision=spared)


def _is_renamed_on_load(config: Config) -> bool:
    rules = _package() / "conversion_mapping.py"
    text = rules.read_text(encoding="utf-8") if rules.exists() else ""
    return any(f'"{model_type}"' in text for model_type in _model_types(config))


def _entries(config: Config, dtype: DType | None) -> set[str]:
    """The strict lists hold for both 16-bit dtypes, the others only for fp16."""
    paths = {path for model_type in _model_types(config) for path in _files(model_type)}
    lists = [found for path in paths for found in _LIST.findall(path.read_text(encoding="utf-8"))]
    return {entry for strict, entries in lists if strict or dtype == FP16 for entry in _ENTRY.findall(entries)}


def _model_types(config: Config) -> Iterator[str]:
    for name, value in config.items():
        if name == "model_type" and isinstance(value, str) and re.fullmatch(r"[\w-]{1,100}", value):
            yield value.replace("-", "_")
        elif isinstance(value, dict):
            yield from _model_types(value)


def _files(model_type: str) -> list[Path]:
    """A part of a model, such as `gemma3_text`, lives with the whole."""
    while model_type:
        folder = _package() / "models" / model_type
        if folder.is_dir():
            return sorted(folder.glob("modeling_*.py"))
        model_type = model_type.rpartition("_")[0]
    return []


def _package() -> Path:
    spec = find_spec("transformers")
    if spec is None or spec.origin is None:
        raise FastconvError("transformers is not installed, and fastconv needs it for this model. Install it.")
    return Path(spec.origin).parent
