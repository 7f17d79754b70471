import shutil

import pytest
import torch

import fastconv
from tests.support.checkpoints import (
    DATA,
    assert_same_bits,
    assert_same_tensors,
    assert_valid_zips,
    edit_json,
    load_torch,
    read_files,
    read_hf,
    read_json,
)
from tests.support.command import refusal
from tests.support.golden import variants
from tests.support.models import logits, write_llama, write_with_transformers

LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def mlp_width(params):
    width = int(params.get("ffn_dim_multiplier", 1) * (8 * params["dim"] // 3))
    return -(-width // params["multiple_of"]) * params["multiple_of"]


@pytest.mark.parametrize("variant", variants("meta"))
def test_writes_what_metas_code_saved(variant, tmp_path, backend):
    options = {"llama_version": variant.options["llama_version"]}
    fastconv.convert(variant.hf, tmp_path, "meta", **variant.layout, options=options, device=backend.device)

    want = {key: t for key, t in read_files(variant.folder).items() if not key.endswith("rope.freqs")}
    assert_same_tensors(read_files(tmp_path), want)
    assert_valid_zips(tmp_path)
    got, expected = read_json(tmp_path / "params.json"), read_json(variant.folder / "params.json")
    assert mlp_width(got) == mlp_width(expected)
    free = ("vocab_size", "multiple_of", "ffn_dim_multiplier")
    assert {k: v for k, v in got.items() if k not in free} == {k: v for k, v in expected.items() if k not in free}


@pytest.mark.parametrize("variant", variants("meta"))
def test_reads_what_metas_code_saved_with_no_hints(variant, tmp_path, backend):
    fastconv.convert(variant.folder, tmp_path, "hf", device=backend.device)

    assert_same_tensors(read_hf(tmp_path), read_hf(variant.hf))
    got, want = read_json(tmp_path / "config.json"), read_json(variant.hf / "config.json")
    ignored = (
        "transformers_version",
        "use_cache",
        "pretraining_tp",
        "initializer_range",
        "attention_dropout",
        "pad_token_id",
    )
    assert {k: got[k] for k in want if k not in ignored} == {k: v for k, v in want.items() if k not in ignored}


def test_rotary_rows_of_q_and_k_are_interleaved_per_head_and_v_is_untouched(tmp_path):
    source = write_llama(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", tmp_path / "meta", "meta")

    got = torch.load(tmp_path / "meta/consolidated.00.pth", weights_only=True, mmap=True)
    for name, heads, order in (("q", 8, (0, 3, 1, 4, 2, 5)), ("k", 2, (0, 3, 1, 4, 2, 5)), ("v", 2, range(6))):
        rows = [6 * head + row for head in range(heads) for row in order]
        assert_same_bits(
            got[f"layers.1.attention.w{name}.weight"], source[f"model.layers.1.self_attn.{name}_proj.weight"][rows]
        )


@pytest.mark.parametrize(("before", "after"), [(1, 8), (2, 4), (8, 2), (4, 1)])
@pytest.mark.parametrize("version", [2, 3])
def test_resharding_a_foreign_checkpoint_equals_writing_that_layout_directly(before, after, version, tmp_path):
    write_llama(tmp_path / "hf", tie_word_embeddings=True)
    fastconv.convert(tmp_path / "hf", tmp_path / "a", "meta", tp=before, options={"llama_version": version})
    (tmp_path / "a/fastconv.json").unlink()

    fastconv.convert(tmp_path / "a", tmp_path / "b", "meta", tp=after)
    fastconv.convert(tmp_path / "hf", tmp_path / "direct", "meta", tp=after)

    assert_same_tensors(read_files(tmp_path / "b"), read_files(tmp_path / "direct"))
    assert read_json(tmp_path / "b/fastconv.json")["config"]["tie_word_embeddings"]


@pytest.mark.parametrize("ffn", [8, 80, 127, 128, 129, 256, 1000])
def test_params_reproduce_any_mlp_width(ffn, tmp_path):
    write_llama(tmp_path / "hf", intermediate_size=ffn)
    fastconv.convert(tmp_path / "hf", tmp_path / "meta", "meta")
    assert mlp_width(read_json(tmp_path / "meta/params.json")) == ffn


@pytest.mark.parametrize(
    ("model_type", "settings", "lost"),
    [
        ("llama", {"rope_scaling": {**LLAMA3, "factor": 32.0}, "max_position_embeddings": 131072}, "factor=32"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, "linear"),
        ("mistral", {"sliding_window": 5}, "sliding_window=5"),
        ("phi3", {"sliding_window": 7}, "sliding_window=7"),
    ],
)
def test_a_setting_that_params_cannot_hold_is_reported_and_survives_the_way_back(model_type, settings, lost, tmp_path):
    write_with_transformers(tmp_path / "hf", model_type, **settings)

    report = fastconv.convert(tmp_path / "hf", tmp_path / "meta", "meta", tp=2, accept="lost-settings")
    fastconv.convert(tmp_path / "meta", tmp_path / "back", "hf")

    assert lost in refusal(tmp_path / "hf", "meta")
    assert any(lost in warning for warning in report.warnings)
    assert torch.equal(logits(tmp_path / "back"), logits(tmp_path / "hf"))


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("llama", {"attention_bias": True}, "q_proj.bias"),
        ("llama", {"head_dim": 10}, "head_dim=10"),
        ("qwen2", {}, "qwen2"),
        ("bloom", {}, "bloom"),
    ],
)
def test_refuses_a_model_that_it_cannot_express(model_type, settings, named, tmp_path):
    write_with_transformers(tmp_path / "hf", model_type, **settings)
    assert named in refusal(tmp_path / "hf", "meta")


def test_a_tp_size_that_does_not_fit_is_refused_with_those_that_do(tmp_path):
    write_llama(tmp_path / "hf")
    assert "these would work: 1, 2, 4, 8." in refusal(tmp_path / "hf", "meta", tp=3)


@pytest.fixture
def shards(tmp_path):
    return shutil.copytree(DATA / "llama-meta31/meta-tp4-dupkv", tmp_path / "meta")


@pytest.mark.parametrize("name", ["consolidated.00.pth", "consolidated.02.pth", "consolidated.03.pth", "params.json"])
def test_a_missing_file_is_named(name, shards):
    (shards / name).unlink()
    assert name in refusal(shards)


def test_a_left_over_shard_is_named(shards):
    shutil.copy(shards / "consolidated.00.pth", shards / "consolidated.04.pth")
    assert "consolidated.04.pth" in refusal(shards)


def test_norms_that_differ_between_ranks_are_refused_unless_the_first_is_chosen(shards, tmp_path):
    tensors = load_torch(shards / "consolidated.02.pth")
    tensors["layers.1.ffn_norm.weight"][5] += 1
    torch.save(tensors, shards / "consolidated.02.pth")

    message = refusal(shards)
    fastconv.convert(shards, tmp_path / "out", "hf", src_options={"replicas": "first"})

    assert all(text in message for text in ("consolidated.02.pth", "layers.1.ffn_norm.weight", "element 5"))
    assert_same_tensors(read_hf(tmp_path / "out"), read_hf(DATA / "llama-meta31/hf"))


def test_kv_heads_that_differ_in_one_element_are_not_taken_for_copies(shards, tmp_path):
    tensors = load_torch(shards / "consolidated.03.pth")
    tensors["layers.1.attention.wv.weight"][-1, -1] += 1
    torch.save(tensors, shards / "consolidated.03.pth")

    fastconv.convert(shards, tmp_path / "out", "hf")

    assert read_json(tmp_path / "out/config.json")["num_key_value_heads"] == 4
    assert "wv.weight" in refusal(shards, config=DATA / "llama-meta31/hf/config.json")


def test_a_config_with_other_heads_is_refused_although_the_shapes_fit(shards):
    config = read_json(DATA / "llama-meta31/hf/config.json") | {
        "num_attention_heads": 16,
        "head_dim": 4,
        "num_key_value_heads": 8,
    }
    assert "n_heads" in refusal(shards, config=config)


def test_params_of_another_model_are_refused(shards):
    edit_json(shards / "params.json", ffn_dim_multiplier=2.0)
    assert "MLP width" in refusal(shards)


def test_the_generation_can_be_chosen_when_reading(tmp_path):
    report = fastconv.convert(DATA / "llama-meta1/meta-tp2", tmp_path, "hf", src_options={"llama_version": 2})
    assert read_json(tmp_path / "config.json")["max_position_embeddings"] == 4096
    assert not report.warnings
    assert any("rope.freqs" in key for key in report.dropped)


def test_a_plan_from_headers_says_what_it_assumed(shards):
    assert "assumed: KV heads are repeated across ranks: no" in str(fastconv.plan(shards, "hf"))
