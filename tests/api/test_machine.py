"""Which GPU and how many threads a job gets. Stand-ins answer for a large machine."""

import pytest
import torch

import fastconv
from fastconv import _native
from fastconv.run import machine
from tests.support.gguf import NO_VOCAB
from tests.support.models import write_adapter, write_llama


@pytest.mark.parametrize(
    ("device", "current", "variables", "visible", "chosen"),
    [
        ("cuda", None, {}, 8, 0),
        ("cuda", None, {"LOCAL_RANK": "3"}, 8, 3),
        ("cuda", None, {"SLURM_LOCALID": "5"}, 8, 5),
        ("cuda", None, {"LOCAL_RANK": "3"}, 1, 0),  # The launcher shows each rank only its own.
        ("cuda", 6, {"LOCAL_RANK": "3"}, 8, 6),
        ("cuda:0", 6, {"LOCAL_RANK": "3"}, 8, 0),
    ],
)
def test_cuda_means_torchs_gpu_or_else_the_ranks(device, current, variables, visible, chosen, monkeypatch):
    monkeypatch.setattr(machine, "gpu_names", lambda: ["a stand-in"] * visible)
    monkeypatch.setattr(_native, "why_no_kernels", lambda index: None, raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: current is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert machine.Machine.choose(device).gpu == chosen


@pytest.mark.parametrize(
    ("keywords", "threads"),
    [
        ({"to": "hf", "quant": "fp8"}, 8),
        ({"to": "gguf", "quant": "q8_0", "options": NO_VOCAB}, 8),
        ({"to": "gguf", "quant": "q4_k_m", "options": NO_VOCAB}, 64),
        ({"to": "hf", "lora": "adapter"}, 64),
        ({"to": "hf", "lora": "adapter", "threads": 3}, 3),
    ],
)
def test_work_that_is_bound_by_arithmetic_gets_every_core(keywords, threads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_llama(tmp_path / "hf", **({} if "lora" in keywords else {"hidden_size": 256, "intermediate_size": 256}))
    write_adapter(tmp_path / "adapter")
    counts, real = [], _native.Workers
    monkeypatch.setattr(machine, "own_cores", lambda: 64)
    monkeypatch.setattr(_native, "Workers", lambda **given: counts.append(given["threads"]) or real(**given))
    fastconv.convert("hf", "out", **keywords)
    assert max(counts) == threads
