"""Starts and updates of one of SGLang's models. Both ask for the weights first, and then have them loaded."""

from __future__ import annotations

import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from fastconv.api import log
from fastconv.integrations.checkpoint import ServedCheckpoint
from fastconv.integrations.coverage import RankRole
from fastconv.integrations.filling import Pairs, check_filled, fill, tensors_of
from fastconv.integrations.heads import Head, head_of
from fastconv.integrations.reloads import LoadedTensors, checked_reader
from fastconv.integrations.served import Served
from fastconv.lazy_tensors.reader import Reader

# Some loaders hand tensors to a pool of threads, which ends the batching, unless they have this attribute.
_STAYS_IN_THREAD = "_sglang_runai_streamer_tensor"


@dataclass
class _SglangState:
    """model_path: The config's, after the last load that succeeded. `path` is None until that was an update.

    has_failed: An update broke off. SGLang rolls it back by asking for the weights once more.
    """

    served: Served
    head: Head
    model_path: str
    path: str | None = None
    headers: LoadedTensors | None = None
    has_failed: bool = False


class _Load(NamedTuple):
    """One that has been opened and checked. `sharing` ends the ranks' exchange, if they have one."""

    config: Any
    checkpoint: ServedCheckpoint
    reader: Reader
    sharing: ExitStack
    started: float
    is_update: bool
    path: str | None = None


# By the model's config: an update has a new loader, which gets neither the model nor the server's settings.
_running: WeakKeyDictionary[Any, _SglangState] = WeakKeyDictionary()


@cache
def loader_class() -> type:
    """An update takes no other base class."""
    return type("FastconvLoader", (SglangLoader, _default_loader()), {})


def _default_loader() -> Any:
    return import_module("sglang.srt.model_loader.loader").DefaultModelLoader


class SglangLoader:
    """The methods in which it differs from SGLang's `DefaultModelLoader`."""

    _load: _Load

    def __init__(self, load_config: Any) -> None:
        self.load_config = load_config  # The base class would refuse settings that it does not know.

    def download_model(self, model_config: Any) -> None:
        self._served(model_config.model_path, model_config, None).download()

    def _get_all_weights(self, model_config: Any, model: Any) -> Pairs:
        """For the start."""
        started, path = time.perf_counter(), model_config.model_path
        served = self._served(path, model_config, getattr(model, "allow_patterns_overrides", None))
        _running[model_config] = _SglangState(served, _head(model, model_config), path)
        with served.loading(), ExitStack() as sharing:
            checkpoint = sharing.enter_context(served.at_start().read_together(_tensor_parallel))
            reader = checkpoint.reader()
            self._load = _Load(model_config, checkpoint, reader, sharing.pop_all(), started, is_update=False)
        return chain(self._pairs(""), self._secondary_weights(model))

    def _get_weights_iterator(self, source: Any) -> Pairs:
        """For an update. The server survives an error from here with its weights untouched, so all is checked here."""
        started, config = time.perf_counter(), source.model_config
        if config not in _running:
            _running[config] = self._started_by_another_loader(source)
        running = _running[config]
        is_roll_back, running.has_failed = running.has_failed, False
        path = running.path if is_roll_back else source.model_or_path
        try:
            with running.served.loading(), ExitStack() as sharing:
                checkpoint = running.served.for_reload(path)
                if not is_roll_back:  # This rank may be the only one to roll back.
                    checkpoint = sharing.enter_context(checkpoint.read_together(_tensor_parallel))
                reader = checked_reader(checkpoint, running.headers, running.head, running.served.allows_unfilled)
                self._load = _Load(config, checkpoint, reader, sharing.pop_all(), started, is_update=True, path=path)
        except BaseException:
            config.model_path = running.model_path
            raise
        return self._pairs(source.prefix)

    def load_weights_and_postprocess(self, model: Any, weights: Pairs, target_device: Any) -> None:
        load, default = self._load, _default_loader()
        running, role = _running[load.config], _role(model, load)
        try:
            with load.sharing:
                hand_over = partial(default.load_weights_only, model, weights, target_device)
                unfilled = fill(model, load.reader, hand_over, role)
            seconds = time.perf_counter() - load.started
            if not load.is_update:  # The caller of an update may have chosen only some of its tensors.
                check_filled(load.checkpoint.source, unfilled, running.served.allows_unfilled)
                running.headers = LoadedTensors.of(load.reader, has_all_layers=_stages(model)[1] == 1)
            default.postprocess_weights(model, target_device)
        except Exception:
            running.has_failed, load.config.model_path = True, running.model_path
            raise
        running.path, running.model_path = load.path, load.config.model_path
        log.info("%s", load.checkpoint.summary(load.reader.bytes_made, seconds))

    def _served(self, name: str, model_config: Any, patterns: list[str] | None) -> Served:
        return Served(
            name,
            model_config.revision,
            model_config.hf_config.to_dict(),
            self.load_config.model_loader_extra_config or {},
            is_draft=model_config.is_draft_model,
            download_dir=self.load_config.download_dir,
            patterns=patterns,
        )

    def _started_by_another_loader(self, source: Any) -> _SglangState:
        """The config already names the update, but the server's arguments still name what it runs."""
        config, arguments = source.model_config, import_module("sglang.srt.runtime_context").get_model()
        path = config.model_path if config.is_draft_model else arguments.model_path
        return _SglangState(self._served(path, config, source.allow_patterns_overrides), _head(None, config), path)

    def _pairs(self, prefix: str) -> Pairs:
        pairs = map(_kept_in_thread, tensors_of(self._load.reader))
        if (layer := self.load_config.draft_model_idx) is not None:
            pairs = _default_loader()._filter_mtp_weights(pairs, "", layer)
        return ((prefix + name, tensor) for name, tensor in pairs)

    def _secondary_weights(self, model: Any) -> Pairs:
        """Towers and heads in other files or repositories. The server's default loader knows how to find them."""
        for source in getattr(model, "secondary_weights", ()):
            default = type(self.load_config)(download_dir=self.load_config.download_dir)
            yield from _default_loader()(default)._get_weights_iterator(source)


def _kept_in_thread(pair: tuple[str, Any]) -> tuple[str, Any]:
    setattr(pair[1], _STAYS_IN_THREAD, True)
    return pair


def _tensor_parallel() -> Any:
    return import_module("sglang.srt.runtime_context").get_parallel().tp_group


def _head(model: Any, model_config: Any) -> Head:
    return head_of(model, model_config.hf_config, model_config.is_generation and not model_config.is_draft_model)


def _stages(model: Any) -> tuple[int, int]:
    """This rank's pipeline stage, and their number. A model that cannot be divided has no such group."""
    group = getattr(model, "pp_group", None)
    return (0, 1) if group is None else (group.rank_in_group, group.world_size)


def _role(model: Any, load: _Load) -> RankRole:
    stage, stages = _stages(model)
    has_logits = _running[load.config].head is not Head.NONE and stage == stages - 1
    return RankRole(
        is_quantized=bool(load.config.quantization),
        is_draft=load.config.is_draft_model,
        computes_logits=has_logits and not load.is_update,  # An update's head was checked beforehand.
    )
