"""A transformers model as a target. In memory its parameters may be renamed, stacked or split, by its own rules.

Its converters are run on lazy tensors, which tells where each element goes without reading any.
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any

import torch

from fastconv.api import log
from fastconv.calls import Call
from fastconv.errors import FastconvError, TargetMismatch, listed
from fastconv.io.dtypes import CASTABLE
from fastconv.io.view import Shape
from fastconv.lazy_tensors.reader import Reader
from fastconv.lazy_tensors.regions import ViewPlace
from fastconv.lazy_tensors.tensor import LazyTensor, lazy_tensor
from fastconv.planning.model import Model
from fastconv.planning.plan import Output
from fastconv.run.to_tensors.filling import TensorRunner
from fastconv.run.to_tensors.parameters import Parameter
from fastconv.run.to_tensors.tensors import dtype_of
from fastconv.structure.from_names import in_block
from fastconv.structure.regions import numbers_in
from fastconv.structure.routes import Route, Routes
from fastconv.structure.structure import module_of

_DERIVED = (".inv_freq", ".position_ids", ".token_type_ids", "_cached", ".attn.bias", ".masked_bias")


def is_needed(target: object, shapes: Mapping[str, Shape], stored: Sequence[Output], model: Model) -> bool:
    """Only for a transformers model, and not if a family's table already gives its parameters' names and `shapes`."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(target, modeling.PreTrainedModel):
        return False
    return model.asks_transformers or shapes != {output.key: output.shape for output in stored}


def in_memory(
    model: Any, parameters: Sequence[Parameter], stored: Sequence[Output], call: Call
) -> tuple[list[Parameter], list[Output]]:
    """The parameters that must be filled, and the outputs that must have a place, as the `model` holds them."""
    by_name = {name: parameter for parameter in parameters for name in parameter.names}
    outputs = _routed(model, stored, by_name, call)
    outputs += list(_tied_copies(model, outputs))
    given = {by_name.get(output.key) for output in outputs}
    wanted = [parameter for parameter in parameters if parameter in given or not _may_be_absent(model, parameter)]
    homeless = [output.key for output in outputs if output.key not in by_name]
    spare = {name for name in homeless if _is_spare(model, name)}
    if unused := [name for name in homeless if name not in spare and _is_of_another_part(model, name)]:
        log.info("%s has no place for %s, which is left behind.", type(model).__name__, listed(unused))
        spare.update(unused)
    return wanted, [output for output in outputs if output.key not in spare]


def _routed(model: Any, stored: Sequence[Output], by_name: Mapping[str, Parameter], call: Call) -> list[Output]:
    rules, outputs = Routes(model), []
    groups: dict[tuple[str, ...], list[tuple[Route, Output]]] = defaultdict(list)  # By the parameters that they make.
    for output in stored:
        route = rules.route(output.key)
        if route.converter is None:
            outputs.append(output._replace(key=route.names[0] if route.names else rules.renamed(output.key)))
        elif output.dtype not in CASTABLE or output.quantized_from:
            raise FastconvError(f"transformers rearranges {output.key} as it loads, so it must be bf16, fp16 or fp32.")
        else:
            groups[route.names].append((route, output))
    with closing(Reader([], call.keywords)) as reader:
        for names, sources in groups.items():
            made = _converted(model, sources, by_name[names[0]], reader)
            outputs += [_as_output(name, tensor, call.runner) for name, tensor in made.items()]
    return outputs


def _converted(
    model: Any, sources: Sequence[tuple[Route, Output]], target: Parameter, reader: Reader
) -> dict[str, torch.Tensor]:
    """What one converter makes of its sources. As in transformers, they have the parameter's dtype by then."""
    first, _ = sources[0]
    converter, name = deepcopy(first.converter), first.names[0]
    dtype = dtype_of(target.tensor, name)
    for route, output in sorted(sources, key=lambda source: numbers_in(source[1].key)):
        is_cast = dtype != output.dtype and dtype in CASTABLE
        tensor = lazy_tensor(reader, output.in_dtype(dtype) if is_cast else output)
        converter.add_tensor(name, output.key, route.pattern, tensor)
    try:
        made = converter.convert(name, model=model, config=model.config)
    except (RuntimeError, ValueError) as error:
        keys = listed([output.key for _, output in sources])
        raise TargetMismatch(f"{keys} cannot be made into {name}: {error}") from None
    return {key: result[0] if isinstance(result, list) else result for key, result in made.items()}


def _as_output(name: str, tensor: torch.Tensor, runner: TensorRunner) -> Output:
    """A converter that does more than move elements has read them. Its result is then copied from memory."""
    if isinstance(tensor, LazyTensor):
        recipe = tensor.contents.recipe_for(ViewPlace.of(tensor))
        if recipe is not None and (output := recipe.as_output()) is not None:
            return output._replace(key=name)
        tensor = tensor.shared()
    return Output.of(name, runner.view_of(name, tensor, {}))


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
