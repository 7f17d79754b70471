"""Decides which adapters a source gets, and in which order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.base import ADAPTER, QLORA, Compare, Options
from fastconv.formats.folders import CONFIG
from fastconv.io.dtypes import DType
from fastconv.io.location import Location
from fastconv.lora.folders import TORCHTUNE_WEIGHTS, folder_of, holds_adapter
from fastconv.notes import Risk
from fastconv.pipeline.locate import SourceName, locate
from fastconv.pipeline.source import Opened
from fastconv.planning.model import HF


class Wanted(NamedTuple):
    """What the user asked for: --lora, --lora-alpha and --src-opt."""

    adapters: Sequence[SourceName]
    alpha: float | None
    options: Options


def adapted(
    opened: Opened, wanted: Wanted, dtype: DType | None, compare: Compare | None, source: Location | None = None
) -> Opened:
    """Merges any adapter within the checkpoint, then the one beside it, then `source`, then those of --lora.

    source: The adapter that was given as the source, and that named `opened` as its base.
    The alpha is that of the last.
    """
    options = opened.format.parsed_options(wanted.options, reading=True)
    if wanted.alpha is not None and len(wanted.adapters) > 1:
        raise FastconvError("--lora-alpha cannot tell several --lora apart. Set lora_alpha in each adapter's config.")
    adapters = [locate(name, download=compare is not None) for name in wanted.adapters]
    if source is not None and not _is_among(source, adapters):
        adapters.insert(0, source)
    if own := _own_adapter(opened, options[ADAPTER.name], adapters, is_base=source is not None):
        adapters.insert(0, own)
    if not adapters and opened.unmerged is None:
        if wanted.alpha is not None:
            raise FastconvError("--lora-alpha needs an adapter. Pass it with --lora.")
        if options[QLORA.name] is not None:
            raise FastconvError("--src-opt qlora needs an adapter. Pass it with --lora.")
        return opened
    from fastconv.lora.kinds import with_adapter, with_inner_adapter  # Slow to import.
    from fastconv.lora.qlora import quantize_base

    if options[QLORA.name] is not None:
        quantize_base(opened, options[QLORA.name], dtype)
    if opened.unmerged is not None:
        alpha = None if adapters else wanted.alpha
        opened = with_inner_adapter(opened, opened.unmerged, alpha, dtype, compare)
    for number, adapter in enumerate(adapters, 1):
        alpha = wanted.alpha if number == len(adapters) else None
        opened = with_adapter(opened, adapter, alpha, dtype, compare)
    return opened


def _is_among(adapter: Location, others: Sequence[Location]) -> bool:
    return folder_of(adapter).resolve() in {folder_of(other).resolve() for other in others}


def _own_adapter(opened: Opened, choice: str | None, named: Sequence[Location], is_base: bool) -> Location | None:
    """The adapter that lies beside whole weights, if it is to be merged. transformers loads such a folder with it."""
    folder = opened.root
    if folder is None or opened.unmerged is not None or not holds_adapter(folder) or _is_among(folder, named):
        return None
    if choice is not None:
        return folder if choice == "merge" else None
    as_transformers_would = opened.format.name == HF and (folder / CONFIG).exists() and not is_base
    if (folder / TORCHTUNE_WEIGHTS).exists():  # torchtune saves its adapter beside weights that include it.
        as_transformers_would = False
    if not as_transformers_would:
        opened.notes.refuse_unless_accepted(
            Risk.GUESSES,
            f"{folder} also holds an adapter, and the weights may include it already, as is assumed. "
            "Pass --src-opt adapter=ignore if they do, or --src-opt adapter=merge.",
        )
        return None
    return folder
