"""The `fastconv` command."""

import gc
import sys
from contextlib import suppress

from fastconv.cli.signals import Stopped, stop_on_signals
from fastconv.cli.terminal import say
from fastconv.errors import FastconvError, translated_os_errors
from fastconv.text import one_message


def main() -> None:
    gc.set_threshold(200_000, 100)  # A large plan is millions of small objects with no cycles to find.
    try:
        stop_on_signals()
        from fastconv.cli.app import app  # Only now, so that Ctrl-C during the imports is handled too.

        with translated_os_errors(spare_callers=False):
            app(prog_name="fastconv")
    except FastconvError as error:
        say(one_message(f"error: {error}"), sys.stderr)
        sys.exit(error.exit_status)
    except Stopped as stop:
        with suppress(OSError):  # After SIGHUP there may be no terminal.
            say(stop, sys.stderr)
        sys.exit(stop.exit_status)
    finally:
        gc.freeze()  # Spares the interpreter a last search for cycles on its way out.
