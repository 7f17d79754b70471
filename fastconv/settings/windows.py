"""Sliding windows. Every family has its own rule for which layers get one."""

from __future__ import annotations

from collections.abc import Callable

from fastconv.errors import FastconvError
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, count_field, size_field
from fastconv.settings.fields import Field
from fastconv.settings.values import Settings, Values, by_layer

FULL, SLIDING = "full_attention", "sliding_attention"


def window(
    by_default: Callable[[Entries, int], bool] = lambda config, layer: True,
    reads_layer_types: bool = True,
    needs_switch: bool = False,
) -> Field:
    """How transformers reads a family's config.

    by_default: Whether a layer has the window, unless `layer_types` says.
    reads_layer_types: Whether it looks at them at all.
    needs_switch: Whether there is no window without `use_sliding_window`.
    """

    def read(config: Entries, settings: Settings) -> Values:
        if config.get("sliding_window") is None or (needs_switch and not config.get("use_sliding_window")):
            return {}
        count, kinds = settings[known.LAYERS], config.get("layer_types")
        if kinds is None or not reads_layer_types:
            kinds = [SLIDING if by_default(config, layer) else FULL for layer in range(count)]
        if not isinstance(kinds, list) or len(kinds) != count or not all(kind in (SLIDING, FULL) for kind in kinds):
            raise FastconvError(f"layer_types must give {SLIDING} or {FULL} for each of the {count} layers.")
        size = size_field(config, "sliding_window")
        return {known.WINDOW: by_layer(size if kind == SLIDING else None for kind in kinds)}

    def write(settings: Settings) -> Entries:
        entries: Config = {"sliding_window": settings[known.WINDOW]}
        sliding = [size is not None for size in settings.each(known.WINDOW)]
        if needs_switch and any(sliding):
            entries |= {"use_sliding_window": True, "max_window_layers": sliding.index(True)}
        if any(sliding) and any(has != by_default(entries, layer) for layer, has in enumerate(sliding)):
            entries["layer_types"] = [SLIDING if has else FULL for has in sliding]
        return entries

    return Field("sliding_window use_sliding_window max_window_layers layer_types", read, write, [known.WINDOW])


def stored_window(name: str, period: int | None = None) -> Field:
    """A size in one entry, with 0 for none. The consumer gives it to every layer, or to all but every `period`-th."""

    def read(entries: Entries, settings: Settings) -> Values:
        size, numbers = count_field(entries, name) or None, range(1, settings[known.LAYERS] + 1)
        return {known.WINDOW: by_layer(None if period and number % period == 0 else size for number in numbers)}

    return Field(name, read, lambda settings: {name: settings[known.WINDOW] or 0}, [known.WINDOW])


def as_period(flags: list[bool]) -> int | list[int]:
    """The short form for a feature of all layers but every nth, which is n. Otherwise 1 or 0 for each layer."""
    step = flags.index(False) + 1 if False in flags else len(flags) + 1
    is_regular = flags == [(layer + 1) % step > 0 for layer in range(len(flags))]
    return step if is_regular else list(map(int, flags))
