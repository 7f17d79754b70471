"""The families that Megatron-Bridge adds, and `HybridModel`. `make test-bridge` has Bridge itself judge them."""

import pytest
import torch
import torch.distributed.checkpoint.format_utils as dcp_utils
import yaml

import fastconv
from fastconv.families import describe
from fastconv.settings.compare import differences
from tests.support.checkpoints import assert_same_bits, assert_same_tensors, load_torch, read_hf, read_json
from tests.support.command import refusal
from tests.support.families import tiny_model
from tests.support.megatron_models import write_bridge_model

RANK = "release/mp_rank_{}/model_optim_rng.pt"
LAYOUTS = {
    "qwen3_5_text": {"tp": 2, "pp": 2, "vpp": 2},
    "qwen3_5_moe": {"tp": 2, "pp_layers": [1, 3], "ep": 3},
    "qwen3_vl_moe": {"tp": 2, "pp": 3, "ep": 2},
    "nemotron_h": {"tp": 2, "pp_layers": [2, 3], "ep": 2},
    "minimax_m2": {"tp": 2, "ep": 2},
    "glm_moe_dsa": {"tp": 2, "pp": 2, "ep": 2},
    "deepseek_v32": {"tp": 2},
    "deepseek_v4": {"pp": 3, "ep": 2},
    "gemma3_text": {"tp": 2, "pp": 2},
    "gemma4_experts": {"tp": 2, "pp_layers": [1, 3], "ep": 2},
    "gemma4_sharing": {"tp": 2},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return lambda name: root / name if (root / name).exists() else write_bridge_model(name, root / name)


def written(source, folder, to, **keywords):
    """Without the record, as if Megatron had saved it."""
    assert not fastconv.convert(source, folder, to, sync=False, **keywords).warnings
    (folder / "fastconv.json").unlink()
    return folder


def assert_same_values(got, want):
    """Without the record, a delta net's norm stays in the fp32 that it needed in Megatron."""
    widened = {key: tensor.float() for key, tensor in want.items() if key.endswith("linear_attn.norm.weight")}
    assert_same_tensors(got, want | widened)


def global_tensors(folder):
    dcp_utils.dcp_to_torch_save(folder / "release", folder.with_suffix(".pt"))
    return torch.load(folder.with_suffix(".pt"), weights_only=False)


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_family_comes_back_with_its_settings_from_the_arguments_alone(name, to, model, tmp_path):
    source, config = model(name), read_json(model(name) / "config.json")
    run = written(source, tmp_path / "run", to, **LAYOUTS[name])
    needs_config = "vision_config" in config and to == "megatron"
    if needs_config:
        assert "no args describe the model's tower" in refusal(run)

    report = fastconv.convert(run, tmp_path / "back", "hf", config=config if needs_config else None, sync=False)

    assert not report.warnings
    assert_same_values(read_hf(tmp_path / "back"), read_hf(source))
    before, after = (describe(own, name) for own in (config, read_json(tmp_path / "back/config.json")))
    assert (after.family, differences(before.settings, after.settings)) == (before.family, [])


def test_a_hybrid_counts_each_half_of_a_layer_on_its_own_stage(model, tmp_path):
    source = model("qwen3_5_moe")
    run, hf = written(source, tmp_path / "run", "megatron", pp_layers=[1, 3]), read_hf(source)

    saved = load_torch(run / RANK.format("00_001"))

    last = {key.removeprefix("language_model."): tensor for key, tensor in saved["model"].items()}
    assert (saved["args"].hybrid_layer_pattern, saved["args"].num_layers) == ("GE|*EGE*E/*E", 8)
    assert_same_bits(
        last["decoder.layers.2.self_attention.A_log"], hf["model.language_model.layers.2.linear_attn.A_log"]
    )
    assert_same_bits(last["decoder.layers.5.mlp.router.weight"], hf["model.language_model.layers.3.mlp.gate.weight"])
    assert_same_bits(
        last["mtp.layers.0.mtp_model_layer.layers.1.mlp.router.weight"], hf["mtp.layers.0.mlp.gate.weight"]
    )
    assert_same_bits(last["embedding.word_embeddings.weight"][:104], hf["model.language_model.embed_tokens.weight"])


@pytest.mark.parametrize(("name", "other"), [("qwen3_5_text", "gpt"), ("glm_moe_dsa", "gpt"), ("qwen3_moe", "hybrid")])
def test_an_option_asks_for_the_other_class(name, other, model, tmp_path):
    run = written(model(name), tmp_path / "run", "megatron-dist", options={"model_class": other})

    assert ("decoder.final_norm.weight" in global_tensors(run)) == (other == "hybrid")
    assert_same_values(fastconv.load(run), read_hf(model(name)))


def test_each_rank_has_its_share_of_every_piece_of_a_mamba_mixer(model, tmp_path):
    run = written(model("nemotron_h"), tmp_path / "run", "megatron", tp=2)
    whole = read_hf(model("nemotron_h"))["backbone.layers.0.mixer.in_proj.weight"]

    second = load_torch(run / RANK.format("01"))["model"]

    halves = [piece.chunk(2)[1] for piece in whole.split([60, 60, 28, 28, 12])]
    assert_same_bits(second["decoder.layers.0.mixer.in_proj.weight"], torch.cat(halves))
    assert torch.equal(second["decoder.layers.0.mixer.conv1d_weight"], second["decoder.layers.0.mixer.conv1d.weight"])


def test_gemma_4_stacks_each_kind_of_attention_and_never_reads_the_copy_of_its_keys(model, tmp_path):
    source = model("gemma4_experts")
    keys = read_hf(source)["model.layers.3.self_attn.k_proj.weight"]

    stacked = global_tensors(written(source, tmp_path / "dist", "megatron-dist", pp=2))
    file = written(source, tmp_path / "run", "megatron") / RANK.format("00")

    by_head = stacked["decoder.layers.self_attention_global.linear_qkv.weight"][1].view(2, 4, 48, 64)
    assert_same_bits(by_head[:, 2].flatten(0, 1), keys)
    assert_same_bits(by_head[:, 3].flatten(0, 1), keys)
    saved = load_torch(file)
    saved["model"]["decoder.layers.3.self_attention.linear_qkv.weight"].view(2, 4, 48, 64)[:, 3] = 0
    torch.save(saved, file)
    assert_same_tensors(fastconv.load(tmp_path / "run"), read_hf(source))


def test_the_experts_that_tokens_are_hashed_to_change_width(model, tmp_path):
    choices = read_hf(model("deepseek_v4"))["layers.0.ffn.gate.tid2eid"]

    run = written(model("deepseek_v4"), tmp_path / "run", "megatron", verify=True)

    stored = load_torch(run / RANK.format("00"))["model"]["decoder.layers.1.inner_layer.mlp.router.tid2eid"]
    assert choices.dtype == torch.int64 and choices.max() > 0
    assert_same_bits(stored, choices.int())


def test_no_entry_of_a_towers_config_can_name_code_for_bridge(model, tmp_path):
    config = read_json(model("qwen3_vl_moe") / "config.json")
    config["vision_config"] |= {"_target_": "os.getcwd", "more": [{"_target_": "os.getcwd"}]}

    run = written(model("qwen3_vl_moe"), tmp_path / "run", "megatron-dist", config=config)

    text = (run / "release/run_config.yaml").read_text()
    assert "os.getcwd" not in text and yaml.safe_load(text)["model"]["vision_config"]["depth"] == 2


def test_what_megatron_cannot_build_is_refused(model):
    assert "Use --ep or --pp" in refusal(model("deepseek_v4"), "megatron", tp=2)
    assert "Leave out --pp" in refusal(model("gemma4_sharing"), "megatron", pp=2)
    assert "only as hybrid" in refusal(model("nemotron_h"), "megatron", options={"model_class": "gpt"})
    assert "Transformer Engine" in refusal(model("gemma3_text"), "megatron", options={"norm_names": "local"})


def test_a_pattern_needs_no_attention(tmp_path):
    tiny_model("nemotron_h", hybrid_override_pattern="M-M-M").save_pretrained(tmp_path / "hf")
    run = written(tmp_path / "hf", tmp_path / "run", "megatron", tp=2)

    assert load_torch(run / RANK.format("00"))["args"].hybrid_layer_pattern == "M-M-M"
    assert_same_tensors(fastconv.load(run), fastconv.load(tmp_path / "hf"))
