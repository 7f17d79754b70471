"""What a release promised: programs that use its interface keep working, and what it stored opens whole.

tests/data/released has the interface of 0.1.0, and folders that two released commits wrote.
"""

import inspect
import shutil
from dataclasses import fields
from operator import attrgetter

import pytest

import fastconv
from tests.support.checkpoints import DATA, read_json
from tests.support.command import run
from tests.support.golden import assert_reads_as

INTERFACE = read_json(DATA / "released/interface.json")
# Each needs its fastconv.json: for a rope factor, a rotary order or a whole config.
ORIGINALS = {
    "meta": "llama-meta32",
    "torchtune": "llama-meta32",
    "nanotron": "llama-meta32",
    "megatron": "megatron-mixtral",
    "megatron-dist": "megatron-qwen3",
    "vllm": "vllm-mixtral",
}
STORED = [(commit, format, case) for commit in ("4fd70a6", "6069532") for format, case in ORIGINALS.items()]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(DATA / "released/folders.tar.xz", folder)
    return folder


@pytest.mark.parametrize(("commit", "format", "case"), [*STORED, ("6069532", "mistral", "mistral-native")])
def test_a_folder_that_a_release_wrote_opens_whole(commit, format, case, stored, tmp_path):
    assert_reads_as(stored / commit / format, DATA / case / "hf", tmp_path / "out")


def test_every_released_name_exists():
    report = {f"Report.{field.name}" for field in fields(fastconv.Report)}
    for name in set(INTERFACE["names"]) - report:
        assert attrgetter(name)(fastconv) is not None


@pytest.mark.parametrize("name", INTERFACE["calls"])
def test_a_released_call_means_what_it_did(name):
    released, signature = INTERFACE["calls"][name], inspect.signature(attrgetter(name)(fastconv))
    assert list(signature.parameters)[: len(released["positional"])] == released["positional"]
    signature.bind(*released["positional"], **dict.fromkeys(released["keywords"]))
    defaults = {parameter: repr(signature.parameters[parameter].default) for parameter in released["defaults"]}
    assert defaults == released["defaults"]


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_a_command_keeps_its_released_flags(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    described = run(command, "--help").stdout
    assert [flag for flag in INTERFACE["flags"][command] if flag not in described] == []
