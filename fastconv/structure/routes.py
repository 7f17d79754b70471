"""Where transformers puts each stored tensor of a checkpoint: its own rules for renaming and rearranging."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Any, NamedTuple


class Route(NamedTuple):
    """names: The parameters that a key is loaded into. None, if the model has no place for it.

    converter: The `WeightConverter` that rearranges it on the way, if any, and its `pattern` that matched.
    """

    names: tuple[str, ...]
    converter: Any = None
    pattern: str | None = None


class Routes:
    """Of one transformers model."""

    def __init__(self, model: Any) -> None:
        self.model, self.state = model, model.state_dict()
        self.shapes = {name: tuple(value.shape) for name, value in self.state.items() if hasattr(value, "shape")}
        self.renamings: list[Any] = []
        self.converters: list[Any] = []
        self.own_rules: list[Any] = []  # Without those for old spellings that every model accepts.
        self.substitutions: dict[str, str] = {}
        try:
            from transformers.conversion_mapping import get_model_conversion_mapping
        except ImportError:  # Before version 5, keys were only renamed, by this table.
            self.substitutions = dict(getattr(model, "_checkpoint_conversion_mapping", {}))
            return
        self.own_rules = get_model_conversion_mapping(model, add_legacy=False)
        for rule in get_model_conversion_mapping(model):
            (self.converters if hasattr(rule, "operations") else self.renamings).append(rule)

    def route(self, key: str) -> Route:
        name = self.renamed(key)
        for converter in self.converters:
            converted, pattern = converter.rename_source_key(name)
            if pattern is not None:
                names = self._targets(self._with_prefix(converted), converter)
                return Route(names, converter, pattern) if names else self._as_it_is(key)
        name = self._with_prefix(name)
        return Route((name,)) if name in self.state else self._as_it_is(key)

    def key_for(self, name: str) -> str:
        """The key that `save_pretrained` would give a parameter that is not rearranged."""
        key = name
        for rule in reversed(self.own_rules):
            if not hasattr(rule, "operations") and type(rule).__name__ != "PrefixChange":
                key, _ = rule.reverse_transform().rename_source_key(key)
        return key if self.route(key).names == (name,) else name

    def renamed(self, key: str) -> str:
        """Whether or not the model has such a parameter."""
        for pattern, replacement in self.substitutions.items():
            if re.search(pattern, key):
                return re.sub(pattern, replacement, key)
        for rule in self.renamings:
            key, _ = rule.rename_source_key(key)
        return key

    def _as_it_is(self, key: str) -> Route:
        return Route((key,) if key in self.state else ())

    def _with_prefix(self, name: str) -> str:
        """A base model loads from a checkpoint with a head, and the reverse."""
        prefix = f"{self.model.base_model_prefix}."
        if name.startswith(prefix) and name.removeprefix(prefix) in self.state:
            return name.removeprefix(prefix)
        return prefix + name if prefix + name in self.state else name

    def _targets(self, first: str, converter: Any) -> tuple[str, ...]:
        """A converter that splits a tensor names only its first piece."""
        patterns = converter.target_patterns
        names = [first.replace(patterns[0], pattern) for pattern in patterns]
        if "*" in first:
            return tuple(name for name in self.state if any(fnmatchcase(name, glob) for glob in names))
        return tuple(name for name in names if name in self.state)
