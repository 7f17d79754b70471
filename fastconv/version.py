"""The version, which the build takes from git, and what tells one build from another."""

import os
import re
import zlib
from functools import cache
from importlib import import_module
from pathlib import Path

_OF_A_COMMIT = r"[\d.]+|.+\+g[0-9a-f]+"  # A tag, or a hash without the date that marks a changed tree.

try:
    __version__: str = import_module("fastconv._version").version  # The build writes it.
except ModuleNotFoundError:
    __version__ = "0+unbuilt"


@cache
def build_identity() -> str:
    """`--if-needed` and `--resume` trust only what the same build wrote.

    A version names the code only if that was installed from an unchanged commit. Otherwise the code itself counts.
    """
    package = Path(__file__).parent
    is_in_a_clone = (package.parent / "setup.py").exists()
    if not is_in_a_clone and re.fullmatch(_OF_A_COMMIT, __version__):
        return __version__
    checksum = 0
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            checksum = zlib.crc32(_telling_bytes(os.path.join(folder, name)), checksum)
    return f"{__version__} {checksum:08x}"


def _telling_bytes(path: str) -> bytes:
    if path.endswith(".so"):  # It is too large to read for each conversion.
        return str(os.path.getsize(path)).encode()
    with open(path, "rb", buffering=0) as file:
        return file.read()
