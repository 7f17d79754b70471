"""Megatron has several names for some tensors, by its version and by its layer spec.

It skips a name that it does not know, and trains on random weights. So a file holds such a tensor under every name.
In a rank's file that costs no space.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from fastconv.families.blocks import megatron as names
from fastconv.formats.base import Options
from fastconv.formats.megatron.rows import INNER, LOCAL_NORMS, NEWER_INNER, WRAPPED, has_tower, traits_of, variant
from fastconv.planning.binding import Stored
from fastconv.planning.model import Model

_FUSED = ".layer_norm_"
_GROUPED = re.compile(r"\.experts\.(linear_fc[12]\.(?:weight|bias))([0-9]+)$")
_SEQUENTIAL = re.compile(r"\.experts\.local_experts\.([0-9]+)\.(linear_fc[12]\.(?:weight|bias))$")
_OF_GPT_MODEL = re.compile(re.escape(NEWER_INNER) + r"(?!layers\.)")


def canonical_keys(model: Model, keys: Collection[str]) -> dict[str, str]:
    """The names that a table for reading has for stored tensors."""
    norms = {**LOCAL_NORMS, **variant(model, names.TE).renames}
    older, start = traits_of(model).older_names, WRAPPED if has_tower(model) else ""
    return {key: _canonical(key, norms, older) for key in keys if key.startswith(start)}


def _canonical(key: str, norms: Mapping[str, str], older: Mapping[str, str]) -> str:
    key = _with_norm_apart(key, norms)
    for new, old in older.items():
        if key.endswith(old):
            key = key.removesuffix(old) + new
    key = _OF_GPT_MODEL.sub(INNER, key)
    return _GROUPED.sub(r".experts.local_experts.\2.\1", key)


def _with_norm_apart(key: str, norms: Mapping[str, str]) -> str:
    for fused, plain in norms.items() if _FUSED in key else ():
        key = key.replace(fused, plain)
    return key


def rank_names(model: Model, options: Options, key: str) -> Iterator[str]:
    """All that a rank's file has for a key of its table."""
    keys = [key]
    if options["norm_names"] is None and not variant(model, names.LOCAL).refusal:
        keys.append(_with_norm_apart(key, variant(model, names.TE).renames))
    experts = options["expert_names"] or ("sequential" if options["norm_names"] == "local" else None)
    if experts != "sequential" and (grouped := _SEQUENTIAL.sub(r".experts.\2\1", key)) != key:
        keys = [grouped] if experts == "grouped" else [key, grouped]
    older: Mapping[str, str] = variant(model, names.PLAIN).settings.get("older_names", {})
    keys += [key.removesuffix(new) + old for new, old in older.items() if key.endswith(new)]
    for own in dict.fromkeys(keys):
        yield own
        if INNER in own:
            yield own.replace(INNER, NEWER_INNER)


def local_dist_name(key: str) -> str:
    """In `torch_dist`, the local spec names the norm before experts as if it were fused."""
    for fused, plain in LOCAL_NORMS.items():
        key = key.replace(f".{plain}", f".{fused}")
    return key


def joined_twins(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """A norm that `torch_dist` holds under the names of both specs becomes one whose chunks must agree."""
    found = dict(tensors)
    for key, stored in tensors.items():
        name = local_dist_name(key)
        if name != key and name in tensors and tensors[name].shape == stored.shape:
            found[key] = stored._replace(content=[*stored.chunks, *found.pop(name).chunks])
    return found
