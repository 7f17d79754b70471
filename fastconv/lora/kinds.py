"""Reads and merges one adapter, whichever kind it is."""

from __future__ import annotations

from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.formats import training_format
from fastconv.formats.base import InnerAdapter, Source
from fastconv.formats.megatron.rank_files import first_rank_file
from fastconv.io.dtypes import DType
from fastconv.io.location import Location
from fastconv.lora.folders import ADAPTER_CONFIG, holds_adapter, last_step, refuse_other_tools, weights_in
from fastconv.lora.merge import merge
from fastconv.lora.mindspeed import merge_mindspeed
from fastconv.lora.peft import read_adapter, read_inner_adapter
from fastconv.pipeline.source import Opened


def with_adapter(opened: Opened, adapter: Location | InnerAdapter, alpha: float | None, dtype: DType | None) -> Opened:
    if isinstance(adapter, InnerAdapter):
        merge(opened, read_inner_adapter(adapter, alpha, opened.notes), dtype)
        return _merged(opened, adapter.folder)
    path = last_step(adapter, opened.notes)
    folder, file = (path, None) if path.is_dir() else (path.parent, path)
    if not holds_adapter(folder) and (run := training_format(folder, file)):
        source = Source(folder, file, run.parsed_options({}, reading=True), None, opened.notes, opened.compare)
        return with_adapter(opened, run.open_adapter(source), alpha, dtype)
    if file is not None or not holds_adapter(folder):
        refuse_other_tools(path)
    if (folder / ADAPTER_CONFIG).exists():
        file = file or weights_in(folder)
        merge(opened, read_adapter(file, alpha, opened.notes), dtype)
        return replace(_merged(opened, folder), adapter_files=(*opened.adapter_files, file))
    if first_rank_file(folder) is not None:
        merge_mindspeed(opened, folder, alpha, dtype)
        return _merged(opened, folder)
    raise FastconvError(f"{path}: no adapter is here. Pass a folder with {ADAPTER_CONFIG}, or a MindSpeed-MM one.")


def _merged(opened: Opened, folder: Location) -> Opened:
    opened.notes.remarks.append(f"the adapter in {folder} is merged.")
    return replace(opened, adapters=(*opened.adapters, folder))
