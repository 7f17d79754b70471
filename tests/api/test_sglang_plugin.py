"""The plug-in inside a stand-in for SGLang. `make test-sglang` runs it inside the real one."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fastconv
from fastconv.integrations.sglang import register
from fastconv.integrations.sglang.loader import loader_class
from tests.support.checkpoints import assert_same_tensors, read_json
from tests.support.vllm_stand_in import Copying, write_unknown


class DefaultModelLoader:
    @staticmethod
    def load_weights_only(model, weights, device):
        model.load_weights(weights)

    @staticmethod
    def postprocess_weights(model, device):
        pass


class ModelConfig:
    revision = quantization = None
    is_draft_model, is_generation = False, True

    def __init__(self, folder):
        self.model_path = str(folder)
        self.hf_config = SimpleNamespace(to_dict=lambda: read_json(folder / "config.json"))


class Server:
    """It makes SGLang's calls, in SGLang's order."""

    def __init__(self, folder, model, **settings):
        self.config, self.model = ModelConfig(folder), model
        loader = self.loader(settings)
        loader.load_weights_and_postprocess(model, loader._get_all_weights(self.config, model), "cpu")

    def loader(self, settings):
        unset = dict.fromkeys(("download_dir", "draft_model_idx"))
        return loader_class()(SimpleNamespace(model_loader_extra_config=settings, **unset))

    def update(self, path):
        """Returns why it failed. An error that escapes ends the server."""
        self.config.model_path, loader = str(path), self.loader({})

        def weights():
            source = SimpleNamespace(model_or_path=self.config.model_path, model_config=self.config, prefix="")
            return loader._get_weights_iterator(source)

        try:
            pairs = weights()
        except Exception as error:
            return str(error)
        try:
            loader.load_weights_and_postprocess(self.model, pairs, "cpu")
        except Exception as error:
            loader.load_weights_and_postprocess(self.model, weights(), "cpu")
            return str(error)
        return None


@pytest.fixture(autouse=True)
def sglang(monkeypatch):
    module = SimpleNamespace(DefaultModelLoader=DefaultModelLoader)
    monkeypatch.setitem(sys.modules, "sglang.srt.model_loader.loader", module)


def test_the_package_declares_the_entry_point():
    declared = '[project.entry-points."sglang.srt.plugins"]\nfastconv = "{0.__module__}:{0.__name__}"'
    assert declared.format(register) in (Path(__file__).parents[2] / "pyproject.toml").read_text()


def test_too_old_an_sglang_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", SimpleNamespace(__version__="0.5.9.post1"))
    with pytest.raises(fastconv.FastconvError, match=r"this is SGLang 0\.5\.9"):
        register()


def test_the_server_keeps_its_model_if_an_update_is_refused_or_breaks_off(tmp_path):
    write_unknown(tmp_path / "base")
    run, later = write_unknown(tmp_path / "run", 1), write_unknown(tmp_path / "later", 2)
    write_unknown(tmp_path / "short", 3, **{"norm.gamma": ...})
    write_unknown(tmp_path / "large", 3, **{"norm.gamma": torch.full((4,), 1e6)})
    server = Server(tmp_path / "base", Copying(run).half(), src=str(tmp_path / "run"))

    for want in (run, later):
        for name, fault in (("short", "leaves norm.gamma"), ("large", "too large")):
            assert fault in server.update(tmp_path / name)
            assert_same_tensors(server.model.tensors(), {key: tensor.half() for key, tensor in want.items()})
        assert server.update(tmp_path / "later") is None
