"""All commands as a typer application."""

import typer

from fastconv.cli.about import formats, info
from fastconv.cli.bench import bench
from fastconv.cli.convert import convert
from fastconv.cli.inspect import inspect
from fastconv.cli.stub import stub
from fastconv.cli.verify import verify

app = typer.Typer(
    help="Convert model checkpoints between frameworks and parallel layouts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (convert, inspect, verify, bench, stub, formats, info):
    app.command()(command)
