"""What is known of a model beyond its tensors' names and shapes."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from fastconv.io.view import Shape
from fastconv.planning.table import Kind as Kind

_EXPERTS = re.compile(r"(.*\.)?experts(?=\.|$)")


class Region(NamedTuple):
    """The box of a parameter, with this `start` and `shape`, that is loaded from one key.

    axes: For each axis of the key, that of the parameter.
    offset: Where in the key the box begins.
    """

    key: str
    start: Shape
    shape: Shape
    axes: tuple[int, ...]
    offset: Shape

    @classmethod
    def whole(cls, key: str, shape: Shape) -> Region:
        origin = (0,) * len(shape)
        return cls(key, origin, shape, tuple(range(len(shape))), origin)


@dataclass(frozen=True)
class Structure:
    """A key is a tensor's name in the files. A name is what transformers calls it in memory, which may differ.

    basis: Who gave the answer. Only by "names" is it a guess, and then `doubt` explains why.
    shapes: For every key.
    kinds: For those, and for each tied copy that the files lack.
    ties: The key of each tied copy, stored or not, and that of the tensor that it shares.
    renamed: The names of the parameters that a key is loaded into, unless that is the key itself.
    rearranged: Keys that are stacked, joined, split or transposed on their way into those parameters.
    fp32: Keys that transformers keeps in fp32, at least in an fp16 model.
    always_fp32: Those that it keeps so in a bf16 model too.
    linears: The name of every linear layer that a loader builds, whether or not the files hold its weight.
    subclassed: Those of `linears` that have a class of their own.
    read_directly: Those of `linears` whose weight other modules read, instead of calling them.
    needed_to_load: Those of `linears` that `from_pretrained` fails on unless they have a tensor called `weight`.
    split_with_scales: Keys that are split by a rule which transformers extends to scales, even if they have none.
    normalized: The keys of embeddings that pass their result through a layer of their own.
    prefix: What the names in the base model begin with, in a class that adds a head to it.

    Only transformers gives these, by name:

    in_memory: The shape of everything in the model's state dict, in its order.
    regions: What the parameters that are rearranged are made of.
    marked_transposed: The parameters of experts whose module says that they are [in, out].
    """

    basis: Literal["table", "transformers", "diffusers", "names"]
    shapes: Mapping[str, Shape]
    kinds: Mapping[str, Kind]
    ties: Mapping[str, str] = field(default_factory=dict)
    renamed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    rearranged: Collection[str] = ()
    fp32: Collection[str] = ()
    linears: Collection[str] = ()
    subclassed: Collection[str] = ()
    read_directly: Collection[str] = ()
    prefix: str = ""
    in_memory: Mapping[str, Shape] = field(default_factory=dict)
    regions: Mapping[str, Sequence[Region]] = field(default_factory=dict)
    marked_transposed: Collection[str] = ()
    needed_to_load: Collection[str] = ()
    split_with_scales: Collection[str] = ()
    normalized: Collection[str] = ()
    always_fp32: Collection[str] = ()
    doubt: str = ""

    @cached_property
    def matrices(self) -> set[str]:
        """The keys of weights with two axes, and of stacked experts. A key without a shape is a tied copy."""
        kinds, shapes = self.kinds, self.shapes
        weights = {key for key in kinds if key.endswith(".weight") and (key not in shapes or len(shapes[key]) == 2)}
        return weights | {key for key, kind in kinds.items() if kind is Kind.STACKED_EXPERTS}

    def names_of(self, key: str) -> tuple[str, ...]:
        return self.renamed.get(key, (key,))

    def experts_holding(self, key: str) -> str | None:
        """The module of a layer's experts, if the key holds any: as the files name it, or else the model."""
        if self.kinds[key] not in (Kind.EXPERT, Kind.STACKED_EXPERTS):
            return None
        return next(filter(None, map(experts_of, (key, *self.names_of(key)))), None)

    def keys_by_name(self) -> dict[str, list[str]]:
        """For each parameter in memory, the keys that it is loaded from."""
        keys: dict[str, list[str]] = {}
        for key in self.kinds:
            for name in self.names_of(key):
                keys.setdefault(name, []).append(key)
        return keys


def module_of(key: str) -> str:
    return key.rpartition(".")[0]


def experts_of(name: str) -> str | None:
    """The module that holds all of a layer's experts, if the name lies within one."""
    match = _EXPERTS.match(name) if "experts" in name else None
    return match[0] if match else None


def kept_in_fp32(model: Any, names: Iterable[str], in_fp16: bool) -> set[str]:
    """The names that a transformers model keeps so in fp16, or in bf16. An entry may be found anywhere in one."""
    entries = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if in_fp16:
        entries += model._keep_in_fp32_modules or ()
    pattern = "|".join(entry.replace("*", ".*") for entry in entries)
    return set(filter(re.compile(pattern).search, names)) if pattern else set()
