"""Which stored bytes a plan's outputs are made from."""

from __future__ import annotations

from collections.abc import Iterable

from fastconv.io.location import Location
from fastconv.io.view import Computed, Deflated, File
from fastconv.planning.plan import Output, Quantization, fields_of


def stored_inputs(outputs: Iterable[Output]) -> list[File | Deflated]:
    """Each once, including those behind quantizers and computed matrices."""
    seen: dict[object, None] = {}

    def visit(output: Output) -> None:
        sources = [output.quantized_from[0]] if output.quantized_from else [copy.storage for copy in output.copies]
        for source in sources:
            if source in seen:
                continue
            seen[source] = None
            for field in fields_of(source) if isinstance(source, Computed | Quantization) else ():
                if isinstance(field, Output):
                    visit(field)

    for output in outputs:
        visit(output)
    return [storage for storage in seen if isinstance(storage, File | Deflated)]


def input_files(outputs: Iterable[Output]) -> dict[Location, int]:
    """The size of each file that is read."""
    files = (stored if isinstance(stored, File) else stored.file for stored in stored_inputs(outputs))
    return {file.path: file.size for file in files}
