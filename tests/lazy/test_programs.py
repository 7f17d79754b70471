"""Whatever a program does with lazy tensors, it gets what it would from eager ones."""

import os
from contextlib import nullcontext

import pytest
import torch

import fastconv
from tests.lazy.programs import Program
from tests.support.checkpoints import assert_same_bits
from tests.support.models import write_adapter, write_llama

ROUNDS = int(os.environ.get("FASTCONV_FUZZ_ROUNDS", "6"))
# How the model is stored, and how it is loaded.
SOURCES = {
    "plain": (None, {}),
    "rounded": (None, {"dtype": "bf16"}),
    "sharded": ({"to": "megatron", "tp": 2}, {}),
    "interleaved": ({"to": "meta", "tp": 2}, {}),
    "transposed": ({"to": "rtp-llm", "tp": 2}, {}),
    "dequantized": ({"to": "hf", "quant": "int8"}, {"dtype": "fp16"}),
    "quantized": (None, {"quant": "int8"}),
    "in blocks": (None, {"quant": "nvfp4"}),
    "merged": (None, {"lora": "adapter"}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    write_llama(folder / "hf", torch.float32, num_hidden_layers=1)
    write_adapter(folder / "adapter")
    for name, (stored, _) in SOURCES.items():
        if stored:
            fastconv.convert(folder / "hf", folder / name, **stored, sync=False)
    return folder


def assert_same(got, want, label):
    if not isinstance(want, torch.Tensor):
        assert repr(got) == repr(want), label
        return
    got, want = (torch.empty(t.shape, dtype=t.dtype).copy_(t) for t in (got, want))
    if got.dtype == want.dtype == torch.float8_e4m3fn:  # torch has few operators for it.
        got, want = got.float(), want.float()
    if want.is_floating_point():  # A cast keeps a NaN, but not its payload.
        got, want = (t.masked_fill(t.isnan(), torch.nan) for t in (got, want))
    assert_same_bits(got, want, label)


@pytest.mark.parametrize("name", SOURCES)
def test_random_programs_equal_eager_execution(name, backend, folder):
    stored, keywords = SOURCES[name]
    source, keywords = folder / (name if stored else "hf"), {**keywords, "device": backend.tensors, "threads": 2}
    if "lora" in keywords:
        keywords["lora"] = folder / "adapter"
    loaded = fastconv.load(source, **keywords)
    for number in range(ROUNDS):
        seed = f"{name} {backend.name} {number}"
        with torch.inference_mode() if number % 3 == 2 else nullcontext():
            eager = Program(seed, {key: tensor.clone() for key, tensor in loaded.items()}, backend.tensors).run()
            with fastconv.lazy(source, batch=True, **keywords) as weights:
                lazy = Program(seed, weights, backend.tensors).run()
        assert eager.seen.count("refused") < 25, "a program that does nothing proves nothing"
        for part in ("seen", "targets", "sources"):  # The sources are now used after the block.
            for at, (got, want) in enumerate(zip(getattr(lazy, part), getattr(eager, part), strict=True)):
                assert_same(got, want, f"{seed}: {part}[{at}]")
