"""Terminal output. Names and messages may come from files, so they are printed as text, never as markup."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TextIO

from fastconv.text import inert, one_line, table


def say(text: object, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(inert(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(one_line(f"warning: {warning}"), sys.stderr)


class _Warner(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._told: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self._told:
            self._told.add(record.getMessage())
            warn([record.getMessage()])


@contextmanager
def warnings_shown(wanted: bool = True) -> Iterator[None]:
    """Prints what the library warns of as it comes, and so before a long write or wait."""
    log, handler = logging.getLogger("fastconv"), _Warner() if wanted else logging.NullHandler()
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def say_table(rows: Sequence[Sequence[object]], right: Sequence[int] = ()) -> None:
    say(table(rows, right))


@contextmanager
def progress_bar(wanted: bool = True) -> Iterator[Callable[[str], Callable[[int, int], None] | None]]:
    """Gives the callback for a named stage. It draws on standard error if that is a terminal, once it is called."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda stage: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
    tasks: dict[str, progress.TaskID] = {}
    with ExitStack() as stack:

        def update(stage: str, done: int, total: int) -> None:
            if not tasks:
                stack.enter_context(bar)
            if stage not in tasks:
                tasks[stage] = bar.add_task(stage, total=total)
            bar.update(tasks[stage], completed=done)

        yield lambda stage: partial(update, stage)
