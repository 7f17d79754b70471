"""The plug-in inside a stand-in for vLLM. `make test-vllm` runs it inside the real one."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import fastconv
from fastconv.integrations.vllm import register
from tests.support.checkpoints import DATA, assert_same_tensors, edit_json, read_hf, read_json
from tests.support.command import run
from tests.support.models import save_hf, write_with_transformers

CASE = DATA / "vllm-llama-gqa"
SAVED = CASE / "vllm-tp2-pp2/model-pp-0-tp-1-part-0.safetensors"


class BaseModelLoader:
    def __init__(self, load_config):
        self.load_config = load_config


class Model:
    """The second of two ranks in the first of two stages."""

    def __init__(self):
        self.parameters = {key: torch.zeros_like(t) for key, t in load_file(SAVED).items() if "_scale" not in key}
        self.handed = None

    def named_parameters(self, remove_duplicate):
        return self.parameters.items()

    def load_weights(self, weights):
        self.handed = dict(weights)


@pytest.fixture
def start(monkeypatch):
    registered = []
    modules = {
        "vllm": {"__version__": "0.35.0"},
        "vllm.model_executor.model_loader": {
            "BaseModelLoader": BaseModelLoader,
            "register_model_loader": lambda name: lambda loader: registered.append((name, loader)),
        },
        "vllm.distributed": {
            "get_tp_group": lambda: SimpleNamespace(world_size=2, rank_in_group=1),
            "get_pp_group": lambda: SimpleNamespace(world_size=2, rank_in_group=0),
        },
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    register.cache_clear()
    register()
    register()
    [(name, loader)] = registered
    assert name == "fastconv" and issubclass(loader, BaseModelLoader)

    def start(folder, model=None, quantization=None, **extra):
        hf_config = SimpleNamespace(to_dict=lambda: read_json(folder / "config.json"))
        config = SimpleNamespace(
            model=str(folder), model_weights="", revision=None, quantization=quantization, hf_config=hf_config
        )
        model = model or Model()
        loader(SimpleNamespace(model_loader_extra_config=extra)).load_weights(model, config)
        return model

    return start


def assert_filled_directly(model):
    assert model.handed is None
    assert_same_tensors(model.parameters, {key: t for key, t in load_file(SAVED).items() if "_scale" not in key})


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


def test_whole_tensors_are_handed_to_a_model_that_is_laid_out_otherwise(start, caplog):
    renamed = Model()
    renamed.parameters["model.tokens.weight"] = renamed.parameters.pop("model.embed_tokens.weight")
    for model in (start(CASE / "hf", renamed), start(CASE / "hf", quantization="fp8")):
        assert_same_tensors(model.handed, read_hf(CASE / "hf"))
        assert not any(tensor.any() for tensor in model.parameters.values())
    assert caplog.text.count("Reading whole tensors") == 2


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
    with pytest.raises(fastconv.FastconvError, match=r"layers\.2"):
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
def test_a_family_that_the_vllm_format_does_not_hold_is_streamed(model_type, start, tmp_path):
    write_with_transformers(tmp_path, model_type)
    assert_same_tensors(start(tmp_path).handed, read_hf(tmp_path))


def test_a_parameter_of_another_shape_leads_to_streaming(start):
    model = Model()
    model.parameters["model.layers.0.input_layernorm.weight"] = torch.zeros(3)
    assert_same_tensors(start(CASE / "hf", model).handed, read_hf(CASE / "hf"))
    assert not any(tensor.any() for tensor in model.parameters.values())


@pytest.mark.parametrize("fault", ["tied here", "model.embed_tokens.weight"])
def test_any_other_fault_is_raised_instead_of_streaming(fault, start, tmp_path):
    tensors, model = {key: t.float() for key, t in read_hf(CASE / "hf").items()}, Model()
    model.parameters = {key: t.half() for key, t in model.parameters.items()}
    if fault == "tied here":
        first, second = (f"model.layers.0.{name}_layernorm.weight" for name in ("input", "post_attention"))
        model.parameters[second], tensors[second] = model.parameters[first], tensors[first] + 1
    else:
        tensors[fault].fill_(1e6)  # Overflows while the parameters are being filled.
    save_hf(tmp_path, read_json(CASE / "hf/config.json"), tensors)
    with pytest.raises(fastconv.FastconvError, match=fault):
        start(tmp_path, model)
    assert model.handed is None
