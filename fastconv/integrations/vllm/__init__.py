"""`vllm serve MODEL --load-format fastconv`: a vLLM model loader for every checkpoint that fastconv reads.

vLLM calls `register` in each of its processes, whichever loader is chosen, so nothing heavy is imported here.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastconv.errors import FastconvError
from fastconv.integrations import LOAD_FORMAT, check_release
from fastconv.integrations.vllm.urls import accept_urls

if TYPE_CHECKING:
    import torch

OLDEST = "0.30.0"

log = logging.getLogger("vllm.fastconv")  # Under vLLM's logger, so that the server prints it.


@cache
def register() -> None:
    loaders = import_module("vllm.model_executor.model_loader")
    if not hasattr(loaders, "register_model_loader"):  # Raising would also stop servers that use another loader.
        try:
            _check_release()
        except FastconvError as error:
            log.warning("%s", error)
        return
    loaders.register_model_loader(LOAD_FORMAT)(type("FastconvLoader", (VllmLoader, loaders.BaseModelLoader), {}))
    if arguments := sys.modules.get("vllm.engine.arg_utils"):  # A process without it parses no arguments.
        accept_urls(arguments.EngineArgs)
    for handler in logging.getLogger("vllm").handlers:  # Or nobody would see what a conversion warns of.
        logging.getLogger("fastconv").addHandler(handler)


def _check_release() -> None:
    check_release("vLLM", import_module("vllm").__version__, OLDEST)


class VllmLoader:
    """The methods of a vLLM `BaseModelLoader`."""

    def __init__(self, load_config: Any) -> None:
        _check_release()
        self.load_config = load_config

    def download_model(self, model_config: Any) -> None:
        from fastconv.integrations.vllm.loading import download

        download(model_config, self.load_config)

    def load_weights(self, model: Any, model_config: Any) -> None:
        """Reads only this rank's share, straight into the parameters."""
        from fastconv.integrations.vllm.loading import load

        if reason := load(model, model_config, self.load_config):
            log.info("The model's own loader chose what this rank read, because %s", reason)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """For reloading in place. It raises at once, before the server has begun to take its model apart."""
        from fastconv.integrations.vllm.loading import weights_for_reload

        return weights_for_reload(model, model_config, self.load_config)
