"""The two ways into one of vLLM's models: by the `vllm` format's table, or by the model's own `load_weights`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from fastconv.errors import FastconvError, TargetMismatch, listed
from fastconv.families import families_named_by
from fastconv.integrations.vllm import checks
from fastconv.integrations.vllm.sources import Checkpoint
from fastconv.lazy_tensors.guard import guarded
from fastconv.lazy_tensors.reader import Reader
from fastconv.lazy_tensors.tensor import LazyTensor, lazy_tensor
from fastconv.loading import load_into

Pairs = Iterator[tuple[str, torch.Tensor]]


def load_by_table(model: Any, model_config: Any, checkpoint: Checkpoint) -> str | None:
    """Spares the server's Python for each tensor. Returns why it does not apply, and has then written nothing."""
    config, distributed = model_config.hf_config.to_dict(), import_module("vllm.distributed")
    tp, pp = distributed.get_tp_group(), distributed.get_pp_group()
    if model_config.quantization:
        return f"the model is quantized with {model_config.quantization}."
    if model_config.runner_type != "generate" or getattr(model, "secondary_weights", None):
        return "the model is more or less than its checkpoint."
    if not any(families_named_by(config)):
        return f"fastconv has no table for {config.get('model_type')}."
    if tp.world_size > 1 and config.get("model_type") == "phi3":
        return "vLLM has two ways to split Phi-3's MLP, with the same names and shapes."
    try:
        load_into(
            dict(model.named_parameters(remove_duplicate=False)),
            **checkpoint.arguments,
            to="vllm",
            config=config,  # So that the checkpoint is checked against the model that was built.
            options={"version": import_module("vllm").__version__},
            tp=tp.world_size,
            tp_rank=tp.rank_in_group,
            pp=pp.world_size,
            pp_rank=pp.rank_in_group,
        )
    except TargetMismatch as error:  # Any other fault is the checkpoint's, and the server might not notice it.
        return str(error)
    return None


def load_lazily(model: Any, model_config: Any, checkpoint: Checkpoint) -> list[str]:
    """Returns the parameters that were left unfilled."""
    reader, coverage = checkpoint.reader(model_config.hf_config.to_dict()), checks.Coverage(model)
    with guarded(reader) as guard:
        guard.on_write = coverage.note
        loaded = model.load_weights(chain(_tensors(reader), _secondary_weights(model, model_config, checkpoint)))
        _replace_lazy_attributes(model)
    _check_casts(reader)
    if _computes_logits(model_config) and (checks.has_tied_head(model) or not checks.has_used_head(reader)):
        checks.check_head_is_spare(reader)
    return coverage.unfilled(loaded, model_config)


def weights_for_reload(model: Any, model_config: Any, checkpoint: Checkpoint) -> Pairs:
    """The server goes on using these after the last, so there is no block: each copy is made at once."""
    reader = checkpoint.reader(model_config.hf_config.to_dict())
    is_tied = getattr(model_config.hf_config, "tie_word_embeddings", False) or checks.has_tied_head(model)
    if _computes_logits(model_config) and is_tied:
        checks.check_head_is_spare(reader)

    def pairs() -> Pairs:
        try:
            yield from _tensors(reader)
        finally:
            reader.close()
        _check_casts(reader)

    return chain(pairs(), _secondary_weights(model, model_config, checkpoint))


def _tensors(reader: Reader) -> Pairs:
    """Sorted, as in a safetensors file: the server takes a module's tensors together."""
    return ((key, lazy_tensor(reader, reader.outputs[key])) for key in sorted(reader.outputs))


def _secondary_weights(model: Any, model_config: Any, checkpoint: Checkpoint) -> Pairs:
    """Towers and heads in other files or repositories. The server's default loader knows how to find them."""
    for source in getattr(model, "secondary_weights", ()):
        loaders = import_module("vllm.model_executor.model_loader")
        loader = loaders.DefaultModelLoader(import_module("vllm.config").LoadConfig())
        beside = Path(str(checkpoint.arguments["src"])).expanduser()
        # A file that belongs beside the main weights was trained with those that are really loaded.
        if source.model_or_path == model_config.model and _holds(beside, source):
            source = dataclasses.replace(source, model_or_path=str(beside))
        yield from loader._get_weights_iterator(source)


def _holds(folder: Path, source: Any) -> bool:
    if not source.subfolder and not source.allow_patterns_overrides:
        return False
    patterns = source.allow_patterns_overrides or ["*"]
    return any(any((folder / (source.subfolder or "")).glob(pattern)) for pattern in patterns)


def _replace_lazy_attributes(model: Any) -> None:
    """A loader may keep a tensor instead of copying it, and kernels need its memory."""
    for module in model.modules():
        for attributes in (vars(module), module._buffers):
            lazy = {name: value for name, value in attributes.items() if isinstance(value, LazyTensor)}
            attributes.update({name: value.shared() for name, value in lazy.items()})


def _check_casts(reader: Reader) -> None:
    if reader.overflowed:
        raise FastconvError(
            f"{listed(sorted(reader.overflowed))} has values too large for the server's dtype. Use --dtype bfloat16."
        )


def _computes_logits(model_config: Any) -> bool:
    if getattr(model_config.multimodal_config, "mm_encoder_only", False):
        return False
    group = import_module("vllm.distributed").get_pp_group()
    return bool(model_config.runner_type == "generate" and group.rank_in_group == group.world_size - 1)
