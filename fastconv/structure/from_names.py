"""The last resort: a model's structure as its tensors' names suggest it."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fastconv.io.view import Shape
from fastconv.planning.model import Config
from fastconv.structure.structure import Kind, Structure, experts_of, module_of

_IN_BLOCK = re.compile(r"\.[0-9]+\.")
_EMBEDDING = re.compile(r"embed|(^|_)emb$|relative_attention_bias|^w[tp]e$", re.IGNORECASE)
_NORM = re.compile(r"norm|^ln", re.IGNORECASE)
_ROUTER = re.compile(r"router|(^|\.)(gate|gating|shared_expert_gate|wg)(\.|$)")
_ONE_EXPERT = re.compile(r"(^|\.)experts\.[0-9]+\.")
_HEADS = ("lm_head", "embed_out", "head")
_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")  # GPT-2's names. Some of its heirs use them for linear layers.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "btlm", "jais")


def is_router(module: str) -> bool:
    return _ROUTER.search(module) is not None


def in_block(module: str) -> bool:
    """Whether it lies inside a numbered layer."""
    return _IN_BLOCK.search(f".{module}") is not None


def kind_by_name(key: str, shape: Shape) -> Kind:
    module = module_of(key)
    last = module.rpartition(".")[2]
    if len(shape) == 3 and experts_of(module):
        return Kind.STACKED_EXPERTS
    if len(shape) != 2 or not key.endswith(".weight") or _NORM.search(last):
        return Kind.OTHER
    if last in _HEADS:
        return Kind.HEAD
    if _EMBEDDING.search(last):
        return Kind.EMBEDDING
    if is_router(module):
        return Kind.ROUTER
    return Kind.EXPERT if _ONE_EXPERT.search(key) else Kind.LINEAR


def conv1d_weights(config: Config) -> tuple[str, ...]:
    """How the keys of the model's Conv1D weights end."""
    return tuple(f".{name}.weight" for name in _CONV1D) if config.get("model_type") in _CONV1D_MODELS else ()


def guess(config: Config, shapes: Mapping[str, Shape], doubt: str) -> Structure:
    kinds = {key: kind_by_name(key, shape) for key, shape in shapes.items()}
    kinds |= {key: Kind.CONV1D for key in kinds if key.endswith(conv1d_weights(config))}
    ties = {}
    embeddings = [key for key, kind in kinds.items() if kind is Kind.EMBEDDING]
    if embeddings and Kind.HEAD not in kinds.values() and config.get("tie_word_embeddings", True):
        ties["lm_head.weight"] = max(embeddings, key=lambda key: shapes[key][0])
        kinds["lm_head.weight"] = Kind.HEAD
    linears = {module_of(key) for key, kind in kinds.items() if kind in (Kind.LINEAR, Kind.HEAD)}
    return Structure("names", shapes, kinds, ties, linears=linears, doubt=doubt)
