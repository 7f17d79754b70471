"""A stand-in for vLLM and its models. `make test-vllm` runs the plug-in inside the real one."""

import sys
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

from fastconv.integrations.vllm import register
from tests.support.checkpoints import DATA, read_json
from tests.support.models import save_hf

CASE = DATA / "vllm-llama-gqa"
SAVED = CASE / "vllm-tp2-pp2/model-pp-0-tp-1-part-0.safetensors"


class BaseModelLoader:
    def __init__(self, load_config):
        self.load_config = load_config


class Model(torch.nn.Module):
    """By default the second of two ranks in the first of two stages. Its own loader only keeps what it is handed."""

    def __init__(self, tensors=None):
        super().__init__()
        self.handed, self.marked = None, set()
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


def starter(monkeypatch, group=None):
    """Puts the stand-in in vLLM's place. Returns a function that starts a model from a folder."""
    rank = 1 if group is None else group.rank()
    registered, stage = [], SimpleNamespace(world_size=2, rank_in_group=0)
    modules = {
        "vllm": {"__version__": "0.35.0"},
        "vllm.model_executor.model_loader": {
            "BaseModelLoader": BaseModelLoader,
            "register_model_loader": lambda name: lambda loader: registered.append((name, loader)),
        },
        "vllm.model_executor.model_loader.reload.direct": {"mark_loaded": lambda model, name: model.marked.add(name)},
        "vllm.distributed": {
            "get_tp_group": lambda: SimpleNamespace(world_size=2, rank_in_group=rank, cpu_group=group),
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

    def start(folder, model=None, quantization=None, runner_type="generate", overrides=None, **extra):
        settings = read_json(folder / "config.json") | (overrides or {})
        hf_config = SimpleNamespace(to_dict=lambda: dict(settings), **settings)
        config = SimpleNamespace(model=str(folder), model_weights="", revision=None, hf_config=hf_config)
        vars(config).update(quantization=quantization, runner_type=runner_type, multimodal_config=None)
        model = model or Model()
        model.config, model.loader = config, loader(SimpleNamespace(model_loader_extra_config=extra, download_dir=None))
        model.loader.load_weights(model, config)
        return model

    start.stage = stage
    return start


def reloaded(model, path=None):
    """What vLLM would hand to the model."""
    if path is not None:
        vars(model.config).update(model=str(path), model_weights="", revision=None)
    return dict(model.loader.get_all_weights(model.config, model))


def write_unknown(folder, seed=0, **changes):
    """A model without a table. A value of `...` leaves a tensor out."""
    shapes = {"embed.weight": (6, 4), "lm_head.weight": (6, 4), "qkv.weight": (9, 4), "norm.gamma": (4,)}
    generator = torch.Generator().manual_seed(seed)
    tensors = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()} | changes
    tensors = {key: tensor for key, tensor in tensors.items() if tensor is not ...}
    save_hf(folder, {"model_type": "unknown"}, tensors)
    return tensors
