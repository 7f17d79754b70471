"""Megatron-Bridge keeps a model's settings in run_config.yaml, and saves no args."""

import pytest
import torch
import yaml

import fastconv
from tests.support.checkpoints import read_json
from tests.support.command import refusal
from tests.support.golden import assert_reads_as
from tests.support.models import write_llama


def named(target, **more):
    return {"_call_": False, "_target_": target, **more}


MODEL = {
    "_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider",
    "activation_func": named("torch.nn.functional.silu"),
    "add_bias_linear": False,
    "attention_backend": named("megatron.core.transformer.enums.AttnBackend", _args_=[5]),
    "ffn_hidden_size": 80,
    "gated_linear_unit": True,
    "hf_model_id": "somewhere/model",
    "hidden_size": 48,
    "init_method": named("torch.nn.init.normal_", std=0.02),
    "kv_channels": 6,
    "layernorm_epsilon": 1e-6,
    "linear_conv_kernel_dim": 4,
    "moe_router_load_balancing_type": "aux_loss",
    "num_attention_heads": 8,
    "num_layers": 2,
    "num_moe_experts": None,
    "num_query_groups": 2,
    "params_dtype": named("torch.bfloat16"),
    "recompute_modules": ["core_attn"],
    "rope_scaling": False,
    "rope_scaling_factor": 1.0,
    "rotary_base": 10000.0,
    "rotary_scaling_factor": None,
    "seq_length": 2048,
    "share_embeddings_and_output_weights": False,
    "softmax_scale": None,
    "transformer_layer_spec": named("megatron.bridge.models.gpt_provider.default_layer_spec"),
    "vocab_size": 104,
}


@pytest.fixture
def run(tmp_path):
    """Saves the run's config with some changes, and returns its folder."""
    write_llama(tmp_path / "hf")
    fastconv.convert(tmp_path / "hf", folder := tmp_path / "run", "megatron-dist", sync=False)
    (folder / "fastconv.json").unlink()
    torch.save({"checkpoint_version": 3.0}, folder / "release/common.pt")

    def saved(text=None, **changes):
        (folder / "release/run_config.yaml").write_text(text or yaml.safe_dump({"model": MODEL | changes}))
        return folder

    return saved


def test_the_config_is_rebuilt_from_it(run, tmp_path):
    report = assert_reads_as(run(), tmp_path / "hf", tmp_path / "out")

    assert not report.warnings and "token ids" in report.remarks[0]


@pytest.mark.parametrize("changes", [{"rope_scaling": True, "rope_scaling_factor": 32.0}, {"scale_factor": 32.0}])
def test_llama_3_scaling_has_two_spellings(changes, run, tmp_path):
    fastconv.convert(run(**changes), tmp_path / "out", "hf")

    assert {"rope_type": "llama3", "factor": 32}.items() <= read_json(tmp_path / "out/config.json")[
        "rope_scaling"
    ].items()


@pytest.mark.parametrize(
    "changes",
    [
        {"layernorm_zero_centered_gamma": True},
        {"rotary_interleaved": True},
        {"num_attention_heads": 4, "kv_channels": 12},
    ],
)
def test_a_given_config_cannot_overrule_what_the_weights_mean(changes, run, tmp_path):
    message = refusal(run(**changes), config=tmp_path / "hf/config.json")

    assert "run_config.yaml" in message and next(iter(changes)) in message


@pytest.mark.parametrize(
    ("changes", "name"),
    [({"activation_func": named("torch.nn.functional.gelu")}, "swiglu"), ({"softmax_scale": 0.5}, "softmax_scale")],
)
def test_another_computation_is_refused_with_or_without_a_config(changes, name, run, tmp_path):
    folder = run(**changes)

    assert f"run_config.yaml: in model, {name} is" in refusal(folder)
    message = refusal(folder, config=tmp_path / "hf/config.json")
    assert "run_config.yaml" in message and name in message and "--accept lost-settings" in message


def test_a_run_without_the_text_tracker_is_read_if_it_has_one_iteration(run, tmp_path):
    folder = run()
    (folder / "latest_checkpointed_iteration.txt").rename(folder / "latest_train_state.pt")

    assert_reads_as(folder, tmp_path / "hf", tmp_path / "out")
    (folder / "iter_0000020").mkdir()
    assert "--src-opt iteration=N" in refusal(folder)


def test_a_layer_spec_of_its_own_is_warned_of(run):
    assert "spec=my_layers" in fastconv.plan(run(transformer_layer_spec=named("lab.my_layers")), "hf").notes.warnings[0]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("model: !!python/object/apply:builtins.len [[]]", "not plain YAML"),
        ("a: &a {x: 1}\nmodel: {<<: [*a, *a]}", "not plain YAML"),
        ("model: {hidden_size: 4", "not plain YAML"),
        ("- " * 2000, "nested too deeply"),
        ("#" * 2_000_001, "larger than the limit"),
        ("train: {}", "no model section"),
        ("model: &m {hidden_size: [*m]}", "hidden_size is"),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_that_is_not_plain_data_is_refused(text, fault, run):
    message = refusal(run(text))

    assert "run_config.yaml" in message and fault in message
