"""Sliding windows. Every family has its own rule for which layers get one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.planning.model import Config
from fastconv.settings.checks import size_field
from fastconv.settings.windows import FULL, SLIDING

WINDOW_FIELDS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")


class Window(NamedTuple):
    size: int  # In tokens, the current one included.
    layers: Sequence[bool]  # Whether each has it.


class WindowRule(NamedTuple):
    """How transformers reads a family's config.

    by_default: Whether a layer has the window, unless `layer_types` says.
    reads_layer_types: Whether it looks at them at all.
    needs_switch: Whether there is no window without `use_sliding_window`.
    """

    by_default: Callable[[Config, int], bool] = lambda config, layer: True
    reads_layer_types: bool = True
    needs_switch: bool = False

    def window(self, config: Config) -> Window | None:
        if config.get("sliding_window") is None or (self.needs_switch and not config.get("use_sliding_window")):
            return None
        count, kinds = size_field(config, "num_hidden_layers"), config.get("layer_types")
        if kinds is None or not self.reads_layer_types:
            layers = [self.by_default(config, layer) for layer in range(count)]
        elif isinstance(kinds, list) and len(kinds) == count and all(kind in (SLIDING, FULL) for kind in kinds):
            layers = [kind == SLIDING for kind in kinds]
        else:
            raise FastconvError(f"layer_types must give {SLIDING} or {FULL} for each of the {count} layers.")
        return Window(size_field(config, "sliding_window"), layers) if any(layers) else None

    def fields(self, window: Window | None) -> Config:
        """What a config needs for that window."""
        if window is None:
            return {"sliding_window": None}
        fields: Config = {"sliding_window": window.size}
        if self.needs_switch:
            fields |= {"use_sliding_window": True, "max_window_layers": window.layers.index(True)}
        if any(has != self.by_default(fields, layer) for layer, has in enumerate(window.layers)):
            fields["layer_types"] = [SLIDING if has else FULL for has in window.layers]
        return fields
