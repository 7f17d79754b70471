"""Where layers have attention of different shapes, `torch_dist` names each kind, and stacks it over its own layers.

No row can say that. So the table numbers such a model's layers, and its tensors are restacked here.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.megatron.rows import dialect_of
from fastconv.io.view import Shape
from fastconv.planning.binding import Stored
from fastconv.planning.model import Model

_ATTENTION = "self_attention"
_KEY = re.compile(
    r"(?P<start>(?:language_model\.)?decoder\.layers\.)(?:(?P<layer>[0-9]+)\.)?(?P<module>\w+)(?P<end>.*)"
)


class LayerPlace(NamedTuple):
    """Where one layer's tensor is stored. `start` and `length` are along the axis that stacks, if there is one."""

    key: str
    start: Shape = ()
    length: Shape = ()


class Places:
    def __init__(self, model: Model) -> None:
        self.dialect, self.layers = dialect_of(model), range(model.size("layer"))

    def __call__(self, key: str) -> LayerPlace:
        match = _KEY.fullmatch(key) if self.dialect.attention_names else None
        if match is None:
            return LayerPlace(key)
        layer, module = int(match["layer"]), match["module"]
        peers: Sequence[int] = self.layers
        if module == _ATTENTION:
            module, peers = next(kind for kind in self.dialect.attention_names.items() if layer in kind[1])
        if self.dialect.numbers_layers:
            return LayerPlace(f"{match['start']}{layer}.{module}{match['end']}")
        return LayerPlace(f"{match['start']}{module}{match['end']}", (peers.index(layer),), (len(peers),))


def names_kinds(tensors: Mapping[str, Stored]) -> bool:
    return any(f".{_ATTENTION}_" in key for key in tensors)


def by_layer(tensors: Mapping[str, Stored], model: Model) -> dict[str, Stored]:
    """Each layer's tensors by themselves, with the usual name for its attention."""
    kinds, found = dialect_of(model).attention_names, {}
    for key, stored in tensors.items():
        match = _KEY.fullmatch(key)
        if match is None:
            found[key] = stored
            continue
        module = _ATTENTION if match["module"] in kinds else match["module"]
        if match["layer"]:
            found[f"{match['start']}{match['layer']}.{module}{match['end']}"] = stored
            continue
        layers = kinds.get(match["module"], range(model.size("layer")))
        if stored.shape[:1] != (len(layers),):
            raise FastconvError(
                f"{stored.origin}: {key} has shape {list(stored.shape)}, but should stack {len(layers)} layers. "
                "Check that the config belongs to these weights."
            )
        for index, layer in enumerate(layers):
            found[f"{match['start']}{layer}.{module}{match['end']}"] = _one_of(stored, index)
    return found


def _one_of(stored: Stored, index: int) -> Stored:
    chunks = []
    for start, view in stored.chunks:
        if 0 <= index - start[0] < view.shape[0]:
            own = view.narrow(0, index - start[0], 1)
            chunks.append((start[1:], own._replace(shape=own.shape[1:], strides=own.strides[1:])))
    return Stored(stored.origin, stored.shape[1:], chunks)
