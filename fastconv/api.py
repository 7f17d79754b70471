"""`convert` and `plan`. Their keywords mirror the command's flags."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fastconv.arguments import Accept, ConfigLike, Loras, Origin, StrPath, following_stub, make_request
from fastconv.errors import Mismatch, as_callers_own, translated_os_errors
from fastconv.formats.base import Compare
from fastconv.io.view import File
from fastconv.io.watch import watching
from fastconv.notes import Notes
from fastconv.pipeline.components import plan_conversion
from fastconv.pipeline.locate import is_url
from fastconv.pipeline.provenance import Provenance, digest_of, provenance_of, stamped
from fastconv.pipeline.quantizing import Measure
from fastconv.pipeline.source import Opened
from fastconv.pipeline.target import Plan, Request
from fastconv.planning.layout import PipelineLayers
from fastconv.planning.plan import Document
from fastconv.run.jobs import Runner
from fastconv.run.machine import Machine
from fastconv.run.rank_group import RankGroup
from fastconv.run.to_files.destination import Demands, Destination, Verifier
from fastconv.run.to_files.kinds import conversion_to, destination_at
from fastconv.text import one_line
from fastconv.units import format_size


def _as_one_line(record: logging.LogRecord) -> bool:
    """Messages quote names from files, and a handler may print them on a terminal."""
    record.msg, record.args = one_line(record.getMessage()), ()
    return True


log = logging.getLogger("fastconv")  # It has no handler, so that Python prints warnings where no logging is set up.
log.addFilter(_as_one_line)


def warn_of(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)


@dataclass(frozen=True)
class Report:
    """What a conversion did. `dropped` maps each source tensor or file that was left behind to the reason,
    and `unquantized` each tensor that `quant` left alone. `quantized_share` is the share of the model's bytes that it
    did quantize, from 0 to 1, or None without `quant`. `skipped` says that `if_needed` found nothing to do, and
    `usage` is the command that serves the result, where its name is not enough.
    """

    destination: str
    family: str
    source_format: str
    source_layout: str
    format: str
    layout: str
    files: list[str]
    tensors: int
    bytes: int
    seconds: float
    device: str
    dropped: dict[str, str]
    unquantized: dict[str, str]
    warnings: list[str]
    verified: bool
    resumed: list[str]  # The files that an interrupted run had finished.
    ranks: int
    quantized_share: float | None = None
    skipped: bool = False
    usage: str | None = None
    replaced: dict[str, str] = field(default_factory=dict)  # Side files that come from an adapter or `tokenizer`.
    remarks: list[str] = field(default_factory=list)  # Worth knowing, but nothing that is computed changes.
    accepted: list[str] = field(default_factory=list)  # The names in `accept` that were needed.

    def __str__(self) -> str:
        if self.skipped:
            done = "it already is this conversion" + ", verified" * self.verified
            return one_line(f"{self.destination}: {done}, so nothing was written")
        ranks = f", {self.ranks} ranks" if self.ranks > 1 else ""
        rate = f"{len(self.resumed)} files resumed" if self.resumed else f"{format_size(self.bytes / self.seconds)}/s"
        share = "" if self.quantized_share is None else f"; {self.quantized_share:.0%} of the bytes quantized"
        return one_line(
            f"{self.destination}: {self.family}, {self.source_format} ({self.source_layout}) -> {self.format} "
            f"({self.layout}){share}; {self.tensors} tensors, {format_size(self.bytes)} in {self.seconds:.2f} s "
            f"({rate}) on {self.device}{ranks}{', verified' * self.verified}"
        )


def named_inputs(*arguments: object) -> list[Path]:
    """Those of the arguments that are paths."""
    return [Path(os.path.expanduser(given)) for given in arguments if isinstance(given, str | os.PathLike)]


def _join_group(distributed: bool) -> RankGroup:
    if not distributed:
        return RankGroup()
    from fastconv.run.to_files.distributed import DistributedGroup  # Imports torch.

    return DistributedGroup()


def _open_and_plan(
    origin: Origin, request: Request, compare: Compare | None, measure: Measure | None, destination: Destination | None
) -> tuple[Opened, Plan, Provenance]:
    with watching() as inputs:
        opened = origin.open_for(request.format, request.dtype, compare)
        planned = plan_conversion(opened, request, measure)
        planned = destination.fitted(planned) if destination else planned
        for copied in planned.files:
            if isinstance(copied, Document) and copied.source:
                File.at(copied.source)  # They are read only later, but count as inputs too.
    provenance = provenance_of(planned, digest_of(opened, _settings(origin, opened, request), inputs))
    return opened, stamped(planned, provenance), provenance


def _settings(origin: Origin, opened: Opened, request: Request) -> object:
    """All that decides the output, but for the inputs: their files count, not their paths."""
    target = vars(request) | {
        "format": request.format.name,
        "quant": request.quant and request.quant.name,
        "accepted": sorted(risk.value for risk in request.accepted),
        "tokenizer": None,
        "imatrix": request.imatrix and request.imatrix.name,  # The output states it.
    }
    options = dict(sorted(origin.options.items()))
    return target, origin._replace(
        src="", revision=None, config=None, lora=None, format=opened.format.name, options=options
    )


def _is_result_of(
    origin: Origin,
    request: Request,
    runner: Runner,
    destination: Destination,
    verifier: Verifier | None,
    made: Provenance,
) -> bool:
    """Whether the conversion that the destination holds is the one that is asked for."""
    _, planned, wanted = _open_and_plan(origin, request, runner.same, None, destination)
    if wanted.digest != made.digest:
        return False
    try:
        if verifier:
            with destination.as_folder(planned) as folder:
                verifier(planned, folder)
    except Mismatch:
        if destination.overwrite:
            return False
        raise Mismatch(f"{destination}: it differs from the source. Pass --overwrite to convert again.") from None
    return True


def _verify(
    origin: Origin, request: Request, progress: Callable[[int, int], None] | None, planned: Plan, folder: Path
) -> None:
    from fastconv.verify.staged import check_staged  # Imports torch.

    check_staged(origin, request.dtype, planned, folder, progress=as_callers_own(progress))


def plan(
    src: StrPath,
    to: str,
    *,
    source: str | None = None,
    revision: str | None = None,
    config: ConfigLike | None = None,
    tp: int = 1,
    pp: int | None = None,
    vpp: int | None = None,
    ep: int = 1,
    pp_layers: PipelineLayers | None = None,
    dtype: object = None,
    quant: str | None = None,
    skip: str | None = None,
    imatrix: StrPath | None = None,
    lora: Loras = None,
    lora_alpha: float | None = None,
    tokenizer: StrPath | None = None,
    options: Mapping[str, Any] | None = None,
    src_options: Mapping[str, Any] | None = None,
    max_shard_size: int | str | None = None,
    accept: Accept = None,
) -> Plan:
    """Works out from headers alone what `convert` would write, or raises what it would refuse."""
    arguments = dict(locals())
    origin, request = Origin.of(arguments), make_request(arguments)
    with translated_os_errors():
        origin, request = following_stub(origin, request, download=False)
        _, planned, _ = _open_and_plan(origin, request, None, None, None)
    return planned


def convert(
    src: StrPath,
    dst: StrPath,
    to: str,
    *,
    source: str | None = None,
    revision: str | None = None,
    config: ConfigLike | None = None,
    tp: int = 1,
    pp: int | None = None,
    vpp: int | None = None,
    ep: int = 1,
    pp_layers: PipelineLayers | None = None,
    dtype: object = None,
    quant: str | None = None,
    skip: str | None = None,
    imatrix: StrPath | None = None,
    lora: Loras = None,
    lora_alpha: float | None = None,
    tokenizer: StrPath | None = None,
    options: Mapping[str, Any] | None = None,
    src_options: Mapping[str, Any] | None = None,
    max_shard_size: int | str | None = None,
    accept: Accept = None,
    device: object = "auto",
    threads: int | None = None,
    max_memory: int | str | None = None,
    overwrite: bool = False,
    if_needed: bool = False,
    resume: bool = False,
    verify: bool = False,
    sync: bool = True,
    distributed: bool = False,
    progress: Callable[[int, int], None] | None = None,
    verify_progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Converts the checkpoint `src` into the new folder `dst`, in the format `to`, or into a `.gguf` file.
    Either may be an `s3://` URL.

    `source` is the flag `--from`; `options` and `src_options` are `--opt` and `--src-opt`. `progress` is called
    with the bytes written and the total, and `verify_progress` with those compared. With `distributed`, every rank
    of the torch.distributed job must make the same call, and they divide the files.
    """
    arguments = dict(locals())
    with translated_os_errors(), _join_group(distributed) as group:
        origin, request = Origin.of(arguments), make_request(arguments)
        machine = Machine.choose(device, threads, max_memory)
        destination = destination_at(dst, overwrite)
        destination.check_demands(Demands(request.format.name, verify, resume, distributed))
        origin, request = following_stub(origin, request)
        started = time.perf_counter()
        with Runner(machine) as runner, conversion_to(destination, runner, group, sync, resume) as conversion:
            inputs = named_inputs(origin.src, config, *origin.loras, tokenizer, imatrix)
            verifier = partial(_verify, origin, request, verify_progress) if verify else None
            is_wanted = partial(_is_result_of, origin, request, runner, destination, verifier)
            if found := conversion.reserve(inputs, is_wanted if if_needed else None):
                made, notes = found, Notes(warnings=found.warnings)
                warn_of(notes.warnings)
            else:
                opened, planned, made = _open_and_plan(origin, request, runner.same, runner.measure, destination)
                notes = planned.notes.copy()
                warn_of(notes.warnings)
                opened.download()
                conversion.write(planned, made, as_callers_own(progress), verifier)
                late_warnings = conversion.commit()
                warn_of(late_warnings)
                notes.warnings += late_warnings
    sizes = destination.sizes(made)
    return Report(
        destination=os.fspath(dst),
        family=made.family,
        source_format=made.source_format,
        source_layout=made.source_layout,
        format=request.format.name,
        layout=made.layout,
        files=list(sizes),
        tensors=made.tensors,
        bytes=sum(sizes.values()),
        seconds=time.perf_counter() - started,
        device=str(machine),
        dropped=notes.dropped,
        unquantized=notes.unquantized,
        warnings=notes.warnings,
        verified=verify,
        resumed=sorted(conversion.kept),
        ranks=1 if found else group.size,
        quantized_share=made.quantized_share,
        skipped=found is not None,
        usage=None if is_url(dst) else request.format.usage(os.fspath(dst), request.layout, request.options),
        replaced=notes.replaced,
        remarks=list(dict.fromkeys(notes.remarks)),
        accepted=notes.accepted,
    )
