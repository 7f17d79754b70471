"""`convert` and `plan`. Their keywords mirror the command's flags."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastconv.arguments import Accept, ConfigLike, Origin, StrPath, make_request
from fastconv.errors import as_callers_own, translated_os_errors
from fastconv.formats.record import RECORD
from fastconv.pipeline.locate import locate, locate_revision
from fastconv.pipeline.provenance import Provenance, digest_of, provenance_of, stamped
from fastconv.pipeline.source import Opened
from fastconv.pipeline.target import Plan, Request, plan_files
from fastconv.planning.layout import Layout, PipelineLayers
from fastconv.run.jobs import Runner
from fastconv.run.machine import Machine
from fastconv.run.rank_group import RankGroup
from fastconv.run.to_files.conversion import Conversion
from fastconv.run.to_files.destination import Destination
from fastconv.text import one_line
from fastconv.units import format_size


def _as_one_line(record: logging.LogRecord) -> bool:
    """Messages quote names from files, and a handler may print them on a terminal."""
    record.msg, record.args = one_line(record.getMessage()), ()
    return True


log = logging.getLogger("fastconv")  # It has no handler, so that Python prints warnings where no logging is set up.
log.addFilter(_as_one_line)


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
            return one_line(f"{self.destination}: it already is this conversion, so nothing was written")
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


def _digest(origin: Origin, opened: Opened, request: Request) -> str:
    """Of everything that decides the output, and of nothing that only decides how it is made."""
    target = vars(request) | {"format": request.format.name, "quant": request.quant and request.quant.name}
    del target["tokenizer"]  # Its files count, not its path.
    target["accepted"] = sorted(risk.value for risk in request.accepted)
    settings = (target, opened.format.name, sorted((origin.options or {}).items()), origin.lora_alpha)
    named = [locate(place) for place in (origin.lora, request.tokenizer) if place is not None]
    return digest_of(opened, settings, [*opened.adapters, *named])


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
    lora: StrPath | None = None,
    lora_alpha: float | None = None,
    tokenizer: StrPath | None = None,
    options: Mapping[str, Any] | None = None,
    src_options: Mapping[str, Any] | None = None,
    max_shard_size: int | str | None = None,
    accept: Accept = None,
) -> Plan:
    """Works out from headers alone what `convert` would write, or raises what it would refuse."""
    layout = Layout.requested(tp, pp, vpp, ep, pp_layers)
    request = make_request(to, layout, options, dtype, quant, skip, max_shard_size, tokenizer, accept)
    origin = Origin(src, source, config, src_options, lora, lora_alpha, revision)
    with translated_os_errors():
        opened = origin.open(request.dtype, None)
        planned = plan_files(opened, request)
        return stamped(planned, provenance_of(planned, _digest(origin, opened, request)))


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
    lora: StrPath | None = None,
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
    """Converts the checkpoint `src` into the new folder `dst`, in the format `to`.

    `source` is the flag `--from`; `options` and `src_options` are `--opt` and `--src-opt`. `progress` is called
    with the bytes written and the total, and `verify_progress` with those compared. With `distributed`, every rank
    of the torch.distributed job must make the same call, and they divide the files.
    """
    with translated_os_errors(), _join_group(distributed) as group:
        layout = Layout.requested(tp, pp, vpp, ep, pp_layers)
        request = make_request(to, layout, options, dtype, quant, skip, max_shard_size, tokenizer, accept)
        machine = Machine.choose(device, threads, max_memory)
        destination = Destination.at(dst, overwrite)
        origin = Origin(locate_revision(src, revision), source, config, src_options, lora, lora_alpha)
        started = time.perf_counter()
        with Runner(machine) as runner, Conversion(destination, runner, group, sync) as conversion:
            inputs = named_inputs(origin.src, config, lora, tokenizer)
            if not if_needed:
                conversion.reserve(inputs)
            opened = origin.open(request.dtype, runner.same)
            digest = _digest(origin, opened, request)
            if if_needed:
                if found := conversion.done_already(digest):
                    for warning in found.warnings:
                        log.warning("%s", warning)
                    return replace(_report(found, dst, destination, request, machine, started), skipped=True)
                conversion.reserve(inputs)
            planned = plan_files(opened, request, runner.measure)
            provenance = provenance_of(planned, digest)
            planned = stamped(planned, provenance)
            for warning in planned.notes.warnings:
                log.warning("%s", warning)
            opened.download()
            staged = conversion.write(planned, resume, as_callers_own(progress))
            if verify and group.rank == 0:
                from fastconv.verify.staged import check_staged  # Imports torch.

                check_staged(origin, request.dtype, planned, staged, progress=as_callers_own(verify_progress))
            late_warnings = conversion.commit()
    for warning in late_warnings:
        log.warning("%s", warning)
    return replace(
        _report(provenance, dst, destination, request, machine, started),
        dropped=planned.notes.dropped,
        replaced=planned.notes.replaced,
        remarks=list(dict.fromkeys(planned.notes.remarks)),
        accepted=planned.notes.accepted,
        unquantized=planned.notes.unquantized,
        warnings=planned.notes.warnings + late_warnings,
        verified=verify,
        resumed=sorted(conversion.kept),
        ranks=group.size,
    )


def _report(
    made: Provenance, dst: StrPath, destination: Destination, request: Request, machine: Machine, started: float
) -> Report:
    """What the finished folder itself tells."""
    return Report(
        destination=os.fspath(dst),
        family=made.family,
        source_format=made.source_format,
        source_layout=made.source_layout,
        format=request.format.name,
        layout=made.layout,
        files=[*made.sizes, RECORD],
        tensors=made.tensors,
        bytes=sum(made.sizes.values()) + (destination.path / RECORD).stat().st_size,
        seconds=time.perf_counter() - started,
        device=str(machine),
        dropped={},
        unquantized={},
        warnings=made.warnings,
        verified=False,
        resumed=[],
        ranks=1,
        quantized_share=made.quantized_share,
        usage=request.format.usage(os.fspath(dst), request.layout, request.options),
    )
