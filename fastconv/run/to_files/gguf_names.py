"""What holds for any destination that ends in `.gguf`, on a disk or in a bucket."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.formats.gguf.architecture import NAME
from fastconv.formats.gguf.parts import named_after
from fastconv.formats.record import RECORD
from fastconv.io.gguf import MAGIC
from fastconv.io.location import Location
from fastconv.pipeline.target import Plan


def as_file(plan: Plan, file: Location) -> Plan:
    """Its files take the destination's name. Of the others, only the record stays."""
    if plan.format != NAME:
        raise FastconvError(f"{file}: this name asks for --to {NAME}. For {plan.format}, name a folder.")
    renamed = [part._replace(name=named_after(file, part.name)) for part in plan.tensor_files]
    return replace(plan, files=[*renamed, *(other for other in plan.files if other.name == RECORD)])


def check_only_gguf(paths: Iterable[Location]) -> None:
    for path in paths:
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
