"""A model that fastconv has no table for: its tensors, as they are. It can only go from `hf` to `hf`."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fastconv.errors import FastconvError, listed
from fastconv.io.view import Shape
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import EMBED, HEAD, HF, Config, Model
from fastconv.planning.table import Row, Table

HEADLESS = "without a head"
_CAUSAL = re.compile(r"For(CausalLM|ConditionalGeneration)$")
_HEAD_NAME = re.compile(r"head|score|classifier|qa_outputs|pool|proj|linear|dense|reward|value")


def has_other_head(config: Config) -> bool:
    """A family's table is that of its causal language model, not of a classifier on the same decoder."""
    architectures = config.get("architectures")
    return isinstance(architectures, list) and any(
        re.search("For(Sequence|Token|Question|MultipleChoice)", str(a)) for a in architectures
    )


def is_base_model(config: Config) -> bool:
    """Such a class, as `BloomModel`, has no head, and saves its keys without the prefix."""
    architectures = config.get("architectures")
    return isinstance(architectures, list) and len(architectures) == 1 and str(architectures[0]).endswith("Model")


def why_no_table(model: Model, headers: Headers) -> str:
    """What sets a sound checkpoint apart from the causal language model of its family's table; else nothing."""
    if EMBED not in model.parts or HEAD not in model.parts:
        return ""
    stored = headers.chunks[0].keys()
    rows = [row for table in (model.table, *(model.spellings or ())) for row in table.rows]
    known = tuple({f"{_top(key)}." for row in rows for key in (row.key, row.key.removeprefix(model.prefix))})
    others = [key for key in stored if not key.startswith(known) and key.endswith(".weight")]
    architectures = model.config.get("architectures")
    is_causal = isinstance(architectures, list) and any(_CAUSAL.search(str(name)) for name in architectures)
    if others and all(not is_causal or _HEAD_NAME.search(_top(key)) for key in others):
        return f"with another head ({listed(others)})"
    # Embedding models are saved from the base model, whatever class they name. Otherwise a missing head is damage.
    unprefixed = model.parts[EMBED].row.key.removeprefix(model.prefix) in stored
    saved_from_base = is_base_model(model.config) or (bool(model.prefix) and unprefixed)
    has_head = model.tied or any(row.key in stored for row in rows if row.part == HEAD)
    return HEADLESS if saved_from_base and not has_head else ""


def _top(key: str) -> str:
    return key.partition(".")[0]


def rows_as_found(shapes: Mapping[str, Shape], origin: str) -> tuple[list[Row], dict[str, int]]:
    """A row for each tensor, whose part is named after its key, and the lengths of their axes."""
    rows = []
    sizes: dict[str, int] = {}
    for key, shape in shapes.items():
        if "{" in key or "}" in key:
            raise FastconvError(f"{origin}: the name {key} holds a brace, which fastconv does not support.")
        axes = {f"axis{number}_{size}": size for number, size in enumerate(shape)}
        sizes |= axes
        rows.append(Row(key, key, " ".join(axes), values=() if 0 in shape else None))
    return rows, sizes


def describe(config: Config, headers: Headers, why_untabled: str = "") -> Model:
    rows, sizes = rows_as_found(headers.chunks[0], headers.origin)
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
        untabled=True,
        asks_transformers=True,
        why_untabled=why_untabled,
    )
