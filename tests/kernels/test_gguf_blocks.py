"""llama.cpp's block types, on every back end. The expected digests are those of llama-quantize's output."""

import pytest
import torch

import fastconv
from tests.support.checkpoints import assert_same_bits, assert_same_tensors, read_hf, read_json
from tests.support.command import refusal
from tests.support.gguf import (
    ALL_MIXES,
    CASES,
    NO_VOCAB,
    RULE_CASES,
    summary_of,
    tensor_digests,
    tensor_digests_by_own_reader,
    values_of,
    write_awkward_llama,
    write_imatrix,
)
from tests.support.models import save_hf

EXPECTED = read_json(CASES / "blocks.json")
PLAIN_NAMES = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "blk.0.ffn_up": "model.layers.0.mlp.up_proj",
    "blk.0.ffn_down": "model.layers.0.mlp.down_proj",
    "blk.1.ffn_down": "model.layers.1.mlp.down_proj",
}


@pytest.mark.parametrize("mix", ALL_MIXES)
def test_blocks_have_llama_cpps_bytes_and_values(mix, backend, tmp_path):
    case, dtype = ("bf16", "bfloat16") if mix in ("q8_0", "q4_k_m", "iq4_nl") else ("fp32", "float32")
    write_awkward_llama(tmp_path / "hf", getattr(torch, dtype))
    keywords = {"device": backend.device, "sync": False}

    fastconv.convert(tmp_path / "hf", tmp_path / "gguf", "gguf", quant=mix, options=NO_VOCAB, **keywords)
    fastconv.convert(tmp_path / "gguf", tmp_path / "back", "hf", dtype=dtype, **keywords)

    assert summary_of(tensor_digests_by_own_reader(tmp_path / "gguf")) == EXPECTED[f"{case} {mix}"]
    if backend.name == "cuda":  # That machine need not have the `gguf` package, which the CPU is held to.
        assert_same_tensors(read_hf(tmp_path / "back"), fastconv.load(tmp_path / "gguf", dtype=dtype))
        return
    got, want = read_hf(tmp_path / "back"), values_of(tmp_path / "gguf")
    for name, key in PLAIN_NAMES.items():
        assert_same_bits(got[f"{key}.weight"], want[f"{name}.weight"].to(getattr(torch, dtype)), name)


@pytest.mark.parametrize("mix", ["q2_k", "q3_k_m", "iq4_xs", "q5_k_m"])
def test_blocks_with_an_importance_matrix_have_llama_cpps_bytes(mix, backend, tmp_path):
    write_awkward_llama(tmp_path / "hf")
    keywords = {"imatrix": write_imatrix(tmp_path / "imatrix.dat", tmp_path / "hf"), "device": backend.device}

    fastconv.convert(tmp_path / "hf", tmp_path / "gguf", "gguf", quant=mix, options=NO_VOCAB, sync=False, **keywords)

    assert summary_of(tensor_digests_by_own_reader(tmp_path / "gguf")) == EXPECTED[f"fp32 {mix} imatrix"]


@pytest.mark.parametrize("case", RULE_CASES)
def test_every_mix_follows_llama_cpps_rules(case, tmp_path):
    write_awkward_llama(tmp_path / "hf", **RULE_CASES[case])
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", tmp_path / "hf")
    # The small tiles end inside experts, and the large ones span several.
    keywords = {"options": NO_VOCAB, "sync": False, "max_memory": "200K" if case == "3-experts" else None}

    for mix in ALL_MIXES:
        for name, given in ((f"{case} {mix}", None), (f"{case} {mix} imatrix", imatrix)):
            fastconv.convert(tmp_path / "hf", tmp_path / name, "gguf", quant=mix, imatrix=given, **keywords)

            assert summary_of(tensor_digests_by_own_reader(tmp_path / name)) == EXPECTED[name], name


def test_a_fallback_to_another_type_is_reported(tmp_path):
    write_awkward_llama(tmp_path / "hf")

    report = fastconv.convert(tmp_path / "hf", tmp_path / "gguf", "gguf", quant="iq4_xs", options=NO_VOCAB)

    assert any("iq4_nl takes the place of iq4_xs" in remark and "blk.0." in remark for remark in report.remarks)


@pytest.mark.parametrize("mix", ["q4_k_m", "q5_k_m"])
def test_the_bytes_depend_on_neither_tiles_nor_the_format_that_holds_the_values(mix, tmp_path):
    tensors = write_awkward_llama(tmp_path / "half", torch.float16)
    save_hf(tmp_path / "wide", read_json(tmp_path / "half/config.json"), {k: t.float() for k, t in tensors.items()})

    fastconv.convert(tmp_path / "half", tmp_path / "a", "gguf", quant=mix, options=NO_VOCAB, max_memory="16K")
    fastconv.convert(tmp_path / "wide", tmp_path / "b", "gguf", quant=mix, options=NO_VOCAB)

    assert tensor_digests(tmp_path / "a") == tensor_digests(tmp_path / "b")


@pytest.mark.parametrize(
    ("mix", "value", "fault"),
    [("q4_k_m", float("nan"), "a NaN"), ("q8_0", 1e7, "too large"), ("q6_k", 1e20, "too large")],
)
def test_a_weight_that_no_block_can_hold_is_refused(mix, value, fault, backend, tmp_path):
    tensors = write_awkward_llama(tmp_path / "hf")
    tensors["model.layers.0.mlp.up_proj.weight"][-1, -1] = value
    save_hf(tmp_path / "hf", read_json(tmp_path / "hf/config.json"), tensors)

    message = refusal(tmp_path / "hf", "gguf", quant=mix, options=NO_VOCAB, device=backend.device)

    assert "blk.0.ffn_up.weight" in message and fault in message
