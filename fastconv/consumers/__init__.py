"""What each program that loads the output accepts."""

from __future__ import annotations

from fastconv.consumers.consumer import Consumer
from fastconv.consumers.sglang import Sglang
from fastconv.consumers.transformers import Transformers
from fastconv.consumers.vllm import Vllm
from fastconv.planning.model import Model
from fastconv.quant.module import Settings
from fastconv.structure import Structure

CONSUMERS = (Transformers, Vllm, Sglang)


def consumers_of(model: Model, structure: Structure, settings: Settings) -> list[Consumer]:
    """Those that load a folder with this `quantization_config`."""
    return [kind(model, structure, settings) for kind in CONSUMERS if settings["quant_method"] in kind.methods]
