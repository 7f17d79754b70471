"""What the formats of training runs share: steps, configs, every way to use a source, and models without a table."""

import json
import shutil
import sys

import pytest
import torch
import transformers

import fastconv
from tests.support.checkpoints import assert_same_tensors, edit_json, read_files, read_hf
from tests.support.command import refusal, run
from tests.support.families import tiny_model
from tests.support.models import write_with_transformers
from tests.support.servers import S3
from tests.support.training import (
    CASES,
    assert_gives,
    copied_run,
    llama_run,
    save_dcp,
    save_ranks,
    save_zero,
    sharded,
    write_json,
)

SAVERS = {
    "dcp": lambda step, tensors: save_dcp(step / "pytorch_model_fsdp_0", {"model": tensors}),
    "fsdp": lambda step, tensors: save_ranks(step / "actor", (3,), sharded(tensors)),
    "deepspeed": lambda step, tensors: save_zero(step / "global_step1", tensors, 3, 5),
}
ONE_OF_EACH = ["titan-qwen3-tied/v0.3.0", "train-tied/verl-shardedtensor", "zero2-aligned/zero2"]


def negated(tensors):
    return {key: -tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize("format", SAVERS)
def test_the_highest_step_is_read_and_the_config_is_found_from_any_level(format, tmp_path):
    folder, tensors = llama_run(tmp_path, num_hidden_layers=1)
    SAVERS[format](folder / "checkpoint-9", negated(tensors))
    weights = SAVERS[format](folder / "checkpoint-10", tensors)
    (folder / "tokenizer.json").write_text("{}")
    for source in (folder, weights.parent, weights):
        assert assert_gives(source, tensors, tmp_path / "out").source_format == format
        assert (tmp_path / "out/tokenizer.json").exists()
    assert_gives(folder / "checkpoint-9", negated(tensors), tmp_path / "out", source=format)
    write_json(folder / "config.json", learning_rate=0.1)
    assert "no model_type. Pass the model's config with --config" in refusal(weights)
    (folder / "config.json").unlink()
    assert "--config" in refusal(folder)


def test_an_unfinished_step_is_passed_over_only_on_request(tmp_path):
    folder, tensors = llama_run(tmp_path)
    save_dcp(folder / "checkpoint/step-9", tensors)
    (save_dcp(folder / "checkpoint/step-10", negated(tensors)) / ".metadata").unlink()
    assert "step-9 itself" in refusal(folder)
    assert_gives(folder, tensors, tmp_path / "out", "step-10 is unfinished", accept="guesses")


def test_verls_tracker_chooses_the_step_and_its_critic_is_left_behind(tmp_path):
    folder, tensors = llama_run(tmp_path, num_hidden_layers=1)
    actor = save_ranks(folder / "global_step_10/actor", (2,), sharded(tensors))
    for other in ("global_step_10/critic", "global_step_20/actor"):
        save_ranks(folder / other, (1,), sharded(negated(tensors)))
    (actor / "optim_world_size_2_rank_0.pt").write_text("never opened")
    (actor / "huggingface").mkdir()
    (folder / "config.json").rename(actor / "huggingface/config.json")
    (actor / "huggingface/tokenizer.json").write_text("{}")
    (folder / "latest_checkpointed_iteration.txt").write_text("10")

    report = assert_gives(folder, tensors, tmp_path / "out")

    assert "tokenizer.json" in report.files and "global_step_10/critic" in report.dropped
    (folder / "latest_checkpointed_iteration.txt").write_text("15")
    assert "latest_checkpointed_iteration.txt: it names '15', which is missing" in refusal(folder)


@pytest.mark.parametrize("tag", ["best", "../elsewhere"])
def test_deepspeeds_tag_may_be_any_folder_within_the_run(tag, tmp_path):
    folder, tensors = llama_run(tmp_path)
    save_zero(folder / "global_step9", negated(tensors), 2, 2)
    save_zero(folder / tag, tensors, 2, 2)
    (folder / "latest").write_text(f"{tag}\n")
    if tag == "best":
        assert_gives(folder, tensors, tmp_path / "out")
    else:
        assert "latest: it names '../elsewhere'" in refusal(folder)


def test_whole_weights_beside_a_run_are_read_unless_it_is_asked_for(tmp_path):
    _, tensors = llama_run(tmp_path)
    save_zero(tmp_path / "hf/global_step2", negated(tensors), 2, 2)
    assert "global_step2" in assert_gives(tmp_path / "hf", tensors, tmp_path / "out").dropped
    assert_gives(tmp_path / "hf", negated(tensors), tmp_path / "out", source="deepspeed")


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_run_serves_wherever_a_source_does(name, tmp_path):
    folder, hf = copied_run(name, tmp_path), (CASES / name).parent / "hf"
    want = read_hf(hf)
    for source, out in ((folder, "a"), (hf, "b")):
        fastconv.convert(source, tmp_path / out, "megatron", sync=False)
    assert_same_tensors(read_files(tmp_path / "a"), read_files(tmp_path / "b"))
    with fastconv.lazy(folder) as weights:
        got = {key: torch.empty_like(want[key]).copy_(weights[key]) for key in weights}
    assert_same_tensors(got, want)
    assert run("stub", folder, tmp_path / "stub").returncode == 0
    assert_same_tensors(fastconv.load(tmp_path / "stub"), want)
    assert json.loads(run("inspect", folder, "--json").stdout)["tensors"] == len(want)
    result = run(
        "convert", folder, tmp_path / "c", "--to", "hf", program=(sys.executable, "-Ximporttime", "-mfastconv")
    )
    assert result.returncode == 0 and " torch\n" not in result.stderr


def test_runs_are_read_from_object_storage(tmp_path, monkeypatch):
    with S3().running() as server:
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        for number, name in enumerate(ONE_OF_EACH):
            url = server.upload(copied_run(name, tmp_path / str(number)), f"run-{number}")
            assert_gives(url, read_hf((CASES / name).parent / "hf"), tmp_path / "out")


@pytest.mark.parametrize("format", ["dcp", "torchtitan", "fsdp", "deepspeed"])
def test_none_can_be_written(format, tmp_path):
    llama_run(tmp_path)
    assert "can only be read" in refusal(tmp_path / "hf", format)


@pytest.mark.parametrize("family", ["gpt_oss", "minimax_m2", "qwen2_5_vl", "mistral3"])
def test_a_familys_names_in_memory_become_those_of_its_files(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "hf")
    save_dcp(tmp_path / "run", model.state_dict())
    assert_gives(tmp_path / "run", read_hf(tmp_path / "hf"), tmp_path / "out", config=tmp_path / "hf/config.json")


def untabled(kind, folder):
    """Experts that are stacked in memory; a renamed head; several ties; a known decoder under another head."""
    if kind == "t5":
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=50, d_model=12, d_kv=4, d_ff=10, num_layers=1, num_heads=2)
        )
    elif kind == "classifier":
        config = write_with_transformers(folder, "llama", num_hidden_layers=1).config
        model = transformers.LlamaForSequenceClassification(config).float()
    else:
        experts = {"num_experts": 4, "num_experts_per_tok": 2} if kind == "olmoe" else {}
        return write_with_transformers(folder, kind, torch.float32, num_hidden_layers=1, **experts)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("format", SAVERS)
@pytest.mark.parametrize("kind", ["olmoe", "gpt_neox", "t5", "classifier"])
def test_a_model_without_a_table_gets_what_save_pretrained_writes(kind, format, tmp_path):
    model = untabled(kind, tmp_path / "hf")
    state = dict(model.named_parameters()) if format == "deepspeed" else model.state_dict()
    SAVERS[format](tmp_path / "run", {key: tensor.detach() for key, tensor in state.items()})
    shutil.copy(tmp_path / "hf/config.json", tmp_path / "run")
    assert_gives(tmp_path / "run", read_hf(tmp_path / "hf"), tmp_path / "out", verify=True)


def test_a_config_that_holds_an_infinity_can_be_built(tmp_path):
    sizes = {"num_heads": 6, "head_dim": 16, "n_groups": 1, "state_size": 4, "num_hidden_layers": 1}
    model = write_with_transformers(tmp_path / "hf", "mamba2", **sizes)
    assert "__float__" in (tmp_path / "hf/config.json").read_text()
    save_dcp(tmp_path / "run", model.state_dict())
    assert_gives(tmp_path / "run", read_hf(tmp_path / "hf"), tmp_path / "out", config=tmp_path / "hf/config.json")


def test_names_from_before_transformers_5_stay_as_they_are(tmp_path):
    untabled("olmoe", tmp_path / "hf")
    save_dcp(tmp_path / "run", read_hf(tmp_path / "hf"))
    assert_gives(tmp_path / "run", read_hf(tmp_path / "hf"), tmp_path / "out", config=tmp_path / "hf/config.json")


@pytest.mark.parametrize("kind", ["olmoe", "granite"])
@pytest.mark.parametrize(("norm", "message"), [({}, "is missing"), ({"model.norm.weight": torch.ones(5)}, "[5]")])
def test_what_a_table_cannot_refuse_transformers_does(kind, norm, message, tmp_path):
    """A Granite that does not fit its table is carried over unchecked from `hf`, but not from a run."""
    state = untabled(kind, tmp_path / "hf").state_dict()
    del state["model.norm.weight"]
    refused = refusal(save_dcp(tmp_path / "run", state | norm), config=tmp_path / "hf/config.json")
    assert "model.norm.weight" in refused and message in refused


def test_a_tied_copy_that_differs_is_kept_without_a_table_too(tmp_path):
    state = untabled("t5", tmp_path / "hf").state_dict()
    head = {"lm_head.weight": -state["lm_head.weight"]}
    shutil.copy(tmp_path / "hf/config.json", save_dcp(tmp_path / "run", state | head))
    assert_gives(tmp_path / "run", read_hf(tmp_path / "hf") | head, tmp_path / "out", "they differ")


def test_a_model_that_transformers_lacks_keeps_its_names_with_a_warning(tmp_path):
    folder, tensors = llama_run(tmp_path)
    edit_json(folder / "config.json", model_type="own_code")
    tensors |= {"scale": torch.tensor(2.0), "nothing": torch.ones(0, 3)}
    assert_gives(save_dcp(folder, tensors), tensors, tmp_path / "out", "a server may not")


def test_a_changed_alpha_is_not_the_same_conversion(tmp_path):
    folder, tensors = llama_run(tmp_path, num_hidden_layers=1)
    state = {f"base_model.model.{key}".replace("o_proj.", "o_proj.base_layer."): t for key, t in tensors.items()}
    module = "base_model.model.model.layers.0.self_attn.o_proj"
    state |= {
        f"{module}.lora_A.default.weight": torch.ones(2, 24),
        f"{module}.lora_B.default.weight": torch.ones(24, 2),
    }
    actor, key = SAVERS["fsdp"](folder / "global_step_1", state), "model.layers.0.self_attn.o_proj.weight"
    for alpha in (2, 4):
        write_json(actor / "lora_train_meta.json", r=2, lora_alpha=alpha)
        assert_gives(folder, tensors | {key: tensors[key] + alpha}, tmp_path / "out", if_needed=True)
