"""Several ranks share one conversion. Everything stays on the loopback interface."""

import json
import os
import socket
import subprocess
import sys

import pytest

import fastconv
from tests.support.checkpoints import contents
from tests.support.command import hooked, run
from tests.support.models import write_llama

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
FLAGS = ("--to", "megatron", "--tp", "2", "--pp", "2")


@pytest.fixture
def source(tmp_path):
    write_llama(tmp_path / "source")
    fastconv.convert(tmp_path / "source", tmp_path / "alone", "megatron", tp=2, pp=2)
    return tmp_path / "source"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def as_ranks(*commands):
    """Like ranks on separate machines, where no launcher stops the rest when one ends."""
    job = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": str(len(commands)), "MASTER_PORT": str(free_port())}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen(command, env=os.environ | LOOPBACK | job | {"RANK": str(rank)}, **pipes)
        for rank, command in enumerate(commands)
    ]
    try:
        printed = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [rank.returncode for rank in ranks], printed


def command(source, action="pass", at="model_optim_rng.pt"):
    return [*hooked(at, action), "convert", source, source.parent / "out", *FLAGS]


def test_torchrun_gives_the_same_bytes_and_one_report(source, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}", "-m", "fastconv"]
    done = run("convert", source, tmp_path / "out", *FLAGS, "--json", program=torchrun, env=os.environ | LOOPBACK)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["ranks"] == 2
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")
    assert sorted(os.listdir(tmp_path)) == ["alone", "out", "source"]


def test_a_failing_rank_stops_all_and_rank_0_says_why(source, tmp_path):
    statuses, printed = as_ranks(command(source), command(source, "raise OSError(5, 'broken disk')"))
    assert statuses == [3, 3] and not (tmp_path / "out").exists()
    assert "error: rank 1: " in printed[0] and "broken disk" in printed[0] and printed[1] == ""
    report = fastconv.convert(source, tmp_path / "out", "megatron", tp=2, pp=2, resume=True)
    assert len(report.resumed) <= 2 and contents(tmp_path / "out") == contents(tmp_path / "alone")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dying_rank_stops_the_other(source, tmp_path, victim):
    statuses, printed = as_ranks(*(command(source, f"{rank == victim} and os.kill(os.getpid(), 9)") for rank in (0, 1)))
    assert (statuses[victim], statuses[1 - victim]) == (-9, 3) and not (tmp_path / "out").exists()
    assert f"lost contact with another: rank {victim} of the group has died" in printed[1 - victim]
    assert "Traceback" not in printed[1 - victim]


def test_the_api_divides_the_files_and_checks_that_ranks_agree(source, tmp_path):
    script = f"""
import os, sys, fastconv
rank, made = int(os.environ["RANK"]), set()
sys.addaudithook(lambda event, args: event == "open" and "mp_rank_" in str(args[0]) and args[1] and made.add(args[0]))
try:
    fastconv.convert({str(source)!r}, {str(tmp_path / "out")!r}, "megatron", tp=2, pp=1 + rank, distributed=True)
except fastconv.FastconvError as error:
    print(error)
report = fastconv.convert({str(source)!r}, {str(tmp_path / "out")!r}, "megatron", tp=2, pp=2, distributed=True)
print(len(made), os.path.exists(report.destination))
"""
    statuses, printed = as_ranks(*[[sys.executable, "-c", script]] * 2)
    assert statuses == [0, 0], printed
    assert all("planned different conversions" in text and text.endswith("2 True\n") for text in printed), printed
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


def test_the_api_works_alone_unless_asked(source, tmp_path, monkeypatch):
    with pytest.raises(fastconv.FastconvError, match="torchrun"):
        fastconv.convert(source, tmp_path / "out", "hf", distributed=True)
    for name, value in (LOOPBACK | {"TORCHELASTIC_RUN_ID": "test", "RANK": "1", "WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    assert fastconv.convert(source, tmp_path / "out", "hf").ranks == 1
