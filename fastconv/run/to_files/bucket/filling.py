"""Makes tensors in the order of their files, a batch at a time, so that few parts are unfinished at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from posixpath import dirname
from typing import NamedTuple

from fastconv.descriptors import Place
from fastconv.planning.plan import Output, TensorFile
from fastconv.run.jobs import Job, Progress, Runner
from fastconv.run.to_files.bucket.parts import Piece, Upload, part_size


class _Placed(NamedTuple):
    output: Output
    file: int
    offset: int


def frame_of(file: TensorFile) -> list[Piece]:
    """Every byte that is no tensor's. On a disk, padding is zero without being written."""
    assert not file.frame.needs_checksums
    pieces: list[Piece] = list(file.frame.records([0] * len(file.outputs)))
    taken = [(offset, len(data)) for offset, data in pieces]
    taken += zip(file.frame.offsets, (output.size for output in file.outputs), strict=True)
    end = 0
    for offset, size in sorted([*taken, (file.size, 0)]):
        if offset > end:
            pieces.append((end, bytes(offset - end)))
        end = max(end, offset + size)
    return pieces


def fill(
    files: Sequence[TensorFile], uploads: Mapping[str, Upload], runner: Runner, memory: int, progress: Progress
) -> None:
    """`memory` is for the parts that are unfinished."""
    done = 0

    def advance(written: int) -> None:
        progress(done + written)

    for batch in _batches(files, memory):
        job = Job(runner)
        used = {placed.file: files[placed.file] for placed in batch}
        buffers = {index: job.native.add_writer(uploads[file.name].write, file.size) for index, file in used.items()}
        for output, index, offset in batch:
            job.add(output, Place(buffers[index], offset))
        job.write(progress=advance)
        done += sum(placed.output.size for placed in batch)


def _batches(files: Sequence[TensorFile], memory: int) -> Iterator[list[_Placed]]:
    """A job makes its tensors in any order, but each from front to back. So each leaves two parts unfinished."""
    batch: list[_Placed] = []
    held = 0
    for group in _groups(files):
        needed = sum(min(placed.output.size, 2 * part_size(files[placed.file].size)) for placed in group)
        if batch and held + needed > memory:
            yield batch
            batch, held = [], 0
        batch += group
        held += needed
    if batch:
        yield batch


def _groups(files: Sequence[TensorFile]) -> list[list[_Placed]]:
    """What shares its reads stays together: a weight with its scales, and with its other ranks."""
    groups: dict[tuple[str, str], list[_Placed]] = defaultdict(list)
    for index, file in enumerate(files):
        for output, offset in zip(file.outputs, file.frame.offsets, strict=True):
            weights = output.quantized_from[0].weights if output.quantized_from else output
            groups[dirname(file.name), weights.key].append(_Placed(output, index, offset))
    return sorted(groups.values(), key=_position)


def _position(group: Sequence[_Placed]) -> tuple[int, int]:
    """Scales lie far from their weights, but in the same order."""
    largest = max(group, key=lambda placed: placed.output.size)
    return largest.file, largest.offset
