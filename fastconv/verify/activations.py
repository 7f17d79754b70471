"""How a server quantizes activations and the KV cache. That changes what it computes from equal weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fastconv.pipeline.source import Opened
from fastconv.quant.quantization_config import QUANTIZATION
from fastconv.verify.configs import SettingDifference

_FIELDS = (
    "input_activations", "output_activations", "kv_cache_scheme", "activation_scheme", "kv_cache_quant_algo",
    "quant_algo", "llm_int8_threshold",
)  # fmt: skip
_FOR_CALIBRATION = ("observer", "observer_kwargs", "actorder", "scale_dtype", "zp_dtype")


def differing_activations(a: Opened, b: Opened) -> list[SettingDifference]:
    """For two copies of the same quantized weights. Each method has its own words, so only one method's compare."""
    if a.packing is None or b.packing is None:
        return []
    first, second = a.packing.config, b.packing.config
    if a.packing.unsupported or first.get("quant_method") != second.get("quant_method"):
        return []
    stated = [(name, _values(first, name), _values(second, name)) for name in _FIELDS]
    return [SettingDifference(f"{QUANTIZATION}.{name}", x or None, y or None) for name, x, y in stated if x != y]


def _values(config: dict[str, Any], name: str) -> list[Any]:
    """Each once, since tools divide layers into groups as they like."""
    distinct = {repr(value): value for value in map(_essence, _found(config, name))}
    return [distinct[text] for text in sorted(distinct)]


def _found(config: dict[str, Any], name: str) -> Iterator[Any]:
    for key, value in config.items():
        if key == name and value:
            yield value
        elif isinstance(value, dict):
            yield from _found(value, name)


def _essence(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: value[name] for name in sorted(value) if value[name] and name not in _FOR_CALIBRATION}
