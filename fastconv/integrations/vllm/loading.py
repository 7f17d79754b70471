"""Starts and reloads of one of vLLM's models."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from fastconv.integrations.checkpoint import ServedCheckpoint
from fastconv.integrations.coverage import RankRole
from fastconv.integrations.filling import Pairs, check_casts, check_filled, fill, tensors_of
from fastconv.integrations.heads import head_of
from fastconv.integrations.reloads import LoadedTensors, checked_reader
from fastconv.integrations.served import Served
from fastconv.integrations.vllm.table import load_by_table

log = logging.getLogger("vllm.fastconv")

_NAMING = ("model", "model_weights", "revision")  # A reload says what to read only by changing these in the config.


@dataclasses.dataclass
class _VllmState:
    """named: The config's fields after the last load that was not refused. `path` is what a reload has named."""

    served: Served
    named: dict[str, Any]
    path: str | None = None
    headers: LoadedTensors | None = None


_running: WeakKeyDictionary[Any, _VllmState] = WeakKeyDictionary()


def download(model_config: Any, load_config: Any) -> None:
    _served(None, model_config, load_config).download()


def load(model: Any, model_config: Any, load_config: Any) -> str | None:
    """Returns why the model's own `load_weights` was used, if it was."""
    started, is_first = time.perf_counter(), model not in _running
    running = _state_of(model, model_config, load_config)
    with running.served.loading():
        found = running.served.at_start() if is_first else running.served.for_reload(_path(running, model_config))
    with running.served.loading(), found.read_together(_tensor_parallel) as checkpoint:
        if reason := load_by_table(model, model_config, checkpoint):
            reader = checkpoint.reader()
            pairs = chain(tensors_of(reader), _secondary_weights(model, model_config, load_config, checkpoint))
            unfilled = fill(model, reader, lambda: model.load_weights(pairs), _role(model_config))
            check_filled(checkpoint.source, unfilled, running.served.allows_unfilled)
            running.headers = LoadedTensors.of(reader, has_all_layers=_stages().world_size == 1)
            size = reader.bytes_made
        else:
            size = sum(parameter.nbytes for parameter in model.parameters())
    log.info("%s", checkpoint.summary(size, time.perf_counter() - started))
    return reason


def weights_for_reload(model: Any, model_config: Any, load_config: Any) -> Pairs:
    """The server goes on using these after the last, so there is no block: each copy is made at once."""
    started, running = time.perf_counter(), _state_of(model, model_config, load_config)
    path = _path(running, model_config)
    head = head_of(model, model_config.hf_config, _has_logits(model_config))
    try:
        with running.served.loading(), ExitStack() as opening:
            checkpoint = opening.enter_context(running.served.for_reload(path).read_together(_tensor_parallel))
            reader = checked_reader(checkpoint, running.headers, head, running.served.allows_unfilled)
            sharing = opening.pop_all()
    except BaseException:
        vars(model_config).update(running.named)  # Or waking from sleep would read the path that was refused.
        raise
    running.path, running.named = path, _named(model_config)

    def pairs() -> Iterator[Any]:
        with sharing, closing(reader):
            yield None
            yield from tensors_of(reader)
        check_casts(reader)
        log.info("%s", checkpoint.summary(reader.bytes_made, time.perf_counter() - started))

    own = pairs()
    next(own)  # From here on, dropping it lets the other ranks go on.
    return chain(own, _secondary_weights(model, model_config, load_config, checkpoint))


def _state_of(model: Any, model_config: Any, load_config: Any) -> _VllmState:
    if model not in _running:
        # A reload that names a path empties this field. So it shows even if the path is the server's own.
        model_config.model_weights = model_config.model_weights or model_config.model
        _running[model] = _VllmState(_served(model, model_config, load_config), _named(model_config))
    return _running[model]


def _served(model: Any, model_config: Any, load_config: Any) -> Served:
    return Served(
        model_config.model_weights or model_config.model,
        model_config.revision,
        model_config.hf_config.to_dict(),
        load_config.model_loader_extra_config or {},
        is_draft=model_config.runner_type == "draft",
        download_dir=getattr(load_config, "download_dir", None),
        patterns=getattr(model, "allow_patterns_overrides", None),
        reads_mistral=getattr(model_config, "config_format", "auto") != "hf",
    )


def _named(model_config: Any) -> dict[str, Any]:
    return {field: getattr(model_config, field) for field in _NAMING}


def _path(running: _VllmState, model_config: Any) -> str | None:
    return running.path if _named(model_config) == running.named else str(model_config.model)


def _secondary_weights(model: Any, model_config: Any, load_config: Any, checkpoint: ServedCheckpoint) -> Pairs:
    """Towers and heads in other files or repositories. The server's default loader knows how to find them."""
    for source in getattr(model, "secondary_weights", ()):
        default = import_module("vllm.config").LoadConfig(download_dir=load_config.download_dir)
        loader = import_module("vllm.model_executor.model_loader").DefaultModelLoader(default)
        beside = Path(str(checkpoint.weights))
        # A file that belongs beside the main weights was trained with those that are really loaded.
        if source.model_or_path == _running[model].served.name and _holds(beside, source):
            source = dataclasses.replace(source, model_or_path=str(beside))
        yield from loader._get_weights_iterator(source)


def _holds(folder: Path, source: Any) -> bool:
    if not source.subfolder and not source.allow_patterns_overrides:
        return False
    patterns = source.allow_patterns_overrides or ["*"]
    return any(any((folder / (source.subfolder or "")).glob(pattern)) for pattern in patterns)


def _tensor_parallel() -> Any:
    return import_module("vllm.distributed").get_tp_group()


def _stages() -> Any:
    return import_module("vllm.distributed").get_pp_group()


def _has_logits(model_config: Any) -> bool:
    is_encoder = getattr(model_config.multimodal_config, "mm_encoder_only", False)
    return model_config.runner_type == "generate" and not is_encoder


def _role(model_config: Any) -> RankRole:
    is_last = _stages().rank_in_group == _stages().world_size - 1
    return RankRole(
        is_quantized=bool(model_config.quantization),
        is_draft=model_config.runner_type == "draft",
        computes_logits=is_last and _has_logits(model_config),
    )
