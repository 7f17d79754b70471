"""The quick way into one of vLLM's models: by the `vllm` format's table, with none of its Python for each tensor."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from typing import Any

from fastconv.arguments import Origin
from fastconv.errors import FastconvError, NotAccepted, TargetMismatch
from fastconv.families import families_named_by
from fastconv.integrations.checkpoint import ServedCheckpoint
from fastconv.loading import load_into


def load_by_table(model: Any, model_config: Any, checkpoint: ServedCheckpoint) -> str | None:
    """Returns why the table does not apply, and has then written nothing."""
    config, distributed = model_config.hf_config.to_dict(), import_module("vllm.distributed")
    tp, pp = distributed.get_tp_group(), distributed.get_pp_group()
    if model_config.quantization:
        return f"the model is quantized with {model_config.quantization}."
    if model_config.runner_type != "generate" or getattr(model, "secondary_weights", None):
        return "the model is more or less than its checkpoint."
    if checkpoint.patterns:
        return f"the model is read from {', '.join(checkpoint.patterns)}."
    family = next(families_named_by(config), None)
    if family is None or (family.sample and family.sample_model.asks_transformers):
        return f"fastconv has no table for {config.get('model_type')} in vLLM."
    if tp.world_size > 1 and config.get("model_type") == "phi3":
        return "vLLM has two ways to split Phi-3's MLP, with the same names and shapes."
    try:
        load_into(
            dict(model.named_parameters(remove_duplicate=False)),
            checkpoint.path,
            **checkpoint.keywords,
            to="vllm",
            options={"version": import_module("vllm").__version__},
            tp=tp.world_size,
            tp_rank=tp.rank_in_group,
            pp=pp.world_size,
            pp_rank=pp.rank_in_group,
        )
    except TargetMismatch as error:
        return str(error)
    except FastconvError as error:
        if _only_the_server_reads(checkpoint, error):
            return str(error)
        raise  # The fault is the checkpoint's, and the server might not notice it.
    _report_as_loaded(model)
    return None


def _only_the_server_reads(checkpoint: ServedCheckpoint, error: FastconvError) -> bool:
    """Such as a folder whose files have unusual names, or that holds tensors which the model skips."""
    if not checkpoint.is_plain:
        return False
    with suppress(FastconvError):
        Origin(checkpoint.path, config=checkpoint.keywords.get("config")).open(None, None)
        if not isinstance(error, NotAccepted):
            return False
    return checkpoint.as_stored() is not None


def _report_as_loaded(model: Any) -> None:
    """Where vLLM reloads directly, it requires of each update what `load_weights` reported at the start."""
    with suppress(ImportError):
        direct = import_module("vllm.model_executor.model_loader.reload.direct")
        for name, _ in model.named_parameters():
            direct.mark_loaded(model, name)
