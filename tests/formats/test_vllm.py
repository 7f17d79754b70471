import pytest
import torch
from safetensors.torch import load_file, save_file

import fastconv
from tests.support.checkpoints import DATA, assert_same_bits, assert_same_tensors, read_files, read_hf, read_json
from tests.support.command import refusal, run
from tests.support.families import tiny_model
from tests.support.golden import assert_reads_as, copied, variants
from tests.support.models import write_llama, write_with_transformers

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PLAIN_EXPERTS = {"moe_backend": "triton"}


@pytest.mark.parametrize("variant", variants("vllm"))
def test_writes_what_vllm_saved(variant, tmp_path, backend):
    fastconv.convert(variant.hf, tmp_path, "vllm", **variant.layout, device=backend.device)
    assert_same_tensors(read_files(tmp_path), read_files(variant.folder))


@pytest.mark.parametrize("variant", variants("vllm"))
def test_reads_what_vllm_saved(variant, tmp_path, backend):
    assert_reads_as(variant.folder, variant.hf, tmp_path, device=backend.device, src_options=PLAIN_EXPERTS)


@pytest.mark.parametrize("variant", variants("vllm"))
def test_load_gives_each_rank_what_vllm_saved(variant):
    tp, pp = variant.layout["tp"], variant.layout["pp"]
    for number, file in enumerate(sorted(variant.folder.glob("*.safetensors"))):
        loaded = fastconv.load(variant.hf, "vllm", tp=tp, tp_rank=number % tp, pp=pp, pp_rank=number // tp)
        assert_same_tensors(loaded, load_file(file))


def test_the_state_dicts_of_ranks_convert_in_memory():
    case = DATA / "vllm-qwen2-tied"
    ranks = [load_file(file) for file in sorted(case.glob("vllm-tp4/*.safetensors"))]
    assert_same_tensors(fastconv.convert_state_dict(ranks, case / "hf/config.json", "vllm"), read_hf(case / "hf"))


def test_state_dicts_whose_cut_differs_between_releases_need_the_release(tmp_path):
    tiny_model("phi3").save_pretrained(tmp_path)
    old = {"version": "0.30.0"}
    ranks = [fastconv.load(tmp_path, "vllm", tp=2, tp_rank=rank, options=old) for rank in range(2)]

    with pytest.raises(fastconv.FastconvError, match="Name the release"):
        fastconv.convert_state_dict(ranks, tmp_path / "config.json", "vllm")
    back = fastconv.convert_state_dict(ranks, tmp_path / "config.json", "vllm", src_options=old)
    assert_same_tensors(back, read_hf(tmp_path))


def test_quantized_weights_are_fused_with_their_scales(tmp_path):
    write_llama(tmp_path / "hf")
    whole = fastconv.load(tmp_path / "hf", quant="int8")
    got = fastconv.load(tmp_path / "hf", "vllm", tp=2, tp_rank=1, quant="int8")
    for suffix in ("weight", "weight_scale"):
        want = torch.cat([whole[f"model.layers.0.self_attn.{name}_proj.{suffix}"].chunk(2)[1] for name in "qkv"])
        assert_same_bits(got[f"model.layers.0.self_attn.qkv_proj.{suffix}"], want)


def test_each_rank_holds_a_slice_of_every_expert(tmp_path):
    settings = {"num_experts": 3, "num_experts_per_tok": 1, "moe_intermediate_size": 12}
    write_with_transformers(tmp_path / "hf", "qwen3_moe", **settings)
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "vllm", tp=2)

    hf, got = read_hf(tmp_path / "hf"), load_file(tmp_path / "out/model-rank-1-part-0.safetensors")
    experts = "model.layers.1.mlp.experts"
    gate, up, down = (
        torch.stack([hf[f"{experts}.{n}.{name}_proj.weight"] for n in range(3)]) for name in ("gate", "up", "down")
    )
    assert_same_bits(got[f"{experts}.routed_experts.w13_weight"], torch.cat([gate[:, 6:], up[:, 6:]], 1))
    assert_same_bits(got[f"{experts}.routed_experts.w2_weight"], down[:, :, 6:])
    assert_same_bits(got[f"{experts}.gate.weight"], hf["model.layers.1.mlp.gate.weight"])


@pytest.mark.parametrize(("version", "quarters"), [("0.35.0", (2, 3)), ("0.34.0", (1, 3))])
def test_the_version_decides_how_phi3s_mlp_is_split(version, quarters, tmp_path):
    write_with_transformers(tmp_path / "hf", "phi3")
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "vllm", tp=2, options={"version": version})

    key = "model.layers.0.mlp.gate_up_proj.weight"
    want = torch.cat([read_hf(tmp_path / "hf")[key].chunk(4)[n] for n in quarters])
    assert_same_bits(load_file(tmp_path / "out/model-rank-1-part-0.safetensors")[key], want)
    assert not assert_reads_as(tmp_path / "out", tmp_path / "hf", tmp_path / "back").warnings

    for file in (tmp_path / "out").glob("*.safetensors"):  # Without metadata, as vLLM saves them.
        save_file({key: tensor.clone() for key, tensor in load_file(file).items()}, file)
    with pytest.raises(fastconv.FastconvError, match="--src-opt version"):
        fastconv.plan(tmp_path / "out", "hf")
    assert_reads_as(tmp_path / "out", tmp_path / "hf", tmp_path / "told", src_options={"version": version})


def test_a_tied_model_is_stored_at_both_ends_of_a_pipeline_and_a_rank_may_be_all_padding(tmp_path):
    hf = write_llama(tmp_path / "hf", tie_word_embeddings=True, vocab_size=20, num_hidden_layers=5)
    fastconv.convert(tmp_path / "hf", tmp_path / "out", "vllm", tp=2, pp=3)

    ranks = [load_file(file) for file in sorted((tmp_path / "out").glob("*.safetensors"))]
    assert [sorted({EMBEDDING, HEAD} & rank.keys()) for rank in ranks[::2]] == [[EMBEDDING], [], [HEAD]]
    assert [sum("qkv" in key for key in rank) for rank in ranks[::2]] == [2, 2, 1]
    padded = torch.nn.functional.pad(hf[EMBEDDING], (0, 0, 0, 44))
    assert_same_bits(torch.cat([ranks[0][EMBEDDING], ranks[1][EMBEDDING]]), padded)
    assert_same_bits(torch.cat([ranks[4][HEAD], ranks[5][HEAD]]), padded)
    assert_reads_as(tmp_path / "out", tmp_path / "hf", tmp_path / "back")


def test_other_stages_than_vllms_own_come_with_the_setting_that_loads_them(tmp_path):
    write_llama(tmp_path / "hf", num_hidden_layers=3)
    report = fastconv.convert(tmp_path / "hf", tmp_path / "out", "vllm", pp_layers=[1, 2])
    assert "VLLM_PP_LAYER_PARTITION=1,2" in " ".join(report.warnings)
    assert_reads_as(tmp_path / "out", tmp_path / "hf", tmp_path / "back")


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])  # This one has a dense layer.
def test_rank_files_that_sglang_would_not_load_exactly_are_refused(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path / "hf")
    assert "--load-format fastconv instead" in refusal(tmp_path / "hf", "vllm", options={"version": "sglang"})


@pytest.mark.parametrize(
    ("version", "scales", "experts"),
    [
        ("sglang", False, "experts"),
        ("0.13.0", False, "experts"),
        (0.14, True, "experts"),
        ("0.23.0+cpu", True, "experts"),
        ("0.24.0", True, "experts.routed_experts"),
    ],
)
def test_the_version_decides_the_keys_and_reading_needs_none(version, scales, experts, tmp_path):
    hf = DATA / "vllm-mixtral/hf"
    fastconv.convert(hf, tmp_path / "out", "vllm", options={"version": version})
    keys = read_hf(tmp_path / "out")
    assert ("model.layers.0.self_attn.attn._prob_scale" in keys) == scales
    assert f"model.layers.0.block_sparse_moe.{experts}.w13_weight" in keys
    assert_reads_as(tmp_path / "out", hf, tmp_path / "back")


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"options": {"version": 0.30}}, "three parts"),
        ({"options": {"version": "0.30.0"}, "pp": 2}, "Leave out --pp"),
        ({"tp": 3}, "these would work: 1, 2."),  # The vocabulary is padded to 64 rows whatever the ranks.
    ],
)
def test_refuses_what_vllm_could_not_load(keywords, text, tmp_path):
    write_llama(tmp_path / "hf", num_attention_heads=6, num_key_value_heads=6, intermediate_size=84, vocab_size=60)
    assert text in refusal(tmp_path / "hf", "vllm", **keywords)


def test_refuses_a_bias_that_vllm_would_drop(tmp_path):
    write_with_transformers(tmp_path / "hf", "qwen3", attention_bias=True)
    assert "o_proj.bias" in refusal(tmp_path / "hf", "vllm")


def test_a_rank_can_be_written_and_read_in_parts_beside_a_stale_index(tmp_path):
    case = DATA / "vllm-llama-bias"
    fastconv.convert(case / "hf", tmp_path / "out", "vllm", tp=2, max_shard_size="4KB")
    assert (tmp_path / "out/model-rank-1-part-2.safetensors").exists()
    (tmp_path / "out/model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    assert_reads_as(tmp_path / "out", case / "hf", tmp_path / "back")


def test_a_head_that_vllm_untied_is_kept(tmp_path):
    folder = copied("vllm-qwen2-tied/vllm-tp4", tmp_path)
    for file in folder.glob("*.safetensors"):
        tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
        save_file(tensors | {EMBEDDING: tensors[HEAD], HEAD: -tensors[HEAD]}, file)
    fastconv.convert(folder, tmp_path / "out", "hf")
    assert_same_bits(read_hf(tmp_path / "out")[HEAD], -read_hf(DATA / "vllm-qwen2-tied/hf")[EMBEDDING])
    assert read_json(tmp_path / "out/config.json")["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("name", "text"), [("model-rank-0-part-1", "leftover"), ("model-pp-0-tp-0-part-0", "two saves")]
)
def test_files_of_an_earlier_save_are_refused(name, text, tmp_path):
    folder = copied("vllm-llama-bias/vllm-tp2", tmp_path)
    (folder / f"{name}.safetensors").write_bytes((folder / "model-rank-0-part-0.safetensors").read_bytes())
    assert text in refusal(folder)


def test_a_missing_last_rank_is_named_if_the_headers_tell_and_refused_if_not(tmp_path):
    fastconv.convert(DATA / "vllm-llama-bias/hf", tmp_path / "ours", "vllm", tp=2)
    theirs = copied("vllm-llama-bias/vllm-tp2", tmp_path)
    for folder in (tmp_path / "ours", theirs):
        (folder / "model-rank-1-part-0.safetensors").unlink()
    assert "model-rank-1-part-0.safetensors" in refusal(tmp_path / "ours")
    assert "has shape" in refusal(theirs)


def test_a_calibrated_scale_is_not_dropped(tmp_path):
    file = copied("vllm-llama-bias/vllm-tp2", tmp_path) / "model-rank-1-part-0.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(tensors | {"model.layers.0.self_attn.attn._k_scale": torch.tensor(0.5)}, file)
    assert "_k_scale" in refusal(file.parent)


def test_the_command_does_not_take_version_0_30_for_0_3(tmp_path):
    result = run("convert", DATA / "vllm-mixtral/hf", tmp_path / "out", "--to", "vllm", "--opt", "version=0.30")
    assert result.returncode == 0, result.stderr
    assert "model.layers.0.block_sparse_moe.experts.routed_experts.w13_weight" in read_hf(tmp_path / "out")


def test_splitting_phi3_for_an_unnamed_release_is_refused_on_disk_and_in_memory(tmp_path):
    write_with_transformers(hf := tmp_path / "hf", "phi3")
    with pytest.raises(fastconv.FastconvError, match="gate_up_proj"):
        fastconv.load(hf, "vllm", tp=2)
    assert "--opt version" in refusal(hf, "vllm", tp=2)
    assert not fastconv.plan(hf, "vllm").notes.warnings
    assert not fastconv.plan(hf, "vllm", tp=2, options={"version": "0.35.0"}).notes.warnings


def test_experts_that_vllm_saved_are_refused_until_the_back_end_is_named(tmp_path):
    assert "--src-opt moe_backend=triton" in refusal(copied("vllm-mixtral/vllm-tp1-pp2", tmp_path))


@pytest.mark.parametrize(
    ("keywords", "flag"),
    [
        ({"tp": 2}, "--tensor-parallel-size 2"),
        ({"tp": 4, "options": {"enable_expert_parallel": True}}, "--enable-expert-parallel"),
        ({"tp": 4, "options": PLAIN_EXPERTS}, "--moe-backend triton"),
    ],
)
def test_experts_that_a_gpu_would_pad_are_refused_and_each_remedy_works(keywords, flag, tmp_path):
    settings = {"num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 256}
    write_with_transformers(hf := tmp_path / "hf", "qwen3_moe", **settings)
    assert "64 wide" in refusal(hf, "vllm", tp=4)
    assert fastconv.load(hf, "vllm", tp=4)  # A tensor in memory is not filled from its corner.

    report = fastconv.convert(hf, tmp_path / "out", "vllm", **keywords)

    assert report.usage.endswith(flag)
    assert_same_tensors(fastconv.load(tmp_path / "out"), read_hf(hf))
