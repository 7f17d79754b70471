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
from fastconv.lazy_tensors.tensor import LazyTensor
from tests.support.checkpoints import DATA, assert_same_tensors, edit_json, read_hf, read_json
from tests.support.command import run
from tests.support.models import save_hf, write_with_transformers

CASE = DATA / "vllm-llama-gqa"
SAVED = CASE / "vllm-tp2-pp2/model-pp-0-tp-1-part-0.safetensors"


class BaseModelLoader:
    def __init__(self, load_config):
        self.load_config = load_config


class Model(torch.nn.Module):
    """By default the second of two ranks in the first of two stages. Its own loader only keeps what it is handed."""

    def __init__(self, tensors=None):
        super().__init__()
        self.handed = None
        for key, tensor in (tensors or load_file(SAVED)).items():
            if "attn._" not in key:
                self.add(key, torch.nn.Parameter(torch.zeros_like(tensor), requires_grad=False))

    def add(self, key, parameter):
        module, (*path, name) = self, key.split(".")
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        module.register_parameter(name, parameter)

    def tensors(self):
        return dict(self.named_parameters(remove_duplicate=False))

    def load_weights(self, weights):
        self.handed = dict(weights)
        return set(self.tensors())


class Copying(Model):
    """Holds the tensors under their own names. Like vLLM, it ignores a head that is tied."""

    def load_weights(self, weights):
        self.handed, own = dict(weights), dict(self.named_parameters())
        for key in self.handed.keys() & own.keys():
            own[key][: len(self.handed[key])].copy_(self.handed[key])
        return set(self.handed)


@pytest.fixture
def start(monkeypatch):
    registered, stage = [], SimpleNamespace(world_size=2, rank_in_group=0)
    modules = {
        "vllm": {"__version__": "0.35.0"},
        "vllm.model_executor.model_loader": {
            "BaseModelLoader": BaseModelLoader,
            "register_model_loader": lambda name: lambda loader: registered.append((name, loader)),
        },
        "vllm.distributed": {
            "get_tp_group": lambda: SimpleNamespace(world_size=2, rank_in_group=1),
            "get_pp_group": lambda: stage,
        },
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    register.cache_clear()
    register()
    register()
    [(name, loader)] = registered
    assert name == "fastconv" and issubclass(loader, BaseModelLoader)

    def start(folder, model=None, quantization=None, runner_type="generate", **extra):
        hf_config = SimpleNamespace(to_dict=lambda: read_json(folder / "config.json"))
        config = SimpleNamespace(model=str(folder), model_weights="", revision=None, hf_config=hf_config)
        vars(config).update(quantization=quantization, runner_type=runner_type, multimodal_config=None)
        model = model or Model()
        model.config, model.loader = config, loader(SimpleNamespace(model_loader_extra_config=extra))
        model.loader.load_weights(model, config)
        return model

    start.stage = stage
    return start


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


def write_unknown(folder, seed=0, **changes):
    """A model without a table. A value of `...` leaves a tensor out."""
    shapes = {"embed.weight": (6, 4), "lm_head.weight": (6, 4), "qkv.weight": (9, 4), "norm.gamma": (4,)}
    generator = torch.Generator().manual_seed(seed)
    tensors = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()} | changes
    tensors = {key: tensor for key, tensor in tensors.items() if tensor is not ...}
    save_hf(folder, {"model_type": "unknown"}, tensors)
    return tensors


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
    assert_same_tensors(dict(model.loader.get_all_weights(model.config, model)), run)
    model.config.model, model.config.model_weights = str(tmp_path / "base"), ""  # As vLLM's reload does.
    assert_same_tensors(dict(model.loader.get_all_weights(model.config, model)), base)


def test_a_tensor_that_the_model_keeps_is_a_real_one(start, tmp_path):
    class Keeping(Copying):
        def load_weights(self, weights):
            loaded = super().load_weights(weights)
            self.qkv.turned = self.handed["qkv.weight"].T.contiguous()
            return loaded

    tensors = write_unknown(tmp_path)
    turned = start(tmp_path, Keeping(tensors)).qkv.turned
    assert type(turned) is torch.Tensor and torch.equal(turned, tensors["qkv.weight"].T)
