"""A transformers model as a target. In memory its parameters may be renamed, stacked or split, by its own rules."""

from __future__ import annotations

import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from math import prod
from operator import mul
from typing import Any

import torch

from fastconv.errors import FastconvError, TargetMismatch, listed
from fastconv.io.dtypes import CASTABLE, FP32
from fastconv.io.view import Shape, dense_strides
from fastconv.planning.model import Model
from fastconv.planning.plan import Copy, Output
from fastconv.planning.rounding import in_dtype
from fastconv.run.to_tensors import parameters
from fastconv.run.to_tensors.filling import TensorRunner
from fastconv.run.to_tensors.parameters import Parameter
from fastconv.run.to_tensors.tensors import dtype_of
from fastconv.structure.from_names import in_block
from fastconv.structure.regions import numbers_in, regions_of
from fastconv.structure.routes import Routes
from fastconv.structure.structure import Region, module_of

log = logging.getLogger("fastconv")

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

    def convert(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """transformers' own result, from a tensor for each of `outputs`."""
        converter, given = deepcopy(self.converter), iter(tensors)
        for pattern, outputs in self.sources.items():
            for output in outputs:
                converter.add_tensor(self.names[0], output.key, pattern, next(given))
        made = converter.convert(self.names[0], model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def shapes(self) -> dict[str, Shape]:
        empty = [torch.empty(output.shape, device="meta") for output in self.outputs]
        try:
            return {name: tuple(tensor.shape) for name, tensor in self.convert(empty).items()}
        except (RuntimeError, ValueError) as error:
            keys = listed([output.key for output in self.outputs])
            raise TargetMismatch(f"{keys} cannot be made into {self.names[0]}: {error}") from None

    def fill(self, targets: Sequence[Parameter], runner: TensorRunner) -> None:
        """Holds the tensors in memory on the way."""
        dtype = dtype_of(targets[0].tensor, self.names[0])
        sources = [in_dtype(output, dtype if dtype in CASTABLE else FP32) for output in self.outputs]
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

    def filled(self) -> set[int]:
        """The ids of the tensors that get values, once the parameters have been matched."""
        later = [parameter for _, targets in self.deferred for parameter in targets]
        now = [parameter for parameter in self.parameters if parameter.outputs]
        return {id(entry.mapping[entry.key]) for parameter in (*now, *later) for entry in parameter.entries}


def is_needed(target: object, stored: Matching, model: Model) -> bool:
    """Only for a transformers model, and not if a family's table already gives its names and shapes."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(target, modeling.PreTrainedModel):
        return False
    shapes = {name: parameter.shape for parameter in stored.parameters for name in parameter.names}
    return model.asks_transformers or shapes != {output.key: output.shape for output in stored.outputs}


def in_memory(model: Any, stored: Matching) -> Matching:
    """The same, with the outputs as the transformers `model` holds them."""
    by_name = {name: parameter for parameter in stored.parameters for name in parameter.names}
    outputs, groups = _routed(model, stored.outputs, {name: parameter.shape for name, parameter in by_name.items()})
    deferred = []
    for group in groups:
        for name, shape in group.shapes().items():
            parameters.check_shape(by_name[name], name, shape)
        deferred.append((group, [by_name[name] for name in group.names]))
    outputs += list(_tied_copies(model, outputs))
    given = {by_name.get(output.key) for output in outputs}
    later = {parameter for _, targets in deferred for parameter in targets}
    direct = [p for p in stored.parameters if p in given or not (p in later or _may_be_absent(model, p))]
    homeless = [output.key for output in outputs if output.key not in by_name]
    spare = {name for name in homeless if _is_spare(model, name)}
    if unused := [name for name in homeless if name not in spare and _is_of_another_part(model, name)]:
        log.info("%s has no place for %s, which is left behind.", type(model).__name__, listed(unused))
        spare.update(unused)
    return Matching(direct, outputs, spare, deferred)


def _routed(
    model: Any, stored: Sequence[Output], shapes: Mapping[str, Shape]
) -> tuple[list[Output], list[Rearrangement]]:
    """The outputs that the engine can put straight into place, and the others in groups."""
    rules, by_key = Routes(model), {output.key: output for output in stored}
    routes = {key: rules.route(key) for key in by_key}
    for key, route in routes.items():
        if route.converter and (by_key[key].dtype not in CASTABLE or by_key[key].quantized_from):
            raise FastconvError(f"transformers rearranges {key} as it loads, so it must be bf16, fp16 or fp32.")
    regions = regions_of(routes, {key: output.shape for key, output in by_key.items()}, shapes)
    joined = {name: _joined(name, shapes[name], boxes, by_key) for name, boxes in regions.items()}
    outputs = [output for output in joined.values() if output is not None]
    groups: dict[tuple[str, ...], Rearrangement] = {}
    for key, route in routes.items():
        if route.pattern is None:
            outputs.append(by_key[key]._replace(key=route.names[0] if route.names else rules.renamed(key)))
        elif joined.get(route.names[0]) is None:
            group = groups.setdefault(route.names, Rearrangement(model, route.converter, route.names))
            group.sources[route.pattern].append(by_key[key])
    for group in groups.values():
        for sources in group.sources.values():
            sources.sort(key=lambda output: numbers_in(output.key))
    return outputs, list(groups.values())


def _joined(name: str, shape: Shape, regions: Sequence[Region], by_key: Mapping[str, Output]) -> Output | None:
    """The parameter as one output, if it is whole stored tensors one after another, as stacked experts are."""
    strides = dense_strides(shape)
    copies: list[Copy] = []
    for region in regions:
        output = by_key[region.key]
        is_whole = prod(region.shape) == prod(output.shape)
        if not is_whole or tuple(strides[axis] for axis in region.axes) != dense_strides(output.shape):
            return None
        start = sum(map(mul, region.start, strides))
        copies += [copy._replace(target=copy.target + start) for copy in output.copies]
    return Output(name, by_key[regions[0].key].dtype, shape, tuple(copies))


def _may_be_absent(model: Any, parameter: Parameter) -> bool:
    """Whether the model made it from its config, and expects no checkpoint to hold it."""
    patterns = model._keys_to_ignore_on_load_missing or ()
    return not parameter.tensor.is_meta and any(re.search(pattern, parameter.names[0]) for pattern in patterns)


def _tied_copies(model: Any, outputs: Sequence[Output]) -> Iterator[Output]:
    """A model that was built without weights may have lost its ties."""
    by_name = {output.key: output for output in outputs}
    for copy, original in getattr(model, "all_tied_weights_keys", {}).items():
        if copy not in by_name and original in by_name:
            yield by_name[original]._replace(key=copy)


def _is_spare(model: Any, name: str) -> bool:
    """Buffers that follow from the config, layers for speculation, and whatever else the model says it ignores."""
    config = model.config.get_text_config()
    extra_layers = range(getattr(config, "num_nextn_predict_layers", None) or 0)
    return (
        name.endswith(_DERIVED)
        or any(f"layers.{config.num_hidden_layers + extra}." in name for extra in extra_layers)
        or any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())
    )


def _is_of_another_part(model: Any, name: str) -> bool:
    """Whether the model's class lacks that whole head or tower. One that lacks a layer or a bias is the wrong model."""
    part = re.split(r"\.[0-9]+\.", name)[0] if in_block(name) else module_of(name)
    prefix = f"{model.base_model_prefix}."
    return not any(
        _has_module(root, path) for root in (model, model.base_model) for path in (part, part.removeprefix(prefix))
    )


def _has_module(root: Any, path: str) -> bool:
    try:
        root.get_submodule(path)
    except AttributeError:
        return False
    return True
