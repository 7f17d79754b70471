"""The real vLLM's reloads in place, and folders that only it reads, on one rank. Run it with `make test-vllm`."""

from importlib import import_module

import pytest
import torch

import fastconv
from tests.consumers.vllm_oracle import ranks
from tests.support.checkpoints import assert_same_tensors, read_hf, read_json
from tests.support.command import run
from tests.support.models import save_hf, write_with_transformers

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 128, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "store"

    def start(folder, load_format="fastconv", **arguments):
        config = ranks._config(1, 1, folder, load_format=load_format, dtype="float32", **arguments)
        with ranks.set_current_vllm_config(config):
            if not torch.distributed.is_initialized():
                ranks.distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
                ranks.distributed.ensure_model_parallel_initialized(1, 1)
            return config, ranks.get_model(vllm_config=config)

    return start


def reload(config, model, path=None, pairs=None):
    with ranks.set_current_vllm_config(config):
        inplace = import_module("vllm.model_executor.model_loader.reload.inplace")
        inplace.reload_weights(config, model, pairs, path and str(path), True)


def parameters(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize("family", ["qwen3", "olmo2"])
def test_a_bad_reload_leaves_the_model_alone_and_a_good_one_equals_a_start(family, mode, start, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    write_with_transformers(tmp_path / "base", family, **SIZES, head_dim=32)
    settings, tuned = read_json(tmp_path / "base/config.json"), {k: -t for k, t in read_hf(tmp_path / "base").items()}
    save_hf(tmp_path / "tuned", settings, tuned)
    save_hf(tmp_path / "short", settings, {key: tensor for key, tensor in tuned.items() if "v_proj" not in key})
    save_hf(tmp_path / "other", settings | {"rms_norm_eps": 0.5}, tuned)
    config, model = start(tmp_path / "base")
    before = parameters(model)

    for name in ("short", "other"):
        with pytest.raises(fastconv.FastconvError, match=r"v_proj|rms_norm_eps"):
            reload(config, model, tmp_path / name)
        assert_same_tensors(parameters(model), before)
    reload(config, model, tmp_path / "tuned")

    assert_same_tensors(parameters(model), parameters(start(tmp_path / "tuned", "auto")[1]))


def test_vllms_own_check_of_a_direct_update_applies_after_the_table(start, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    write_with_transformers(tmp_path, "qwen3", **SIZES, head_dim=32)
    with pytest.raises(RuntimeError, match="did not load"):
        reload(*start(tmp_path), pairs=[pair for pair in read_hf(tmp_path).items() if ".layers.1." not in pair[0]])


def test_mistrals_own_folder_starts_and_is_reloaded_from_any_format(start, tmp_path):
    write_with_transformers(tmp_path / "hf", "mistral", **SIZES, sliding_window=None)
    fastconv.convert(tmp_path / "hf", tmp_path / "own", "mistral")
    fastconv.convert(tmp_path / "hf", tmp_path / "megatron", "megatron", tp=2)
    assert run("stub", tmp_path / "own", tmp_path / "stub").returncode == 0
    (tmp_path / "own/fastconv.json").unlink()
    want = parameters(start(tmp_path / "own", "auto")[1])

    config, model = start(tmp_path / "own")
    assert_same_tensors(parameters(model), want)
    for name in ("own", "hf", "megatron", "stub"):
        reload(config, model, tmp_path / name)
        assert_same_tensors(parameters(model), want)
