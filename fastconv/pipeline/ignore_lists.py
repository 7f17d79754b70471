"""The list in a `quantization_config` of the modules that are not quantized, and how loaders read it.

A loader takes the weight of any other linear layer for codes, and that of a listed one for plain values. Either mistake
can load without an error. transformers looks modules up by their names in memory, and vLLM by those in the files.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from fastconv.consumers.quant_methods import BITSANDBYTES, BLOCK_FP8, COMPRESSED_TENSORS
from fastconv.errors import FastconvError, listed
from fastconv.pipeline.source import Opened
from fastconv.planning.plan import Dequantized
from fastconv.structure import Kind, Structure, module_of, structure_of
from fastconv.structure.from_names import experts_of, in_block

LIST_FIELDS = {COMPRESSED_TENSORS: "ignore", BLOCK_FP8: "modules_to_not_convert", BITSANDBYTES: "llm_int8_skip_modules"}

_OUTSIDE_BLOCKS = r"(?!(.*\.)?[0-9]+\.).*"
_PLAIN_NAME = re.compile(r"[\w.-]*")


class Mismatch(NamedTuple):
    loader: str
    module: str
    keys: Collection[str]
    quantized: bool  # As it is stored. The loader would take it for the opposite.


def entries(structure: Structure, quantized: Collection[str], method: str) -> list[str]:
    """Names every module that has a matrix but no key in `quantized`, as each loader knows it."""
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


class _Selection:
    """Which linear layers each loader takes for quantized under one config."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.method = config["quant_method"]
        self.given = config.get(LIST_FIELDS[self.method])
        self.ignored = _Names(self.given, self.method)
        self.ignored_in_vllm = _Names(config["ignored_layers"], self.method) if config.get("ignored_layers") else None
        groups = config.get("config_groups")
        groups = groups.values() if isinstance(groups, dict) else ()
        targets = [group.get("targets") for group in groups if isinstance(group, dict)]
        self.targets = [_Names(names, self.method) for names in targets]

    def by_transformers(self, name: str, stored_as: Iterable[str]) -> bool:
        if self.method == COMPRESSED_TENSORS:
            return self._is_target(name) and not self.ignored.has(name) and "Linear" not in self.ignored.plain
        # Only for block fp8 does it translate the list's names from those in the files.
        names = [name, *stored_as] if self.method == BLOCK_FP8 else [name]
        return not any(map(self.ignored.covers, names))

    def by_vllm(self, module: str) -> bool:
        if self.method == COMPRESSED_TENSORS:
            return self._is_target(module) and not self.ignored.has(module)
        plain = (self.ignored_in_vllm or self.ignored).plain
        experts = experts_of(module)
        return not any(experts in entry for entry in plain) if experts else module not in plain

    def _is_target(self, name: str) -> bool:
        return any("Linear" in targets.plain or targets.has(name) for targets in self.targets)


class _Names:
    def __init__(self, given: object, method: str) -> None:
        names = [name for name in given if isinstance(name, str)] if isinstance(given, list) else []
        if method == COMPRESSED_TENSORS:
            patterns = [name.removeprefix("re:") for name in names if name.startswith("re:")]
        else:
            patterns = [rf"(?:{name})(?:(?<=\.)|(?=\.|$))" for name in names if not _PLAIN_NAME.fullmatch(name)]
        self.plain, self.endings = set(names), tuple(names)
        try:
            self.patterns = list(map(re.compile, patterns))
        except re.error as error:
            raise FastconvError(f"quantization_config: {error.pattern!r} is not a regular expression.") from None

    def has(self, name: str) -> bool:
        return name in self.plain or any(pattern.match(name) for pattern in self.patterns)

    def covers(self, name: str) -> bool:
        """transformers' own rule also takes an entry for the end of a name, or for a module around it."""
        parents = (name[: dot.start()] for dot in re.finditer(r"\.", name))
        return self.has(name) or name.endswith(self.endings) or not self.plain.isdisjoint(parents)


def compare(structure: Structure, quantized: Collection[str], config: dict[str, Any]) -> Iterator[Mismatch]:
    """The modules that a loader would take for other than they are."""
    selection = _Selection(config)
    yield from _in_transformers(structure, quantized, selection)
    if selection.method != BITSANDBYTES:
        yield from _in_vllm(structure, quantized, selection)


def _in_transformers(structure: Structure, quantized: Collection[str], selection: _Selection) -> Iterator[Mismatch]:
    keys_by_name = structure.keys_by_name()
    for name in sorted(structure.linears):
        keys = keys_by_name.get(f"{name}.weight", [])
        is_quantized = any(key in quantized for key in keys)
        if not is_quantized and selection.method != COMPRESSED_TENSORS:
            is_head = all(structure.kinds[key] is Kind.HEAD for key in keys)
            skipped_anyway = name in structure.subclassed or any(key in structure.fp32 for key in keys)
            if skipped_anyway or (is_head and selection.given is None):
                continue
        if selection.by_transformers(name, map(module_of, keys)) != is_quantized:
            yield Mismatch("transformers", name, keys, is_quantized)


def _in_vllm(structure: Structure, quantized: Collection[str], selection: _Selection) -> Iterator[Mismatch]:
    """Which other layers it quantizes depends on its code for the model, so they are left to transformers' rule."""
    groups: dict[str, list[str]] = defaultdict(list)
    for key, kind in structure.kinds.items():
        if kind in (Kind.EXPERT, Kind.STACKED_EXPERTS) and (experts := experts_of(key)):
            groups[experts].append(key)
        elif key in quantized and not selection.by_vllm(module_of(key)):
            yield Mismatch("vLLM", module_of(key), [key], True)
    for experts, keys in groups.items():
        first = module_of(keys[0]) if structure.kinds[keys[0]] is Kind.EXPERT else f"{experts}.0.gate_proj"
        is_quantized = keys[0] in quantized
        if selection.by_vllm(first) != is_quantized:
            yield Mismatch("vLLM", experts, keys, is_quantized)


def sentences(found: Iterable[Mismatch]) -> list[str]:
    modules: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for mismatch in found:
        modules[mismatch.loader, mismatch.quantized].append(mismatch.module)
    return [
        f"quantization_config tells {loader} that {listed(names, 2)} "
        + ("is not quantized, but it is." if quantized else "is quantized, but it is not.")
        for (loader, quantized), names in modules.items()
    ]


def mismatches(opened: Opened) -> list[str]:
    """Where a checkpoint's `quantization_config` disagrees with its tensors, for the methods that fastconv writes."""
    packing, weights = opened.packing, opened.weights
    if packing is None or packing.opaque or packing.config.get("quant_method") not in LIST_FIELDS:
        return []
    quantized = {
        weights.model.key_of(id)
        for id, tensor in weights.tensors.items()
        if any(isinstance(piece.storage, Dequantized) for piece in tensor.pieces.values())
    }
    return sentences(compare(structure_of(weights.model, opened.notes.warnings), quantized, packing.config))
