"""`verify` looks at all that a server computes with, and says how close a lossy copy is."""

import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

import fastconv
from fastconv.cli.app import app
from tests.api.test_verify import DOWN, QWEN, altered, verify
from tests.support.checkpoints import DATA, edit_json, read_json
from tests.support.models import write_llama


@pytest.fixture
def fp8(tmp_path):
    fastconv.convert(QWEN, tmp_path / "fp8", "hf", quant="fp8")
    return tmp_path / "fp8"


@pytest.mark.parametrize("scale", [torch.inf, -torch.inf, torch.nan])
def test_a_scale_that_is_not_finite_is_a_difference(scale, fp8):
    wrong = altered(fp8, lambda tensors: tensors[f"{DOWN}_scale"][5].fill_(scale))
    (difference,) = verify(QWEN, wrong)["differences"]
    assert (difference["tensor"], difference["position"][0]) == (DOWN, 5)


def test_a_lossy_copy_is_close_and_not_the_same_model(fp8):
    worst = max(entry["relative_error"] for entry in verify(QWEN, fp8)["approximations"])
    printed = CliRunner().invoke(app, ["verify", str(QWEN), str(fp8)]).stdout
    assert "the same model" not in printed and printed.splitlines()[-1].startswith("close: 14 of")
    assert f"{worst:.3%}" in printed.splitlines()[-1]


@pytest.mark.parametrize("field", ["input_activations", "kv_cache_scheme"])
def test_equal_weights_with_other_activations_are_another_model(field, fp8, tmp_path):
    settings = read_json(fp8 / "config.json")["quantization_config"]
    [group] = settings["config_groups"].values()
    if field == "input_activations":
        group[field] = None
    else:
        settings[field] = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": True}
    edit_json(shutil.copytree(fp8, tmp_path / "other") / "config.json", quantization_config=settings)
    assert [entry["field"] for entry in verify(fp8, tmp_path / "other")["config"]] == [f"quantization_config.{field}"]


def save_tokenizer(folder, vocab=None, merges=("a b",), template="{{ x }}", eos="b", stops=1, **model):
    write_llama(folder)
    model |= {"type": "BPE", "vocab": vocab or {"a": 0, "b": 1, "ab": 2}, "merges": merges}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos, "chat_template": template}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return folder


@pytest.mark.parametrize(
    ("change", "trait"),
    [
        ({"vocab": {"a": 1, "b": 0, "ab": 2}}, "the vocabulary"),
        ({"merges": []}, "the merges"),
        ({"template": None}, "the chat template"),
        ({"eos": "a"}, "eos_token"),
        ({"stops": [1, 2]}, "the stop tokens"),
    ],
)
def test_another_tokenizer_is_a_difference(change, trait, tmp_path):
    report = verify(save_tokenizer(tmp_path / "a"), save_tokenizer(tmp_path / "b", **change))
    assert [entry["reason"] for entry in report["differences"]] == [f"they differ in {trait}"]


def test_a_tokenizer_that_a_newer_release_saved_is_the_same(tmp_path):
    newer = save_tokenizer(
        tmp_path / "b", merges=[["a", "b"]], template=None, eos={"content": "b"}, stops=[1], ignore_merges=False
    )
    (newer / "chat_template.jinja").write_text("{{ x }}")
    report = verify(save_tokenizer(tmp_path / "a"), newer)
    assert report["exact"] and report["tokenizers_compared"]
    write_llama(tmp_path / "bare")
    assert not verify(tmp_path / "bare", newer)["tokenizers_compared"]


def test_the_tokenizer_inside_a_gguf_file_counts(tmp_path):
    source = next(folder for folder in DATA.glob("gguf/*/hf") if (folder / "tokenizer.json").exists())
    for name, pre in (("a", "llama-bpe"), ("b", "qwen2")):
        fastconv.convert(source, tmp_path / name, "gguf", options={"pre": pre})
    assert verify(source, tmp_path / "a")["same"]
    [difference] = verify(tmp_path / "a", tmp_path / "b")["differences"]
    assert difference["reason"] == "they differ in tokenizer.ggml.pre"


def test_a_token_id_counts_only_if_both_configs_state_one(tmp_path):
    # Qwen names its padding token only in its tokenizer, and a GGUF file has one place for both.
    source, back = DATA / "gguf/qwen3/hf", tmp_path / "back"
    fastconv.convert(source, tmp_path / "x.gguf", "gguf")
    fastconv.convert(tmp_path / "x.gguf", back, "hf")
    assert [read_json(folder / "config.json")["pad_token_id"] for folder in (source, back)] == [None, 270]
    assert verify(source, back)["exact"] and verify(back, source)["exact"]

    edit_json(shutil.copytree(back, tmp_path / "other") / "config.json", pad_token_id=5)
    assert [entry["field"] for entry in verify(back, tmp_path / "other")["config"]] == ["pad_token_id"]


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("settings", "fields"),
    [({"novel_gain": 2}, ["novel_gain"]), ({"novel_gain": False, "attention_dropout": 0.1, "top_k": 5}, [])],
)
def test_a_setting_that_only_one_side_has_counts_unless_it_is_off_or_harmless(model_type, settings, fields, tmp_path):
    write_llama(tmp_path / "a", model_type=model_type)
    write_llama(tmp_path / "b", model_type=model_type, **settings)
    for pair in ("ab", "ba"):
        assert [entry["field"] for entry in verify(*(tmp_path / name for name in pair))["config"]] == fields
