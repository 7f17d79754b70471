"""All commands as a typer application."""

from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from fastconv.cli.command import Command
from fastconv.cli.terminal import say
from fastconv.version import __version__

# Each command, and the module of this package that has a function of its name.
_COMMANDS = {
    "convert": "convert",
    "inspect": "inspect",
    "verify": "verify",
    "bench": "bench",
    "stub": "stub",
    "formats": "about",
    "info": "about",
}


class _Commands(TyperGroup):
    """Imports only the command that is run."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        # For a name that is mistyped, typer looks among all for the nearest.
        for name in [cmd_name] if cmd_name in _COMMANDS else _COMMANDS:
            single = typer.Typer(add_completion=False, rich_markup_mode=None)
            single.command(cls=Command)(resolve_name(f"fastconv.cli.{_COMMANDS[name]}:{name}"))
            self.add_command(typer.main.get_command(single))
        return super().get_command(ctx, cmd_name)


app = typer.Typer(
    cls=_Commands,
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
