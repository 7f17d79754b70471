"""A server ignores a stored head if its model uses the embedding instead. That is right only if they are equal."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import Any

from fastconv.errors import FastconvError
from fastconv.lazy_tensors.reader import Reader
from fastconv.structure.ties import shared_names

HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$|^output\.weight$")


class Head(Enum):
    """How a model makes logits, on whichever of its stages."""

    NONE = auto()
    TIED = auto()
    OWN = auto()


def head_of(model: Any, config: Any, has_logits: bool) -> Head:
    """`model` is None if only its config is at hand."""
    if not has_logits:
        return Head.NONE
    is_tied = getattr(config, "tie_word_embeddings", False) or (model is not None and has_tied_head(model))
    return Head.TIED if is_tied else Head.OWN


def has_tied_head(model: Any) -> bool:
    return any(HEAD.search(name) for names in shared_names(model) for name in names)


def has_used_head(reader: Reader) -> bool:
    return any(HEAD.search(key) for key in reader.used)


def check_head_is_spare(reader: Reader) -> None:
    """For a model that computes its logits with its embedding."""
    heads = [output for key, output in reader.outputs.items() if HEAD.search(key)]
    for head in sorted(heads, key=lambda output: len(output.key))[:1]:  # Any others belong to a tower.
        alike = [output for key, output in reader.outputs.items() if output.shape == head.shape and key != head.key]
        if alike and not any(reader.same(head, other) for other in alike):
            raise FastconvError(
                f"{head.key} differs from the embedding, but the server would use the embedding in its place. "
                "Set tie_word_embeddings to false in the server's config."
            )
