"""A plan's files and notes, as tables for people and as plain data for JSON."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from fastconv.errors import listed
from fastconv.io.view import Shape
from fastconv.notes import Notes
from fastconv.planning.inputs import input_files
from fastconv.planning.plan import Output, OutputFile, TensorFile
from fastconv.text import one_line, table
from fastconv.units import format_size

_MOST_ASSUMPTIONS = 5


def _sources(file: OutputFile) -> list[str]:
    if isinstance(file, TensorFile):
        return sorted(map(str, input_files(file.outputs)))
    return [str(file.source)] if file.source else []


def _described(output: Output) -> tuple[str, Shape]:
    """GGUF's blocks are planned as bytes, but known by their type and the shape of their weights."""
    if output.quantized_from is not None:
        from fastconv.quant.ggml import type_made_by

        quantization, _ = output.quantized_from
        if kind := type_made_by(quantization):
            return kind.name, quantization.weights.shape
    return output.dtype.name, output.shape


def file_data(file: OutputFile) -> dict[str, Any]:
    outputs = file.outputs if isinstance(file, TensorFile) else ()
    described = {output.key: _described(output) for output in outputs}
    tensors = {key: {"dtype": dtype, "shape": list(shape)} for key, (dtype, shape) in described.items()}
    return {"name": file.name, "bytes": file.size, "from": _sources(file), "tensors": tensors}


def files_table(files: Sequence[OutputFile]) -> str:
    sources = [_sources(file) for file in files]
    folders = {os.path.dirname(os.path.abspath(name)) for names in sources for name in names}
    root = os.path.commonpath(folders or [os.sep])
    rows: list[list[object]] = [["file", "size", "tensors", "from"]]
    for file, names in zip(files, sources, strict=True):
        tensors = len(file.outputs) if isinstance(file, TensorFile) else ""
        rows.append([file.name, format_size(file.size), tensors, listed([os.path.relpath(n, root) for n in names], 2)])
    return table(rows, right=(1, 2))


def tensors_table(files: Sequence[TensorFile]) -> str:
    """Tensors that differ only in their layer, expert or rank share a row."""
    kinds = Counter(
        (re.sub(r"(?<![^./])\d+(?![^./])", "*", output.key), *_described(output))
        for file in files
        for output in file.outputs
    )
    rows = [[key, dtype, " x ".join(map(str, shape)), count] for (key, dtype, shape), count in kinds.items()]
    return table([["tensor", "dtype", "shape", "count"], *rows], right=(3,))


def exception_lines(dropped: dict[str, str], replaced: dict[str, str], unquantized: dict[str, str]) -> list[str]:
    return [
        one_line(f"{label}: {listed([key for key, reason in reasons.items() if reason == why], 2)} ({why})")
        for label, reasons in (("left behind", dropped), ("replaced", replaced), ("not quantized", unquantized))
        for why in dict.fromkeys(reasons.values())
    ]


def remark_lines(remarks: Iterable[str]) -> list[str]:
    return [one_line(f"note: {text}") for text in dict.fromkeys(remarks)]


def notes_text(notes: Notes) -> str:
    lines = exception_lines(notes.dropped, notes.replaced, notes.unquantized)
    lines += remark_lines(notes.remarks)
    lines += [f"assumed: {text}" for text in notes.assumptions[:_MOST_ASSUMPTIONS]]
    if (more := len(notes.assumptions) - _MOST_ASSUMPTIONS) > 0:
        lines.append(f"assumed: {more} more, which --json lists.")
    lines += [f"warning: {text}" for text in notes.warnings]
    lines += map(str, dict.fromkeys(notes.objections))
    return "\n".join(map(one_line, lines))


def notes_data(notes: Notes) -> dict[str, Any]:
    objections = [{"accept": risk.value, "message": message} for risk, message in dict.fromkeys(notes.objections)]
    return asdict(notes) | {"objections": objections}
