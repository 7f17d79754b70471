"""The copies that have been put off. No two of them overlap, so they may run in any order, and all at once."""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fastconv.lazy_tensors.reader import Reader
from fastconv.lazy_tensors.recipe import Pair, Recipe
from fastconv.lazy_tensors.regions import ViewPlace, is_plain, unwatched
from fastconv.lazy_tensors.threads import is_alone
from fastconv.planning.slicing import Window, may_overlap

_MOST_COPIES = 4096  # Enough for a long job, and few enough to take no memory to speak of.


class _Copy(NamedTuple):
    reader: Reader
    recipe: Recipe
    target: ViewPlace


class _Target:
    """The copies into one storage. It is not kept alive: a temporary that dies unread is never filled."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = StorageWeakRef(storage)  # type: ignore[no-untyped-call]
        self.copies: list[_Copy] = []
        self.end = 0
        # The copies' bytes, sorted by offset. One storage may hold hundreds of experts.
        self._offsets: list[int] = []
        self._windows: list[Window] = []
        self._longest = 0

    def add(self, copy: _Copy, window: Window) -> None:
        at = bisect_right(self._offsets, window.offset)
        self._offsets.insert(at, window.offset)
        self._windows.insert(at, window)
        end = window.end
        self._longest = max(self._longest, end - window.offset)
        self.end = max(self.end, end)
        self.copies.append(copy)

    def overlaps(self, window: Window) -> bool:
        first = bisect_right(self._offsets, window.offset - self._longest)
        near = self._windows[first : bisect_left(self._offsets, window.end)]
        return any(may_overlap(pending, window) for pending in near)


class Pending:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._targets: dict[int, _Target] = {}  # By the address of torch's own storage object.
        self._exposed: dict[int, StorageWeakRef] = {}  # A weak reference keeps that address from being used again.
        self._count = 0
        self._stopped = False

    def __bool__(self) -> bool:
        return self._count > 0

    def add(self, reader: Reader, recipe: Recipe, tensor: torch.Tensor) -> None:
        """To be called unwatched."""
        storage, region = tensor.untyped_storage(), ViewPlace.of(tensor)
        key, window = storage._cdata, region.in_bytes()
        with self._lock:
            unsafe = not self._may_wait(reader) or key in self._exposed or _is_foreign(storage)
            if unsafe or self._count >= _MOST_COPIES or (key in self._targets and self._targets[key].overlaps(window)):
                self.flush()
            if unsafe:
                reader.fill([(recipe, tensor)])
                return
            if key not in self._targets:
                self._targets[key] = _Target(storage)
            self._targets[key].add(_Copy(reader, recipe, region), window)
            self._count += 1

    def _may_wait(self, reader: Reader) -> bool:
        if self._stopped:
            return False
        return is_alone() if reader.batches is None else reader.batches

    @unwatched
    def settle(self, tensor: torch.Tensor, whole_storage: bool = False) -> None:
        """Runs the copies if the tensor could tell that they are pending."""
        with self._lock:
            if not is_plain(tensor) or _is_foreign(storage := tensor.untyped_storage()):
                self.flush()
                return
            target = self._targets.get(storage._cdata)
            if target and (whole_storage or target.overlaps(ViewPlace.of(tensor).in_bytes())):
                self.flush()

    @unwatched
    def expose(self, tensor: torch.Tensor) -> None:
        """The tensor's memory can now be reached without torch, so no copy into it may be put off again."""
        if is_plain(tensor):
            storage = tensor.untyped_storage()
            self._exposed[storage._cdata] = StorageWeakRef(storage)  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        """Another thread shares the work, and what that does with the targets cannot be seen."""
        with self._lock:
            self._stopped = True
            self.flush()

    @unwatched
    def flush(self) -> None:
        """The copies stay pending if it fails, so a loader that swallows the error does not lose them."""
        with self._lock:
            jobs: dict[tuple[Reader, torch.device], list[Pair]] = defaultdict(list)
            shrunk = []
            for target in self._targets.values():
                storage = torch.UntypedStorage._new_with_weak_ptr(target.storage.cdata)
                if storage is None or storage.nbytes() == 0:
                    continue
                if storage.nbytes() < target.end:  # It was shrunk after a copy, of which it keeps a part.
                    shrunk.append((storage, storage.nbytes()))
                    storage.resize_(target.end)
                device, dtypes = storage.device, {copy.target.dtype for copy in target.copies}
                typed = {dtype: ViewPlace(dtype, Window.dense((0,))).on(storage) for dtype in dtypes}
                for reader, recipe, (dtype, window) in target.copies:
                    tensor = typed[dtype].as_strided(window.shape, window.strides, window.offset)
                    jobs[reader, device].append((recipe, tensor))
            for (reader, device), pairs in jobs.items():
                if device.type == "cuda":  # Whichever stream a copy was made on, it comes after that stream's work.
                    torch.cuda.synchronize(device)
                reader.fill(pairs)
            for storage, size in shrunk:
                storage.resize_(size)
            self._targets, self._count = {}, 0


def _is_foreign(storage: torch.UntypedStorage) -> bool:
    """Memory that torch does not own, or has lent to numpy, has aliases of which torch knows nothing."""
    return not storage.resizable()
