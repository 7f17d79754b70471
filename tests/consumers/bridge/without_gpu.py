"""Lets Megatron-Bridge build models and load weights on a CPU. Nothing here can run a model.

Transformer Engine's layers become bare holders of parameters, and the other packages that need a GPU become empty
shells. megatron-core's subclasses of those layers, which decide every key and every cut, are the real ones.
"""

import importlib
import importlib.machinery
import importlib.metadata
import os
import sys
import types
import typing
import warnings
from contextlib import nullcontext
from unittest.mock import MagicMock

import torch
import typing_extensions

_VERSIONS = {"transformer_engine": "2.13.0", "fla": "0.6.0", "mamba_ssm": "2.3.1", "causal_conv1d": "1.6.0"}
_SHELLS = {
    *_VERSIONS,
    "transformer_engine_torch",
    "fast_hadamard_transform",
    "modelopt",
    "wandb",
    "datasets",
    "hydra",
    "qwen_vl_utils",
}
_ENGINE_MODULES = ("pytorch", "common", "recipe", "distributed", "ops", "module", "fp8", "tensor", "attention", "base")


class _Hollow(type):
    """A class that has any attribute, and takes any arguments."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, _hollow(name))
        return getattr(cls, name)


def _hollow(name):
    return _Hollow(name, (), dict.fromkeys(("__init__", "__call__"), lambda *args, **keywords: None))


class _Shell(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        is_module = self.__name__.startswith("transformer_engine") and name in _ENGINE_MODULES
        setattr(self, name, importlib.import_module(f"{self.__name__}.{name}") if is_module else _hollow(name))
        return getattr(self, name)


class _ShellImporter:
    def find_spec(self, name, path=None, target=None):
        is_shell = name.partition(".")[0] in _SHELLS and "linear_attention" not in name
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_shell else None

    def create_module(self, spec):
        return _Shell(spec.name)

    def exec_module(self, module):
        module.__version__ = _VERSIONS.get(module.__name__, "0.0.0")


def _unset(*shape, dtype, cut=None):
    """NaN until something loads it."""
    parameter = torch.nn.Parameter(torch.full(shape, torch.nan, dtype=dtype))
    if cut is not None:
        vars(parameter).update(tensor_model_parallel=True, partition_dim=cut, partition_stride=1)
    return parameter


class _Layer(torch.nn.Module):
    """As Transformer Engine's without FP8, it has an extra state that is empty."""

    fp8 = fp8_calibration = primary_weights_in_fp8 = False
    fp8_meta = types.MappingProxyType({"fp8_checkpoint": False})

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        pass

    def init_fp8_metadata(self, **keywords):
        pass

    def add_matrices(self, endings, inputs, outputs, given):
        mode, ranks, dtype = given.get("parallel_mode"), given.get("tp_size", 1), given.get("params_dtype")
        self.parallel_mode, self.tp_size, self.tp_group = mode, ranks, given.get("tp_group")
        self.use_bias, self.sequence_parallel = given.get("bias", True), False
        self.in_features = inputs // ranks if mode == "row" else inputs
        self.out_features = outputs // ranks if mode == "column" else outputs
        for ending in endings:
            weight = _unset(self.out_features, self.in_features, dtype=dtype, cut=int(mode == "row"))
            bias = _unset(self.out_features, dtype=dtype, cut=0 if mode == "column" else None)
            setattr(self, f"weight{ending}", weight)
            setattr(self, f"bias{ending}", bias if self.use_bias else torch.empty(0))


class Linear(_Layer):
    def __init__(self, in_features, out_features, **given):
        super().__init__()
        self.add_matrices([""], in_features, out_features, given)


class LayerNormLinear(_Layer):
    def __init__(self, in_features, out_features, normalization="LayerNorm", **given):
        super().__init__()
        self.layer_norm_weight = _unset(in_features, dtype=given["params_dtype"])
        self.layer_norm_bias = (
            _unset(in_features, dtype=given["params_dtype"]) if normalization == "LayerNorm" else None
        )
        self.add_matrices([""], in_features, out_features, given)


class GroupedLinear(_Layer):
    def __init__(self, num_gemms, in_features, out_features, **given):
        super().__init__()
        self.num_gemms = num_gemms
        self.add_matrices(range(num_gemms), in_features, out_features, given)


class RMSNorm(_Layer):
    def __init__(self, normalized_shape, **given):
        super().__init__()
        self.weight = _unset(normalized_shape, dtype=given.get("params_dtype") or given.get("dtype"))


class LayerNorm(RMSNorm):
    def __init__(self, normalized_shape, **given):
        super().__init__(normalized_shape, **given)
        self.bias = _unset(normalized_shape, dtype=self.weight.dtype)


class DotProductAttention(_Layer):
    cp_group = None

    def __init__(self, *sizes, **given):
        super().__init__()

    def set_context_parallel_group(self, *groups):
        pass


class GatedNorm(torch.nn.Module):
    """mamba_ssm's."""

    def __init__(self, hidden_size, dtype=None, **given):
        super().__init__()
        self.weight, self.bias = _unset(hidden_size, dtype=dtype), None


def _is_gpu(device):
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


class _StayOnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), keywords=None):
        keywords = {name: value for name, value in (keywords or {}).items() if name != "pin_memory"}
        if _is_gpu(keywords.get("device")):
            keywords["device"] = "cpu"
        if function is torch.device and _is_gpu(args[0]):
            args = ("cpu",)
        if function is torch.Tensor.to:
            args = [args[0], *("cpu" if _is_gpu(arg) else arg for arg in args[1:])]
        return function(*args, **keywords)


def _before_importing():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1", HF_HUB_OFFLINE="1", OTEL_SDK_DISABLED="true")
    os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="1", MASTER_ADDR="127.0.0.1")
    for family in ("qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h"):  # They must not find the shells.
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    vars(typing).setdefault("override", typing_extensions.override)  # Megatron is written for Python 3.12.
    warn, version = warnings.warn, importlib.metadata.version
    warnings.warn = lambda *args, skip_file_prefixes=(), **keywords: warn(*args, **keywords)
    importlib.metadata.version = lambda name: (
        _VERSIONS.get(name.replace("-", "_").removesuffix("_torch")) or version(name)
    )
    sys.modules.update(dict.fromkeys(("torch.utils.tensorboard", "torch.utils.tensorboard.writer"), MagicMock()))
    sys.meta_path.append(_ShellImporter())
    engine = importlib.import_module("transformer_engine.pytorch")
    for layer in (Linear, LayerNormLinear, GroupedLinear, RMSNorm, LayerNorm, DotProductAttention):
        setattr(engine, layer.__name__, layer)
    engine.module.base.TransformerEngineBaseModule, engine.ops.BatchedLinear = _Layer, None
    state = engine.fp8.FP8GlobalStateManager
    state.is_fp8_enabled = state.is_fp8_calibration = lambda: False
    importlib.import_module("mamba_ssm.ops.triton.layernorm_gated").RMSNorm = GatedNorm


def _after_importing():
    from megatron.core.extensions import transformer_engine
    from megatron.core.tensor_parallel import layers, random
    from megatron.core.transformer.moe import token_dispatcher

    for name in ("Stream", "stream", "current_stream", "synchronize", "Event", "empty_cache", "set_device"):
        setattr(torch.cuda, name, MagicMock())
    torch.cuda.current_device, torch.cuda.is_current_stream_capturing = lambda: 0, lambda: False
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = lambda *_: torch.zeros(16, dtype=torch.uint8), MagicMock()
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **keywords: self
    random.CudaRNGStatesTracker.fork = lambda *args, **keywords: nullcontext()
    transformer_engine._get_cpu_offload_context = lambda *args, **keywords: (nullcontext(), None)
    layers._grad_accum_fusion_available, token_dispatcher.hybrid_ep_dispatch = True, MagicMock()
    _StayOnCpu().__enter__()


def import_bridge():
    _before_importing()
    for module in ("megatron.bridge", "megatron.bridge.training.model_load_save"):
        importlib.import_module(module)
    _after_importing()
