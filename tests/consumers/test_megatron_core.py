"""Real megatron-core, on two CPU ranks, computes from fastconv's output what transformers computes from its input."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastconv
from tests.support.models import logits, write_with_transformers

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 65536}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral-window": ("mistral", {"sliding_window": 5}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "qwen3-one-kv-head": ("qwen3", {"head_dim": 10, "num_key_value_heads": 1}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, "moe_intermediate_size": 20, "norm_topk_prob": False}),
    "qwen3-moe-normalized": ("qwen3_moe", {**EXPERTS, "moe_intermediate_size": 20, "norm_topk_prob": True}),
}
FORMATS = ("megatron", "megatron-dist")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Starting the ranks is slow, so one pair of them runs every checkpoint."""
    root = tmp_path_factory.mktemp("megatron-core")
    for name, (family, settings) in MODELS.items():
        write_with_transformers(root / name, family, torch.float32, **settings)
        for format in FORMATS:
            options = {"norm_names": "local", "make_vocab_size_divisible_by": 8}
            fastconv.convert(root / name, root / f"{name}.{format}", format, tp=2, options=options, sync=False)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "ignore", "-m", "tests.support.megatron_rank"]
    ranks = [subprocess.Popen([*command, str(n), "2", root], cwd=Path(__file__).parents[2], env=env) for n in (0, 1)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return root


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", MODELS)
def test_megatron_core_at_tp_2_gives_the_logits_of_transformers(name, format, folder):
    got = torch.load(folder / f"{name}.{format}/logits.pt", weights_only=True)

    torch.testing.assert_close(got, logits(folder / name), rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_the_config_rebuilt_from_args_gives_the_same_logits(name, folder, tmp_path):
    fastconv.convert(folder / f"{name}.megatron/release", tmp_path, "hf", sync=False)  # No fastconv.json in there.

    assert torch.equal(logits(tmp_path), logits(folder / name))
