"""Writes and checks the list in a `quantization_config` of the modules that are not quantized."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from fastconv.consumers.consumer import Consumer, Misread
from fastconv.consumers.ignore_list import COMPRESSED_TENSORS, IgnoreList
from fastconv.errors import listed
from fastconv.quant.module import Settings
from fastconv.structure import Kind, Structure, module_of
from fastconv.structure.from_names import in_block
from fastconv.structure.structure import experts_of

_OUTSIDE_BLOCKS = r"(?!(.*\.)?[0-9]+\.).*"


def entries(structure: Structure, quantized: Collection[str], method: str, consumers: Iterable[Consumer]) -> list[str]:
    """Names every module that has a matrix but no key in `quantized`, as each consumer knows it."""
    in_use = {module_of(name) for key in quantized for name in (key, *structure.names_of(key))}
    mixed = {experts_of(module) for module in in_use}
    found: list[str] = []
    for key, kind in structure.kinds.items():
        if key in quantized or key not in structure.matrices:
            continue
        for name in (key, *structure.names_of(key)):
            experts = experts_of(name)
            if experts and experts not in mixed:
                found += _all_experts(experts, name, method)
            else:
                found.append(module_of(name))
        found += filter(None, (consumer.other_name(key) for consumer in consumers))
        if kind is Kind.LINEAR and in_block(module_of(key)):
            found += _with_other_prefix(structure, key, in_use)
    found += sorted(name for name in structure.linears if name not in in_use and experts_of(name) in (None, *mixed))
    if structure.basis != "table":  # Which heads the model gets depends on the class that loads it.
        found.append(_as_pattern(_OUTSIDE_BLOCKS, method))
    return list(dict.fromkeys(filter(None, found)))


def _all_experts(experts: str, name: str, method: str) -> list[str]:
    """To name thousands of matrices one by one would slow every loader down."""
    if method != COMPRESSED_TENSORS:
        return [experts]
    first = [module_of(name)] if name.startswith(f"{experts}.0.") else []  # vLLM looks up only the first expert.
    return [experts, _as_pattern(re.escape(f"{experts}.") + ".*", method), *first]


def _with_other_prefix(structure: Structure, key: str, in_use: Collection[str]) -> list[str]:
    """The module's name in a class with a head, if it was saved from one without; or the reverse."""
    prefix, modules = structure.prefix, map(module_of, structure.names_of(key))
    others = [name.removeprefix(prefix) if name.startswith(prefix) else prefix + name for name in modules]
    return [other for other in others if not any(module.endswith(other) for module in in_use)]


def _as_pattern(expression: str, method: str) -> str:
    return f"re:{expression}" if method == COMPRESSED_TENSORS else expression


def compare(consumers: Iterable[Consumer], quantized: Collection[str], settings: Settings) -> list[Misread]:
    """The modules that a consumer would take for other than they are."""
    ignored = IgnoreList(settings)
    return [mismatch for consumer in consumers for mismatch in consumer.mismatches(quantized, ignored)]


def sentences(found: Iterable[Misread]) -> list[str]:
    modules: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for mismatch in found:
        modules[mismatch.consumer, mismatch.quantized].append(mismatch.module)
    return [
        f"quantization_config tells {consumer} that {listed(names, 2)} "
        + ("is not quantized, but it is." if quantized else "is quantized, but it is not.")
        for (consumer, quantized), names in modules.items()
    ]
