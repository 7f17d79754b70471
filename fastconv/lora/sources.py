"""Merges the adapter that a user names, whichever kind it is."""

from __future__ import annotations

from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.formats.base import Compare
from fastconv.formats.megatron.rank_files import first_rank_file
from fastconv.io.dtypes import DType
from fastconv.io.location import Location
from fastconv.lora.folders import ADAPTER_CONFIG, weights_in
from fastconv.lora.merge import merge
from fastconv.lora.mindspeed import merge_mindspeed
from fastconv.lora.peft import read_peft
from fastconv.pipeline.reading import Opened


def with_adapter(
    opened: Opened, path: Location, alpha: float | None, dtype: DType | None, compare: Compare | None
) -> Opened:
    folder, file = (path, None) if path.is_dir() else (path.parent, path)
    if alpha is not None and not abs(alpha) < 1e30:
        raise FastconvError(f"--lora-alpha must be a finite number, not {alpha}.")
    if (folder / ADAPTER_CONFIG).exists():
        file = file or weights_in(folder)
        merge(opened, read_peft(file, alpha, opened.notes.warnings), dtype, compare)
        return replace(opened, adapters=(*opened.adapters, folder), adapter_files=(*opened.adapter_files, file))
    if first_rank_file(folder) is not None:
        merge_mindspeed(opened, folder, alpha, dtype, compare)
        return opened
    raise FastconvError(f"{path}: no adapter is here. Pass a folder with {ADAPTER_CONFIG}, or a MindSpeed-MM one.")
