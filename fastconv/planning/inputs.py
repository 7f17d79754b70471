"""Which stored bytes a plan's outputs are made from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fastconv.io.location import Location
from fastconv.io.view import Storage
from fastconv.planning.plan import Copy, Output, Quantization


def every_copy(outputs: Iterable[Output]) -> Iterator[Copy]:
    """Also those behind quantizers and computed matrices. They come before any copy from what they supply."""
    seen: set[Storage | Quantization] = set()

    def visit(outputs: Iterable[Output]) -> Iterator[Copy]:
        for output in outputs:
            if output.quantized_from and (quantization := output.quantized_from[0]) not in seen:
                seen.add(quantization)
                yield from visit(quantization.inputs())
            for copy in output.copies:
                if copy.storage not in seen:
                    seen.add(copy.storage)
                    yield from visit(copy.storage.inputs())
                yield copy

    return visit(outputs)


def storages(outputs: Iterable[Output]) -> list[Storage]:
    """Each once, and after those that it is worked out from."""
    return list(dict.fromkeys(copy.storage for copy in every_copy(outputs)))


def input_files(outputs: Iterable[Output]) -> dict[Location, int]:
    """The size of each file that is read."""
    return {file.path: file.size for storage in storages(outputs) if (file := storage.stored_in())}
