"""What holds for any destination that ends in `.gguf`, on a disk or in a bucket."""

from __future__ import annotations

from dataclasses import replace
from typing import Generic, cast

from fastconv.errors import FastconvError
from fastconv.formats.gguf.architecture import NAME
from fastconv.formats.gguf.parts import check_file_name, files_of, named_after
from fastconv.formats.record import RECORD
from fastconv.io.gguf import MAGIC
from fastconv.io.location import L, Location
from fastconv.pipeline.target import Plan
from fastconv.run.to_files.destination import Destination


class GgufFile(Destination, Generic[L]):
    """That file, with its parts and its tower beside it, in a folder of other things. It has no record."""

    path: L
    keeps_record = False

    def __init__(self, path: L, overwrite: bool) -> None:
        check_file_name(path)
        super().__init__(path, overwrite)

    @property
    def folder(self) -> L:
        return cast(L, self.path.parent)

    def contents(self) -> list[L]:
        return files_of(self.path)

    def fitted(self, plan: Plan) -> Plan:
        """Its files take the destination's name. Of the others, only the record stays."""
        if plan.format != NAME:
            raise FastconvError(f"{self}: this name asks for --to {NAME}. For {plan.format}, name a folder.")
        renamed = [part._replace(name=named_after(self.path, part.name)) for part in plan.tensor_files]
        return replace(plan, files=[*renamed, *(other for other in plan.files if other.name == RECORD)])

    def check(self) -> None:
        if self.occupied:
            self._check_overwrite(self.contents()[0])
        for path in self.contents():
            if not _is_replaceable(path):
                raise FastconvError(
                    f"{path}: this is not a GGUF file, so --overwrite will not replace it. "
                    "Remove it yourself, or choose another destination."
                )


def _is_replaceable(path: Location) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(MAGIC)) in (MAGIC, b"")
