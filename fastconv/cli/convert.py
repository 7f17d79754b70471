"""`fastconv convert`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from fastconv import api
from fastconv.cli.signals import Stopped
from fastconv.cli.terminal import progress_bar, say, say_json
from fastconv.errors import FastconvError, SystemFailure
from fastconv.notes import Risk
from fastconv.pipeline.summary import exception_lines, remark_lines
from fastconv.run.machine import Machine
from fastconv.run.rank_group import LostContact, torchrun_rank
from fastconv.run.to_files.destination import Demands, Destination
from fastconv.run.to_files.kinds import destination_at
from fastconv.run.to_files.local.folder import Folder

Src = Annotated[str, Argument(metavar="SRC", help="A folder, a weights file, a model id or a URL.")]
Revision = Annotated[str | None, Option(metavar="NAME", help="A branch, tag or commit of a model on the hub.")]
From = Annotated[str | None, Option("--from", metavar="FORMAT", help="The source's format. Default: detected.")]
ConfigFile = Annotated[str | None, Option(metavar="FILE", help="A Hugging Face config.json for the source.")]
SrcOpt = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="An option of the source format.")]
Threads = Annotated[
    int | None, Option(metavar="N", help="Default: one per core, at most 8 for a plain copy on the CPU.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
_RISKS = f"Take a result that is refused as another model: {', '.join(risk.value for risk in Risk)}."
Accept = Annotated[list[str] | None, Option(metavar="NAME", help=_RISKS)]
_SCHEMES = "fp8, fp8-block, int8, int4, nvfp4, nvfp4-search, mxfp4, mxfp8, nf4, nf4-double. For gguf, such as q4_k_m."


def parse_options(pairs: list[str] | None, flag: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise FastconvError(f"{flag} {pair}: expected KEY=VALUE.")
        if key in options:
            raise FastconvError(f"{flag} {key} is given twice, but takes one value. Keep one.")
        try:
            options[key] = json.loads(value, parse_float=str)  # These are versions, and 0.30 is not 0.3.
        except ValueError:
            options[key] = value
    return options


def _parse_layers(text: str) -> Any:
    try:
        return json.loads(text if text.lstrip().startswith("[") else f"[{text}]")
    except ValueError:
        return text  # The layout explains what it expects.


def _keywords_for(function: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Each keyword of a public function has a flag of its name."""
    return {name: flags[name] for name in function.__kwdefaults__}


def convert(
    src: Src,
    dst: Annotated[str, Argument(metavar="DST", help="The folder or .gguf file to create, here or in s3://.")],
    to: Annotated[str, Option(metavar="FORMAT", help="The target format; see `fastconv formats`.")],
    source: From = None,
    revision: Revision = None,
    config: ConfigFile = None,
    tp: Annotated[int, Option(metavar="N", help="The target's tensor-parallel size.")] = 1,
    pp: Annotated[int | None, Option(metavar="N", help="Its pipeline stages. Default: 1.")] = None,
    vpp: Annotated[int | None, Option(metavar="N", help="Its virtual stages per stage. Default: 1.")] = None,
    ep: Annotated[int, Option(metavar="N", help="Its expert-parallel size.")] = 1,
    pp_layers: Annotated[str | None, Option(metavar="1,4,3", help="Uneven stages; or '[[1,2],[2,1]]'.")] = None,
    dtype: Annotated[str | None, Option(metavar="bf16|fp16|fp32", help="Default: each tensor keeps its own.")] = None,
    quant: Annotated[str | None, Option(metavar="SCHEME", help=_SCHEMES)] = None,
    skip: Annotated[list[str] | None, Option(metavar="REGEX", help="Modules that --quant leaves alone.")] = None,
    imatrix: Annotated[str | None, Option(metavar="FILE", help="For gguf's --quant: an importance matrix.")] = None,
    lora: Annotated[list[str] | None, Option(metavar="PATH", help="An adapter to merge. Repeatable.")] = None,
    lora_alpha: Annotated[float | None, Option(metavar="A", help="Its alpha, instead of the recorded one.")] = None,
    tokenizer: Annotated[str | None, Option(metavar="FOLDER", help="A tokenizer to put in DST instead.")] = None,
    opt: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="An option of the target format.")] = None,
    src_opt: SrcOpt = None,
    accept: Accept = None,
    device: Annotated[str, Option(metavar="auto|cpu|cuda[:N]", help="Where the kernels run.")] = "auto",
    threads: Threads = None,
    max_memory: Annotated[str | None, Option(metavar="SIZE", help="The limit for buffers. Default: 256M.")] = None,
    max_shard_size: Annotated[str | None, Option(metavar="SIZE", help="The limit for one file, such as 5GB.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be written, from headers alone.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the checkpoint at DST, once done.")] = False,
    if_needed: Annotated[bool, Option("--if-needed", help="Do nothing if DST already is this conversion.")] = False,
    resume: Annotated[bool, Option("--resume", help="Keep the finished files of an interrupted run.")] = False,
    verify: Annotated[bool, Option("--verify", help="Compare the output with the source before keeping it.")] = False,
    no_sync: Annotated[bool, Option("--no-sync", help="Do not wait for the output to reach the disk.")] = False,
    as_json: Json = False,
) -> None:
    """Convert a checkpoint to another format or layout."""
    flags = locals() | {
        "pp_layers": None if pp_layers is None else _parse_layers(pp_layers),
        "skip": "|".join(skip) if skip else None,
        "options": parse_options(opt, "--opt"),
        "src_options": parse_options(src_opt, "--src-opt"),
        "sync": not no_sync,
    }
    rank, destination = torchrun_rank(), destination_at(dst, overwrite)
    if dry_run:
        if not rank:
            from fastconv.cli.dry_run import show_plan

            machine = Machine.choose(device, threads, max_memory)
            plan = api.plan(src, to, **_keywords_for(api.plan, flags))
            destination.check_demands(Demands(plan.format, verify, resume, rank is not None))
            named = api.named_inputs(src, config, *(lora or ()), tokenizer, imatrix)
            destination.check_spares([*named, *plan.inputs()])
            if not if_needed:
                destination.check()
            show_plan(destination.fitted(plan), destination, machine, as_json)
        return
    with (
        _silent_failure() if rank else _noting_left_overs(destination),
        progress_bar(not rank) as bar,
    ):
        flags.update(distributed=rank is not None, progress=bar("writing"), verify_progress=bar("verifying"))
        report = api.convert(src, dst, to, **_keywords_for(api.convert, flags))
    if not rank:
        _show_report(report, as_json)


def _show_report(report: api.Report, as_json: bool) -> None:
    if as_json:
        say_json(asdict(report))
    else:
        exceptions = exception_lines(report.dropped, report.replaced, report.unquantized)
        say("\n".join([*exceptions, *remark_lines(report.remarks), str(report)]))
        if report.usage:
            say(f"Serve it with: {report.usage}")


@contextmanager
def _silent_failure() -> Iterator[None]:
    """Rank 0 prints what went wrong on any rank."""
    try:
        yield
    except (FastconvError, Stopped) as error:
        if isinstance(error, LostContact):
            raise
        sys.exit(error.exit_status)


@contextmanager
def _noting_left_overs(destination: Destination) -> Iterator[None]:
    try:
        yield
    except (SystemFailure, Stopped) as error:
        with suppress(OSError):
            if isinstance(destination, Folder) and destination.workspace.exists():
                note = f"{destination.workspace} remains. --resume keeps any finished files; a plain rerun clears it."
                error.args = (f"{error}\n  {note}",)
        raise
