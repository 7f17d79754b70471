"""A model that fastconv has no table for: its tensors, as they are. It can only go from `hf` to `hf`."""

from __future__ import annotations

import re

from fastconv.errors import FastconvError
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import HF, Config, Model
from fastconv.planning.table import Row, Table

# In these models the attention and MLP layers are Conv1D, whose weights are stored [in, out].
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")


def has_other_head(config: Config) -> bool:
    """A family's table is that of its causal language model, not of a classifier on the same decoder."""
    architectures = config.get("architectures")
    return isinstance(architectures, list) and any(
        re.search("For(Sequence|Token|Question)", str(a)) for a in architectures
    )


def is_base_model(config: Config) -> bool:
    """Such a class, as `BloomModel`, has no head, and saves its keys without the prefix."""
    architectures = config.get("architectures")
    return isinstance(architectures, list) and len(architectures) == 1 and str(architectures[0]).endswith("Model")


def is_headless(model: Model, headers: Headers) -> bool:
    """Only a base model may be: for any other class, a missing head is damage."""
    heads = [row.key for row in model.table.rows if row.unless_tied and row.part not in model.ties]
    return is_base_model(model.config) and any(key not in headers.chunks[0] for key in heads)


def is_conv1d(config: Config, module: str) -> bool:
    return config.get("model_type") in _CONV1D_MODELS and module.rpartition(".")[2] in _CONV1D_LAYERS


def describe(config: Config, headers: Headers, unsupported_reason: str = "") -> Model:
    rows = []
    sizes: dict[str, int] = {}
    for key, shape in headers.chunks[0].items():
        if "{" in key or "}" in key:
            raise FastconvError(f"{headers.origin}: the name {key} holds a brace, which fastconv does not support.")
        axes = {f"axis{number}_{size}": size for number, size in enumerate(shape)}
        sizes |= axes
        rows.append(Row(key, key, " ".join(axes), values=() if 0 in shape else None))
    if not rows:
        raise FastconvError(f"{headers.origin}: it holds no tensors.")
    name = config["architectures"][0] if has_other_head(config) else config.get("_class_name", config.get("model_type"))
    table = Table(rows)
    return Model(
        str(name or "unknown"),
        config,
        sizes,
        table,
        tables={HF: table},
        generic=True,
        unsupported_reason=unsupported_reason,
    )
