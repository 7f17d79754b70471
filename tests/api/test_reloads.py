"""What a running server is handed when it reloads, and what is refused before it has touched its model."""

import re

import pytest
import torch

import fastconv
from tests.support.checkpoints import assert_same_tensors, edit_json, read_hf, read_json
from tests.support.command import run
from tests.support.models import save_hf, write_adapter, write_llama
from tests.support.vllm_stand_in import Copying, Model, reloaded, starter, write_unknown

V = "model.layers.0.self_attn.v_proj.weight"


@pytest.fixture
def start(monkeypatch):
    return starter(monkeypatch)


@pytest.fixture
def base(tmp_path):
    write_llama(tmp_path / "base")
    return tmp_path / "base"


def refusal(model, path):
    """vLLM takes its model apart before it asks for the first tensor, so the error must come earlier."""
    before = model.config.model
    vars(model.config).update(model=str(path), model_weights="")
    with pytest.raises(fastconv.FastconvError) as raised:
        model.loader.get_all_weights(model.config, model)
    assert model.config.model == before
    return str(raised.value)


@pytest.mark.parametrize("by_table", [True, False])
def test_a_reload_is_checked_as_a_start_is(by_table, base, start, tmp_path):
    rank = fastconv.load(base, "vllm", tp=2, tp_rank=1, pp=2)
    model = start(base, Model(rank) if by_table else Copying(read_hf(base)))
    assert (model.handed is None) == by_table
    tensors, config = write_llama(tmp_path / "tuned", seed=1), read_json(base / "config.json")
    save_hf(tmp_path / "short", config, {key: tensor for key, tensor in tensors.items() if key != V})
    save_hf(tmp_path / "narrow", config, tensors | {V: tensors[V][1:].clone()})
    save_hf(tmp_path / "longer", config | {"rms_norm_eps": 0.5}, tensors)
    headless = {key: tensor for key, tensor in tensors.items() if key != "lm_head.weight"}
    save_hf(tmp_path / "tied", config | {"tie_word_embeddings": True}, headless)
    fastconv.convert(tmp_path / "tuned", tmp_path / "int8", "hf", quant="int8")
    fastconv.convert(tmp_path / "tuned", tmp_path / "megatron", "megatron", tp=2)

    faults = {"short": V, "narrow": V, "longer": "rms_norm_eps=0.5", "tied": "tied head", "int8": "is quantized"}
    for name, fault in faults.items():
        assert fault in refusal(model, tmp_path / name)
    assert_same_tensors(reloaded(model), read_hf(base))
    assert_same_tensors(reloaded(model, tmp_path / "megatron"), tensors)
    assert_same_tensors(reloaded(model), tensors)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"norm.gamma": ...}, "leaves norm.gamma"),
        ({"qkv.weight": torch.ones(6, 4)}, "floats [6, 4] instead of floats [9, 4]"),
        ({"qkv.weight": torch.ones(9, 4, dtype=torch.int8)}, "int8 [9, 4]"),
        ({"qkv.bias": torch.ones(9)}, "qkv.bias, which is new"),
    ],
)
def test_without_a_table_a_reload_must_hold_what_the_start_did(change, fault, start, tmp_path):
    model = start(tmp_path / "first", Copying(write_unknown(tmp_path / "first")))
    write_unknown(tmp_path / "bad", 1, **change)
    assert fault in refusal(model, tmp_path / "bad")
    good = write_unknown(tmp_path / "good", 1, **{"norm.gamma": torch.ones(4).half(), "rope.inv_freq": torch.ones(2)})
    assert_same_tensors(reloaded(model, tmp_path / "good"), good)


def test_a_folder_whose_config_was_rewritten_in_place_is_refused(base, start):
    model = start(base, Copying(read_hf(base)))
    edit_json(base / "config.json", rms_norm_eps=0.5)
    assert "rms_norm_eps" in refusal(model, base)


def test_a_roll_back_keeps_its_adapter(base, start, tmp_path):
    write_adapter(adapter := tmp_path / "adapter")
    merged, other = fastconv.load(base, lora=adapter), write_llama(tmp_path / "other", seed=1)
    model = start(base, Copying(merged), lora=str(adapter))
    assert_same_tensors(reloaded(model, tmp_path / "other"), other)
    assert_same_tensors(reloaded(model, f"{base}/"), merged)

    model = start(tmp_path / "other", Copying(merged), src=str(base), lora=str(adapter))
    assert_same_tensors(reloaded(model, base), merged)
    assert "may mean" in refusal(model, tmp_path / "other")


def test_a_stub_converts_a_reload_as_it_did_the_start_and_logs_each_load(base, start, tmp_path, caplog):
    write_adapter(adapter := tmp_path / "adapter")
    write_llama(tmp_path / "next", seed=1)
    conversion = {"quant": "int8", "skip": "down_proj", "dtype": "fp16"}
    flags = [f"--{name}={value}" for name, value in conversion.items()]
    assert run("stub", base, tmp_path / "stub", "--lora", adapter, *flags).returncode == 0
    fastconv.convert(base, tmp_path / "first", "hf", lora=adapter, **conversion)
    fastconv.convert(tmp_path / "next", tmp_path / "second", "hf", **conversion)
    fastconv.convert(tmp_path / "next", tmp_path / "fp8", "hf", quant="fp8")
    first, second = read_hf(tmp_path / "first"), read_hf(tmp_path / "second")

    with caplog.at_level("INFO", "vllm.fastconv"):
        model = start(tmp_path / "stub", Copying(first), quantization="compressed-tensors")
        assert_same_tensors(model.tensors(), first)
        for path, want in (("next", second), ("second", second), ("stub", first), ("base", first)):
            assert_same_tensors(reloaded(model, tmp_path / path), want)
    model = start(tmp_path / "first", Copying(first), quantization="compressed-tensors")
    assert "another quantization_config" in refusal(model, tmp_path / "fp8")
    assert "is not quantized" in refusal(model, tmp_path / "next")

    lines = [message for message in caplog.messages if message.startswith("fastconv loaded")]
    size = sum(tensor.nbytes for tensor in first.values())
    assert len(lines) == 5 and "adapter: none" in lines[1]
    assert re.fullmatch(f".*{base} through .*; adapter: {adapter}; scheme: int8; {size} bytes .* seconds", lines[0])
