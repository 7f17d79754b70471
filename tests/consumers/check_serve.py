"""A real `vllm serve`, from a stub of a Megatron checkpoint and by its default loader. Run it with `make test-serve`.

It uses whichever `vllm` is on PATH, which must have fastconv installed beside it.
"""

import json
import os
import shutil
import subprocess

import pytest

from tests.consumers.real_servers import post, running
from tests.support.checkpoints import downloaded
from tests.support.command import run
from tests.support.servers import S3

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Its 9 heads allow TP 1 and 3.
PROMPTS = ["The capital of France is", "def fibonacci(n):"]
# By default vLLM reports usage, finds its own address by connecting to a public one, and compiles for minutes.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
SMALL = "--enforce-eager --max-model-len 128 --max-num-seqs 2 --max-num-batched-tokens 128 --kv-cache-memory-bytes 64M"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For each scheme, what the default loader is given, and the stub."""
    assert shutil.which("vllm"), "there is no vllm on PATH"
    folder = tmp_path_factory.mktemp("serve")
    commands = [
        ("convert", MODEL, "run", "--to", "megatron", "--tp", 3, "--pp", 2),
        ("convert", MODEL, "int8", "--to", "hf", "--quant", "int8"),
        ("stub", "run", "stub"),
        ("stub", "run", "int8-stub", "--quant", "int8"),
    ]
    for command in commands:
        result = run(*command, cwd=folder)
        assert result.returncode == 0, result.stderr
    return {"plain": (downloaded(MODEL), folder / "stub"), "int8": (folder / "int8", folder / "int8-stub")}


def server(log, model, *flags, variables=None):
    command = ["vllm", "serve", model, "--served-model-name", "m", *flags, *SMALL.split()]
    return running(command, ENVIRONMENT | (variables or {}), log, "Application startup complete")


def completion(address, prompt):
    body = {"model": "m", "prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 3}
    [choice] = post(f"{address}/v1/completions", body)["choices"]
    return choice["text"], choice["logprobs"]["top_logprobs"]


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("scheme", ["plain", "int8"])
def test_the_server_gives_the_log_probabilities_of_its_default_loader(scheme, tp, folders, tmp_path):
    answers = []
    for model, load_format in zip(folders[scheme], ("auto", "fastconv"), strict=True):
        flags = ("--load-format", load_format, "--tensor-parallel-size", tp)
        with server(tmp_path / f"{load_format}.log", model, *flags) as address:
            answers.append([completion(address, prompt) for prompt in PROMPTS])
    want, got = answers
    assert "Paris" in want[0][0]
    assert got == want
    assert (tmp_path / "fastconv.log").read_text().count("fastconv loaded") == tp


def test_three_ranks_start_from_one_fetch_of_a_bucket(tmp_path):
    model, flags = downloaded(MODEL), ("--tensor-parallel-size", 3)
    with server(tmp_path / "auto.log", model, *flags) as address:
        want = [completion(address, prompt) for prompt in PROMPTS]
    with S3().running() as s3:
        flags += ("--load-format", "fastconv", "--model-loader-extra-config")
        flags += (json.dumps({"src": s3.upload(model, "model")}),)
        with server(tmp_path / "fastconv.log", model, *flags, variables=s3.environment()) as address:
            got = [completion(address, prompt) for prompt in PROMPTS]

    assert "Paris" in want[0][0]
    assert got == want
    assert (tmp_path / "fastconv.log").read_text().count("from one fetch for all ranks") == 3
    assert 1 <= s3.bytes_of("") / (model / "model.safetensors").stat().st_size <= 1.1


def test_a_bucket_that_a_conversion_wrote_is_served_under_its_url(tmp_path):
    with S3().running() as s3:
        s3.client().create_bucket(Bucket="models")
        variables = ENVIRONMENT | s3.environment() | {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
        assert run("convert", MODEL, "s3://models/m", "--to", "hf", env=os.environ | s3.environment()).returncode == 0
        command = ["vllm", "serve", "s3://models/m", "--load-format", "fastconv", *SMALL.split()]
        with running(command, variables, tmp_path / "log", "Application startup complete") as address:
            answer = post(
                f"{address}/v1/completions", {"model": "s3://models/m", "prompt": PROMPTS[0], "temperature": 0}
            )
    assert "Paris" in answer["choices"][0]["text"]


def test_int8_rank_files_give_the_log_probabilities_of_the_default_loader(tmp_path):
    printed = subprocess.run(["vllm", "--version"], env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    version = printed.stdout.split()[-1]
    answers = []
    for to, load_format, options in (("hf", "auto", ()), ("vllm", "sharded_state", ("--opt", f"version={version}"))):
        result = run("convert", MODEL, tmp_path / to, "--to", to, "--quant", "int8", *options)
        assert result.returncode == 0, result.stderr
        with server(tmp_path / f"{to}.log", tmp_path / to, "--load-format", load_format) as address:
            answers.append([completion(address, prompt) for prompt in PROMPTS])
    want, got = answers
    assert "Paris" in want[0][0]
    assert got == want
