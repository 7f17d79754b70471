"""A model's structure according to transformers. Importing this imports torch."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from typing import Any

import torch

from fastconv.io.view import Shape
from fastconv.planning.model import Config
from fastconv.structure.from_names import is_router
from fastconv.structure.regions import regions_of
from fastconv.structure.routes import Route, Routes
from fastconv.structure.skeleton import CannotBuild, asking, skeletons
from fastconv.structure.structure import Kind, Structure, experts_of, kept_in_fp32, module_of
from fastconv.structure.ties import tied_names
from fastconv.structure.weight_uses import needed_to_load, read_directly

_ROUTER_CLASS = re.compile(r"Router|(Gating|Mo[Ee]Gate)$")
_EXPERT_MATRIX = re.compile(r"(.*\.experts)\.[0-9]+\.(gate|up|down)_proj\.weight")
_LEAST_SHARE = 0.5  # Of the stored weights. A model that uses less is not the one that these files were saved from.


def ask(config: Config, shapes: Mapping[str, Shape]) -> Structure:
    """Raises `CannotBuild`."""
    with asking("transformers"):
        return _read(*best_fit(config, shapes), shapes)


def best_fit(config: Config, shapes: Mapping[str, Shape]) -> tuple[Routes, dict[str, Route]]:
    """Of the class that the config names, if it fits; else of the one that uses most of the stored weights."""
    total = sum(map(prod, shapes.values()))
    best, most = None, _LEAST_SHARE * total
    for model in skeletons(config):
        routes = Routes(model)
        found = {key: _route(routes, key) for key in shapes}
        used = sum(prod(shapes[key]) for key, route in found.items() if route.names)
        if used > most:
            best, most = (routes, found), used
            if used == total or config.get("architectures") == [type(model).__name__]:
                break
    if best is None:
        raise CannotBuild("transformers has no model with these tensors")
    return best


def _route(routes: Routes, key: str) -> Route:
    """An expert's matrix belongs to its stack, even in a model that has no rule for putting it there."""
    route, match = routes.route(key), _EXPERT_MATRIX.fullmatch(key)
    if route.names or match is None:
        return route
    stack = "down_proj" if match[2] == "down" else "gate_up_proj"
    return Route(routes.route(f"{match[1]}.{stack}").names)


def _read(routes: Routes, found: dict[str, Route], shapes: Mapping[str, Shape]) -> Structure:
    model = routes.model
    modules = dict(model.named_modules(remove_duplicate=False))
    keys = {route.names[0]: key for key, route in found.items() if len(route.names) == 1}
    ties = {keys.get(copy) or routes.key_for(copy): keys[of] for copy, of in tied_names(model, keys).items()}
    found |= {key: routes.route(key) for key in ties}
    head = model.get_output_embeddings()
    kinds = {key: _kind(key, shapes[key if key in shapes else ties[key]], found[key], modules, head) for key in found}
    linears = {name: module for name, module in modules.items() if isinstance(module, torch.nn.Linear)}
    in_fp32, always_fp32 = (kept_in_fp32(model, routes.state, in_fp16) for in_fp16 in (True, False))
    transposed = {name for name in routes.shapes if getattr(modules.get(module_of(name)), "is_transposed", False)}
    return Structure(
        "transformers",
        shapes,
        kinds,
        ties,
        renamed={key: route.names for key, route in found.items() if route.names != (key,)},
        rearranged={key for key, route in found.items() if route.converter},
        fp32={key for key, route in found.items() if in_fp32.intersection(route.names)},
        always_fp32={key for key, route in found.items() if always_fp32.intersection(route.names)},
        linears=set(linears),
        subclassed={name for name, module in linears.items() if type(module) is not torch.nn.Linear},
        read_directly=read_directly(modules),
        prefix=f"{model.base_model_prefix}." if model.base_model_prefix else "",
        in_memory=routes.shapes,
        regions=regions_of(found, shapes, routes.shapes),
        marked_transposed=transposed,
        split_with_scales={key for key, route in found.items() if _is_split_as_weight(route)},
        normalized={key for key, kind in kinds.items() if kind is Kind.EMBEDDING and _has_layers(found[key], modules)},
        needed_to_load=needed_to_load(model),  # Last, since it takes the model apart.
    )


def _is_split_as_weight(route: Route) -> bool:
    return len(route.names) > 1 and str(route.pattern).rstrip("$").endswith("weight")


def _has_layers(route: Route, modules: Mapping[str, Any]) -> bool:
    return any(True for _ in modules[module_of(route.names[0])].children())


def _kind(key: str, shape: Shape, route: Route, modules: Mapping[str, Any], head: object) -> Kind:
    if not route.names:
        return Kind.UNUSED
    name = route.names[0]
    owner, parent = modules[module_of(name)], modules[module_of(module_of(name))]
    in_memory = getattr(owner, name.rpartition(".")[2], None)
    if getattr(in_memory, "ndim", 0) == 3 and _holds_experts(name, owner):
        return Kind.EXPERT if len(shape) == 2 else Kind.STACKED_EXPERTS
    if len(shape) == 2 and experts_of(name) and not name.endswith(("weight", "bias")):  # Stacked along their rows.
        return Kind.STACKED_EXPERTS
    if len(shape) != 2 or not name.endswith(".weight"):
        return Kind.OTHER
    if owner is head:
        return Kind.HEAD
    if isinstance(owner, torch.nn.Embedding):
        return Kind.EMBEDDING
    if is_router(module_of(key)) or is_router(module_of(name)):
        return Kind.ROUTER
    if any(_ROUTER_CLASS.search(type(module).__name__) for module in (owner, parent)):
        return Kind.ROUTER
    if type(owner).__name__ == "Conv1D":
        return Kind.CONV1D
    return Kind.LINEAR if isinstance(owner, torch.nn.Linear) else Kind.OTHER


def _holds_experts(name: str, owner: object) -> bool:
    return "expert" in f"{name} {type(owner).__name__}".lower()
