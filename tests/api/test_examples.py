import os
import runpy
import subprocess
import sys
from pathlib import Path

import torch

import fastconv
from tests.support.command import run
from tests.support.models import write_llama, write_with_transformers

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
BENCHMARKS = EXAMPLES.parent / "benchmarks"


def test_two_ranks_compute_the_logits_of_transformers():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = subprocess.run(
        [*torchrun, "--nproc-per-node", "2", EXAMPLES / "tensor_parallel_llama.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "2 ranks match transformers" in result.stdout


def test_a_model_filled_from_meta_shards_generates_what_the_original_does(tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    original = write_with_transformers(tmp_path / "hf", "llama", torch.float32, eos_token_id=None)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(original.config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "meta", "meta", tp=2)
    assert run("stub", tmp_path / "meta", tmp_path / "stub").returncode == 0

    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "meta"), str(tmp_path / "stub"), "w5 w9 w70"])
    runpy.run_path(str(EXAMPLES / "generate_from_meta.py"), run_name="__main__")

    want = original.generate(torch.tensor([[5, 9, 70]]), max_new_tokens=20, do_sample=False)[0].tolist()
    assert len(set(want)) > 4, "a model that repeats itself would hide wrong weights"
    assert capsys.readouterr().out.split() == [f"w{n}" for n in want]


def test_a_loader_that_knows_nothing_of_fastconv_fills_its_rank_lazily(tmp_path, monkeypatch, capsys):
    write_llama(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "run", "megatron", tp=2, pp=2)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "run"), "--tp", "5", "--rank", "3"])
    runpy.run_path(str(EXAMPLES / "lazy_loader.py"), run_name="__main__")
    assert "rank 3 of 5: 2 layers, equal" in capsys.readouterr().out


def test_the_demo_ends_with_the_model_that_it_began_with():
    result = run(program=(sys.executable, BENCHMARKS / "demo.py"))
    assert result.returncode == 0, result.stderr
    assert "the same model: all 39 tensors have equal values" in result.stdout


def test_the_sanitizers_workload_gives_the_right_bits(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "cpu"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    runpy.run_path(str(BENCHMARKS / "every_kernel.py"), run_name="__main__")
    assert "right bits" in capsys.readouterr().out
