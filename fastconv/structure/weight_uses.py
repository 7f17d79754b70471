"""Linear layers whose `weight` a model's code uses itself. Such code may fail once a loader holds codes there."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import pairwise
from types import CodeType
from typing import Any

import torch

_OF_CODES = re.compile(r"quantiz|int8|is_floating_point")


def read_directly(modules: Mapping[str, torch.nn.Module]) -> set[str]:
    """By name: those that another module computes with, instead of calling them."""
    classes: dict[str, type] = {name: type(module) for name, module in modules.items()}
    paths = ((name, path) for name, module_class in classes.items() for path in _weights_read_by(module_class))
    names = (f"{name}.{path}".removeprefix(".") for name, path in paths)
    return {name for name in names if isinstance(modules.get(name), torch.nn.Linear)}


@cache
def _weights_read_by(module_class: type) -> set[str]:
    paths = set()
    for code in _methods(module_class):
        # To cast an input to the weight's dtype is harmless only if the code allows for that of codes.
        expects_codes = any(_OF_CODES.search(name) for name in (*code.co_names, *map(str, code.co_consts)))
        harmless = (["device"], ["dtype"]) if expects_codes else (["device"],)
        for chain, following in pairwise([*_attribute_chains(code), []]):
            if chain[0] == "self" and "weight" in chain and following != ["torch", "Tensor"]:  # As in isinstance.
                end = chain.index("weight")
                if chain[end + 1 : end + 2] not in harmless:
                    paths.add(".".join(chain[1:end]))
    return paths - {""}


def _methods(module_class: type) -> Iterator[CodeType]:
    for base in module_class.__mro__:
        if base.__module__.startswith("transformers.models") or base is torch.nn.MultiheadAttention:
            for name, method in vars(base).items():
                if inspect.isfunction(method) and "init" not in name:
                    code = inspect.unwrap(method).__code__
                    yield from (code, *filter(inspect.iscode, code.co_consts))


def _attribute_chains(code: CodeType) -> list[list[str]]:
    """Each operand of the compiled code, with the attributes that are taken from it, as in self.wo.weight."""
    chains: list[list[str]] = []
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            # From Python 3.13, one instruction may load two names.
            operands = step.argval if "FAST" in step.opname and isinstance(step.argval, tuple) else [step.argval]
            chains += ([str(operand)] for operand in operands)
    return chains


def needed_to_load(model: Any) -> set[str]:
    """By name: those without which the initialization fails that `from_pretrained` runs after loading.

    It is tried out with the weights taken away, so `model` is of no use afterwards.
    """
    for tensor in (*model.parameters(), *model.buffers()):
        tensor._is_hf_initialized = True  # As if loaded, so that transformers leaves it as it is.
    linears = {module: name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    taken = {module: module._parameters.pop("weight") for module in linears if "weight" in module._parameters}
    needed = set()
    for owner, module in _with_owners(model, model):
        while (lacking := _initialize(owner, module)) in taken:
            lacking._parameters["weight"] = taken.pop(lacking)
            needed.add(linears[lacking])
    return needed


def _with_owners(owner: Any, module: Any) -> Iterator[tuple[Any, Any]]:
    """Each module is initialized by the innermost model around it."""
    owner = module if hasattr(module, "initialize_weights") else owner
    yield owner, module
    for child in module.children():
        yield from _with_owners(owner, child)


def _initialize(owner: Any, module: Any) -> Any:
    """The module whose weight it asked for in vain, if any."""
    try:
        with torch.no_grad(), torch.device("meta"):
            owner._init_weights(module)
    except AttributeError as error:
        return error.obj if isinstance(error.obj, torch.nn.Module) else None
    except (RuntimeError, NotImplementedError):  # It needs values, which the meta device lacks.
        return None
    return None
