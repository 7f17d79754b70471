"""Megatron has several names for some tensors, by its version and by its layer spec.

It skips a name that it does not know, and trains on random weights. So a file holds such a tensor under every name.
In a rank's file that costs no space.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from fastconv.families.dialects import InMegatron
from fastconv.formats.base import Options
from fastconv.formats.megatron.rows import (
    INNER,
    LOCAL_NORMS,
    NEWER_INNER,
    WRAPPED,
    dialect_of,
    fused_names,
    has_tower,
    local_dist_name,
)
from fastconv.planning.binding import Stored
from fastconv.planning.model import Model

_FUSED = ".layer_norm_"
_GROUPED = re.compile(r"\.experts\.(linear_fc[12]\.(?:weight|bias))([0-9]+)$")
_SEQUENTIAL = re.compile(r"\.experts\.local_experts\.([0-9]+)\.(linear_fc[12]\.(?:weight|bias))$")
_OF_GPT_MODEL = re.compile(re.escape(NEWER_INNER) + r"(?!layers\.)")


def canonical_keys(model: Model, keys: Collection[str]) -> dict[str, str]:
    """The names that a table for reading has for stored tensors."""
    dialect, start = dialect_of(model), WRAPPED if has_tower(model) else ""
    norms = LOCAL_NORMS | fused_names(dialect.fused_norms)
    return {key: _canonical(key, norms, dialect.older_names) for key in keys if key.startswith(start)}


def _canonical(key: str, norms: Mapping[str, str], older: Mapping[str, str]) -> str:
    if _FUSED in key:
        key = _with_norm_apart(key, norms)
    for new, old in older.items():
        if key.endswith(old):
            key = key.removesuffix(old) + new
    key = _OF_GPT_MODEL.sub(INNER, key)
    return _GROUPED.sub(r".experts.local_experts.\2.\1", key)


def _with_norm_apart(key: str, norms: Mapping[str, str]) -> str:
    for fused, plain in norms.items():
        key = key.replace(fused, plain)
    return key


def rank_names(dialect: InMegatron, options: Options, key: str) -> Iterator[str]:
    """All that a rank's file has for a key of its table."""
    keys = [key]
    if options["norm_names"] is None and dialect.has_local_spec and _FUSED in key:
        keys.append(_with_norm_apart(key, fused_names(dialect.fused_norms)))
    experts = options["expert_names"] or ("sequential" if options["norm_names"] == "local" else None)
    if experts != "sequential" and (grouped := _SEQUENTIAL.sub(r".experts.\2\1", key)) != key:
        keys = [grouped] if experts == "grouped" else [key, grouped]
    keys += [key.removesuffix(new) + old for new, old in dialect.older_names.items() if key.endswith(new)]
    for own in dict.fromkeys(keys):
        yield own
        if INNER in own:
            yield own.replace(INNER, NEWER_INNER)


def joined_twins(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """A norm that `torch_dist` holds under the names of both specs becomes one whose chunks must agree."""
    found = dict(tensors)
    for key, stored in tensors.items():
        name = local_dist_name(key)
        if name != key and name in tensors and tensors[name].shape == stored.shape:
            found[key] = stored._replace(content=[*stored.chunks, *found.pop(name).chunks])
    return found
