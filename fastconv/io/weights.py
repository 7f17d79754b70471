"""Opens a weights file by its content, whatever its name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

from fastconv.errors import FastconvError
from fastconv.io.location import Location
from fastconv.io.pickle_reader import mapping_of
from fastconv.io.remote.store import HEAD_BYTES
from fastconv.io.safetensors import read_safetensors
from fastconv.io.torch_files import LEGACY_MAGIC, TorchFile, open_torch_zip, read_torch_legacy, read_torch_zip
from fastconv.io.view import File, View

_WRAPPERS = ("state_dict", "model", "module", "model_state_dict")
# What data parallelism puts in front of keys, and what compiling, checkpointing and FSDP put around any module.
_WRAPPER_NAMES = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_WRAPPER_PREFIX = re.compile(r"(?:module\.)+")

T = TypeVar("T")


def _as_torch(file: File) -> TorchFile | None:
    """None if it is a safetensors file."""
    start = file.first_bytes()
    if start.startswith(b"PK\x03\x04"):
        return read_torch_zip(file)
    if start.startswith(b"\x80") and LEGACY_MAGIC in start[:24]:
        return read_torch_legacy(file)
    if start[8:].lstrip().startswith(b"{"):
        return None
    fault = "is neither a safetensors file nor one written by torch.save" if start else "is empty"
    raise FastconvError(f"{file.path}: this file {fault}. Copy or download it again.")


def read_torch(path: Location) -> TorchFile:
    opened = _as_torch(File.at(path))
    if opened is None:
        raise FastconvError(f"{path}: expected a file written by torch.save, found safetensors.")
    return opened


def read_with_metadata(path: Location) -> tuple[dict[str, View], dict[str, str]]:
    file = File.at(path)
    if _as_torch(file):
        raise FastconvError(f"{path}: expected safetensors, found a file written by torch.save.")
    return read_safetensors(file)


def read_weights(path: Location) -> dict[str, View]:
    """The tensors of a flat state dict. In a trainer's wrapper dict, whatever lies beside them is ignored."""
    file = File.at(path)
    opened = _as_torch(file)
    if opened is None:
        return read_safetensors(file)[0]
    weights = opened.root
    for _ in _WRAPPERS:
        items = mapping_of(weights) or {}
        weights = next((items[name] for name in _WRAPPERS if mapping_of(items.get(name))), weights)
    return opened.views(weights)


def without_wrappers(tensors: Mapping[str, T], origin: object) -> dict[str, T]:
    """The same tensors, under the keys that the bare model has."""
    keys = "\n".join(tensors)  # One search is much faster than one for each key.
    if "_mod" not in keys and "module." not in keys:
        return dict(tensors)
    found: dict[str, T] = {}
    for key, tensor in tensors.items():
        name = _WRAPPER_NAMES.sub("", key)
        name = name[prefix.end() :] if (prefix := _WRAPPER_PREFIX.match(name)) else name
        if name in found:
            raise FastconvError(f"{origin}: {key} and another key both stand for {name}. Keep one.")
        found[name] = tensor
    return found


def mentions(path: Location, text: bytes) -> bool:
    """For detection: whether the first keys hold this text. It is cheap, and works on a file that was cut short."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        start = stream.read(HEAD_BYTES)
    if text not in start and start.startswith(b"PK\x03\x04"):  # Zipping again may compress or move the pickle.
        with suppress(FastconvError):
            start = open_torch_zip(File.at(path))[0]
    return text in start
