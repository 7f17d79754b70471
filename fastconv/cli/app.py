"""All commands as a typer application."""

from typing import Annotated

import typer

from fastconv.cli.about import formats, info
from fastconv.cli.bench import bench
from fastconv.cli.command import Command
from fastconv.cli.convert import convert
from fastconv.cli.inspect import inspect
from fastconv.cli.stub import stub
from fastconv.cli.terminal import say
from fastconv.cli.verify import verify
from fastconv.version import __version__

app = typer.Typer(
    help="Convert model checkpoints between frameworks and parallel layouts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"fastconv {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


for command in (convert, inspect, verify, bench, stub, formats, info):
    app.command(cls=Command)(command)
