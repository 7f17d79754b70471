"""`fastconv.lazy`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from typing_extensions import Unpack

from fastconv.arguments import ConfigLike, StrPath
from fastconv.calls import SourceKeywords, calling, together
from fastconv.lazy_tensors.guard import guarded
from fastconv.lazy_tensors.pending import Pending
from fastconv.lazy_tensors.reader import Reader
from fastconv.lazy_tensors.tensor import lazy_tensor
from fastconv.pipeline.locate import SourceName
from fastconv.planning.model import HF


class LazyWeights(Mapping[str, torch.Tensor]):
    """As in a dict, a name always gives the same tensor."""

    def __init__(self, reader: Reader, pending: Pending) -> None:
        self._reader, self._pending = reader, pending
        self._made: dict[str, torch.Tensor] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._made:
            self._made.setdefault(name, lazy_tensor(self._reader, self._reader.outputs[name]))  # Threads may race.
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader.outputs)

    def __len__(self) -> int:
        return len(self._reader.outputs)

    def flush(self) -> None:
        """Completes the copies made so far, for a reader that torch cannot see."""
        self._pending.flush()


@contextmanager
def lazy(
    src: StrPath,
    *,
    source: str | None = None,
    config: ConfigLike | None = None,
    batch: bool | None = None,
    **keywords: Unpack[SourceKeywords],
) -> Iterator[LazyWeights]:
    """The tensors of `load(src)`, of which only what the block uses is read.

    Copies out of them are complete when the block ends or when torch next uses their targets.

    batch: Whether copies may wait to be run together. By default they may while the process has no other thread.
    """
    with together(keywords) as joined:
        reader = open_reader(src, source=source, config=config, **joined)
        reader.batches = batch
        with guarded(reader) as guard:
            yield LazyWeights(reader, guard.pending)
    if progress := keywords.get("progress"):
        total = sum(output.size for output in reader.outputs.values())
        progress(total, total)


def open_reader(
    src: SourceName, *, source: str | None = None, config: ConfigLike | None = None, **keywords: Any
) -> Reader:
    with calling(src, HF, source, config, keywords, allowed=SourceKeywords) as call:
        opened = call.open()
        outputs = call.outputs(opened)
    progress = call.progress(sum(output.size for output in outputs))
    reader = Reader(outputs, call.keywords, call.runner.device, progress)
    reader.is_complete = not opened.weights.model.asks_transformers
    return reader
