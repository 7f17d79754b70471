import shutil

import pytest
import torch
from safetensors.torch import load_file

import fastconv
from tests.support.checkpoints import DATA, assert_same_bits, assert_same_tensors, edit_json, read_hf, read_json
from tests.support.command import refusal
from tests.support.golden import assert_reads_as, copied
from tests.support.models import write_llama

HF, NATIVE = DATA / "mistral-native/hf", DATA / "mistral-native/native"
WEIGHTS = "consolidated.safetensors"


def config_read_with(tmp_path, **params):
    edit_json(copied(NATIVE, tmp_path) / "params.json", **params)
    report = fastconv.convert(tmp_path / "source", tmp_path / "hf", "hf", sync=False)
    return read_json(tmp_path / "hf/config.json"), report.warnings


def test_writes_the_folder_that_vllm_loaded(tmp_path):
    assert not fastconv.convert(HF, tmp_path, "mistral").warnings

    assert_same_tensors(load_file(tmp_path / WEIGHTS), load_file(NATIVE / WEIGHTS))
    assert read_json(tmp_path / "params.json") == read_json(NATIVE / "params.json")


@pytest.mark.parametrize("source", [NATIVE, NATIVE / WEIGHTS])
def test_reads_it_with_no_hints(source, tmp_path):
    assert not assert_reads_as(source, HF, tmp_path).warnings


def test_shards_are_read_by_their_index(tmp_path):
    fastconv.convert(HF, tmp_path / "sharded", "mistral", max_shard_size="10KB")
    (tmp_path / "sharded/fastconv.json").unlink()

    assert len(set(read_json(tmp_path / f"sharded/{WEIGHTS}.index.json")["weight_map"].values())) > 1
    assert_reads_as(tmp_path / "sharded", HF, tmp_path / "back")


def test_a_folder_with_both_formats_is_read_as_hf_unless_told(tmp_path):
    folder = shutil.copytree(HF, copied(NATIVE, tmp_path), dirs_exist_ok=True)

    assert fastconv.plan(folder, "hf").source_format == "hf"
    assert fastconv.plan(folder, "hf", source="mistral").source_format == "mistral"


def test_the_first_release_has_a_torch_file_and_no_theta(tmp_path):
    folder = copied(NATIVE, tmp_path)
    torch.save(load_file(folder / WEIGHTS), folder / "consolidated.00.pth")
    (folder / WEIGHTS).unlink()
    edit_json(folder / "params.json", rope_theta=..., sliding_window=16)

    (remark,) = fastconv.convert(folder, tmp_path / "out", "hf").remarks

    config = read_json(tmp_path / "out/config.json")
    assert (config["sliding_window"], config["rope_theta"]) == (16, 10000) and "rope_theta" in remark
    assert_same_tensors(read_hf(tmp_path / "out"), read_hf(HF))


def test_a_window_pattern_and_yarn_go_both_ways(tmp_path):
    yarn = {"factor": 4.0, "original_max_position_embeddings": 64, "beta": 16, "alpha": 2, "apply_scale": False}
    config, warnings = config_read_with(tmp_path, sliding_window=[None, 8], yarn=yarn)

    assert (config["sliding_window"], config["layer_types"]) == (8, ["full_attention", "sliding_attention"])
    assert {"beta_fast": 16, "beta_slow": 2, "attention_factor": 1}.items() <= config["rope_scaling"].items()
    assert not warnings and not fastconv.convert(tmp_path / "hf", tmp_path / "again", "mistral").warnings
    assert read_json(tmp_path / "again/params.json") == read_json(tmp_path / "source/params.json")


def test_experts_keep_their_names_under_feed_forward(tmp_path):
    source = DATA / "megatron-mixtral/hf"
    fastconv.convert(source, tmp_path / "native", "mistral")
    (tmp_path / "native/fastconv.json").unlink()

    got, want = load_file(tmp_path / "native" / WEIGHTS), read_hf(source)
    for name in ("gate", "experts.3.w1", "experts.3.w2", "experts.3.w3"):
        assert_same_bits(
            got[f"layers.1.feed_forward.{name}.weight"], want[f"model.layers.1.block_sparse_moe.{name}.weight"]
        )
    assert_reads_as(tmp_path / "native", source, tmp_path / "back")


def test_a_tied_head_is_a_setting(tmp_path):
    write_llama(tmp_path / "hf", tie_word_embeddings=True)
    fastconv.convert(tmp_path / "hf", tmp_path / "native", "mistral")

    assert read_json(tmp_path / "native/params.json")["tied_embeddings"]
    assert "output.weight" not in load_file(tmp_path / "native" / WEIGHTS)


@pytest.mark.parametrize(
    ("params", "fault"),
    [
        ({"vision_encoder": {"hidden_size": 8}}, "vision_encoder marks"),
        ({"quantization": {"qformat_weight": "fp8_e4m3"}}, "quantization marks"),
        ({"sliding_window": [4, 8]}, "must have one size"),
        ({"moe": 8}, "must be an object"),
        ({"n_heads": "4"}, "n_heads is"),
    ],
)
def test_params_that_no_config_can_follow_are_refused(params, fault, tmp_path):
    edit_json(copied(NATIVE, tmp_path) / "params.json", **params)

    message = refusal(tmp_path / "source")
    assert message.startswith(str(tmp_path / "source/params.json")) and fault in message
