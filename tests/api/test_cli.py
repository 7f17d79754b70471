"""The command itself, run as a user runs it."""

import contextlib
import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest
import torch

import fastconv
from tests.support.checkpoints import DATA, contents, edit_json, read_hf, read_json
from tests.support.command import refusal, run
from tests.support.models import SIZES, save_hf, write_llama, write_sparse_llama

HOSTILE = "[bold red]x[/]\x1b]0;title\x07\x9b2J"
ESCAPED = r"[bold red]x[/]\x1b]0;title\x07\x9b2J"


@pytest.fixture
def source(tmp_path):
    write_llama(tmp_path / "source")
    return tmp_path / "source"


def printed_json(*args):
    done = run(*args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def on_a_terminal(*args):
    ours, theirs = pty.openpty()
    command, shown = [sys.executable, "-m", "fastconv", *map(str, args)], b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while data := terminal.read(4096):
                shown += data
    return process.returncode, shown.decode(errors="replace")


def test_a_piped_conversion_prints_one_line_and_imports_no_torch(source, tmp_path):
    done = run("convert", source, tmp_path / "out", "--to", "meta", "--tp", 2)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.fullmatch(r".*out: llama, hf \(unsharded\) -> meta \(tp 2\); \d+ tensors, .* on cpu .*\n", done.stdout)
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = run("convert", tmp_path / "out", tmp_path / "back", "--to", "megatron", "--dtype", "fp16", env=env)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "fastconv" in imported
    assert not imported & {"torch", "numpy", "safetensors", "huggingface_hub", "rich"}


def test_a_terminal_gets_a_progress_bar(source, tmp_path):
    status, shown = on_a_terminal("convert", source, tmp_path / "out", "--to", "meta")
    assert status == 0 and re.search(r"([\d.]+)/\1 kB", shown) and "llama, hf" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # The cursor is back.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Missing option"),
        ("--to onnx", "no such format"),
        ("--to meta --tp many", "Invalid value for '--tp'"),
        ("--to meta --tp 0", "positive whole number"),
        ("--to meta --tp 7", "these would work: 1, 2, 4, 8"),
        ("--to meta --tp 7 --dry-run", "these would work: 1, 2, 4, 8"),
        ("--to meta --opt oops", "KEY=VALUE"),
        ("--to megatron --pp-layers 1,x", "expected layer counts"),
        ("--to hf --max-memory lots", "not a size"),
        ("--to hf --config nowhere.json", "nowhere.json"),
        ("--to hf --device cuda", "--device cuda: "),
    ],
)
def test_bad_usage_is_status_2_with_no_traceback(source, tmp_path, flags, message):
    done = run("convert", source, tmp_path / "new/out", *flags.split(), env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize("name", ["absent", "empty", "cut"])
def test_inspect_refuses_bad_input(source, tmp_path, name):
    (tmp_path / "empty").mkdir()
    os.truncate(source.rename(tmp_path / "cut") / "model.safetensors", 9000)
    done = run("inspect", tmp_path / name)
    assert done.returncode == 2 and done.stderr.startswith(f"error: {tmp_path / name}")


def test_a_failing_system_is_status_3(source, tmp_path):
    limited = ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", sys.executable, "-m", "fastconv"]
    done = run("convert", source, tmp_path / "out", "--to", "hf", program=limited)
    assert done.returncode == 3 and re.fullmatch(r"error: .*model.safetensors: File too large\n", done.stderr)
    assert os.listdir(tmp_path) == ["source"]


def test_names_from_files_stay_text(source, tmp_path):
    (source / f"LICENSE{HOSTILE}".replace("/", "")).touch()
    status, shown = on_a_terminal("convert", source, tmp_path / "out", "--to", "hf", "--dry-run")
    assert status == 0 and ESCAPED.replace("/", "") in shown and "\x1b" not in shown
    save_hf(source, {"model_type": "llama", **SIZES}, read_hf(source) | {HOSTILE: torch.zeros(2)})
    for args in (("inspect", source), ("convert", source, tmp_path / "out", "--to", "hf")):
        status, shown = on_a_terminal(*args)
        assert status == 2 and ESCAPED in shown and "\x1b" not in shown


def test_formats_and_info():
    listing, info = run("formats"), run("info")
    assert listing.returncode == info.returncode == 0
    header, *rows = (line.split() for line in listing.stdout.partition("\n\n")[0].splitlines())
    marks = {row[0]: dict(zip(header, row[1:], strict=True)) for row in rows}
    assert (marks["llama"]["meta"], marks["bloom"]["meta"]) == ("yes", "-")
    assert "make_vocab_size_divisible_by [128]" in listing.stdout
    assert [line.split()[0] for line in info.stdout.splitlines()] == ["fastconv", "CPU", "CUDA", "GPUs"]
    assert fastconv.__version__ in info.stdout


def test_the_dry_run_and_the_report_describe_the_real_files(source, tmp_path):
    out = tmp_path / "new/out"
    args = ("convert", source, out, "--to", "hf", "--dtype", "fp32", "--max-shard-size", "90K", "--max-memory", "64M")
    planned, shown = printed_json(*args, "--dry-run"), run(*args, "--dry-run").stdout
    assert os.listdir(tmp_path) == ["source"]
    report = printed_json(*args)
    sizes = {name: len(data) for name, data in contents(out).items()}
    assert {file["name"]: file["bytes"] for file in planned["files"]} == sizes
    assert planned["disk"] == report["bytes"] == sum(sizes.values()) and planned["memory"] == 64 << 20
    tensors = {key: tensor for file in planned["files"] for key, tensor in file["tensors"].items()}
    assert tensors == {key: {"dtype": "fp32", "shape": list(t.shape)} for key, t in read_hf(out).items()}
    assert planned["files"][0]["from"] == [str(source / "model.safetensors")]
    assert (sorted(report["files"]), report["tensors"]) == (sorted(sizes), len(tensors))
    assert all(name in shown for name in sizes)
    assert re.search(r"model.layers.\*.mlp.down_proj.weight +fp32 +48 x 80 +2\n", shown)
    assert "already exists" in run(*args, "--dry-run").stderr


def test_inspect_describes_a_sharded_checkpoint():
    folder, tensors = DATA / "megatron-mixtral/tp2pp1ep2", read_hf(DATA / "megatron-mixtral/hf")
    facts = printed_json("inspect", folder)
    assert (facts["format"], facts["family"]) == ("megatron", "mixtral")
    assert [facts["layout"][axis] for axis in ("tp", "pp", "ep")] == [2, 1, 2]
    assert facts["parameters"] == sum(tensor.numel() for tensor in tensors.values())
    assert (facts["files"], facts["bytes"]) == (4, sum(file.stat().st_size for file in folder.rglob("*.pt")))
    assert "meta" not in facts["tp_sizes"]
    assert re.search(r"layout +tp 2, ep 2\n", run("inspect", folder).stdout)


def test_inspect_takes_the_sources_flags_and_labels_what_it_assumed(tmp_path):
    tensors = write_llama(tmp_path / "source")
    edit_json(shutil.move(tmp_path / "source/config.json", tmp_path / "tied.json"), tie_word_embeddings=True)
    args = ("inspect", tmp_path / "source", "--from", "hf", "--config", tmp_path / "tied.json")
    assert "assumed: lm_head.weight equals" in run(*args).stdout
    assert printed_json(*args)["tensors"] == len(tensors) - 1
    assert "--src-opt colour: hf has no such option" in run(*args, "--src-opt", "colour=red").stderr


def test_inspect_names_quantized_weights(source, tmp_path):
    fastconv.convert(source, tmp_path / "out", "hf", quant="int8")
    facts = printed_json("inspect", tmp_path / "out")
    assert facts["dtypes"] == {"int8": 14, "bf16": 7}
    assert facts["quantization"] == read_json(tmp_path / "out/config.json")["quantization_config"]


def test_a_70b_model_is_inspected_and_planned_from_its_header(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    write_sparse_llama(tmp_path / "source", **sizes, num_attention_heads=64, num_key_value_heads=8)
    facts = printed_json("inspect", tmp_path / "source")
    assert (facts["parameters"], facts["dtypes"]) == (70_553_706_496, {"bf16": 723})
    assert (facts["tp_sizes"]["nanotron"], facts["tp_sizes"]["meta"][-1]) == ([1, 2, 4, 8], 64)
    planned = printed_json("convert", tmp_path / "source", tmp_path / "out", "--to", "meta", "--tp", 8, "--dry-run")
    assert planned["disk"] > 2 * facts["parameters"]


def test_the_sizes_that_inspect_lists_are_those_that_work(tmp_path):
    write_llama(
        tmp_path / "source", num_attention_heads=12, num_key_value_heads=3, intermediate_size=96, vocab_size=120
    )
    for name, listed in printed_json("inspect", tmp_path / "source")["tp_sizes"].items():
        working, options = [], {"no_vocab": True} if name == "gguf" else {}
        for tp in range(1, 14):
            with contextlib.suppress(fastconv.FastconvError):
                working.append(fastconv.plan(tmp_path / "source", name, tp=tp, options=options).layout.tp)
        assert working == [tp for tp in listed if tp < 14], name


def test_the_record(source, tmp_path):
    out = tmp_path / "out"
    run(
        "convert", source, out, "--to", "megatron", "--tp", 2, "--pp", 2, "--dtype", "fp16", "--opt", "norm_names=local"
    )
    record = read_json(out / "fastconv.json")
    assert (record["version"], record["format"], record["dtype"]) == (1, "megatron", "fp16")
    assert record["layout"] == {"tp": 2, "pp": 2, "vpp": 1, "ep": 1, "layers": [1, 1]}
    assert record["options"]["norm_names"] == "local" and record["source_dtypes"] == {"*": "bf16"}
    assert SIZES.items() <= record["config"].items()
    edit_json(out / "fastconv.json", version=2)
    assert "its version is 2" in refusal(out)


def test_inspect_names_an_edit_that_overrules_the_record(tmp_path):
    assert run("convert", DATA / "llama-meta1/hf", tmp_path / "meta", "--to", "meta").returncode == 0
    edit_json(tmp_path / "meta/params.json", norm_eps=0.5)
    assert "norm_eps=0.5" in printed_json("inspect", tmp_path / "meta")["remarks"][0]
