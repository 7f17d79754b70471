"""Tells an adapter's folder from a model's, finds the base that it names, and the last step that Trainer saved."""

from __future__ import annotations

from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats import detect
from fastconv.formats.folders import CONFIG
from fastconv.formats.hf import WEIGHT_FILES
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.notes import Notes
from fastconv.pipeline.locate import is_url, locate
from fastconv.planning.model import HF

ADAPTER_CONFIG = "adapter_config.json"
MLX_WEIGHTS = "adapters.safetensors"  # Its earlier steps have a number before this.
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", MLX_WEIGHTS)
TORCHTUNE_WEIGHTS = "adapter_model.pt"
_OTHER_TOOLS = {
    TORCHTUNE_WEIGHTS: "torchtune",
    "adapter_[0-9]*.pt": "torchtune",
    "adapters.npz": "an early MLX",
    "pytorch_lora_weights.*": "diffusers",
    "pytorch_adapter.bin": "the adapters library",
    "lora.safetensors": "mistral-finetune",
    "lit_model.pth.lora": "LitGPT",
}


class FoundSource(NamedTuple):
    """What a source stands for: whole weights, and the adapter that named them as its base, if one did."""

    weights: Location
    adapter: Location | None


def find_source(path: Location, notes: Notes, download: bool = True) -> FoundSource:
    path = last_step(path, notes)
    if is_adapter(path):
        return FoundSource(base_of(path, download), path)
    if not (folder_of(path) / CONFIG).exists() and not _has_whole_weights(folder_of(path)):
        refuse_other_tools(path)
    return FoundSource(path, None)


def last_step(path: Location, notes: Notes) -> Location:
    """The highest `checkpoint-N` of Trainer's output folder, unless the folder is a checkpoint of its own."""

    def holds(folder: Location) -> bool:
        return holds_adapter(folder) or any((folder / name).exists() for name in WEIGHT_FILES)

    if not path.is_dir() or not any(inner.name.startswith("checkpoint-") for inner in path.iterdir()):
        return path
    with suppress(FastconvError):
        if detect(path, None).name != HF:
            return path
    from fastconv.formats.training.steps import find_way  # Slow to import.

    way = find_way(path, holds)
    return path if way is None else way.followed(notes)


def refuse_other_tools(path: Location) -> None:
    """Names the tool, if this is an adapter of a kind that is not read."""
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        for pattern, tool in _OTHER_TOOLS.items():
            if fnmatchcase(file.name, pattern):
                raise FastconvError(
                    f"{file}: this is an adapter as {tool} saves it. fastconv reads those of peft, mlx-lm and "
                    "MindSpeed-MM. Merge it with the tool that trained it, and convert the result."
                )


def folder_of(path: Location) -> Location:
    return path if path.is_dir() else path.parent


def weights_in(folder: Location) -> Location:
    present = (folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists())
    return next(present, folder / ADAPTER_WEIGHTS[0])


def holds_adapter(folder: Location) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and weights_in(folder).exists()


def is_adapter(path: Location) -> bool:
    """Whether a source is an adapter, with no whole model beside it."""
    if not holds_adapter(folder_of(path)):
        return False
    if not path.is_dir():
        return path.name.endswith(ADAPTER_WEIGHTS)
    return not _has_whole_weights(path)


def _has_whole_weights(folder: Location) -> bool:
    return any(file.name.startswith((*WEIGHT_FILES, "model-", "consolidated.")) for file in folder.iterdir())


def base_field(adapter: Location) -> str:
    """The field of its config that names the base."""
    return "model" if weights_in(folder_of(adapter)).name == MLX_WEIGHTS else "base_model_name_or_path"


def base_of(adapter: Location, download: bool = True) -> Location:
    """A folder or a model id, as in peft. A file cannot send fastconv to any other address."""
    path = folder_of(adapter) / ADAPTER_CONFIG
    config = read_json(path)
    field = base_field(adapter)
    name, revision = config.get(field), config.get("revision")
    advice = f"Pass the base model as SRC, and the adapter as --lora {adapter}."
    if not isinstance(name, str) or not name or not name.isprintable() or is_url(name):
        raise FastconvError(f"{path}: {field} is {name!r}, which is no folder or model id. {advice}")
    try:
        return locate(name, revision if isinstance(revision, str) else None, download)
    except FastconvError as error:
        raise type(error)(f"{path} names a base that was not found. {error}\n  {advice}") from None
