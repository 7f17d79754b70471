"""Tells an adapter's folder from a model's, and finds the base that it names."""

from __future__ import annotations

from fastconv.errors import FastconvError
from fastconv.formats.hf import WEIGHT_FILES
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.pipeline.locate import is_url, locate

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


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
        return path.name in ADAPTER_WEIGHTS
    return not any(file.name.startswith((*WEIGHT_FILES, "model-", "consolidated.")) for file in path.iterdir())


def base_of(adapter: Location, download: bool = True) -> Location:
    """A folder or a model id, as in peft. A file cannot send fastconv to any other address."""
    path = folder_of(adapter) / ADAPTER_CONFIG
    config = read_json(path)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    advice = f"Pass the base model as SRC, and the adapter as --lora {adapter}."
    if not isinstance(name, str) or not name or not name.isprintable() or is_url(name):
        raise FastconvError(f"{path}: base_model_name_or_path is {name!r}, which is no folder or model id. {advice}")
    try:
        return locate(name, revision if isinstance(revision, str) else None, download)
    except FastconvError as error:
        raise type(error)(f"{path} names a base that was not found. {error}\n  {advice}") from None
