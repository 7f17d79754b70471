"""Sees every torch call of one thread, so that a copy can be put off for as long as nothing could tell."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fastconv.lazy_tensors.operators import Operator, Use, tensors_in, use_of, written_by
from fastconv.lazy_tensors.pending import Pending
from fastconv.lazy_tensors.reader import Reader
from fastconv.lazy_tensors.regions import is_unwatched, unwatched
from fastconv.lazy_tensors.tensor import COPY, DEVICE, Keywords, LazyTensor, lazy_view, operate, recipe_for_copy
from fastconv.lazy_tensors.threads import before_any_start
from fastconv.run.to_tensors.tensors import mark_changed


def _methods(names: str) -> set[Any]:
    """As a mode is handed them: a property by its getter, and a method also as the function of the same name."""
    found = [getattr(owner, name, None) for name in names.split() for owner in (torch.Tensor, torch)]
    return {member if callable(member) else getattr(member, "__get__", None) for member in found} - {None}


_PROPERTIES = _methods(
    "__len__ dim dtype device element_size is_contiguous is_cpu is_cuda is_floating_point is_meta layout nbytes ndim "
    "numel requires_grad shape size storage_offset stride"
)
_VIEWS = _methods("T chunk data detach expand narrow permute select split squeeze t transpose unbind unsqueeze view")
# These touch memory only through operators.
_HARMLESS = _VIEWS | _methods("__getitem__ __setitem__ contiguous copy_ fill_ flatten reshape to unflatten zero_")
_EXPOSING = _methods(
    "__array__ __cuda_array_interface__ __dlpack__ _typed_storage const_data_ptr data_ptr numpy storage untyped_storage"
)
_ORDINARY = (torch.Tensor, torch.nn.Parameter, LazyTensor)
_GET_ITEM, _COPY = torch.Tensor.__getitem__, torch.Tensor.copy_
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class Guard(TorchDispatchMode):
    """Watches operators, whether Python or native code calls them.

    on_write: Called with each plain tensor that is about to be written.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.pending = Pending()
        self.on_write: Callable[[torch.Tensor], None] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch imports its compiler, which takes seconds.

    def __torch_dispatch__(
        self, operator: Operator, types: Collection[type], args: Sequence[Any] = (), keywords: Keywords | None = None
    ) -> Any:
        if operator is DEVICE and LazyTensor in types:
            return args[0].device
        keywords, use, any_lazy = keywords or {}, use_of(operator), LazyTensor in types
        if not any_lazy and operator.namespace != "aten":  # `types` misses lists of lists, which collectives take.
            any_lazy = any(isinstance(tensor, LazyTensor) for tensor in tensors_in(args))
        if use is Use.PARTS and (any_lazy or operator.is_view):
            with self:
                return operator.decompose(*args, **keywords)
        if not any_lazy:
            return operator(*args, **keywords) if use is Use.VIEW else self._run(operator, args, keywords)
        if operator is COPY and self.put_off(args[0], args[1]):
            return args[0]
        return operate(operator, args, keywords, self._run)

    @unwatched
    def put_off(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        """Whether `target.copy_(source)` has been taken care of."""
        if (recipe := recipe_for_copy(target, source)) is None:
            return False
        if target.numel() and not target.is_meta:
            self.pending.add(source.contents.reader, recipe, target)  # type: ignore[attr-defined]
        if self.on_write:
            self.on_write(target)
        return True

    def _run(self, operator: Operator, args: Sequence[Any], keywords: Keywords) -> Any:
        if self.pending and use_of(operator) is not Use.SHAPE:
            for tensor in tensors_in((args, *keywords.values())):
                self.pending.settle(tensor, whole_storage=use_of(operator) is Use.STORAGE)
        if self.on_write:
            for tensor in written_by(operator, args, keywords):
                self.on_write(tensor)
        return operator(*args, **keywords)


class _FunctionGuard(TorchFunctionMode):
    """Watches Python's calls, some of which go to the memory without an operator, as `tolist` does."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), keywords: Keywords | None = None
    ) -> Any:
        keywords, pending = keywords or {}, self._guard.pending
        if function in _PROPERTIES:
            return function(*args, **keywords)
        if function in _HARMLESS:
            return function(*args, **keywords) if keywords else self._harmless(function, args)
        if function == _SET_DATA and isinstance(args[1], LazyTensor):
            return function(args[0], args[1].shared())
        for tensor in tensors_in((args, *keywords.values())) if pending else ():
            if not isinstance(tensor, LazyTensor):
                pending.settle(tensor, whole_storage=True)
        if function in _EXPOSING:
            pending.expose(args[0])
        return function(*args, **keywords)

    def _harmless(self, function: Any, args: Sequence[Any]) -> Any:
        """Takes a short cut for the calls that loaders make most, since a trip through an operator costs far more."""
        tensor, has_other_modes = args[0], torch._C._len_torch_dispatch_stack() != 1
        if type(tensor) not in _ORDINARY or tensor.requires_grad or has_other_modes:
            return function(*args)
        if function is _COPY:
            is_lazy = len(args) == 2 and type(args[1]) is LazyTensor and not args[1].requires_grad
            if is_lazy and self._guard.put_off(tensor, args[1]):
                mark_changed(tensor)
                return tensor
        elif _is_view(function, args):
            if type(tensor) is LazyTensor:
                return lazy_view(function, args, {})
            with torch._C._DisableTorchDispatch():
                return function(*args)
        return function(*args)


def _is_view(function: Any, args: Sequence[Any]) -> bool:
    """Whether a call only makes a view, going by plain numbers."""
    if function is _GET_ITEM:
        return all(map(_is_plain_index, args[1] if type(args[1]) is tuple else args[1:]))
    return function in _VIEWS and next(tensors_in(args[1:]), None) is None


def _is_plain_index(index: object) -> bool:
    if isinstance(index, slice):
        return next(tensors_in((index.start, index.stop, index.step)), None) is None
    return type(index) is int or index is None or index is ...


_guards: dict[threading.Thread, Guard] = {}


@contextmanager
def guarded(reader: Reader) -> Iterator[Guard]:
    """Every copy is complete afterwards, even after an exception, and the reader is closed."""
    try:
        with _guard_of_thread() as guard:
            reader.before_unwatched_use = guard.pending.stop
            yield guard
            guard.pending.flush()
    finally:
        reader.before_unwatched_use = lambda: None
        reader.close()


@contextmanager
def _guard_of_thread() -> Iterator[Guard]:
    """Nested blocks share one, so that their copies keep their order."""
    thread = threading.current_thread()
    with ExitStack() as stack:
        if thread not in _guards:
            _guards[thread] = guard = Guard()
            stack.callback(_guards.pop, thread)
            stack.enter_context(_watching(guard))
        pending = _guards[thread].pending
        try:
            yield _guards[thread]
        except KeyboardInterrupt:  # Ctrl-C does not wait for gigabytes.
            raise
        except BaseException:  # Also when a generator that holds the block is closed.
            pending.flush()
            raise


@contextmanager
def _watching(guard: Guard) -> Iterator[None]:
    thread = threading.current_thread()

    def before_start() -> None:
        # Calls are unwatched only while fastconv itself reads, and the threads that it starts then use no target.
        if threading.current_thread() is thread and not is_unwatched():
            guard.pending.flush()

    with ExitStack() as modes, before_any_start(before_start):
        modes.enter_context(guard)
        modes.enter_context(_FunctionGuard(guard))
        try:
            yield
        finally:
            if threading.current_thread() is not thread:
                # A generator was finished elsewhere. Only their own thread could remove the modes, so they idle.
                modes.pop_all()
                guard.pending.stop()
