"""Which checkpoint one of vLLM's models is loaded from: its own folder, a stub's source, or the `src` setting."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from fastconv.errors import FastconvError, translated_os_errors
from fastconv.formats import detect
from fastconv.formats.base import Source
from fastconv.formats.folders import CONFIG
from fastconv.integrations.stub import read_pointer
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.io.view import View
from fastconv.lazy_tensors.block import open_reader
from fastconv.lazy_tensors.reader import Reader
from fastconv.loading import Call
from fastconv.lora.folders import holds_adapter
from fastconv.notes import Notes
from fastconv.pipeline.locate import locate
from fastconv.planning.model import HF
from fastconv.planning.plan import Output
from fastconv.quant.quantization_config import QUANTIZATION

_CHECKPOINT_SETTINGS = ("src", "source", "src_options", "lora")
_MACHINE_SETTINGS = ("threads", "max_memory")
ALLOW_UNFILLED = "allow_unfilled"
_SETTINGS = (*_CHECKPOINT_SETTINGS, *_MACHINE_SETTINGS, ALLOW_UNFILLED)

# For each model, what its config named when it was first loaded. None once it has been reloaded from elsewhere.
_started_from: WeakKeyDictionary[Any, tuple[str, str] | None] = WeakKeyDictionary()


class Checkpoint(NamedTuple):
    """arguments: For `load`, apart from the config.

    folder: The one that the server was given, unless the `src` setting stands in for it.
    """

    arguments: dict[str, Any]
    folder: Location | None

    def reader(self, servers_config: Mapping[str, Any]) -> Reader:
        """The server edits its config, as for a draft that lies within its target's checkpoint. So a folder's wins."""
        with translated_os_errors():
            if self.folder is None or not (self.folder / CONFIG).exists():
                return open_reader(**self.arguments, config=servers_config)
            if (outputs := self._as_stored(self.folder)) is None:
                return open_reader(**self.arguments, config=read_json(self.folder / CONFIG))
        machine: Any = {name: value for name, value in self.arguments.items() if name in _MACHINE_SETTINGS}
        return Reader(outputs, Call.of("", HF, None, None, machine).runner)

    def _as_stored(self, folder: Location) -> list[Output] | None:
        """A Hugging Face folder with nothing to convert needs no family, so the server gets all that it holds."""
        if self.arguments["src"] != folder or self.arguments.keys() - {"src", *_MACHINE_SETTINGS}:
            return None
        format = detect(folder, None)
        if format.name != HF or holds_adapter(folder):
            return None
        [shard] = format.open(Source(folder, None, {}, None, Notes(), None)).shards
        views = {key: stored.content for key, stored in shard.tensors.items() if isinstance(stored.content, View)}
        return [Output.of(key, view) for key, view in views.items()] if len(views) == len(shard.tensors) else None


def checkpoint_of(settings: Mapping[str, Any], model_config: Any, model: Any = None) -> Checkpoint:
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise FastconvError(
            f"--model-loader-extra-config: fastconv has no setting {unknown[0]}. It has: {', '.join(_SETTINGS)}."
        )
    has_moved = model is not None and _has_moved(model, model_config)
    # The settings describe the checkpoint that the server's main model was started with, and no other.
    applies = list(_MACHINE_SETTINGS)
    if not has_moved and model_config.runner_type != "draft":
        applies += _CHECKPOINT_SETTINGS
    given = {name: value for name, value in settings.items() if name in applies}
    if "src" in given:
        if model_config.hf_config.to_dict().get(QUANTIZATION):  # vLLM would take unquantized weights for codes.
            raise FastconvError(
                "the src setting needs a model with an unquantized config. Use `fastconv stub` instead."
            )
        return Checkpoint(given, None)
    name = model_config.model if has_moved else model_config.model_weights or model_config.model
    path = locate(name, model_config.revision)
    return Checkpoint((read_pointer(path) or {"src": path}) | given, path)


def _has_moved(model: Any, model_config: Any) -> bool:
    """Whether a reload has named a path. It says so only by changing the config."""
    if model not in _started_from:
        # Such a reload also empties this field. So it shows even if the path is the one that `src` stood in for.
        model_config.model_weights = model_config.model_weights or model_config.model
        _started_from[model] = model_config.model, model_config.model_weights
    elif _started_from[model] != (model_config.model, model_config.model_weights):
        _started_from[model] = None
    return _started_from[model] is None
