"""`fastconv stub`, and a stub as the source of everything else."""

import json
import shutil

import pytest
import torch

import fastconv
from fastconv.cli.stub import stub as stub_command
from tests.support.checkpoints import assert_same_tensors, edit_json, read_hf, read_json
from tests.support.command import run
from tests.support.models import write_adapter, write_llama

POINTER = "fastconv-source.json"


@pytest.fixture
def base(tmp_path):
    write_llama(tmp_path / "base", torch.float32)
    (tmp_path / "base/tokenizer.json").write_text("{}")
    return tmp_path / "base"


def test_every_function_and_command_takes_a_stub_for_the_folder_that_convert_would_write(base, tmp_path):
    write_adapter(tmp_path / "adapter")
    fastconv.convert(base, tmp_path / "run", "megatron", tp=2)
    flags = ("--quant", "int8", "--skip", "o_proj", "--dtype", "bf16", "--lora", "adapter", "--lora-alpha", "3")
    for command in (("stub", "run", "stub"), ("convert", "run", "want", "--to", "hf")):
        assert run(*command, *flags, cwd=tmp_path).returncode == 0
    stub, want = tmp_path / "stub", read_hf(tmp_path / "want")

    fastconv.convert(stub, tmp_path / "got", "hf", verify=True)
    assert run("stub", stub, tmp_path / "again").returncode == 0
    for folder in ("stub", "got", "again"):
        assert read_json(tmp_path / folder / "config.json") == read_json(tmp_path / "want/config.json")
        assert (tmp_path / folder / "tokenizer.json").exists()
        assert_same_tensors(fastconv.load(tmp_path / folder), want)
    assert_same_tensors(dict(fastconv.stream(stub)), want)
    with fastconv.lazy(stub) as weights:
        assert_same_tensors(dict(weights), want)
    filled = {key: torch.zeros_like(tensor) for key, tensor in want.items()}
    fastconv.load_into(filled, stub)
    assert_same_tensors(filled, want)
    assert sum(len(file.outputs) for file in fastconv.plan(stub, "hf").tensor_files) == len(want)
    assert "quantized to int8" in run("inspect", stub).stdout
    assert run("verify", stub, tmp_path / "want").returncode == 0

    with pytest.raises(fastconv.FastconvError, match="--dtype bf16"):
        fastconv.plan(stub, "megatron")
    plain = fastconv.load(base, dtype="bf16", lora=tmp_path / "adapter", lora_alpha=3)
    assert_same_tensors(fastconv.load(stub, dtype="bf16"), plain)


def test_a_stub_may_dequantize(base, tmp_path):
    fastconv.convert(base, tmp_path / "fp8", "hf", quant="fp8")
    assert run("stub", tmp_path / "fp8", tmp_path / "stub", "--dtype", "bf16").returncode == 0
    assert "quantization_config" not in read_json(tmp_path / "stub/config.json")
    assert_same_tensors(fastconv.load(tmp_path / "stub"), fastconv.load(tmp_path / "fp8", dtype="bf16"))


@pytest.fixture
def released(base, tmp_path):
    """As release 0.1.0 wrote it, but with a relative path."""
    stub = shutil.copytree(base, tmp_path / "stub", ignore=shutil.ignore_patterns("*.safetensors"))
    (stub / POINTER).write_text(json.dumps({"src": "../base", "source": "hf", "src_options": {}}))
    return stub


def test_a_stub_of_the_release_is_read_and_may_be_replaced(base, released):
    assert_same_tensors(fastconv.load(released), read_hf(base))
    assert run("stub", base, released, "--overwrite").returncode == 0


@pytest.mark.parametrize(
    ("change", "fault"),
    [({"lora": "one"}, "lora is missing or malformed"), ({"prune": 1}, "Upgrade"), ({"src": "."}, "each other")],
)
def test_a_bad_pointer_is_refused(change, fault, released):
    edit_json(released / POINTER, **change)
    with pytest.raises(fastconv.FastconvError, match=fault):
        fastconv.load(released)


def test_a_source_that_has_come_to_contradict_its_stub_is_refused(base, tmp_path):
    edit_json(shutil.copy(base / "config.json", tmp_path / "given.json"), rms_norm_eps=0.25)
    stub_command(str(base), str(tmp_path / "stub"), config=str(tmp_path / "given.json"))  # It imports transformers.
    assert fastconv.load(tmp_path / "stub")  # The user has settled this difference.
    edit_json(base / "config.json", hidden_act="gelu")
    with pytest.raises(fastconv.FastconvError, match=r"hidden_act=gelu \(instead of silu\), and so contradicts"):
        fastconv.load(tmp_path / "stub")


def test_a_stub_is_written_again_only_if_asked_and_deletes_nothing_else(base, tmp_path):
    command, stub = ("stub", base, tmp_path / "stub"), tmp_path / "stub"
    assert run(*command, "--if-needed").returncode == 0
    written = (stub / POINTER).stat().st_mtime_ns
    assert "already is this stub" in run(*command, "--if-needed").stdout
    assert "--overwrite" in run(*command).stderr

    (base / "tokenizer.json").write_text("{ }")
    assert "--overwrite" in run(*command, "--if-needed").stderr
    (stub / "notes.txt").write_text("mine")
    assert "notes.txt" in run(*command, "--overwrite").stderr
    assert (stub / POINTER).stat().st_mtime_ns == written

    (stub / "notes.txt").unlink()
    assert run(*command, "--if-needed", "--overwrite").returncode == 0
    assert (stub / "tokenizer.json").read_text() == "{ }"
    assert "which this conversion reads" in run("stub", stub, base, "--overwrite").stderr
