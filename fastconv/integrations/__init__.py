"""Plug-ins for servers. Only the folder of each knows its objects; the rest is for any server.

served.py chooses the checkpoint (checkpoint.py) of a start or a reload. filling.py hands it to the model, and then
checks coverage.py and heads.py. reloads.py checks a reload beforehand. stub.py writes the folder that a server starts
from.
"""

from __future__ import annotations

import re

from fastconv.errors import FastconvError

LOAD_FORMAT = "fastconv"


def check_release(server: str, version: str, oldest: str) -> None:
    """A build from a clone without tags calls itself `dev` or `0.1.dev7`, which says nothing of its age."""
    found, wanted = (re.match(r"([0-9]+)\.([0-9]+)\.([0-9]+)", text) for text in (version, oldest))
    if found and wanted and (0, 0, 0) < tuple(map(int, found.groups())) < tuple(map(int, wanted.groups())):
        raise FastconvError(
            f"--load-format {LOAD_FORMAT} needs {server} {oldest} or later, and this is {server} {version}. "
            "Upgrade it, or serve the folder that `fastconv convert --to hf` writes."
        )
