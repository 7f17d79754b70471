"""A folder with nothing to convert needs no family: a server gets the tensors that its default loader would read."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from fastconv.errors import FastconvError
from fastconv.formats import detect
from fastconv.formats.base import Source
from fastconv.formats.folders import read_indexed, read_stored
from fastconv.formats.hf import WEIGHT_FILES
from fastconv.io.json_files import read_json
from fastconv.io.location import Location, for_each
from fastconv.io.view import View
from fastconv.notes import Notes
from fastconv.planning.binding import Stored
from fastconv.planning.model import HF
from fastconv.planning.plan import Output

MISTRAL_FILES = "consolidated*.safetensors"
_MISTRAL_INDEX, _INDEX = "consolidated.safetensors.index.json", "model.safetensors.index.json"
_ANY_NAME = ("*.safetensors", "*.bin", "*.pt")
_NOT_THE_MODEL = ("adapter_model.", "consolidated", "optimizer.", "scaler.", "scheduler.", "training_args.")


def stored_outputs(folder: Location, patterns: Sequence[str]) -> list[Output] | None:
    """None unless it is a folder that a server reads. `patterns`, if any, say which of its files count."""
    tensors = _matching(folder, patterns) if patterns else _hugging_face(folder)
    views = {key: stored.content for key, stored in tensors.items() if isinstance(stored.content, View)}
    if not views or len(views) < len(tensors):
        return None
    return [Output.of(key, view) for key, view in views.items()]


def _matching(folder: Location, patterns: Sequence[str]) -> dict[str, Stored]:
    if MISTRAL_FILES in patterns and (folder / _MISTRAL_INDEX).exists():
        return read_indexed(folder / _MISTRAL_INDEX, read_json(folder / _MISTRAL_INDEX))
    found = (sorted(folder.glob(pattern)) for pattern in patterns)
    return _joined(next(filter(None, found), []))


def _hugging_face(folder: Location) -> dict[str, Stored]:
    with suppress(FastconvError):  # A download may hold nothing but weights.
        if detect(folder, None).name != HF:
            return {}
    if not any((folder / name).exists() or (folder / name).is_symlink() for name in WEIGHT_FILES):
        found = (_models_files(folder, pattern) for pattern in _ANY_NAME)
        return _joined(next(filter(None, found), []))
    [shard] = detect(folder, None).open(Source(folder, None, {}, None, Notes(), None)).shards
    if (folder / _INDEX).exists() or not (folder / WEIGHT_FILES[0]).exists():
        return dict(shard.tensors)
    # Without an index, a server also reads the files beside it, such as a layer for speculation.
    beside = [path for path in _models_files(folder, _ANY_NAME[0]) if not path.name.startswith(("model.", "model-0"))]
    return {key: stored for path in beside for key, stored in read_stored(path).items()} | dict(shard.tensors)


def _models_files(folder: Location, pattern: str) -> list[Location]:
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith((".", *_NOT_THE_MODEL)))


def _joined(paths: Sequence[Location]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for own in for_each(read_stored, paths):
        for key, stored in own.items():
            if (first := tensors.setdefault(key, stored)) is not stored:
                raise FastconvError(f"{key} is in both {first.origin} and {stored.origin}. Remove the stale file.")
    return tensors
