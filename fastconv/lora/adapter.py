"""An adapter as plain data: what it does to each module. Where it was stored plays no part in merging it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fastconv.io.view import View
from fastconv.lora.adapter_config import AdapterConfig


class Factors(NamedTuple):
    """A low-rank update of one of a module's parameters, as peft stores it.

    depth: How many other updates of the same module wrap this one. Only `target_parameters` nest.
    magnitudes: DoRA's length for the weights of each output.
    bias: Is added to the module's own, times the scale.
    """

    module: str
    depth: int
    b: View
    a: View
    embedding: bool
    magnitudes: View | None = None
    bias: View | None = None


class Tokens(NamedTuple):
    """New rows for some of the tokens of an embedding or a head."""

    indices: Sequence[int]
    rows: View


@dataclass(frozen=True)
class Adapter:
    """Names are those of the model that was trained, in memory.

    trained: Parameters that were saved whole. They load into the model's own, and so into any that is tied to it.
    copied: Parameters of `modules_to_save`. Those modules are copies, and tied to nothing.
    """

    origin: object
    settings: AdapterConfig
    factors: Sequence[Factors] = ()
    trained: Mapping[str, View] = field(default_factory=dict)
    copied: Mapping[str, View] = field(default_factory=dict)
    tokens: Mapping[str, Tokens] = field(default_factory=dict)
