"""A setting that may change what a model computes is carried over or refused. One that is unknown is warned of."""

import pytest
import torch

import fastconv
from fastconv.families import describe, each_family
from fastconv.settings.compare import differences
from fastconv.settings.values import Role
from tests.support.checkpoints import DATA, edit_json, load_torch, read_json
from tests.support.command import refusal
from tests.support.models import logits, save_hf, write_llama, write_with_transformers

RANK_FILE = "release/mp_rank_00/model_optim_rng.pt"
AS_PEOPLE_SAVE_IT = {
    "_name_or_path": "somewhere/model",
    "attention_dropout": 0.1,
    "is_llama_config": True,
    "pretraining_tp": 1,
    "rope_interleaved": False,
    "transformers.js_config": {"kv_cache_dtype": "float16"},
    "unsloth_fixed": True,
    "use_mrope": False,
    "length_penalty": 1.0,
    "layer_types": ["full_attention"] * 2,
}


def warnings_for(source, to, **changes):
    config = read_json(source / "config.json") | changes
    return " ".join(fastconv.plan(source, to, config=config).notes.warnings)


def objection_to(source, to, **changes):
    try:
        assert not warnings_for(source, to, **changes)
    except fastconv.FastconvError as error:
        assert str(error).endswith("--accept lost-settings")
        return str(error)
    return ""


@pytest.mark.parametrize("to", ["meta", "mistral", "nanotron", "torchtune", "rtp-llm", "megatron", "megatron-dist"])
def test_writing_names_whatever_is_not_known_to_be_harmless(to, tmp_path):
    write_llama(tmp_path, **AS_PEOPLE_SAVE_IT)

    assert not warnings_for(tmp_path, to)
    assert "logit_gain=3" in warnings_for(tmp_path, to, logit_gain=3)
    assert "is_causal=False" in objection_to(tmp_path, to, is_causal=False)
    assert "partial_rotary_factor=0.5" in objection_to(tmp_path, to, partial_rotary_factor=0.5)
    assert "layer_types" in warnings_for(tmp_path, to, layer_types=["chunked_attention"] * 2)
    assert "query_beta" in warnings_for(tmp_path, to, rope_parameters={"rope_type": "default", "query_beta": 0.1})


@pytest.mark.parametrize(
    ("case", "changes", "text"),
    [
        ("deepseek-v3-mtp", {}, ""),
        ("deepseek-v3-mtp", {"model_type": "kimi_k2", "seq_aux": True, "moe_layer_freq": 1, "ep_size": 1}, ""),
        ("deepseek-v3-mtp", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("deepseek-v3-mtp", {"scoring_func": "softmax"}, "scoring_func=softmax"),
        ("deepseek-v3-mtp", {"rope_interleave": False}, "rope_interleave=False"),
        ("deepseek-v3-mtp", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling=linear"),
        (
            "deepseek-v3-mtp",
            {"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 1.5}},
            "attention_factor=1.5",
        ),
        ("deepseek-v3-mtp", {"rms_norm_eps": 1e-5}, "inside latent attention"),
        ("deepseek-v3-mtp", {"num_experts_per_tok": 3}, "rank a group of experts"),
        ("qwen3-next", {"full_attention_interval": 2}, ""),
        ("qwen3-next", {"hidden_act": "gelu"}, "hidden_act=gelu"),
    ],
)
def test_megatron_refuses_exactly_what_its_args_cannot_say(case, changes, text):
    message = objection_to(DATA / case / "hf", "megatron", **changes)

    assert text in message and bool(text) == bool(message)


@pytest.mark.parametrize("to", ["meta", "nanotron", "torchtune", "rtp-llm"])
def test_a_window_is_lost_only_if_it_is_smaller_than_the_context(to, tmp_path):
    write_llama(tmp_path, model_type="mistral", max_position_embeddings=64)

    assert not objection_to(tmp_path, to, sliding_window=64)
    assert "sliding_window=63" in objection_to(tmp_path, to, sliding_window=63)


def test_rtp_llm_is_refused_mixed_dtypes_which_its_server_does_not_cast(tmp_path):
    tensors = write_llama(tmp_path / "hf")
    tensors["model.norm.weight"] = tensors["model.norm.weight"].float()
    save_hf(tmp_path / "hf", read_json(tmp_path / "hf/config.json"), tensors)

    assert "Pass --dtype bf16" in refusal(tmp_path / "hf", "rtp-llm")


def test_a_family_that_is_read_without_a_config_writes_one_that_states_its_settings():
    families = [family for family in each_family() if {"megatron", "gguf"} & family.dialects.keys()]
    for family in families:
        settings = family.sample_model.settings
        again = describe(family.config_for(settings), family.name).settings
        assert differences(settings, again, list(Role)) == [], family.name
    assert len(families) > 10


def test_what_no_config_can_say_survives_resharding_and_is_refused_for_hf(tmp_path):
    source = DATA / "deepseek-v3-mtp/hf"
    config = read_json(source / "config.json") | {"rms_norm_eps": 1e-5}
    fastconv.convert(source, tmp_path / "run", "megatron", config=config, accept="lost-settings", sync=False)
    (tmp_path / "run/fastconv.json").unlink()

    fastconv.convert(tmp_path / "run", tmp_path / "tp2", "megatron", tp=2, sync=False)

    for folder in ("run", "tp2"):
        assert "inside latent attention: 1e-05 (instead of 1e-06)" in refusal(tmp_path / folder)
    with pytest.raises(fastconv.FastconvError, match="inside latent attention"):
        fastconv.load(tmp_path / "run", "vllm")


@pytest.mark.parametrize(
    ("to", "settings", "edits"),
    [
        ("mistral", {}, {"rope_theta": ...}),
        ("meta", {"tie_word_embeddings": True}, {"use_scaled_rope": True}),
        ("nanotron", {}, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_interleaved": True}),
    ],
)
def test_a_rope_that_no_release_explains_is_not_guessed(to, settings, edits, tmp_path):
    write_llama(tmp_path / "hf", **settings)
    fastconv.convert(tmp_path / "hf", folder := tmp_path / "saved", to, sync=False)
    (folder / "fastconv.json").unlink()
    edit_json(folder / ("model_config.json" if to == "nanotron" else "params.json"), **edits)

    assert refusal(folder).endswith("--accept guesses")


@pytest.mark.parametrize(
    ("to", "name"),
    [("meta", "params.json"), ("mistral", "params.json"), ("nanotron", "model_config.json"), ("megatron", RANK_FILE)],
)
@pytest.mark.parametrize("keeps_record", [True, False])
def test_reading_names_a_new_setting_that_is_on(to, name, keeps_record, tmp_path):
    write_llama(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", folder := tmp_path / "saved", to, sync=False)
    if not keeps_record:
        (folder / "fastconv.json").unlink()
    added = {"query_gain": 2.5, "key_gain": None, "gates_values": False}
    if name == RANK_FILE:
        saved = load_torch(folder / name)
        vars(saved["args"]).update(added)
        torch.save(saved, folder / name)
    else:
        edit_json(folder / name, **added)

    (warning,) = [
        text for text in fastconv.plan(folder, "hf", accept="guesses").notes.warnings if "not carried over" in text
    ]
    assert name in warning and ": query_gain=2.5 may" in warning


@pytest.mark.parametrize("case", ["megatron-mixtral/tp2pp1ep2", "megatron-mixtral/dist-tp1pp2ep2"])
def test_the_hundreds_of_args_of_a_real_run_are_all_known(case):
    assert not fastconv.plan(DATA / case, "hf").notes.warnings


def test_phi3_gets_the_rope_scaling_that_transformers_4_insists_on(tmp_path):
    factors = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 4.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    write_with_transformers(tmp_path / "in", "phi3", rope_parameters=rope, original_max_position_embeddings=8)

    fastconv.convert(tmp_path / "in", tmp_path / "out", "hf", verify=True)

    assert read_json(tmp_path / "out/config.json")["rope_scaling"] == {"type": "longrope", **factors}
    assert torch.equal(logits(tmp_path / "out"), logits(tmp_path / "in"))
