"""How vLLM builds each architecture, as `make observe-vllm` saw it. Converting needs no vLLM."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from fastconv.planning.model import Config

FILE = Path(__file__).with_suffix(".json")

_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
# Releases of one model differ in these parts of a name.
_WRAPPER = re.compile(r"(?<![^.])(language_)?model\.|(?<=tower\.)vision_model\.")


@dataclass(frozen=True)
class Observed:
    """Modules are given by their `outline`.

    fused: The modules that are loaded into one layer.
    parts: Modules whose rows are loaded in parts: as "qkv", as "halves", or in some "other" way.
    plain: The modules that have no place for codes.
    plain_under: Those that have none under some formats of compressed-tensors, or under "fp8".
    prefixes: What a module's layer is called in an ignore list, where the name in the files does not reach it. The
        fields are the numbers in that name; `after_last` is the first of them plus the number of layers. A * is
        a number that follows from neither.
    misreads_fp8: Under `quant_method` fp8, it loses the scales or cannot be told to leave a layer alone.
    experts_apart: It loads experts from a gate_proj, an up_proj and a down_proj each.
    stacked_as: How the key of gate and up ends, if transformers knows the experts only stacked.
    transposed: Those stacks are released as [in, out].
    """

    model_type: str = ""
    fused: Sequence[Sequence[str]] = ()
    parts: Mapping[str, str] = field(default_factory=dict)
    plain: Sequence[str] = ()
    plain_under: Mapping[str, Sequence[str]] = field(default_factory=dict)
    prefixes: Mapping[str, str] = field(default_factory=dict)
    misreads_fp8: bool = False
    experts_apart: bool = False
    stacked_as: str = ""
    transposed: bool = False


def unwrapped(module: str) -> str:
    """A module's name, alike for every way of saving the model."""
    return _WRAPPER.sub("", module)


@lru_cache(maxsize=1024)  # Thousands of experts' matrices ask for one module.
def outline(module: str) -> str:
    """The same, alike for every layer too."""
    return _NUMBER.sub("*", unwrapped(module))


def pattern_for(prefix: str) -> str:
    """An entry for compressed-tensors, in which vLLM finds nothing to rename as it renames keys."""
    expression = prefix.replace(".", "[.]").replace("*", "[0-9]+")
    return f"re:({expression})($|[.])"


def numbers_in(module: str) -> list[int]:
    return list(map(int, _NUMBER.findall(module)))


@cache
def _records() -> dict[str, Observed]:
    """By architecture, and by model type: vLLM serves a classifier or a base model with the class for generating."""
    records = {name: Observed(**fields) for name, fields in json.loads(FILE.read_bytes())["architectures"].items()}
    return {record.model_type: record for record in records.values()} | records


def observed(config: Config) -> Observed | None:
    named = config.get("architectures")
    names = [*(named if isinstance(named, list) else ()), config.get("model_type")]
    return next(filter(None, (_records().get(str(name)) for name in names)), None)
