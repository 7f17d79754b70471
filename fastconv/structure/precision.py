"""Which tensors transformers keeps in fp32 when it loads a model in 16 bits.

A cast should not wait seconds for transformers to be imported. Each model declares these in a plain list, so the lists
are read from its source file instead. transformers is asked only if they seem to use other names than the files do.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from fastconv.errors import FastconvError
from fastconv.io.dtypes import BF16, FP16, FP32, DType
from fastconv.planning.binding import Weights
from fastconv.planning.model import Config, Model
from fastconv.structure import structure_of
from fastconv.structure.structure import matching

_LIST = re.compile(r"_keep_in_fp32_modules(_strict)? = \[([^\]]*)\]")
_BUILT_IN_FP32 = (".A_log", ".mask_emb")  # Some models make these in fp32 without listing them.
_ENTRY = re.compile(r'"([\w.*]+)"')


def sparing_fp32(weights: Weights, dtype: DType | None) -> Model:
    """The model, with the tensors that a cast to `dtype` must spare. A family's table names those itself."""
    model = weights.model
    if not model.untabled or dtype not in (BF16, FP16) or not weights.tensors.with_dtype(FP32):
        return model
    files = {model_type: _files(model_type) for model_type in _model_types(model.config)}
    entries, keys = _entries({path for paths in files.values() for path in paths or ()}, dtype), list(model.parts)
    spared = matching(entries, keys) | {key for key in keys if key.endswith(_BUILT_IN_FP32)}
    borrows_its_code = [] in files.values()
    uses_other_names = not all(matching([entry], keys) for entry in entries) and _is_renamed_on_load(model.config)
    if borrows_its_code or uses_other_names:
        structure = structure_of(model, [])
        spared |= {key for key in structure.fp32 if borrows_its_code or matching(entries, structure.names_of(key))}
    return replace(model, full_precision=spared)


def _is_renamed_on_load(config: Config) -> bool:
    rules = _package() / "conversion_mapping.py"
    text = rules.read_text(encoding="utf-8") if rules.exists() else ""
    return any(f'"{model_type}"' in text for model_type in _model_types(config))


def _entries(paths: Iterable[Path], dtype: DType | None) -> set[str]:
    """The strict lists hold for both 16-bit dtypes, the others only for fp16."""
    lists = [found for path in paths for found in _LIST.findall(path.read_text(encoding="utf-8"))]
    return {entry for strict, entries in lists if strict or dtype == FP16 for entry in _ENTRY.findall(entries)}


def _model_types(config: Config) -> Iterator[str]:
    for name, value in config.items():
        if name == "model_type" and isinstance(value, str) and re.fullmatch(r"[\w-]{1,100}", value):
            yield value.replace("-", "_")
        elif isinstance(value, dict):
            yield from _model_types(value)


def _files(model_type: str) -> list[Path] | None:
    """None for a type that transformers lacks. A part of a model, such as `gemma3_text`, lives with the whole."""
    while model_type:
        folder = _package() / "models" / model_type
        if folder.is_dir():
            return sorted(folder.glob("modeling_*.py"))
        model_type = model_type.rpartition("_")[0]
    return None


def _package() -> Path:
    spec = find_spec("transformers")
    if spec is None or spec.origin is None:
        raise FastconvError("transformers is not installed, and fastconv needs it for this model. Install it.")
    return Path(spec.origin).parent
