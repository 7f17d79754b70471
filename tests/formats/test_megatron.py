import re
import shutil
from contextlib import contextmanager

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
from tests.support.command import refusal, run
from tests.support.golden import assert_reads_as, copied, variants
from tests.support.models import write_llama, write_with_transformers

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"


def weights(folder):
    return {key: t for key, t in read_files(folder).items() if ":model" in key and "_extra_state" not in key}


def rank_file(folder, name):
    return folder / f"release/mp_rank_{name}/model_optim_rng.pt"


@contextmanager
def editing(file):
    saved = load_torch(file)
    yield saved
    torch.save(saved, file)


def foreign(tmp_path, layout, **settings):
    """A Llama with four layers as `hf`, and as `run` without fastconv's record."""
    write_llama(tmp_path / "hf", **{"num_hidden_layers": 4, **settings})
    fastconv.convert(tmp_path / "hf", tmp_path / "run", "megatron", **layout)
    (tmp_path / "run/fastconv.json").unlink()
    return tmp_path / "run"


def set_args(folder, **changes):
    for file in folder.rglob("model_optim_rng.pt"):
        with editing(file) as saved:
            vars(saved["args"]).update(changes)


@pytest.mark.parametrize("variant", variants("megatron"))
def test_writes_what_megatron_saved(variant, tmp_path):
    options = {name: variant.options[name] for name in ("iteration", "make_vocab_size_divisible_by", "norm_names")}
    options["expert_names"] = "sequential"
    fastconv.convert(variant.hf, tmp_path, "megatron", **variant.layout, options=options)

    of_that_version = {key: tensor for key, tensor in weights(tmp_path).items() if "mtp_model_layer" not in key}
    assert_same_tensors(of_that_version, weights(variant.folder))
    assert_valid_zips(tmp_path)
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "10"
    got, want = (vars(load_torch(min(f.rglob("*.pt")))["args"]) for f in (tmp_path, variant.folder))
    free = {"norm_epsilon", "apply_layernorm_1p", "transformer_impl", "transformer_layer_spec"}
    if want.get("moe_router_score_function") == "sigmoid":
        free.add("moe_router_pre_softmax")
    assert {name for name in got if got[name] != want.get(name)} <= free


@pytest.mark.parametrize("variant", variants("megatron"))
def test_reads_what_megatron_saved_with_no_hints(variant, tmp_path):
    assert_reads_as(variant.folder, variant.hf, tmp_path)


def test_reshards_straight_into_what_megatron_saved(tmp_path, backend):
    case, options = (
        DATA / "megatron-mixtral",
        {"iteration": 10, "make_vocab_size_divisible_by": 8, "norm_names": "local"},
    )
    fastconv.convert(case / "dist-tp1pp2ep2", tmp_path, "megatron", tp=2, ep=2, options=options, device=backend.device)

    assert_same_tensors(weights(tmp_path), weights(case / "tp2pp1ep2"))


def test_ranks_cut_the_grouped_qkv_evenly_even_through_a_group(tmp_path):
    folder, source = foreign(tmp_path, {"tp": 4}), read_hf(tmp_path / "hf")

    q, k, v, gate, up = (
        source[f"model.layers.1.{name}_proj.weight"]
        for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    )
    fused = torch.cat([q[:24], k[:6], v[:6], q[24:], k[6:], v[6:]])
    for t in range(4):
        got = load_torch(rank_file(folder, f"{t:02d}"))["model"]
        assert_same_bits(got["decoder.layers.1.self_attention.linear_qkv.weight"], fused.chunk(4)[t])
        assert_same_bits(got["decoder.layers.1.mlp.linear_fc1.weight"], torch.cat([gate.chunk(4)[t], up.chunk(4)[t]]))


@pytest.mark.parametrize(
    ("layout", "chunks", "args"),
    [
        (
            {"pp": 2, "vpp": 2},
            {"000:model0": [0], "001:model0": [1], "000:model1": [2], "001:model1": [3]},
            {"num_layers_per_virtual_pipeline_stage": 1},
        ),
        (
            {"pp_layers": [1, 2, 1]},
            {"000:model": [0], "001:model": [1, 2], "002:model": [3]},
            {"decoder_first_pipeline_num_layers": 1, "decoder_last_pipeline_num_layers": 1},
        ),
        (
            {"pp_layers": [[0, 1], [3, 0]]},
            {"000:model0": [], "001:model0": [0], "000:model1": [1, 2, 3], "001:model1": []},
            {"pipeline_model_parallel_layout": "E|t|ttt|L"},
        ),
    ],
)
def test_chunks_take_consecutive_layers_and_number_them_from_zero(layout, chunks, args, tmp_path):
    folder, source = foreign(tmp_path, layout), read_hf(tmp_path / "hf")

    for number, (place, layers) in enumerate(chunks.items()):
        stage, name = place.split(":")
        saved = load_torch(rank_file(folder, f"00_{stage}"))
        got = {key: t for key, t in saved[name].items() if key.endswith("linear_fc2.weight")}
        assert list(got) == [f"decoder.layers.{n}.mlp.linear_fc2.weight" for n in range(len(layers))]
        for tensor, layer in zip(got.values(), layers, strict=True):
            assert_same_bits(tensor, source[f"model.layers.{layer}.mlp.down_proj.weight"])
        assert (EMBEDDING in saved[name], OUTPUT in saved[name]) == (number == 0, number == len(chunks) - 1)
        assert args.items() <= vars(saved["args"]).items()
    assert_reads_as(folder, tmp_path / "hf", tmp_path / "back")


def test_a_rank_may_hold_only_padding_and_trained_padding_is_left_behind(tmp_path):
    folder = foreign(tmp_path, {"tp": 2})

    with editing(rank_file(folder, "01")) as saved:
        assert_same_bits(saved["model"][EMBEDDING], torch.zeros(128, 48, dtype=torch.bfloat16))
        saved["model"][EMBEDDING].normal_()
    assert_reads_as(folder, tmp_path / "hf", tmp_path / "back")


@pytest.mark.parametrize("pp", [1, 2])
def test_only_a_later_stage_keeps_a_copy_of_a_tied_embedding(pp, tmp_path):
    folder = foreign(tmp_path, {"pp": pp}, tie_word_embeddings=True)

    last = load_torch(max(folder.rglob("*.pt")))["model"]
    assert (OUTPUT in last) == (pp > 1)
    assert_same_bits(last[OUTPUT if pp > 1 else EMBEDDING][:104], read_hf(tmp_path / "hf")["model.embed_tokens.weight"])
    assert_reads_as(folder, tmp_path / "hf", tmp_path / "back")


@pytest.mark.parametrize("key", [OUTPUT, "decoder.final_layernorm.weight"])
def test_copies_that_differ_are_refused_unless_the_first_is_asked_for(key, tmp_path):
    folder = foreign(tmp_path, {"tp": 2, "pp": 2}, tie_word_embeddings=True, vocab_size=250)
    with editing(rank_file(folder, "01_001")) as saved:
        saved["model"][key][3] += 1

    assert re.search(f"mp_rank_01_001.*{key} differs.*replicas=first", refusal(folder), re.S)
    assert_reads_as(folder, tmp_path / "hf", tmp_path / "back", src_options={"replicas": "first"})


def test_the_report_names_optimizer_state(tmp_path):
    folder = foreign(tmp_path, {})
    with editing(rank_file(folder, "00")) as saved:
        saved["optimizer"] = {"state": {0: {"exp_avg": torch.ones(3)}}}

    assert "left behind: optimizer (optimizer state" in run("convert", folder, tmp_path / "out", "--to", "hf").stdout


def test_the_latest_iteration_is_read_unless_another_is_named(tmp_path):
    for seed, iteration in enumerate((10, 20)):
        write_llama(tmp_path / f"hf{iteration}", seed=seed)
        fastconv.convert(
            tmp_path / f"hf{iteration}", tmp_path / str(iteration), "megatron", options={"iteration": iteration}
        )
    folder = tmp_path / "10"
    shutil.move(tmp_path / "20/iter_0000020", folder)
    (folder / "latest_checkpointed_iteration.txt").write_text("20\n")

    assert_reads_as(folder, tmp_path / "hf20", tmp_path / "latest")
    assert_reads_as(folder, tmp_path / "hf10", tmp_path / "named", src_options={"iteration": 10})
    assert "Present: iter_0000010, iter_0000020" in refusal(folder, src_options={"iteration": 15})
    (folder / "latest_checkpointed_iteration.txt").write_text("../10")
    assert "latest_checkpointed_iteration.txt: expected" in refusal(folder)


@pytest.mark.parametrize("name", ["00_000", "01_001"])
def test_a_missing_rank_is_named(name, tmp_path):
    folder = foreign(tmp_path, {"tp": 2, "pp": 2})
    shutil.rmtree(rank_file(folder, name).parent)

    assert re.match(f"{rank_file(folder, name)}: .* missing", refusal(folder))


def test_a_rank_left_over_from_another_layout_is_named(tmp_path):
    folder = foreign(tmp_path, {"tp": 2, "pp": 2})
    shutil.move(rank_file(foreign(tmp_path / "old", {}), "00").parent, folder / "release")

    assert re.match(f"{rank_file(folder, '00')}: .* left over", refusal(folder))


def test_layer_counts_must_add_up(tmp_path):
    folder = foreign(tmp_path, {"pp": 2})
    set_args(folder, num_layers=6)

    assert re.search("6 layers, but .* hold 4.*mp_rank_00_001", refusal(folder), re.S)


def test_without_args_the_config_must_be_given_and_expert_ranks_are_told_from_stages(tmp_path):
    folder, hf = copied("megatron-mixtral/tp2pp1ep2", tmp_path), DATA / "megatron-mixtral/hf"
    for file in folder.rglob("*.pt"):
        chunk = load_torch(file)["model"]
        grouped = {re.sub(r"local_experts\.(\d+)\.(.*weight)", r"\2\1", key): value for key, value in chunk.items()}
        torch.save({"model": grouped}, file)

    assert "--config" in refusal(folder)
    assert assert_reads_as(folder, hf, tmp_path / "out", config=hf / "config.json").source_layout == "tp 2, ep 2"


def test_an_unrecorded_vocabulary_size_must_be_given(tmp_path):
    folder = foreign(tmp_path, {})
    set_args(folder, vocab_size=None)

    assert "--src-opt vocab_size=N" in refusal(folder)
    assert_reads_as(folder, tmp_path / "hf", tmp_path / "back", src_options={"vocab_size": 104})


def test_the_group_count_means_nothing_without_its_switch(tmp_path):
    folder = foreign(tmp_path, {}, num_key_value_heads=8)
    set_args(folder, num_query_groups=1)

    assert_reads_as(folder, tmp_path / "hf", tmp_path / "back")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rotary_interleaved", True),
        ("apply_layernorm_1p", True),
        ("layernorm_zero_centered_gamma", True),
        ("multi_latent_attention", True),
        ("swiglu", False),
        ("rotary_percent", 0.5),
        ("window_size", [4, 4]),
        ("hidden_size", "48"),
        ("rotary_base", {}),
    ],
)
def test_args_that_no_config_can_follow_are_refused(name, value, tmp_path):
    folder = foreign(tmp_path, {})
    set_args(folder, **{name: value})

    assert re.search(f"model_optim_rng.pt: in args, .*{name} is", refusal(folder))


def test_a_config_with_other_heads_is_refused_although_the_shapes_fit(tmp_path):
    folder = foreign(tmp_path, {})
    edit_json(tmp_path / "hf/config.json", num_attention_heads=4, num_key_value_heads=1)

    assert "args.num_attention_heads is 8" in refusal(folder, config=tmp_path / "hf/config.json")


def test_a_legacy_model_is_refused(tmp_path):
    folder = foreign(tmp_path, {})
    with editing(rank_file(folder, "00")) as saved:
        saved["model"] = {"language_model": {"encoder": saved["model"]}}

    assert "legacy Megatron model" in refusal(folder)


@pytest.mark.parametrize("format", ["megatron", "megatron-dist"])
@pytest.mark.parametrize(
    ("settings", "layout", "message"),
    [
        ({}, {"tp": 3}, "would work: 1, 2, 4, 8."),
        ({"num_attention_heads": 12, "num_key_value_heads": 6}, {"tp": 4}, "would work: 1, 2."),
        ({"num_hidden_layers": 7}, {"pp": 3}, "would: 1, 7."),
        ({}, {"pp_layers": [1, 2]}, "must add up to 2"),
        ({}, {"vpp": 2}, "needs --pp"),
        ({}, {"ep": 2}, "no experts"),
        ({"sliding_window": 0, "model_type": "mistral"}, {}, "sliding_window is 0"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_what_would(format, settings, layout, message, tmp_path):
    write_llama(tmp_path / "hf", **settings)

    assert message in refusal(tmp_path / "hf", format, **layout)


def test_biases_on_attention_alone_are_refused(tmp_path):
    write_with_transformers(tmp_path / "hf", "llama", attention_bias=True)

    assert "cannot hold attention_bias" in refusal(tmp_path / "hf", "megatron")


def test_experts_must_divide_among_ranks(tmp_path):
    folder = tmp_path / "hf"
    write_with_transformers(folder, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)

    assert "would: 1, 2, 4." in refusal(folder, "megatron", ep=3)


def test_a_setting_that_args_cannot_hold_is_reported_and_survives_the_way_back(tmp_path):
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    write_llama(tmp_path / "hf", rope_scaling=scaling)

    (warning,) = fastconv.convert(tmp_path / "hf", tmp_path / "run", "megatron", accept="lost-settings").warnings
    assert "cannot hold rope_scaling=dynamic" in warning
    fastconv.convert(tmp_path / "run", tmp_path / "back", "hf")
    assert read_json(tmp_path / "back/config.json")["rope_scaling"] == scaling
