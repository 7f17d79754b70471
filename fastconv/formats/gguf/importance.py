"""Fits an importance matrix to the weights of a model."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from fastconv.errors import FastconvError, listed
from fastconv.formats.gguf.architecture import OUTPUT
from fastconv.formats.gguf.mixes import EMBEDDINGS
from fastconv.io.imatrix import Sums, read_imatrix
from fastconv.io.location import Location
from fastconv.io.view import File
from fastconv.notes import Notes
from fastconv.planning.plan import Output

# llama-quantize's key, by which a reader knows that unimportant weights may lie further off.
IMATRIX_FILE = "quantize.imatrix.file"


def importance_of(matrices: Sequence[Output], path: Location, notes: Notes) -> dict[str, Sums]:
    """By GGUF name. A matrix that the file lacks is quantized without one, as llama-quantize does it."""
    entries, found = read_imatrix(File.at(path)), {}
    for matrix in matrices:
        sums = entries.get(matrix.key)
        if sums is None:
            continue
        *stack, _, columns = matrix.shape
        (length,) = sums.view.shape
        if length == prod(stack) * columns and len(sums.counts) in (1, prod(stack)):
            found[matrix.key] = sums
        elif matrix.key not in EMBEDDINGS:
            raise FastconvError(
                f"{path}: it has {length:,} columns for {matrix.key}, which has {prod(stack) * columns:,}. "
                "Pass an importance matrix that was made for this model."
            )
    if matrices and not found:
        raise FastconvError(f"{path}: it names none of this model's matrices. Pass one that was made for this model.")
    # llama-imatrix measures no embedding, and the head only if it is asked to.
    if missing := [matrix.key for matrix in matrices if matrix.key not in (*found, *EMBEDDINGS, OUTPUT)]:
        notes.remarks.append(f"{path.name} has no importance for {listed(missing)}, so all columns count alike there.")
    return found
