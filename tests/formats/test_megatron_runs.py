"""What today's Megatron and its trainers save around the weights, and the names that it loads."""

import shutil

import pytest
import torch
import yaml

import fastconv
from tests.support.checkpoints import DATA, assert_same_bits, assert_same_tensors, load_torch, read_hf, read_json
from tests.support.families import tiny_model
from tests.support.models import write_llama
from tests.support.training import save_dcp

DEEPSEEK = DATA / "deepseek-v3-mtp/hf"
RANK_FILE = "release/mp_rank_00/model_optim_rng.pt"


def written(source, folder, to="megatron-dist", **options):
    fastconv.convert(source, folder, to, options=options, sync=False)
    (folder / "fastconv.json").unlink()
    return folder


@pytest.fixture
def llama(tmp_path):
    write_llama(tmp_path / "hf", vocab_size=100)
    return tmp_path / "hf"


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A Qwen3 with experts in its first and last layers."""
    folder = tmp_path_factory.mktemp("experts")
    tiny_model("qwen3_moe").save_pretrained(folder)
    return folder


def test_a_rank_file_holds_a_tensor_once_under_every_name_that_megatron_may_ask_for(tmp_path):
    both = load_torch(written(DEEPSEEK, tmp_path / "both", "megatron") / RANK_FILE)["model"]
    told = written(DEEPSEEK, tmp_path / "told", "megatron", norm_names="te", expert_names="grouped")

    for usual, other in [
        ("decoder.layers.0.mlp.linear_fc1.layer_norm_weight", "decoder.layers.0.pre_mlp_layernorm.weight"),
        (
            "decoder.layers.1.mlp.experts.linear_fc2.weight1",
            "decoder.layers.1.mlp.experts.local_experts.1.linear_fc2.weight",
        ),
    ]:
        assert both[usual].data_ptr() == both[other].data_ptr()
        assert {usual, other} & load_torch(told / RANK_FILE)["model"].keys() == {usual}
    newer, older = (
        f"mtp.layers.0.{name}.mlp.experts.linear_fc1.weight0" for name in ("mtp_model_layer", "transformer_layer")
    )
    assert both[newer].data_ptr() == both[older].data_ptr()
    assert_same_tensors(fastconv.load(tmp_path / "both"), read_hf(DEEPSEEK))


def test_two_names_for_one_tensor_must_not_differ(llama, tmp_path):
    file = written(llama, tmp_path / "run", "megatron") / RANK_FILE
    saved = load_torch(file)
    saved["model"]["decoder.layers.0.input_layernorm.weight"] = torch.zeros(48, dtype=torch.bfloat16)
    torch.save(saved, file)

    with pytest.raises(fastconv.FastconvError, match=r"layers\.0\.input_layernorm\.weight.* differ"):
        fastconv.load(tmp_path / "run")


def test_torch_dist_names_the_norm_before_experts_for_both_specs(experts, tmp_path):
    from torch.distributed.checkpoint import load

    want = read_hf(experts)["model.layers.2.post_attention_layernorm.weight"]
    names = ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
    state = {f"decoder.layers.2.{name}": torch.zeros_like(want) for name in names}

    load(state, checkpoint_id=written(experts, tmp_path / "run") / "release", no_dist=True)

    for tensor in state.values():
        assert_same_bits(tensor, want)


@pytest.mark.parametrize("has_args", [True, False])
def test_megatron_lm_gives_its_model_the_padded_vocabulary_and_new_defaults(has_args, llama, tmp_path):
    file = written(llama, tmp_path / "run") / "release/run_config.yaml"
    sections = yaml.safe_load(file.read_text())
    sections["model"]["vocab_size"] = 128
    sections["model"]["transformer"] |= {"mtp_ce_loss_weight": 1.0, "rmsnorm_impl": "te", "moe_router_qb_num_bins": 9}
    if not has_args:
        torch.save({}, file.with_name("common.pt"))
        sections["tokenizer"] = {"vocab_size": 100, "padded_vocab_size": 128}
    file.write_text(yaml.safe_dump(sections))

    assert not fastconv.convert(tmp_path / "run", tmp_path / "out", "hf").warnings
    assert read_json(tmp_path / "out/config.json")["vocab_size"] == 100
    assert_same_tensors(read_hf(tmp_path / "out"), read_hf(llama))


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
def test_the_tokenizer_within_an_iteration_comes_along(to, llama, tmp_path):
    run = written(llama, tmp_path / "run", to)
    (run / "release/tokenizer").mkdir()
    (run / "release/tokenizer/tokenizer_config.json").write_text('{"eos_token": "."}')
    (run / "release/tokenizer/tokenizer.json").write_text("{}")
    (run / "generation_config.json").write_text("{}")

    fastconv.convert(run, tmp_path / "out", "hf")

    assert read_json(tmp_path / "out/tokenizer_config.json") == {"eos_token": "."}
    assert (tmp_path / "out/generation_config.json").exists()


@pytest.mark.parametrize("inner", ["actor", "actor/model"])
def test_a_run_of_verl_is_found_from_any_folder_on_the_way(inner, llama, tmp_path):
    place, unsaved = tmp_path / "run/global_step_10" / inner, shutil.ignore_patterns("common.pt", "*.yaml")
    shutil.copytree(written(llama, tmp_path / "dist") / "release", place / "dist_ckpt", ignore=unsaved)
    shutil.copytree(llama, place / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("10")

    for source in (tmp_path / "run", tmp_path / "run/global_step_10", place, place / "dist_ckpt"):
        assert_same_tensors(fastconv.load(source), read_hf(llama))


def test_fsdp_dtensor_keeps_gates_apart_and_numbers_its_experts(experts, tmp_path):
    ranks = written(experts, tmp_path / "ranks", "megatron", norm_names="te", expert_names="grouped")
    saved, weights = load_torch(ranks / RANK_FILE), {}
    for key, tensor in saved["model"].items():
        if "linear_fc1.weight" in key:
            weights[f"module.{key}_w"], weights[f"module.{key}_v"] = tensor.chunk(2)
        else:
            weights[f"module.{key}"] = tensor
    save_dcp(tmp_path / "run/iter_0000010", saved | {"model": weights})
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("10")

    assert_same_tensors(fastconv.load(tmp_path / "run"), read_hf(experts))
