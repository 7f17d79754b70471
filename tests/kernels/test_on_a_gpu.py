"""What only a real GPU can show: torch's streams and allocators, and the engine's own allocations."""

import os
import sys

import pytest
import torch

import fastconv
from tests.support.checkpoints import assert_same_tensors, read_hf
from tests.support.command import run
from tests.support.models import write_adapter, write_llama

pytestmark = pytest.mark.gpu


def on_cpu(tensors):
    return {key: tensor.cpu() for key, tensor in tensors.items()}


def test_a_load_follows_the_work_that_a_side_stream_has_queued(tmp_path):
    tensors = write_llama(tmp_path)
    with torch.cuda.stream(torch.cuda.Stream()):
        target = {key: torch.empty_like(tensor, device="cuda") for key, tensor in tensors.items()}
        torch.cuda._sleep(200_000_000)  # Cycles. The fills are still waiting when the load starts.
        for tensor in target.values():
            tensor.fill_(7)
        fastconv.load_into(target, tmp_path)
    torch.cuda.synchronize()
    assert_same_tensors(on_cpu(target), tensors)


def test_a_load_works_in_expandable_segments(tmp_path):
    write_llama(tmp_path / "hf", hidden_size=512, intermediate_size=8192, num_hidden_layers=1)
    code = (
        "import sys, torch, fastconv\ntorch.save(fastconv.load(sys.argv[1], quant='int8', device='cuda'), sys.argv[2])"
    )
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    result = run(tmp_path / "hf", tmp_path / "got.pt", program=(sys.executable, "-c", code), env=env)
    assert result.returncode == 0, result.stderr
    assert_same_tensors(torch.load(tmp_path / "got.pt", "cpu"), fastconv.load(tmp_path / "hf", quant="int8"))


def test_a_build_without_kernels_for_the_card_loads_through_torch(tmp_path, monkeypatch):
    write_llama(tmp_path)
    monkeypatch.setattr("fastconv.run.to_tensors.transfers.has_kernels", lambda gpu: False)
    loaded = fastconv.load(tmp_path, "rtp-llm", device="cuda")
    assert all(tensor.is_cuda for tensor in loaded.values())
    assert_same_tensors(on_cpu(loaded), fastconv.load(tmp_path, "rtp-llm"))


def test_the_command_converts_with_buffers_of_its_own(tmp_path):
    write_llama(tmp_path / "hf")
    flags = ("--to", "hf", "--quant", "fp8", "--lora", write_adapter(tmp_path / "adapter"))
    for device in ("cpu", "cuda"):
        result = run("convert", tmp_path / "hf", tmp_path / device, *flags, "--device", device)
        assert result.returncode == 0, result.stderr
    assert_same_tensors(read_hf(tmp_path / "cuda"), read_hf(tmp_path / "cpu"))
