"""Decides which adapters a source gets, and in which order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.formats.base import ADAPTER, QLORA, InnerAdapter, Options
from fastconv.formats.folders import CONFIG
from fastconv.io.dtypes import DType
from fastconv.io.location import Location
from fastconv.lora.folders import TORCHTUNE_WEIGHTS, folder_of, holds_adapter
from fastconv.notes import Risk
from fastconv.pipeline.locate import SourceName, locate
from fastconv.pipeline.source import Opened
from fastconv.planning.model import HF


def with_adapters(
    opened: Opened,
    named: Sequence[SourceName],
    alpha: float | None,
    options: Options,
    dtype: DType | None,
    source: Location | None = None,
) -> Opened:
    """Merges any adapter within the checkpoint, then the one beside it, then `source`, then those `named` by --lora.

    alpha: That of the last.
    source: The adapter that was given as the source, and that named `opened` as its base.
    """
    options = opened.format.parsed_options(options, reading=True)
    if alpha is not None and len(named) > 1:
        raise FastconvError("--lora-alpha cannot tell several --lora apart. Set lora_alpha in each adapter's config.")
    places = [locate(name, download=opened.compare is not None) for name in named]
    if source is not None and not _is_among(source, places):
        places.insert(0, source)
    if own := _own_adapter(opened, options[ADAPTER.name], places, is_base=source is not None):
        places.insert(0, own)
    adapters: Sequence[Location | InnerAdapter] = [opened.unmerged, *places] if opened.unmerged else places
    if not adapters:
        if alpha is not None:
            raise FastconvError("--lora-alpha needs an adapter. Pass it with --lora.")
        if options[QLORA.name] is not None:
            raise FastconvError("--src-opt qlora needs an adapter. Pass it with --lora.")
        return opened
    if alpha is not None and not abs(alpha) < 1e30:
        raise FastconvError(f"--lora-alpha must be a finite number, not {alpha}.")
    from fastconv.lora.kinds import with_adapter  # Slow to import.
    from fastconv.lora.qlora import quantize_base

    if options[QLORA.name] is not None:
        quantize_base(opened, options[QLORA.name], dtype)
    if opened.packing is not None and (dtype is None or opened.packing.unsupported):
        raise FastconvError(
            "an adapter cannot be merged into quantized weights. Dequantize them with --dtype bf16.\n"
            "  To leave out an adapter that lies beside them, pass --src-opt adapter=ignore."
        )
    for number, adapter in enumerate(adapters, 1):
        opened = with_adapter(opened, adapter, alpha if number == len(adapters) else None, dtype)
    return replace(opened, unmerged=None)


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
    is_torchtunes = (folder / TORCHTUNE_WEIGHTS).exists()  # It saves its adapter beside weights that include it.
    if is_torchtunes or not as_transformers_would:
        opened.notes.refuse_unless_accepted(
            Risk.GUESSES,
            f"{folder} also holds an adapter, and the weights may include it already, as is assumed. "
            "Pass --src-opt adapter=ignore if they do, or --src-opt adapter=merge.",
        )
        return None
    return folder
