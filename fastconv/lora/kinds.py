"""Reads and merges one adapter, whichever kind it is."""

from __future__ import annotations

from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.formats import training_format
from fastconv.formats.base import Compare, InnerAdapter, Source
from fastconv.formats.megatron.rank_files import first_rank_file
from fastconv.io.dtypes import DType
from fastconv.io.location import Location
from fastconv.lora.adapter import Adapter
from fastconv.lora.adapter_config import AdapterConfig
from fastconv.lora.folders import ADAPTER_CONFIG, MLX_WEIGHTS, holds_adapter, last_step, refuse_other_tools, weights_in
from fastconv.lora.merge import merge
from fastconv.lora.mindspeed import merge_mindspeed
from fastconv.lora.mlx import read_mlx
from fastconv.lora.peft import peft_adapter, read_peft
from fastconv.notes import Notes
from fastconv.pipeline.source import Opened


def with_adapter(
    opened: Opened, path: Location, alpha: float | None, dtype: DType | None, compare: Compare | None
) -> Opened:
    path = last_step(path, opened.notes)
    folder, file = (path, None) if path.is_dir() else (path.parent, path)
    _check_alpha(alpha)
    run = None if holds_adapter(folder) else training_format(folder, file)
    if run is not None:
        source = Source(folder, file, run.parsed_options({}, reading=True), None, opened.notes, compare)
        return with_inner_adapter(opened, run.open_adapter(source), alpha, dtype, compare)
    if file is not None or not holds_adapter(folder):
        refuse_other_tools(path)
    if (folder / ADAPTER_CONFIG).exists():
        file = file or weights_in(folder)
        merge(opened, read_adapter(file, alpha, opened.notes), dtype, compare)
        return replace(_merged(opened, folder), adapter_files=(*opened.adapter_files, file))
    if first_rank_file(folder) is not None:
        merge_mindspeed(opened, folder, alpha, dtype, compare)
        return _merged(opened, folder)
    raise FastconvError(f"{path}: no adapter is here. Pass a folder with {ADAPTER_CONFIG}, or a MindSpeed-MM one.")


def with_inner_adapter(
    opened: Opened, inner: InnerAdapter, alpha: float | None, dtype: DType | None, compare: Compare | None
) -> Opened:
    """For one that a training run saved."""
    _check_alpha(alpha)
    if alpha is None and "lora_alpha" not in inner.settings:
        raise FastconvError(
            f"{inner.folder}: it holds a LoRA adapter, but no {inner.settings_origin.name} gives its alpha. "
            "Pass the one that it was trained with as --lora-alpha."
        )
    settings = AdapterConfig(inner.settings, inner.settings_origin, alpha, opened.notes)
    merge(opened, peft_adapter(inner.tensors, settings, inner.folder), dtype, compare)
    return replace(_merged(opened, inner.folder), unmerged=None)


def read_adapter(file: Location, alpha: float | None, notes: Notes) -> Adapter:
    """One that has an adapter_config.json beside its tensors."""
    read = read_mlx if file.name.endswith(MLX_WEIGHTS) else read_peft
    return read(file, alpha, notes)


def _merged(opened: Opened, folder: Location) -> Opened:
    opened.notes.remarks.append(f"the adapter in {folder} is merged.")
    return replace(opened, adapters=(*opened.adapters, folder))


def _check_alpha(alpha: float | None) -> None:
    if alpha is not None and not abs(alpha) < 1e30:
        raise FastconvError(f"--lora-alpha must be a finite number, not {alpha}.")
