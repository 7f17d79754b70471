"""Two diffusers pipelines are the same only if all their models are."""

from __future__ import annotations

from fastconv.io.dtypes import FP32
from fastconv.pipeline.components import other_models
from fastconv.pipeline.source import Opened, open_checkpoint
from fastconv.planning.model import HF
from fastconv.verify.comparison import Comparison, Discrepancy, PlainRunner, compare


def compare_other_components(a: Opened, b: Opened, runner: PlainRunner, result: Comparison) -> None:
    """Adds to `result`, which is that of their main components, if both are pipelines."""
    first, second = other_models(a), other_models(b)
    if first is None or second is None:
        return
    result.differences += [Discrepancy(name, "only one has it") for name in sorted(first.keys() ^ second.keys())]
    for name in sorted(first.keys() & second.keys()):
        one, other = (open_checkpoint(side[name], HF, None, {}, runner.same, FP32) for side in (first, second))
        found = compare(one, other, runner)
        result.tensors += found.tensors
        result.settings += [entry._replace(field=f"{name}/{entry.field}") for entry in found.settings]
        result.differences += [entry._replace(tensor=f"{name}/{entry.tensor}") for entry in found.differences]
        result.approximations += [entry._replace(tensor=f"{name}/{entry.tensor}") for entry in found.approximations]
