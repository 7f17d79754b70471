"""`fastconv formats` and `fastconv info`."""

import json
import platform

from fastconv import _native
from fastconv.cli.terminal import say, say_table
from fastconv.errors import FastconvError
from fastconv.families import each_family
from fastconv.families.base import Family
from fastconv.formats import all_formats
from fastconv.formats.base import REPLICAS, Format
from fastconv.pipeline.target import holds
from fastconv.run.machine import gpu_names, instruction_set, thread_count
from fastconv.version import __version__


def formats() -> None:
    """List the formats, the families that each holds, and their options."""
    ordered = sorted(all_formats(), key=lambda format: format.name)
    marks = [[family.name, *(_mark(format, family) for format in ordered)] for family in each_family()]
    say_table([["", *(format.name for format in ordered)], *marks])
    for format in ordered:
        say(f"\n{format.name}: {format.summary}")
        if format.axes:
            say(f"  {' '.join(f'--{axis}' for axis in format.axes)}")
        for option in (*format.options, *((REPLICAS,) if format.axes else ())):
            flags = "/".join(flag for flag, on in (("--opt", option.writing), ("--src-opt", option.reading)) if on)
            default = "" if option.default is None else f" [{json.dumps(option.default)}]"
            say(f"  {flags} {option.name}{default}: {option.help}")


def _mark(format: Format, family: Family) -> str:
    try:
        if not holds(format, family):
            return "-"
    except FastconvError:  # A registered family, whose config needs fields that have no defaults.
        return "?"
    return "yes" if format.writable else "read"


def info() -> None:
    """Show the version, the back ends that were built, the instruction set and the GPUs."""
    built = _native.cuda_architectures
    try:
        gpus = ", ".join(f"{index}: {name}" for index, name in enumerate(gpu_names())) or "none"
    except FastconvError as error:
        gpus = f"none: {error}"
    say_table(
        [
            ["fastconv", f"{__version__} on Python {platform.python_version()}, {platform.machine()}"],
            ["CPU", f"{instruction_set()} (of {', '.join(_native.levels())}), {thread_count(None)} threads"],
            ["CUDA", f"built for {built}" if built else "not built: nvcc was not used at installation"],
            ["GPUs", gpus],
        ]
    )
