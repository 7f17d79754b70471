import os
import subprocess
import sys
from pathlib import Path

import pytest

import fastconv


def run(*args, program=(sys.executable, "-m", "fastconv"), **keywords):
    """Runs the real command."""
    command = [*program, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **keywords)


def run_two_ranks(module, root):
    """Each is given its rank and a folder. They talk over the loopback interface."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "ignore", "-m", module]
    ranks = [subprocess.Popen([*command, str(n), root], cwd=Path(__file__).parents[2], env=env) for n in (0, 1)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def hooked(name, action):
    """The real command, which runs the statement `action` as it first opens a staged file with `name` in its path."""
    code = f"""
import os, signal, sys
fired = []
def hook(event, args):
    if not fired and event == "open" and {name!r} in str(args[0]).partition(".fastconv-partial")[2]:
        fired.append(True)
        {action}
sys.addaudithook(hook)
from fastconv.cli import main
main()
"""
    return [sys.executable, "-c", code]


def refusal(source, to="hf", **keywords):
    """The message with which a conversion is refused. It must leave nothing behind."""
    parent = source.parent / "refused"
    parent.mkdir(exist_ok=True)
    with pytest.raises(fastconv.FastconvError) as caught:
        fastconv.convert(source, parent / "out", to, **keywords)
    assert caught.value.exit_status == 2
    assert not list(parent.iterdir())
    return str(caught.value)
