"""`fastconv bench`."""

import json
from contextlib import closing
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastconv.cli.convert import Json, Threads
from fastconv.cli.terminal import say, say_json
from fastconv.errors import FastconvError, SystemFailure, listed
from fastconv.run.machine import thread_count

_SECTIONS = (
    "kernels, convert, experts, hybrid, gguf, training, load, lazy, model, disk, cold-load, cold-lazy, cold-model, "
    "cold-group, s3-load, s3-load-light, s3-convert, s3-group, s3-group-experts, start, plan, "
    "gpu-kernels, gpu-calls, gpu-load, gpu-computed, gpu-lazy or gpu-cold-load"
)


def bench(
    src: Annotated[str | None, Argument(metavar="SRC", help="The model. Default: a random Llama of 2.2 GB.")] = None,
    only: Annotated[list[str] | None, Option(metavar="SECTION", help=f"{_SECTIONS}; may be repeated.")] = None,
    full: Annotated[bool, Option("--full", help="Add cold caches, more formats and the slow peers.")] = False,
    quick: Annotated[bool, Option("--quick", help="Small sizes: a check that it all runs, not a measure.")] = False,
    folder: Annotated[Path | None, Option("--dir", metavar="FOLDER", help="On the disk to measure.")] = None,
    threads: Threads = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also draw a chart: .png, .svg or .pdf.")] = None,
    as_json: Json = False,
    save: Annotated[Path | None, Option(metavar="FILE", help="Also write the JSON there, after each section.")] = None,
) -> None:
    """Measure kernels, conversions and loads on this machine, beside plain copies and other tools."""
    if plot:
        if not find_spec("matplotlib"):
            raise FastconvError("--plot needs matplotlib. Run `pip install matplotlib`.")
        from fastconv.bench import plot as chart

        chart.check_path(plot)
    if folder and not folder.is_dir():
        raise FastconvError(f"--dir {folder}: no such folder.")
    if save and (save.is_dir() or not save.parent.is_dir()):
        raise FastconvError(f"--save {save}: name a file in a folder that exists.")
    from fastconv.bench import report, suite
    from fastconv.bench.timing import Section

    names, count = suite.chosen_sections(only or (), full), thread_count(threads)
    machine = suite.machine(count)
    sections: list[Section] = []

    def figures() -> dict[str, object]:
        return {"machine": machine, "no_gpu": suite.why_no_gpu(), "sections": list(map(asdict, sections))}

    if not as_json:
        say(", ".join(f"{name}: {value}" for name, value in machine.items() if value))
        if reason := suite.why_no_gpu():
            say(f"No CUDA rows: {reason}")
    with closing(suite.run(names, src, folder, threads, quick, full)) as measured:
        for section in measured:
            sections.append(section)
            if save:
                save.write_text(json.dumps(figures(), indent=2))
            if not as_json:
                say(f"\n{report.section_text(section)}")
    if as_json:
        say_json(figures())
    if plot:
        chart.plot(sections, plot)
    if failures := [failure for section in sections for failure in section.failures]:
        raise SystemFailure(f"fastconv failed in {listed(failures)}")
