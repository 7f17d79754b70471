"""No value of a flag is dropped, and `--json` holds for errors too."""

import json

import pytest
from typer.testing import CliRunner

from fastconv.cli.app import app
from tests.support.checkpoints import DATA, read_hf
from tests.support.command import run

QWEN = DATA / "quant-qwen2-tied/hf"


def command(*args):
    return CliRunner().invoke(app, list(map(str, args)))


@pytest.mark.parametrize(
    "flags",
    ["--quant fp8 --quant=int8", "--tp 1 --tp 2", "--to meta", "--src-opt replicas=first --src-opt replicas=check"],
)
def test_a_second_value_for_one_setting_is_an_error(flags, tmp_path):
    done = command("convert", QWEN, tmp_path / "out", "--to", "hf", *flags.split())
    assert str(done.exception).startswith(flags.split()[0]) and "takes one value" in str(done.exception)
    assert not list(tmp_path.iterdir())


def test_every_skip_counts_and_a_switch_may_be_repeated(tmp_path):
    flags = "--to hf --quant fp8 --skip down_proj$ --skip o_proj --no-sync --no-sync"
    assert command("convert", QWEN, tmp_path / "out", *flags.split()).exit_code == 0
    scaled = {key.split(".")[-2] for key in read_hf(tmp_path / "out") if key.endswith("weight_scale")}
    assert scaled == {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}


def test_an_error_is_json_on_standard_output_and_text_on_standard_error(tmp_path):
    done = run("inspect", tmp_path / "absent", "--json")
    printed = json.loads(done.stdout)
    assert printed["exit_status"] == done.returncode == 2
    assert done.stderr == f"error: {printed['error']}\n"


@pytest.mark.parametrize(("flags", "word"), [("--to hf --tp two", "--tp"), ("", "--to"), ("--to hf --what", "--what")])
def test_bad_usage_is_json_too(flags, word):
    done = command("convert", "a", "b", "--json", *flags.split())
    assert done.exit_code == 2 and word in json.JSONDecoder().raw_decode(done.stdout)[0]["error"]
