"""`convert --verify`: reads the staged output back and compares it with the source."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from fastconv.arguments import Origin
from fastconv.errors import Mismatch
from fastconv.formats import format_named
from fastconv.io.dtypes import FP32, DType
from fastconv.pipeline.target import Plan
from fastconv.planning.plan import Document, OutputFile
from fastconv.quant.quantization_config import QUANTIZATION
from fastconv.run.machine import Machine
from fastconv.verify.comparison import DAMAGED, PlainRunner, Progress, compare
from fastconv.verify.containers import same_bytes
from fastconv.verify.torch_executor import Boxes, tiles


def check_staged(
    origin: Origin,
    dtype: DType | None,
    plan: Plan,
    folder: Path,
    boxes: Boxes = tiles,
    progress: Progress | None = None,
) -> None:
    _check_model(origin, dtype, plan, folder, boxes, progress)
    without_files = replace(plan, files=[])  # Those that were copied have been checked now.
    for name, component in plan.components.items():
        _check_model(Origin(component), dtype, without_files, folder / name, boxes, progress)


def _check_model(
    origin: Origin, dtype: DType | None, plan: Plan, folder: Path, boxes: Boxes, progress: Progress | None
) -> None:
    with PlainRunner(Machine.choose()) as runner:
        source = origin.open_for(format_named(plan.format, "--to"), dtype, runner.same)
        still_packed = source.packing is not None and dtype is None
        written = Origin(folder, plan.format).open(None if still_packed else FP32, runner.same)
        result = compare(source, written, runner, a_is_truth=not still_packed, boxes=boxes, progress=progress)
    for difference in result.differences:
        if difference.reason == DAMAGED and not difference.tensor.startswith(str(folder)):
            raise Mismatch(f"{difference}. The output was not kept. Copy or download the file again.")
        if difference.tensor == QUANTIZATION and difference.reason.startswith("in A"):
            raise Mismatch(f"the source is faulty, so its copy was not kept. {difference}")
    faults = [f"config {s.field}: {s.a!r} and {s.b!r}" for s in result.settings]
    faults += [f"{file.name}: it is no true copy" for file in plan.files if _is_miscopied(file, folder)]
    dropped = {name.rpartition("/")[2] for name in plan.notes.dropped} | plan.notes.dropped.keys()
    faults += [str(difference) for difference in result.differences if difference.tensor not in dropped]
    if faults:
        raise Mismatch(
            f"the output differs from the source in {len(faults)} places, so it was not kept. First:\n  {faults[0]}\n"
            "  If a second run fails too, this is a fault in fastconv; please report it."
        )


def _is_miscopied(file: OutputFile, folder: Path) -> bool:
    if not isinstance(file, Document) or file.source is None:
        return False
    return not same_bytes(file.source, folder / file.name)
