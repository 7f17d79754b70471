"""A transformers model as a target. In memory its parameters may be renamed, stacked or split, by its own rules."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from fastconv.errors import FastconvError, TargetMismatch, listed
from fastconv.io.dtypes import CASTABLE, FP32
from fastconv.planning.model import Model
from fastconv.planning.plan import Copy, Output
from fastconv.run.to_tensors import parameters
from fastconv.run.to_tensors.filling import TensorRunner
from fastconv.run.to_tensors.parameters import Parameter
from fastconv.run.to_tensors.tensors import dtype_of
from fastconv.structure.routes import Routes

# These leave each stored tensor whole, one after another. So the engine can put them straight into place.
_JOINS = (
    [("MergeModulelist", 0)],
    [("MergeModulelist", 0), ("Concatenate", 1)],
    [("Concatenate", 0)],
)
_DERIVED = (".inv_freq", ".position_ids", ".token_type_ids", "_cached", ".attn.bias", ".masked_bias")


@dataclass
class Rearrangement:
    """Stored tensors that one of transformers' converters turns into the parameters `names`."""

    model: Any
    converter: Any
    names: tuple[str, ...]
    sources: dict[str, list[Output]] = field(default_factory=lambda: defaultdict(list))  # By the pattern they match.

    @property
    def outputs(self) -> list[Output]:
        return [output for outputs in self.sources.values() for output in outputs]

    def joined(self, shape: tuple[int, ...]) -> Output | None:
        """The parameter as one output, if it is just the stored tensors in a row."""
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in self.converter.operations]
        if steps not in _JOINS:
            return None
        columns = [self.sources[pattern] for pattern in self.converter.source_patterns if pattern in self.sources]
        rows = zip(*columns, strict=True) if steps[0] == ("MergeModulelist", 0) else columns
        copies: list[Copy] = []
        start = 0
        for output in (output for row in rows for output in row):
            copies += [copy._replace(target=copy.target + start) for copy in output.copies]
            start += prod(output.shape)
        return Output(self.names[0], self.outputs[0].dtype, shape, tuple(copies))

    def convert(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """transformers' own result, from a tensor for each of `outputs`."""
        converter, given = deepcopy(self.converter), iter(tensors)
        for pattern, outputs in self.sources.items():
            for output in outputs:
                converter.add_tensor(self.names[0], output.key, pattern, next(given))
        made = converter.convert(self.names[0], model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        keys = listed([output.key for output in self.outputs])
        if any(output.dtype not in CASTABLE or output.quantized_from for output in self.outputs):
            raise FastconvError(f"transformers rearranges {keys} as it loads, so they must be bf16, fp16 or fp32.")
        empty = [torch.empty(output.shape, device="meta") for output in self.outputs]
        try:
            return {name: tuple(tensor.shape) for name, tensor in self.convert(empty).items()}
        except (RuntimeError, ValueError) as error:
            raise TargetMismatch(f"{keys} cannot be made into {self.names[0]}: {error}") from None

    def fill(self, targets: Sequence[Parameter], runner: TensorRunner) -> None:
        """Holds the tensors in memory on the way."""
        dtype = dtype_of(targets[0].tensor, self.names[0])
        sources = [output._replace(dtype=dtype if dtype in CASTABLE else FP32) for output in self.outputs]
        made = self.convert(runner.make(sources))
        outputs = [Output.of(name, runner.view_of(name, tensor, {})) for name, tensor in made.items()]
        parameters.match(targets, outputs, set(), runner)
        parameters.fill(targets, runner, None)


@dataclass
class Matching:
    """Parameters, and the outputs that are to fill them by name.

    spare: Keys of `outputs` that need not have a parameter.
    deferred: Further parameters, which only transformers can make, with what makes them.
    """

    parameters: list[Parameter]
    outputs: list[Output]
    spare: set[str] = field(default_factory=set)
    deferred: list[tuple[Rearrangement, list[Parameter]]] = field(default_factory=list)


def is_needed(target: object, stored: Matching, model: Model) -> bool:
    """Only for a transformers model, and not if a family's table already gives its names and shapes."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(target, modeling.PreTrainedModel):
        return False
    shapes = {name: parameter.shape for parameter in stored.parameters for name in parameter.names}
    return model.generic or shapes != {output.key: output.shape for output in stored.outputs}


def in_memory(model: Any, stored: Matching) -> Matching:
    """The same, with the outputs as the transformers `model` holds them."""
    by_name = {name: parameter for parameter in stored.parameters for name in parameter.names}
    outputs, groups = _routed(model, stored.outputs)
    deferred = []
    for group in groups:
        shapes = group.shapes()
        for name, shape in shapes.items():
            if name not in by_name:
                raise TargetMismatch(f"the target has no place for {name}. Check the config.")
            parameters.check_shape(by_name[name], name, shape)
        if joined := group.joined(shapes[group.names[0]]):
            outputs.append(joined)
        else:
            deferred.append((group, [by_name[name] for name in shapes]))
    outputs += list(_tied_copies(model, outputs))
    given = {by_name.get(output.key) for output in outputs}
    later = {parameter for _, targets in deferred for parameter in targets}
    direct = [p for p in stored.parameters if p in given or not (p in later or _may_be_absent(model, p))]
    spare = {output.key for output in outputs if output.key not in by_name and _is_spare(model, output.key)}
    return Matching(direct, outputs, spare, deferred)


def _routed(model: Any, stored: Sequence[Output]) -> tuple[list[Output], list[Rearrangement]]:
    """The outputs that are at most renamed, and the others in groups."""
    routes, renamed = Routes(model), []
    groups: dict[tuple[str, ...], Rearrangement] = {}
    for output in stored:
        route = routes.route(output.key)
        if route.pattern is None:
            renamed.append(output._replace(key=route.names[0] if route.names else routes.renamed(output.key)))
            continue
        if route.names not in groups:
            groups[route.names] = Rearrangement(model, route.converter, route.names)
        groups[route.names].sources[route.pattern].append(output)
    for group in groups.values():
        for outputs in group.sources.values():
            outputs.sort(key=lambda output: _natural_order(output.key))
    return renamed, list(groups.values())


def _may_be_absent(model: Any, parameter: Parameter) -> bool:
    """Whether the model made it from its config, and expects no checkpoint to hold it."""
    patterns = model._keys_to_ignore_on_load_missing or ()
    return not parameter.tensor.is_meta and any(re.search(pattern, parameter.names[0]) for pattern in patterns)


def _natural_order(key: str) -> list[tuple[int, str]]:
    """Expert 10 follows expert 9."""
    return [(len(word) if word.isdigit() else 0, word) for word in re.split(r"(\d+)", key)]


def _tied_copies(model: Any, outputs: Sequence[Output]) -> Iterator[Output]:
    """A model that was built without weights may have lost its ties."""
    by_name = {output.key: output for output in outputs}
    for copy, original in getattr(model, "all_tied_weights_keys", {}).items():
        if copy not in by_name and original in by_name:
            yield by_name[original]._replace(key=copy)


def _is_spare(model: Any, name: str) -> bool:
    """Buffers that follow from the config, layers for speculation, and the head of a model that is loaded without."""
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    if name.endswith(_DERIVED) or any(re.search(pattern, name) for pattern in ignored):
        return True
    config = model.config.get_text_config()
    for extra in range(getattr(config, "num_nextn_predict_layers", None) or 0):
        if f"layers.{config.num_hidden_layers + extra}." in name:
            return True
    first = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
    return model.base_model is model and not hasattr(model, first)
