"""Planning leaves an opened source as it is, so that one can serve several targets."""

from copy import deepcopy

import pytest

import fastconv
from fastconv.arguments import Origin, make_request
from fastconv.pipeline.target import plan_files
from tests.support.checkpoints import DATA


def planned(opened, to, quant=None):
    return plan_files(opened, make_request({"to": to, "quant": quant}))


def tensors(plan):
    return [(output.key, output.dtype, output.shape) for file in plan.tensor_files for output in file.outputs]


@pytest.mark.parametrize(("to", "quant"), [("hf", "fp8"), ("megatron", None)])
def test_a_second_target_is_planned_as_if_it_were_the_first(to, quant):
    source = DATA / "qwen3-next/hf"
    opened = Origin(source).open(None, None)
    model, notes = opened.weights.model, deepcopy(opened.notes)

    first = planned(opened, to, quant)
    second = planned(opened, "hf")

    assert opened.weights.model is model and opened.notes == notes
    assert first.notes != second.notes
    alone = fastconv.plan(source, "hf")
    assert (tensors(second), second.notes) == (tensors(alone), alone.notes)
