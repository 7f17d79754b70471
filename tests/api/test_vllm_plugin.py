"""The plug-in inside a stand-in for vLLM. `make test-vllm` runs it inside the real one."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fastconv
from fastconv.integrations.vllm import register
from fastconv.lazy_tensors.tensor import LazyTensor
from tests.support.checkpoints import DATA, assert_same_tensors, edit_json, read_hf, read_json
from tests.support.command import run
from tests.support.models import save_hf, write_with_transformers
from tests.support.vllm_stand_in import CASE, SAVED, Copying, Model, reloaded, starter, write_unknown


@pytest.fixture
def start(monkeypatch):
    return starter(monkeypatch)


def assert_filled_directly(model):
    assert model.handed is None
    assert_same_tensors(model.tensors(), {key: t for key, t in load_file(SAVED).items() if "_scale" not in key})


def test_the_package_declares_the_entry_point():
    declared = '[project.entry-points."vllm.general_plugins"]\nfastconv = "{0.__module__}:{0.__name__}"'
    assert declared.format(register) in (Path(__file__).parents[2] / "pyproject.toml").read_text()


def test_a_hugging_face_folder_needs_no_stub(start):
    assert_filled_directly(start(CASE / "hf"))


@pytest.mark.parametrize(("format", "tp"), [("meta", 1), ("megatron", 2), ("nanotron", 1)])
def test_a_stub_leads_to_its_source(format, tp, start, tmp_path):
    fastconv.convert(CASE / "hf", tmp_path / "source", format, tp=tp)
    result = run("stub", "source", "stub", cwd=tmp_path)
    assert result.returncode == 0 and "no tokenizer" in result.stderr
    assert {file.name for file in (tmp_path / "stub").iterdir()} == {"config.json", "fastconv-source.json"}
    assert_filled_directly(start(tmp_path / "stub"))


def test_the_source_may_be_a_setting_instead(start, tmp_path):
    shutil.copy(CASE / "hf/config.json", tmp_path)
    assert_filled_directly(start(tmp_path, src=str(CASE / "vllm-tp2-pp2")))
    with pytest.raises(fastconv.FastconvError, match="no setting path"):
        start(tmp_path, path="elsewhere")


def test_lazy_tensors_are_handed_to_a_model_that_is_laid_out_otherwise(start):
    renamed = Model({key.replace("embed_", ""): tensor for key, tensor in load_file(SAVED).items()})
    reshaped = Model(load_file(SAVED) | {"model.layers.0.input_layernorm.weight": torch.zeros(3)})
    for model in (start(CASE / "hf", renamed), start(CASE / "hf", reshaped), start(CASE / "hf", quantization="fp8")):
        assert {type(tensor) for tensor in model.handed.values()} == {LazyTensor}
        assert_same_tensors(model.handed, read_hf(CASE / "hf"))
        assert not any(tensor.any() for tensor in model.parameters())


def test_a_quantized_source_stays_quantized_through_a_stub(start, tmp_path):
    fastconv.convert(CASE / "hf", tmp_path / "fp8", "hf", quant="fp8")
    assert run("stub", tmp_path / "fp8", tmp_path / "stub").returncode == 0
    assert read_json(tmp_path / "stub/config.json") == read_json(tmp_path / "fp8/config.json")
    assert_same_tensors(start(tmp_path / "stub", quantization="fp8").handed, read_hf(tmp_path / "fp8"))
    with pytest.raises(fastconv.FastconvError, match="unquantized config"):
        start(tmp_path / "stub", quantization="fp8", src=str(CASE / "hf"))


def test_a_checkpoint_that_does_not_fit_the_servers_config_is_refused(start, tmp_path):
    shutil.copy(CASE / "hf/config.json", tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=4)
    with pytest.raises(fastconv.FastconvError, match=r"num_hidden_layers=\d \(instead of 4\)"):
        start(tmp_path, src=str(CASE / "hf"))


def test_a_stub_of_a_meta_release_holds_its_config_and_the_given_tokenizer(tmp_path):
    case, tokenizer = DATA / "llama-meta32", tmp_path / "tokenizer"
    tokenizer.mkdir()
    command = ("stub", case / "meta-tp1", tmp_path / "stub", "--tokenizer", tokenizer)
    assert run(*command).returncode == 2 and not (tmp_path / "stub").exists()

    (tokenizer / "tokenizer.json").write_text("{}")
    assert run(*command).returncode == 0
    assert (tmp_path / "stub/tokenizer.json").read_text() == "{}"
    got, want = read_json(tmp_path / "stub/config.json"), read_json(case / "hf/config.json")
    for name in ("architectures", "tie_word_embeddings", "rope_parameters", "intermediate_size"):
        assert got[name] == want[name]


@pytest.mark.parametrize("model_type", ["bloom", "gpt2"])
def test_a_family_that_the_vllm_format_does_not_hold_is_left_to_the_model(model_type, start, tmp_path):
    write_with_transformers(tmp_path, model_type)
    assert_same_tensors(start(tmp_path).handed, read_hf(tmp_path))


@pytest.mark.parametrize("fault", ["tied here", "model.embed_tokens.weight"])
def test_any_other_fault_is_raised_instead_of_being_left_to_the_model(fault, start, tmp_path):
    tensors, model = {key: t.float() for key, t in read_hf(CASE / "hf").items()}, Model().half()
    if fault == "tied here":
        first, second = (f"model.layers.0.{name}_layernorm.weight" for name in ("input", "post_attention"))
        model.add(second, model.get_parameter(first))
        tensors[second] = tensors[first] + 1
    else:
        tensors[fault].fill_(1e6)  # Overflows while the parameters are being filled.
    save_hf(tmp_path, read_json(CASE / "hf/config.json"), tensors)
    with pytest.raises(fastconv.FastconvError, match=fault):
        start(tmp_path, model)
    assert model.handed is None


@pytest.mark.parametrize(("key", "stored"), [("norm.gamma", ...), ("qkv.weight", torch.ones(6, 4))])
def test_a_parameter_that_is_left_wholly_or_partly_unfilled_stops_the_server(key, stored, start, tmp_path, caplog):
    whole = write_unknown(tmp_path / "whole")
    assert_same_tensors(start(tmp_path / "whole", Copying(whole)).tensors(), whole)
    write_unknown(tmp_path / "short", **{key: stored})
    with pytest.raises(fastconv.FastconvError, match=f"leaves {key} wholly or partly"):
        start(tmp_path / "short", Copying(whole))
    start(tmp_path / "short", Copying(whole), allow_unfilled=True)
    assert f"leaves {key}" in caplog.text


def test_a_cast_that_overflows_stops_the_server(start, tmp_path):
    tensors = write_unknown(tmp_path, **{"norm.gamma": torch.full((4,), 1e6)})
    with pytest.raises(fastconv.FastconvError, match=r"norm\.gamma has values too large"):
        start(tmp_path, Copying(tensors).half())


@pytest.mark.parametrize("aliased", [False, True])
def test_a_head_that_the_model_has_no_use_for_must_equal_the_embedding(aliased, start, tmp_path):
    start.stage.rank_in_group = 1
    headless = write_unknown(tmp_path / "headless", **{"lm_head.weight": ...})
    write_unknown(tmp_path / "spare", **{"lm_head.weight": headless["embed.weight"]})
    write_unknown(tmp_path / "trained")

    def start_from(name):
        model = Copying(headless)
        if aliased:
            model.add("lm_head.weight", model.embed.weight)
        start(tmp_path / "headless", model, src=str(tmp_path / name))

    start_from("spare")
    with pytest.raises(fastconv.FastconvError, match=r"lm_head\.weight differs from the embedding"):
        start_from("trained")


def test_the_settings_are_neither_for_a_draft_nor_for_a_reload_from_a_given_path(start, tmp_path):
    base, run = (write_unknown(tmp_path / name, seed) for seed, name in enumerate(("base", "run")))
    settings = {"src": str(tmp_path / "run")}
    assert_same_tensors(start(tmp_path / "base", Copying(base), runner_type="draft", **settings).tensors(), base)

    model = start(tmp_path / "base", Copying(base), **settings)
    assert_same_tensors(reloaded(model), run)
    assert_same_tensors(reloaded(model, tmp_path / "base"), base)


def test_a_tensor_that_the_model_keeps_is_a_real_one(start, tmp_path):
    class Keeping(Copying):
        def load_weights(self, weights):
            loaded = super().load_weights(weights)
            self.qkv.turned = self.handed["qkv.weight"].T.contiguous()
            return loaded

    tensors = write_unknown(tmp_path)
    turned = start(tmp_path, Keeping(tensors)).qkv.turned
    assert type(turned) is torch.Tensor and torch.equal(turned, tensors["qkv.weight"].T)


def test_too_old_a_vllm_is_refused_by_name(start):
    sys.modules["vllm"].__version__ = "0.11.2"
    with pytest.raises(fastconv.FastconvError, match=r"needs vLLM 0\.30\.0 or later, and this is vLLM 0\.11\.2"):
        start(CASE / "hf")
    sys.modules["vllm"].__version__ = "0.1.dev7+g1234"  # Built from a clone without tags.
    assert start(CASE / "hf", quantization="fp8").handed


def test_the_table_tells_vllm_what_each_later_update_must_hold(start):
    model = start(CASE / "hf")
    assert model.marked == set(dict(model.named_parameters()))


@pytest.mark.parametrize("name", ["weights.safetensors", "consolidated.safetensors", "trained.pt"])
def test_a_folder_that_only_the_default_loader_reads_is_handed_over_as_it_is(name, start, tmp_path):
    shutil.copy(CASE / "hf/config.json", tmp_path)
    tensors = {f"own.{key}": tensor for key, tensor in read_hf(CASE / "hf").items()}
    (save_file if name.endswith("safetensors") else torch.save)(tensors, tmp_path / name)
    torch.save({"lr": torch.ones(1)}, tmp_path / "optimizer.pt")
    assert_same_tensors(start(tmp_path).handed, tensors)


def test_a_checkpoint_whose_own_config_contradicts_the_servers_is_refused_unless_accepted(start, tmp_path):
    tuned = shutil.copytree(CASE / "hf", tmp_path / "tuned")
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6}}
    edit_json(tuned / "config.json", **rope)
    fastconv.convert(tuned, tmp_path / "megatron", "megatron")
    for source in (tuned, tmp_path / "megatron"):
        with pytest.raises(fastconv.FastconvError, match=r'(?s)5000000.*{"accept": \["lost-settings"\]}'):
            start(CASE / "hf", src=str(source))
        assert_filled_directly(start(CASE / "hf", src=str(source), accept=["lost-settings"]))
        assert_filled_directly(start(CASE / "hf", src=str(source), overrides=rope))
    assert_filled_directly(start(CASE / "hf", overrides=rope))


def test_a_quantized_download_needs_no_config_beside_it(start, tmp_path):
    fastconv.convert(CASE / "hf", tmp_path / "fp8", "hf", quant="fp8")
    model = start(tmp_path / "fp8", quantization="fp8")
    for name in ("config.json", "fastconv.json"):
        (tmp_path / "fp8" / name).unlink()
    model.loader.load_weights(again := Model(), model.config)
    assert_same_tensors(again.handed, read_hf(tmp_path / "fp8"))


def test_another_spelling_of_the_servers_config_is_no_contradiction(start, tmp_path):
    tuned = shutil.copytree(CASE / "hf", tmp_path / "tuned")
    config = read_json(tuned / "config.json")
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "eos_token_id": 5, "trained_steps": 200}
    (tuned / "config.json").write_text(json.dumps(config))
    assert_filled_directly(start(CASE / "hf", src=str(tuned)))
