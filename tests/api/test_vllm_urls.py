"""A URL as vLLM's model. `make test-serve` starts the real server from one."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

import fastconv
from fastconv.integrations.vllm.urls import accept_urls
from tests.support.checkpoints import assert_same_tensors
from tests.support.models import write_llama


@pytest.fixture
def configure(monkeypatch, tmp_path):
    @dataclass
    class EngineArgs:
        model: str
        load_format: str
        tokenizer: str | None = None
        revision = served_model_name = model_loader_extra_config = None

        def create_engine_config(self):
            return self.create_model_config()

        def create_model_config(self):
            return self

    monkeypatch.setitem(sys.modules, "vllm.envs", SimpleNamespace(VLLM_CACHE_ROOT=str(tmp_path / "cache")))
    accept_urls(EngineArgs)
    return lambda *arguments: EngineArgs(*arguments).create_engine_config()


def test_a_url_is_served_under_its_name_from_a_stub_that_follows_it(s3, configure, tmp_path):
    for seed, epsilon in enumerate((1e-5, 1e-6)):
        tensors = write_llama(tmp_path / "hf", seed=seed, rms_norm_eps=epsilon)
        fastconv.convert(tmp_path / "hf", tmp_path / "run", "megatron", tp=2, overwrite=True)
        url = s3.upload(tmp_path / "run", tmp_path.name)

        made = configure(url, "fastconv", url)

        assert (made.served_model_name, made.tokenizer) == (url, made.model)
        assert json.loads(Path(made.model, "config.json").read_text())["rms_norm_eps"] == epsilon
        assert_same_tensors(fastconv.load(made.model), tensors)


def test_other_loaders_keep_their_urls(s3, configure):
    assert configure("s3://models/run", "runai_streamer").model == "s3://models/run" and not s3.sent
