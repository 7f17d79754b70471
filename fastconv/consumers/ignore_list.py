"""The list in a `quantization_config` of the modules that are not quantized.

A consumer takes the weight of any other linear layer for codes, and that of a listed one for plain values. Either
mistake can load without an error.
"""

from __future__ import annotations

import re

from fastconv.errors import FastconvError
from fastconv.quant.compressed_tensors import config_groups
from fastconv.quant.module import Settings

# The values of `quant_method` that fastconv writes, by which a consumer picks its loader.
COMPRESSED_TENSORS, BLOCK_FP8, BITSANDBYTES = "compressed-tensors", "fp8", "bitsandbytes"
LIST_FIELDS = {COMPRESSED_TENSORS: "ignore", BLOCK_FP8: "modules_to_not_convert", BITSANDBYTES: "llm_int8_skip_modules"}

_PLAIN_NAME = re.compile(r"[\w.-]*")


class Entries:
    """Names of modules, and patterns for them."""

    def __init__(self, given: object, method: str) -> None:
        self.names = {name for name in given if isinstance(name, str)} if isinstance(given, list) else set()
        if method == COMPRESSED_TENSORS:
            patterns = [name.removeprefix("re:") for name in self.names if name.startswith("re:")]
        else:
            patterns = [rf"(?:{name})(?:(?<=\.)|(?=\.|$))" for name in self.names if not _PLAIN_NAME.fullmatch(name)]
        try:
            self.patterns = list(map(re.compile, patterns))
        except re.error as error:
            raise FastconvError(f"quantization_config: {error.pattern!r} is not a regular expression.") from None

    def __contains__(self, name: str) -> bool:
        return name in self.names or any(pattern.match(name) for pattern in self.patterns)


class IgnoreList(Entries):
    def __init__(self, settings: Settings) -> None:
        method = settings["quant_method"]
        given = settings.get(LIST_FIELDS[method])
        super().__init__(given, method)
        self.is_given = given is not None
        # Under `fp8`, servers prefer a field of their own.
        self.for_servers = Entries(settings.get("ignored_layers"), method).names or self.names
        self._targets = [Entries(group.get("targets"), method) for group in config_groups(settings)]

    def selects(self, name: str) -> bool:
        """Whether compressed-tensors quantizes a linear layer of this name."""
        return name not in self and any("Linear" in targets.names or name in targets for targets in self._targets)
