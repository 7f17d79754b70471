"""Which stored bytes a plan's outputs are made from."""

from __future__ import annotations

from collections.abc import Iterable

from fastconv.io.location import Location
from fastconv.io.view import Storage
from fastconv.planning.plan import Output, Quantization


def stored_inputs(outputs: Iterable[Output]) -> list[Storage]:
    """Each storage that lies in a file, once, including those behind quantizers and computed matrices."""
    seen: dict[Storage | Quantization, None] = {}

    def visit(output: Output) -> None:
        sources: list[Storage | Quantization] = [copy.storage for copy in output.copies]
        for source in output.quantized_from[:1] if output.quantized_from else sources:
            if source not in seen:
                seen[source] = None
                for behind in source.inputs():
                    visit(behind)

    for output in outputs:
        visit(output)
    return [source for source in seen if isinstance(source, Storage) and source.stored_in()]


def input_files(outputs: Iterable[Output]) -> dict[Location, int]:
    """The size of each file that is read."""
    return {file.path: file.size for stored in stored_inputs(outputs) if (file := stored.stored_in())}
