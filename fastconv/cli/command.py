"""What all commands share: no value of a flag is dropped, and `--json` also holds for errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperCommand

from fastconv.cli.signals import Stopped
from fastconv.cli.terminal import say_json, warnings_shown
from fastconv.errors import FastconvError, translated_os_errors
from fastconv.run.rank_group import torchrun_rank


class Command(TyperCommand):
    """The context's class is click's or typer's own, depending on the release."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _errors_as_json("--json" in args):
            _, _, given = self.make_parser(ctx).parse_args(list(args))
            for parameter, count in Counter(given).items():
                if count > 1 and not (parameter.multiple or getattr(parameter, "is_flag", False)):
                    raise FastconvError(f"{parameter.opts[0]} is given {count} times, but takes one value. Keep one.")
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        as_json, speaks = ctx.params.get("as_json", False), ctx.info_name != "convert" or not torchrun_rank()
        with _errors_as_json(as_json and speaks), warnings_shown(speaks), translated_os_errors(spare_callers=False):
            return super().invoke(ctx)


@contextmanager
def _errors_as_json(wanted: bool) -> Iterator[None]:
    """On standard output, where the result would be. Standard error still gets the text."""
    try:
        yield
    except (FastconvError, Stopped) as error:
        if wanted:
            say_json({"error": str(error), "exit_status": error.exit_status, "accept": getattr(error, "accept", [])})
        raise
    except Exception as error:
        if wanted and hasattr(error, "format_message"):  # The parser's own.
            say_json({"error": error.format_message(), "exit_status": FastconvError.exit_status, "accept": []})
        raise
