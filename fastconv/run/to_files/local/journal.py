"""Which files of an interrupted run are finished, and whether they belong to the same conversion."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fastconv.io.view import File, Storage
from fastconv.planning.plan import Output, OutputFile, Quantization, TensorFile
from fastconv.version import build_identity


def fingerprint(files: Sequence[OutputFile]) -> str:
    """A digest of the plan itself and of the state of each file that it reads, so that no option can be forgotten."""
    from hashlib import sha256

    digests: dict[object, str] = {}

    def digest(value: object) -> str:
        return sha256(ascii(value).encode()).hexdigest()

    def contents(output: Output) -> object:
        copies = [(of(c.storage), c.source, c.dtype.name, c.target, c.axes) for c in output.copies]
        product = output.quantized_from and (of(output.quantized_from[0]), output.quantized_from[1])
        return output.key, output.dtype.name, output.shape, copies, product

    def of(item: Storage | Quantization) -> str:
        if item not in digests:
            digests[item] = digest([contents(part) if isinstance(part, Output) else part for part in item.identity()])
        return digests[item]

    def whole(file: OutputFile) -> str:
        if not isinstance(file, TensorFile):
            return digest(file.content) if isinstance(file.content, bytes) else of(File.at(file.content))
        records = [(at, sha256(data).digest()) for at, data in file.frame.records([0] * len(file.outputs))]
        return digest((file.size, file.frame.offsets, records, [contents(output) for output in file.outputs]))

    return digest((build_identity(), [(file.name, whole(file)) for file in files]))


class Journal:
    """Lies beside a staged folder. Each rank appends to a file of its own, since NFS cannot share an append."""

    def __init__(self, output: Path) -> None:
        self._output = output

    def record(self, names: Sequence[str], conversion: str, rank: int) -> None:
        """The files must be on the disk already. The journal need not be: a lost line only costs time."""
        with self._output.with_name(f"journal-{rank}").open("a") as stream:
            stream.write("\n" + "\n".join(json.dumps([conversion, name, self._state(name)]) for name in names))

    def finished(self, conversion: str | None = None) -> set[str]:
        """The files that are still as they were recorded, by this conversion or else by any."""
        names = set()
        for path in self._output.parent.glob("journal-*"):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError, FileNotFoundError):  # A kill may have torn the line.
                    made_by, name, state = json.loads(line)
                    if conversion in (None, made_by) and state == self._state(name):
                        names.add(name)
        return names

    def _state(self, name: str) -> list[int]:
        status = (self._output / name).stat()
        return [status.st_size, status.st_mtime_ns]
