"""A real SGLang server, from a Megatron stub and by its default loader. Run it with `make test-sglang`."""

import sys

import torch

import fastconv
from fastconv.cli.stub import stub
from tests.consumers.real_servers import post, running
from tests.support.checkpoints import downloaded, read_hf, read_json
from tests.support.models import save_hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = (
    "--device cpu --dtype bfloat16 --attention-backend torch_native --sampling-backend pytorch --grammar-backend none "
    "--disable-overlap-schedule --disable-radix-cache --max-total-tokens 512 --context-length 128 "
    "--max-running-requests 2 --skip-server-warmup"
)


def server(folder, model, load_format):
    command = [sys.executable, "-m", "tests.consumers.sglang_oracle.launch", *FLAGS.split()]
    store = f"file://{folder}/{load_format}.store"
    environment = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": store}
    flags = ["--model-path", model, "--load-format", load_format]
    return running([*command, *flags], environment, folder / f"{load_format}.log", "Uvicorn running")


def answer(address):
    sampling = {"temperature": 0, "max_new_tokens": 8}
    body = {"text": "The capital of France is", "sampling_params": sampling, "return_logprob": True}
    result = post(f"{address}/generate", body)
    return result["text"], result["meta_info"]["output_token_logprobs"]


def update(address, path):
    """The server keeps no cache here, and would refuse to flush one while it still clears up the last request."""
    return post(f"{address}/update_weights_from_disk", {"model_path": str(path), "flush_cache": False})


def test_the_server_gives_the_log_probabilities_of_its_default_loader_before_and_after_updates(tmp_path):
    released = downloaded(MODEL)
    config, tensors = read_json(released / "config.json"), read_hf(released)
    tuned = {key: tensor * 0.9 if "o_proj" in key else tensor for key, tensor in tensors.items()}
    save_hf(tmp_path / "tuned", config, tuned)
    save_hf(tmp_path / "short", config, {key: tensor for key, tensor in tuned.items() if "9.mlp.up" not in key})
    save_hf(tmp_path / "longer", config | {"rope_theta": 1e7}, {"model.norm.weight": torch.ones(1)})
    fastconv.convert(released, tmp_path / "run", "megatron", tp=3, pp=2, sync=False)
    fastconv.convert(tmp_path / "tuned", tmp_path / "next", "megatron", tp=3, sync=False)
    stub(str(tmp_path / "run"), str(tmp_path / "stub"))
    with server(tmp_path, released, "auto") as address:
        first = answer(address)
        assert update(address, tmp_path / "tuned")["success"]
        second = answer(address)
    assert "Paris" in first[0] and second != first

    with server(tmp_path, tmp_path / "stub", "fastconv") as address:
        assert answer(address) == first
        for name, fault in (("short", "up_proj"), ("longer", "rope_theta")):
            refusal = update(address, tmp_path / name)
            assert not refusal["success"] and fault in refusal["message"]
            assert answer(address) == first
        for name, want in (("next", second), ("stub", first)):
            assert update(address, tmp_path / name)["success"]
            assert answer(address) == want
    assert (tmp_path / "fastconv.log").read_text().count("fastconv loaded") == 3
