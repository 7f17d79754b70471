"""What a consumer is: a program that loads a quantized folder, and has its own ideas about it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from fastconv.consumers.ignore_list import IgnoreList
from fastconv.io.location import Location
from fastconv.io.view import Shape
from fastconv.planning.model import Config, Model
from fastconv.quant.compressed_tensors import declared_weights
from fastconv.quant.module import Settings
from fastconv.structure import Structure


class Misread(NamedTuple):
    """A module that a consumer would take for the opposite of what it is."""

    consumer: str
    module: str
    keys: Collection[str]
    quantized: bool  # As it is stored.


class Consumer:
    """Its answers are about one model, under the `quantization_config` in `settings`."""

    name: str
    methods: Collection[str]  # The values of `quant_method` that it loads.

    def __init__(self, model: Model, structure: Structure, settings: Settings) -> None:
        self.model, self.structure = model, structure
        self.method = settings["quant_method"]
        self.layout = str(settings.get("format", self.method))  # Only compressed-tensors has several.
        self.has_blocks = any(weights.get("block_structure") for weights in declared_weights(settings, "float"))

    def fused_layer(self, key: str) -> str | None:
        """The layer in which it joins this weight with others. They are quantized alike, under one global scale."""
        return None

    def why_plain(self, key: str) -> str | None:
        """Why it cannot take this weight quantized. The answer completes "it is ..."."""
        return None

    def row_parts(self, key: str, shape: Shape) -> list[int]:
        """The lengths of the runs of rows that it loads apart. A block of weights must not reach beyond one."""
        return []

    def other_name(self, key: str) -> str | None:
        """A further entry that an ignore list needs for this weight."""
        return None

    def amended(self, config: Config, quantized: Collection[str], source: Location | None) -> Config:
        """The config, with whatever else it needs to be told. `source` is the folder of the side files."""
        return config

    def mismatches(self, quantized: Collection[str], ignored: IgnoreList) -> Iterator[Misread]:
        """Where it would misread this list, given the keys that are quantized."""
        raise NotImplementedError

    def warnings(self, quantized: Collection[str]) -> list[str]:
        """What it does with a sound folder of these weights, whoever wrote it."""
        return []
