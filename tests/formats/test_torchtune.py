import shutil

import pytest
import torch
from safetensors.torch import save_file

import fastconv
from tests.support.checkpoints import (
    DATA,
    assert_same_bits,
    assert_same_tensors,
    assert_valid_zips,
    read_files,
    read_hf,
)
from tests.support.command import refusal
from tests.support.golden import assert_reads_as, copied
from tests.support.models import write_with_transformers

HF, SAVED = DATA / "llama-tied/hf", DATA / "llama-tied/torchtune"
WEIGHTS = "model-00001-of-00001.bin"
OWN_ORDER = {"triton_kernel": False}


def convert(tmp_path, family, options=None, **settings):
    """The tensors of a new model, and what they become."""
    write_with_transformers(tmp_path / "hf", family, **settings)
    fastconv.convert(tmp_path / "hf", tmp_path / "tune", "torchtune", options=options)
    return read_hf(tmp_path / "hf"), torch.load(tmp_path / "tune" / WEIGHTS, weights_only=True, mmap=True)


def test_writes_what_torchtune_saved(tmp_path):
    fastconv.convert(HF, tmp_path, "torchtune")

    assert_same_tensors(read_files(tmp_path), read_files(SAVED))
    assert_valid_zips(tmp_path)


@pytest.mark.parametrize("name", [WEIGHTS, "torchtune_model_0.pt", "model.safetensors"])
def test_reads_what_torchtune_saved_under_any_name(name, tmp_path):
    folder = copied(SAVED, tmp_path)
    if name.endswith(".safetensors"):
        save_file(torch.load(folder / WEIGHTS, weights_only=True), folder / WEIGHTS)
    (folder / WEIGHTS).rename(folder / name)
    torch.save({"optimizer": {"layers.0.sa_norm.scale": torch.ones(1)}}, folder / "recipe_state.pt")

    assert "recipe_state.pt" in assert_reads_as(folder, HF, tmp_path / "out", src_options=OWN_ORDER).dropped


@pytest.mark.parametrize(
    ("family", "triton", "interleaved"),
    [
        ("llama", False, True),
        ("mistral", False, True),
        ("llama", True, False),
        ("qwen2", False, False),
        ("qwen3", False, False),
    ],
)
def test_the_rotary_order_follows_the_family_and_the_kernel(family, triton, interleaved, tmp_path):
    source, got = convert(tmp_path, family, {"triton_kernel": triton}, head_dim=6, sliding_window=None)

    for name in "qkv":
        order = [0, 3, 1, 4, 2, 5] if interleaved and name != "v" else list(range(6))
        want = source[f"model.layers.1.self_attn.{name}_proj.weight"].unflatten(0, (-1, 6))[:, order].flatten(0, 1)
        assert_same_bits(got[f"layers.1.attn.{name}_proj.weight"], want)
    assert ("layers.1.attn.k_proj.bias" in got, "layers.1.attn.k_norm.scale" in got) == (
        family == "qwen2",
        family == "qwen3",
    )
    assert_reads_as(tmp_path / "tune", tmp_path / "hf", tmp_path / "back")


def test_phi3_is_split_by_its_head_counts_not_into_thirds(tmp_path):
    source, got = convert(tmp_path, "phi3")

    parts = [*source["model.layers.1.self_attn.qkv_proj.weight"].split([48, 12, 12])]
    parts += source["model.layers.1.mlp.gate_up_proj.weight"].chunk(2)
    for name, want in zip(("attn.q_proj", "attn.k_proj", "attn.v_proj", "mlp.w1", "mlp.w3"), parts, strict=True):
        assert_same_bits(got[f"layers.1.{name}.weight"], want)


def test_only_the_weights_of_the_chosen_modules_get_base_names_and_read_back_untold(tmp_path):
    options = {"lora_attn_modules": ["q_proj"], "apply_lora_to_mlp": True, "apply_lora_to_output": True}
    _, got = convert(tmp_path, "qwen2", options, num_hidden_layers=1)

    modules = ["layers.0.attn.q_proj", "layers.0.mlp.w1", "layers.0.mlp.w2", "layers.0.mlp.w3", "output"]
    assert [key for key in got if "base" in key] == [f"{module}.base.weight" for module in modules]
    (tmp_path / "tune/fastconv.json").unlink()
    assert_reads_as(tmp_path / "tune", tmp_path / "hf", tmp_path / "back")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_attn_modules": ["o_proj"]}, "output_proj"),
        ({"triton_kernel": "yes"}, "true or false"),
        ({"apply_lora_to_output": True}, "tied model"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message, tmp_path):
    assert message in refusal(copied(HF, tmp_path), "torchtune", options=options)


def test_llama_biases_are_refused(tmp_path):
    write_with_transformers(tmp_path / "hf", "llama", mlp_bias=True)

    assert "no place for model.layers.0.mlp.gate_proj.bias" in refusal(tmp_path / "hf", "torchtune")


def test_a_setting_that_the_builders_lack_is_refused(tmp_path):
    write_with_transformers(tmp_path / "hf", "phi3", sliding_window=7)

    assert "sliding_window=7" in refusal(tmp_path / "hf", "torchtune")


def test_a_builder_that_cannot_tie_gets_a_copy_of_the_embedding(tmp_path):
    source, got = convert(tmp_path, "phi3", tie_word_embeddings=True)

    assert_same_bits(got["output.weight"], source["model.embed_tokens.weight"])
    assert_reads_as(tmp_path / "tune", tmp_path / "hf", tmp_path / "back")


def test_the_config_and_the_choice_among_files_are_never_guessed(tmp_path):
    folder = copied(SAVED, tmp_path)
    (folder / "config.json").unlink()
    assert "--config" in refusal(folder)

    shutil.copy(folder / WEIGHTS, folder / "torchtune_model_1.pt")
    assert "Pass the file as SRC" in refusal(folder, config=HF / "config.json")
    assert_reads_as(folder / WEIGHTS, HF, tmp_path / "out", config=HF / "config.json", src_options=OWN_ORDER)


def test_a_rotary_order_that_nothing_records_is_asked_for(tmp_path):
    assert "--src-opt triton_kernel=false" in refusal(copied(SAVED, tmp_path))
    convert(tmp_path, "qwen2")  # It has only one order.
    (tmp_path / "tune/fastconv.json").unlink()
    assert_same_tensors(fastconv.load(tmp_path / "tune"), read_hf(tmp_path / "hf"))
