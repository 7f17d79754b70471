"""Checks a reload from its headers. A server that meets a fault halfway is left with no model at all."""

from __future__ import annotations

import re
from typing import NamedTuple

from fastconv.errors import FastconvError, listed
from fastconv.integrations import heads
from fastconv.integrations.checkpoint import ServedCheckpoint
from fastconv.integrations.filling import check_filled
from fastconv.integrations.heads import Head
from fastconv.io.dtypes import CASTABLE
from fastconv.lazy_tensors.reader import Reader
from fastconv.planning.plan import Output

_DERIVED = re.compile(r"\.(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|attn\.bias)$")
_EXPERT = re.compile(r"(?<=experts\.)[0-9]+")


class LoadedTensors(NamedTuple):
    """The tensors that a model was filled from. Others of the same names, shapes and kinds fill it just as well."""

    kinds: dict[str, str]
    needed: set[str]

    @classmethod
    def of(cls, reader: Reader, has_all_layers: bool) -> LoadedTensors:
        """Every rank must come to the same verdict. So a tensor counts if another stage or rank may have used it."""
        used = {_EXPERT.sub("", key) for key in reader.used}
        needed = {key for key in reader.outputs if not has_all_layers or _EXPERT.sub("", key) in used}
        kinds = {key: _kind(output) for key, output in reader.outputs.items()}
        return cls(kinds, {key for key in needed if not _DERIVED.search(key)})

    def missing_from(self, reader: Reader, is_tied: bool) -> list[str]:
        return sorted(key for key in self.needed - reader.outputs.keys() if not (is_tied and heads.HEAD.search(key)))

    def misfits_in(self, reader: Reader, is_tied: bool) -> list[str]:
        found = []
        for key, output in reader.outputs.items():
            if _DERIVED.search(key) or (is_tied and heads.HEAD.search(key)):
                continue
            if key not in self.kinds:
                found.append(f"{key}, which is new")
            elif _kind(output) != self.kinds[key]:
                found.append(f"{key} as {_kind(output)} instead of {self.kinds[key]}")
        return found


def _kind(output: Output) -> str:
    return f"{'floats' if output.dtype in CASTABLE else output.dtype} {list(output.shape)}"


def checked_reader(
    checkpoint: ServedCheckpoint, started: LoadedTensors | None, head: Head, allows_unfilled: bool
) -> Reader:
    """Opens a checkpoint that is to replace a model's weights, or raises.

    started: None if the model was filled in another way.
    """
    is_tied = head is Head.TIED
    reader = checkpoint.as_stored() if started else None
    if started is None or reader is None or not _fits(reader, started, is_tied):
        reader = _by_its_family(checkpoint, reader, allows_unfilled)
    if started and not reader.is_complete:
        if misfits := started.misfits_in(reader, is_tied):
            raise FastconvError(f"{checkpoint.source} does not fit the running model: it has {listed(misfits)}.")
        check_filled(checkpoint.source, started.missing_from(reader, is_tied), allows_unfilled)
    if is_tied:
        heads.check_head_is_spare(reader)
    elif head is Head.OWN and reader.is_complete and not any(map(heads.HEAD.search, reader.outputs)):
        raise FastconvError(f"{checkpoint.source} has a tied head, and the running model has one of its own.")
    return reader


def _fits(reader: Reader, started: LoadedTensors, is_tied: bool) -> bool:
    return not started.missing_from(reader, is_tied) and not started.misfits_in(reader, is_tied)


def _by_its_family(checkpoint: ServedCheckpoint, stored: Reader | None, allows_unfilled: bool) -> Reader:
    """A family's table checks every name and shape against the config, however the tensors are spelled."""
    try:
        converted = checkpoint.converted()
    except FastconvError:
        if stored is None or not allows_unfilled:
            raise
        return stored
    return converted if converted.is_complete or stored is None else stored
