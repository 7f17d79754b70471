"""What one start or reload of a server reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from fastconv.calls import together
from fastconv.errors import translated_os_errors
from fastconv.integrations.stored import stored_outputs
from fastconv.io.location import Location
from fastconv.lazy_tensors.block import open_reader
from fastconv.lazy_tensors.reader import Reader
from fastconv.text import one_line
from fastconv.units import format_size


@dataclass(frozen=True)
class ServedCheckpoint:
    """keywords: For `load`.

    is_plain: Whether nothing asks for a conversion, so that the files may be handed over as they are.
    patterns: Which files those are, if not the usual ones.
    weights: Where they lie: at `path`, unless that is a stub.
    adapters, scheme: For the log.
    shares_reads: Whether the ranks fetch each byte once, and pass it on.
    """

    path: Location
    keywords: dict[str, Any]
    is_plain: bool
    patterns: Sequence[str]
    weights: object
    adapters: Sequence[object]
    scheme: str | None
    shares_reads: bool = False

    @property
    def source(self) -> str:
        return str(self.path) if self.weights is self.path else f"{self.weights} through {self.path}"

    @contextmanager
    def read_together(self, tensor_parallel: Callable[[], Any]) -> Iterator[ServedCheckpoint]:
        """Every rank of the server's group enters, whichever way it then loads. That group has one over gloo."""
        if not self.shares_reads or tensor_parallel().world_size == 1:
            yield self
            return
        with together({"group": tensor_parallel().cpu_group}) as joined:
            yield replace(self, keywords={**self.keywords, **joined})

    def reader(self) -> Reader:
        return self.as_stored() or self.converted()

    def as_stored(self) -> Reader | None:
        with translated_os_errors():
            outputs = stored_outputs(self.path, self.patterns) if self.is_plain else None
        return None if outputs is None else Reader(outputs, self.keywords)

    def converted(self) -> Reader:
        return open_reader(self.path, **self.keywords)

    def summary(self, size: int, seconds: float) -> str:
        """The line that a server logs for each load. `size` is what this rank was given."""
        adapters = ", ".join(map(str, self.adapters)) or "none"
        sharing = ", from one fetch for all ranks" if "group" in self.keywords else ""
        return one_line(
            f"fastconv loaded {self.source}; adapter: {adapters}; scheme: {self.scheme or 'none'}; "
            f"{size} bytes ({format_size(size)}) in {seconds:.2f} seconds{sharing}"
        )
