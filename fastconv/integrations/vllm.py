"""`vllm serve MODEL --load-format fastconv`: a vLLM model loader for every checkpoint that fastconv reads.

vLLM calls `register` in each of its processes, whichever loader is chosen, so nothing heavy is imported here.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import fastconv
from fastconv.errors import FastconvError, TargetMismatch
from fastconv.integrations.stub import read_pointer
from fastconv.pipeline.hub import locate
from fastconv.quant.settings import QUANTIZATION

if TYPE_CHECKING:
    import torch

LOAD_FORMAT = "fastconv"
_SETTINGS = ("src", "source", "src_options", "lora", "threads", "max_memory")

log = logging.getLogger("vllm.fastconv")  # Under vLLM's logger, so that the server prints it.


@cache
def register() -> None:
    loaders = import_module("vllm.model_executor.model_loader")
    loaders.register_model_loader(LOAD_FORMAT)(type("FastconvLoader", (Loader, loaders.BaseModelLoader), {}))


class Loader:
    """The methods of a vLLM `BaseModelLoader`."""

    load_config: Any

    def download_model(self, model_config: Any) -> None:
        self._arguments(model_config)

    def load_weights(self, model: Any, model_config: Any) -> None:
        """Reads only this rank's share, straight into the parameters, if they are laid out as the `vllm` format."""
        arguments, rank = self._arguments(model_config), _rank()
        if model_config.quantization:
            reason = f"the model is quantized with {model_config.quantization}."
        elif rank["tp"] > 1 and arguments["config"].get("model_type") == "phi3":
            reason = "vLLM has two ways to split Phi-3's MLP, with the same names and shapes."
        else:
            try:
                fastconv.load_into(dict(model.named_parameters(remove_duplicate=False)), **arguments, **rank)
            except TargetMismatch as error:  # Streaming would hide other faults, such as a head that is not tied.
                reason = str(error)
            else:
                return
        weights = fastconv.stream(to="hf", **arguments)
        log.warning("Reading whole tensors for vLLM to split, which is slower, because %s", reason)
        model.load_weights(weights)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """For reloading in place."""
        return fastconv.stream(to="hf", **self._arguments(model_config))

    def _arguments(self, model_config: Any) -> dict[str, Any]:
        """The server's config is passed on, so that the checkpoint is checked against the model that was built."""
        given, config = dict(self.load_config.model_loader_extra_config or {}), model_config.hf_config.to_dict()
        if unknown := [name for name in given if name not in _SETTINGS]:
            raise FastconvError(
                f"--model-loader-extra-config: fastconv has no setting {unknown[0]}. It has: {', '.join(_SETTINGS)}."
            )
        if "src" in given and config.get(QUANTIZATION):  # vLLM would take unquantized weights for codes.
            raise FastconvError(
                "the src setting needs a model with an unquantized config. Use `fastconv stub` instead."
            )
        if "src" not in given:
            path = locate(model_config.model_weights or model_config.model, model_config.revision)
            given = (read_pointer(path) or {"src": path}) | given
        return given | {"config": config}


def _rank() -> dict[str, Any]:
    distributed = import_module("vllm.distributed")
    tp, pp = distributed.get_tp_group(), distributed.get_pp_group()
    return {
        "to": "vllm",
        "options": {"version": import_module("vllm").__version__},
        "tp": tp.world_size,
        "tp_rank": tp.rank_in_group,
        "pp": pp.world_size,
        "pp_rank": pp.rank_in_group,
    }
