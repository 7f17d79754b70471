import re
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fastconv
from tests.support.checkpoints import (
    DATA,
    assert_same_bits,
    assert_same_tensors,
    edit_json,
    read_files,
    read_hf,
    read_json,
)
from tests.support.command import refusal
from tests.support.golden import assert_reads_as, copied
from tests.support.models import write_llama, write_with_transformers

HF, SAVED = DATA / "llama-tied/hf", DATA / "llama-tied/nanotron-tp2-pp2"
DOWN = "model/model/decoder/0/pp_block/mlp/down_proj/model_weight_pp-rank-{}-of-{}_tp-rank-{}-of-{}.safetensors"


def metadata(folder):
    found = {str(file.relative_to(folder)): safe_open(file, "pt").metadata() for file in folder.rglob("*.safetensors")}
    return {
        name: {k: re.sub(r"np.int64\((\d+)\)", r"\1", v) for k, v in (m or {}).items()} for name, m in found.items()
    }


def test_writes_what_nanotron_saved(tmp_path, backend):
    fastconv.convert(HF, tmp_path, "nanotron", tp=2, pp=2, device=backend.device)

    assert_same_tensors(read_files(tmp_path), read_files(SAVED))
    assert metadata(tmp_path) == {name: m and m | {"version": "1.4"} for name, m in metadata(SAVED).items()}
    assert read_json(tmp_path / "model_config.json").items() <= read_json(SAVED / "model_config.json").items()


def test_reads_what_nanotron_saved_with_no_hints(tmp_path):
    assert assert_reads_as(SAVED, HF, tmp_path).source_layout == "tp 2, pp 2"


def test_each_rank_holds_its_block_of_q_k_and_v_with_biases_in_rotary_order(tmp_path):
    write_with_transformers(tmp_path / "hf", "qwen2")
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "nanotron", tp=2, options={"rope_interleaved": True})

    source, order = read_hf(tmp_path / "hf"), [0, 3, 1, 4, 2, 5]
    for leaf in ("weight", "bias"):
        q, k, v = (source[f"model.layers.1.self_attn.{n}_proj.{leaf}"].unflatten(0, (-1, 6)) for n in "qkv")
        name = f"model/model/decoder/1/pp_block/attn/qkv_proj/model_{leaf}_pp-rank-0-of-1_tp-rank-1-of-2.safetensors"
        want = torch.cat([q[4:, order], k[1:, order], v[1:]]).flatten(0, 1)
        assert_same_bits(load_file(tmp_path / "out" / name)["data"], want)
    slices = "0,24,None#24,48,None;24,30,None#54,60,None;30,36,None#66,72,None"
    assert metadata(tmp_path / "out")[name]["local_global_slices_pairs"] == slices
    (tmp_path / "out/fastconv.json").unlink()
    assert_reads_as(tmp_path / "out", tmp_path / "hf", tmp_path / "back")


@pytest.mark.parametrize(("stored", "options"), [(..., {}), (False, {"rope_interleaved": True})])
def test_a_folder_that_names_no_order_is_interleaved_and_the_user_may_overrule_one_that_does(stored, options, tmp_path):
    fastconv.convert(HF, tmp_path / "old", "nanotron", options={"rope_interleaved": True})
    edit_json(tmp_path / "old/model_config.json", rope_interleaved=stored)

    assert_reads_as(tmp_path / "old", HF, tmp_path / "back", src_options=options)


def test_reads_the_doubled_names_of_version_0_5(tmp_path):
    folder = copied(SAVED, tmp_path)
    for file in list(folder.rglob("*tp-rank*")):
        file.rename(file.with_name(file.name.replace("model_weight", "model_model_weight.safetensors")))

    assert_reads_as(folder, HF, tmp_path / "out")


def test_a_run_folder_is_read_at_its_latest_step(tmp_path):
    folder = tmp_path / "run"
    shutil.copytree(SAVED, folder / "200")
    (folder / "200/optimizer").mkdir()
    (folder / "100/model/model").mkdir(parents=True)
    (folder / "latest.txt").write_text("200\n")

    assert "optimizer" in assert_reads_as(folder, HF, tmp_path / "out").dropped
    (folder / "latest.txt").write_text("300")
    assert "latest.txt: it names the step '300'" in refusal(folder)


@pytest.mark.parametrize(("vocab", "pp", "layers", "head"), [(128, 2, [0, 0, 0, 1], 1), (4096, 2, [0] * 4, 0)])
def test_stages_are_balanced_by_nanotrons_costs(vocab, pp, layers, head, tmp_path):
    write_llama(tmp_path / "hf", num_hidden_layers=4, hidden_size=64, intermediate_size=96, vocab_size=vocab)
    names = fastconv.convert(tmp_path / "hf", tmp_path / "out", "nanotron", pp=pp).files

    stages = [int(re.search(r"pp-rank-(\d)", name)[1]) for name in names if "down_proj" in name or "lm_head" in name]
    assert stages == [*layers, head]


def test_a_missing_shard_is_named(tmp_path):
    file = copied(SAVED, tmp_path) / DOWN.format(0, 2, 1, 2)
    file.unlink()

    assert refusal(tmp_path / "source").startswith(f"{file}: this shard is missing")


@pytest.mark.parametrize("place", [(0, 1, 0, 1), (1, 2, 0, 2), (0, 2, 2, 2)])
def test_a_left_over_shard_is_named(place, tmp_path):
    folder = copied(SAVED, tmp_path)
    shutil.copy(folder / DOWN.format(0, 2, 0, 2), folder / DOWN.format(*place))

    assert re.match(f"{folder / DOWN.format(*place)}: .*left over", refusal(folder))


def test_a_shard_that_repeats_another_ranks_slice_leaves_a_gap(tmp_path):
    folder = copied(SAVED, tmp_path)
    shutil.copy(folder / DOWN.format(0, 2, 0, 2), folder / DOWN.format(0, 2, 1, 2))

    assert re.match(f"{folder / DOWN.format(0, 2, 1, 2)}: .*gaps", refusal(folder), re.S)


def test_an_unknown_parameter_is_not_lost(tmp_path):
    folder = copied(SAVED, tmp_path)
    save_file({"data": torch.ones(2)}, folder / "model/model/model_scale.safetensors")

    assert "model.scale would be lost" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 9}, "9 layers, but this one is missing"),
        ({"num_hidden_layers": 1}, "1 layers, so this one is left over"),
        ({"intermediate_size": 10}, "has shape"),
        ({"tie_word_embeddings": False}, "lm_head.pp_block.weight is missing"),
        ({"moe_config": {"num_experts": 2}}, "moe_config is set"),
        ({"sliding_window_size": 8}, "sliding_window_size is set"),
        ({"rope_interleaved": "no"}, "must be true or false"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(change, message, tmp_path):
    edit_json(copied(SAVED, tmp_path) / "model_config.json", **change)

    assert message in refusal(tmp_path / "source")


def test_a_model_trained_with_mup_is_refused(tmp_path):
    (copied(SAVED, tmp_path) / "config.yaml").write_text("model:\n  init_method:\n    use_mup: true\n")

    assert "config.yaml: use_mup" in refusal(tmp_path / "source")


@pytest.mark.parametrize(
    ("settings", "layout", "message"),
    [
        ({}, {"tp": 4}, "would work: 1, 2."),
        ({"vocab_size": 101}, {"tp": 2}, "would work: 1."),
        ({}, {"pp": 2, "vpp": 2}, "--vpp"),
        ({"head_dim": 8}, {}, "cannot hold head_dim=8"),
        ({"attention_bias": True}, {}, "no place for model.layers.0.self_attn.o_proj.bias"),
    ],
)
def test_what_nanotron_cannot_hold_is_refused(settings, layout, message, tmp_path):
    write_with_transformers(tmp_path / "hf", "llama", **settings)

    assert message in refusal(tmp_path / "hf", "nanotron", **layout)


def test_rope_scaling_and_further_end_tokens_are_reported(tmp_path):
    write_llama(tmp_path / "hf", rope_scaling={"rope_type": "linear", "factor": 2.0}, eos_token_id=[5, 6])
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "nanotron", accept="lost-settings")

    assert "rope_scaling=linear" in report.warnings[0] and "[5, 6]" in report.remarks[0]
    assert read_json(tmp_path / "out/model_config.json")["eos_token_id"] == 5


def test_the_rotary_order_of_an_imported_llama_is_asked_for(tmp_path):
    fastconv.convert(HF, folder := tmp_path / "imported", "nanotron", options={"rope_interleaved": True})
    edit_json(folder / "model_config.json", rope_interleaved=False)  # As the faulty importer left it.
    (folder / "fastconv.json").unlink()

    assert "--src-opt rope_interleaved=true" in refusal(folder)
    assert_same_tensors(fastconv.load(folder, src_options={"rope_interleaved": True}), read_hf(HF))
