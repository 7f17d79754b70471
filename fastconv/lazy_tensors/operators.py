"""What use each of torch's operators makes of a lazy tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any

import torch

Operator = torch._ops.OpOverload


class Use(Enum):
    PARTS = auto()  # It may or may not return a view, as `reshape`. The operators that it is made of tell.
    VIEW = auto()
    SHAPE = auto()  # It makes a tensor like this one.
    CLONE = auto()  # Perhaps in another dtype, on another device.
    JOIN = auto()
    VALUES = auto()
    STORAGE = auto()  # It reaches beyond the tensor's own elements, or makes a view that no region describes.


_BY_NAME = {
    Use.VIEW: "_unsafe_view unsafe_split unsafe_split_with_sizes",
    Use.SHAPE: "empty_like full_like ones_like rand_like randn_like zeros_like new_empty new_empty_strided new_full "
    "new_ones new_zeros",
    Use.CLONE: "clone _to_copy",
    Use.JOIN: "cat stack",
    Use.STORAGE: "_conj _neg_view as_strided_copy as_strided_scatter is_set_to resize_ resize_as_ set_",
}
_USES = {name: use for use, names in _BY_NAME.items() for name in names.split()}


@cache
def use_of(operator: Operator) -> Use:
    # Autograd takes such operators apart before anyone sees them, except in inference mode.
    if operator.namespace == "aten" and operator.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    ):
        return Use.PARTS
    if any(argument.is_out for argument in operator._schema.arguments):
        return Use.VALUES
    if use := _USES.get(operator._schema.name.removeprefix("aten::")):
        return use
    if operator.namespace == "aten" and (operator.is_view or torch.Tag.inplace_view in operator.tags):
        return Use.VIEW
    # Another library's operator may return a view, or keep one.
    return Use.STORAGE if operator.is_view else Use.VALUES


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def written_by(operator: Operator, args: Sequence[Any], keywords: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    for position, name in _written_arguments(operator):
        yield from tensors_in(args[position] if position < len(args) else keywords.get(name))


@cache
def _written_arguments(operator: Operator) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    marked = [(at, argument.name) for at, argument in arguments if argument.alias_info and argument.alias_info.is_write]
    if not marked and operator._schema.name.endswith("_"):  # Collectives say only by their names that they write.
        return [(0, operator._schema.arguments[0].name)]
    return marked
