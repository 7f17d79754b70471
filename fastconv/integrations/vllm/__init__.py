"""`vllm serve MODEL --load-format fastconv`: a vLLM model loader for every checkpoint that fastconv reads.

vLLM calls `register` in each of its processes, whichever loader is chosen, so nothing heavy is imported here.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastconv.errors import FastconvError, listed

if TYPE_CHECKING:
    import torch

    from fastconv.integrations.vllm.sources import Checkpoint

LOAD_FORMAT = "fastconv"

log = logging.getLogger("vllm.fastconv")  # Under vLLM's logger, so that the server prints it.


@cache
def register() -> None:
    loaders = import_module("vllm.model_executor.model_loader")
    loaders.register_model_loader(LOAD_FORMAT)(type("FastconvLoader", (Loader, loaders.BaseModelLoader), {}))
    for handler in logging.getLogger("vllm").handlers:  # Or nobody would see what a conversion warns of.
        logging.getLogger("fastconv").addHandler(handler)


class Loader:
    """The methods of a vLLM `BaseModelLoader`."""

    load_config: Any

    def download_model(self, model_config: Any) -> None:
        self._checkpoint(model_config, None).reader(model_config.hf_config.to_dict()).close()

    def load_weights(self, model: Any, model_config: Any) -> None:
        """Reads only this rank's share, straight into the parameters."""
        from fastconv.integrations.vllm.loading import load_by_table, load_lazily
        from fastconv.integrations.vllm.sources import ALLOW_UNFILLED

        checkpoint = self._checkpoint(model_config, model)
        if (reason := load_by_table(model, model_config, checkpoint)) is None:
            return
        log.info("The model's own loader chooses what this rank reads, because %s", reason)
        if unfilled := load_lazily(model, model_config, checkpoint):
            fault = f"{checkpoint.arguments['src']} leaves {listed(unfilled)} wholly or partly unfilled."
            if self._settings().get(ALLOW_UNFILLED) is not True:
                raise FastconvError(
                    f"{fault} Check that it is complete and belongs to this config. If the model does not need "
                    f'them, add {{"{ALLOW_UNFILLED}": true}} to --model-loader-extra-config.'
                )
            log.warning("%s", fault)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """For reloading in place."""
        from fastconv.integrations.vllm.loading import weights_for_reload

        return weights_for_reload(model, model_config, self._checkpoint(model_config, model))

    def _settings(self) -> dict[str, Any]:
        return dict(self.load_config.model_loader_extra_config or {})

    def _checkpoint(self, model_config: Any, model: Any) -> Checkpoint:
        from fastconv.integrations.vllm.sources import checkpoint_of

        return checkpoint_of(self._settings(), model_config, model)
