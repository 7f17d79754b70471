"""A tensor that holds no data, and what each kind of operator does with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fastconv.io.view import with_axis
from fastconv.lazy_tensors.contents import Contents
from fastconv.lazy_tensors.operators import Operator, Use, tensors_in, use_of, written_by
from fastconv.lazy_tensors.reader import Reader
from fastconv.lazy_tensors.recipe import Recipe
from fastconv.lazy_tensors.regions import ViewPlace, is_plain, unwatched
from fastconv.planning.plan import Copy, Output
from fastconv.planning.slicing import Window

Keywords = dict[str, Any]
Run = Callable[[Operator, Sequence[Any], Keywords], Any]  # Runs an operator on tensors none of which is lazy.

COPY = torch.ops.aten.copy_.default
_ENGINES = ("cpu", "cuda")
DEVICE = torch.ops.prim.device.default
_META = torch.device("meta")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)


class LazyTensor(torch.Tensor):
    """A meta tensor that names another device. So torch itself works out the shape and strides of every view, and
    refuses `parameter.data = tensor` where no guard sees it, which would leave the parameter without memory.
    """

    contents: Contents

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Operator, types: object, args: Sequence[Any] = (), keywords: Keywords | None = None
    ) -> Any:
        """Reached only where no guard is watching, in another thread or after the block. So nothing is put off."""
        if operator is DEVICE:
            return args[0].device
        keywords = keywords or {}
        tensors = tensors_in((args, *keywords.values()))
        for reader in {tensor.contents.reader for tensor in tensors if isinstance(tensor, cls)}:
            reader.before_unwatched_use()
        if use_of(operator) is Use.PARTS:
            return operator.decompose(*args, **keywords)
        if operator is COPY and isinstance(args[1], cls):
            args[1].contents.reader.on_unwatched_copy(args[0])
            if _copied(args[0], args[1]):
                return args[0]
        return operate(operator, args, keywords, lambda operator, args, keywords: operator(*args, **keywords))

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.contents.device

    def shared(self) -> torch.Tensor:
        """A plain tensor with the same memory, which is read now."""
        return self.contents.to_share(ViewPlace.of(self))

    @unwatched
    def become(self, plain: torch.Tensor) -> None:
        contents = Contents(self.contents.reader, self.contents.recipe, plain.device, plain.untyped_storage())
        meta = _meta_tensor.__wrapped__(ViewPlace.of(plain).window, plain.dtype, plain.untyped_storage().nbytes())
        torch.Tensor.data.__set__(self, _wrapped(meta, contents))  # type: ignore[attr-defined]
        self.contents = contents

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self.become(value.shared() if isinstance(value, LazyTensor) else value)
        elif name == "_is_param":
            # How `Parameter(tensor)` ends for a subclass, on an alias of its own. A model needs a real one.
            parameter = torch.nn.Parameter(self.shared(), self.requires_grad)
            torch.utils.swap_tensors(self, parameter)  # type: ignore[no-untyped-call]
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(from {self.contents.recipe.output.key}, {list(self.shape)}, {self.dtype}, {self.device})"


def _forward(names: str, plain: Callable[[Contents, ViewPlace], torch.Tensor]) -> None:
    """These methods do their work without an operator, so they are run on a plain tensor."""

    def forwarded(name: str) -> Callable[..., Any]:
        return lambda self, *args, **keywords: getattr(plain(self.contents, ViewPlace.of(self)), name)(
            *args, **keywords
        )

    for name in names.split():
        setattr(LazyTensor, name, forwarded(name))


_forward("item tolist __bool__ __complex__ __float__ __format__ __index__ __int__", Contents.to_read)
_forward(
    "_typed_storage apply_ as_subclass const_data_ptr data_ptr map2_ map_ numpy share_memory_ storage untyped_storage "
    "__array__ __deepcopy__ __dlpack__ __reduce_ex__",
    Contents.to_share,
)
_forward("new new_tensor", lambda contents, region: torch.empty(0, dtype=region.dtype, device=contents.device))


def lazy_tensor(reader: Reader, output: Output) -> LazyTensor:
    contents = Contents(reader, Recipe(output), reader.device)
    return _new(contents, Window.dense(output.shape))


@unwatched
def _new(contents: Contents, window: Window) -> LazyTensor:
    dtype = contents.recipe.dtype
    return _wrapped(_meta_tensor(window, dtype, window.end * dtype.itemsize), contents)


@lru_cache(maxsize=1024)
def _meta_tensor(window: Window, dtype: torch.dtype, size: int) -> torch.Tensor:
    """`size` is that of its storage, in bytes."""
    with torch.inference_mode(False):
        # Autocast looks only at operators with a tensor of its device's, and only this call can mark one as such.
        marked = torch.Tensor._make_wrapper_subclass(
            LazyTensor, window.shape, window.strides, dtype=dtype, device=_META, _extra_dispatch_keys=_AUTOCAST
        )
        marked.set_(torch.empty(size, dtype=torch.uint8, device=_META).untyped_storage(), *window)
        return _unreadable(marked.detach())


def _unreadable(meta: torch.Tensor) -> torch.Tensor:
    """Native code that asks for its address then raises, instead of following a null pointer."""
    if hasattr(torch._C, "_set_throw_on_mutable_data_ptr"):
        torch._C._set_throw_on_mutable_data_ptr(meta)
    return meta


def _wrapped(meta: torch.Tensor, contents: Contents) -> LazyTensor:
    tensor = torch.Tensor._make_subclass(LazyTensor, meta, dispatch_device=True)
    vars(tensor)["contents"] = contents
    return tensor


def recipe_for_copy(target: torch.Tensor, source: torch.Tensor) -> Recipe | None:
    """What `target.copy_(source)` writes. None unless the source is lazy and a reader can fill the target."""
    if not isinstance(source, LazyTensor) or not is_plain(target) or target.is_conj() or target.is_neg():
        return None
    if not (target.is_contiguous() or ViewPlace.of(target).window.is_nested):
        return None
    spread = source if source.shape == target.shape else source.expand(target.shape)
    recipe = source.contents.recipe_for(ViewPlace.of(spread))
    if target.is_meta:  # Nothing is read for it, whatever the recipe.
        return source.contents.recipe
    return recipe.cast(target.dtype) if recipe is not None and (target.is_cpu or target.is_cuda) else None


@unwatched
def _copied(target: torch.Tensor, source: LazyTensor) -> bool:
    recipe = recipe_for_copy(target, source)
    if recipe is not None and not target.is_meta:
        source.contents.reader.fill([(recipe, target)])
    return recipe is not None


def operate(operator: Operator, args: Sequence[Any], keywords: Keywords, run: Run) -> Any:
    """Runs an operator of which some argument is lazy. The result is lazy if it can be."""
    use = use_of(operator)
    if use is Use.VIEW and isinstance(args[0], LazyTensor):
        return lazy_view(operator, args, keywords)
    if use is Use.SHAPE and isinstance(args[0], LazyTensor):
        device = keywords.get("device") or args[0].device
        return operator(_look_alike(args[0]), *args[1:], **{**keywords, "device": device})
    if use is Use.CLONE and (clone := _clone(args[0], keywords)) is not None:
        return clone
    if use is Use.JOIN and (joined := _join(operator, *args, **keywords)) is not None:
        return joined
    return _on_plain_tensors(operator, args, keywords, run)


@unwatched
def lazy_view(function: Callable[..., Any], args: Sequence[Any], keywords: Keywords) -> Any:
    base, result = args[0], function(*args, **keywords)
    if result is base:  # As from `squeeze_`.
        return base
    if isinstance(result, torch.Tensor):
        return _wrapped(result, base.contents)
    return type(result)(_wrapped(view, base.contents) for view in result)


@unwatched
def _look_alike(tensor: torch.Tensor) -> torch.Tensor:
    """For torch to choose a result's strides by, which it does otherwise on the meta device. It is never touched."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


@unwatched
def _clone(source: LazyTensor, keywords: Keywords) -> torch.Tensor | None:
    region, dtype = ViewPlace.of(source), keywords.get("dtype") or source.dtype
    device = keywords.get("device") or source.device
    places = ViewPlace.of(torch.empty_like(_look_alike(source), memory_format=keywords.get("memory_format"))).window
    if device.type == "meta":
        return torch.empty_strided(places.shape, places.strides, dtype=dtype, device=device)
    if device.type not in _ENGINES or keywords.get("pin_memory") or keywords.get("layout") not in (None, torch.strided):
        return None
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    recipe = source.contents.recipe_for(region, places)
    return None if recipe is None else _new(Contents(source.contents.reader, recipe.cast(dtype), device), places)


@unwatched
def _join(operator: Operator, parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor | None:
    """Loaders often fuse whole tensors, and only then take their share."""
    lazy = [part for part in parts if isinstance(part, LazyTensor)]
    if len(lazy) < len(parts) or any(part.dim() > 3 for part in lazy):  # Those may be joined channels last.
        return None
    is_stack, regions = operator is torch.ops.aten.stack.default, [ViewPlace.of(part) for part in lazy]
    rank = lazy[0].dim() + is_stack
    if not -rank <= dim < rank:
        return None
    dim %= rank
    if is_stack:
        regions = [region.unsqueezed(dim) for region in regions]
    shapes = [region.window.shape for region in regions]
    if len({(shape[:dim], shape[dim + 1 :], len(shape)) for shape in shapes}) > 1:
        return None
    whole = Window.dense(with_axis(shapes[0], dim, sum(shape[dim] for shape in shapes)))
    copies: list[Copy] = []
    kinds, offset = set(), 0
    for part, region, shape in zip(lazy, regions, shapes, strict=True):
        recipe = part.contents.recipe_for(region, Window(offset, shape, whole.strides))
        if recipe is None:
            return None
        kinds.add((part.contents.reader, part.device, recipe.output.dtype, recipe.casts))
        copies += recipe.output.copies
        offset += shape[dim] * whole.strides[dim]
    if len(kinds) > 1:
        return None
    [(reader, device, dtype, casts)] = kinds
    output = Output(lazy[0].contents.recipe.output.key, dtype, whole.shape, tuple(copies))
    return _new(Contents(reader, Recipe(output, casts), device), whole)


def _on_plain_tensors(operator: Operator, args: Sequence[Any], keywords: Keywords, run: Run) -> Any:
    written = {id(tensor) for tensor in written_by(operator, args, keywords)}
    changed: list[tuple[LazyTensor, torch.Tensor]] = []

    def plain(tensor: LazyTensor) -> torch.Tensor:
        if id(tensor) not in written:
            needs_storage = use_of(operator) is Use.STORAGE
            return tensor.shared() if needs_storage else tensor.contents.to_read(ViewPlace.of(tensor))
        # An `out` argument may be resized, and so take in more of its storage.
        in_place = use_of(operator) is Use.VALUES and len(args) > 0 and tensor is args[0]
        changed.append((tensor, tensor.contents.to_write(ViewPlace.of(tensor)) if in_place else tensor.shared()))
        return changed[-1][1]

    result = run(operator, *tree_map_only(LazyTensor, plain, (args, keywords)))
    for tensor, stand_in in changed:
        if use_of(operator) is Use.STORAGE or ViewPlace.of(tensor) != ViewPlace.of(stand_in):
            tensor.become(stand_in)
    originals = {id(stand_in): tensor for tensor, stand_in in changed}
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result) if changed else result
