"""Opens a source a second time, where its target can take more of it than the first opening assumed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fastconv.families.untabled import HEADLESS
from fastconv.formats.base import Format
from fastconv.io.dtypes import BF16, DType
from fastconv.pipeline.source import Opened
from fastconv.planning.model import Config

# Given the dtype of dequantized weights, and a config to use instead of the source's.
Open = Callable[[DType | None, Config | None], Opened]


def _has_pooling(opened: Opened) -> bool:
    return opened.folder is not None and (opened.folder / "modules.json").is_file()


def opened_for(target: Format, dtype: DType | None, open_source: Open) -> Opened:
    opened = open_source(dtype, None)
    packing, model = opened.packing, opened.weights.model
    if dtype is None and packing is not None and packing.config.get("quant_method") in target.moved_methods:
        # bf16 holds each of their values, so the target's own quantizer finds the same ones again.
        return replace(open_source(BF16, None), packing=None, moved=True)
    if model.why_untabled == HEADLESS and target.serves_embeddings and packing is None and _has_pooling(opened):
        # Nothing uses the head of an embedding model, so a tied one stands in for it.
        return open_source(dtype, model.config | {"tie_word_embeddings": True})
    return opened
