"""Builds and loads vLLM's models without preparing them for kernels, which the CPU back end lacks for most of them.

Many models share one set of ranks, since starting those takes longer than loading.
"""

import multiprocessing
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from unittest import mock

from fastconv.integrations.vllm import register
from tests.consumers.vllm_oracle import ranks

loaders = import_module("vllm.model_executor.model_loader")
utils = import_module("vllm.model_executor.model_loader.utils")
dtypes = import_module("vllm.utils.torch_utils")

register()
ranks.CPUUnquantizedExperts._supports_grouped_gemm = lambda *_: (True, None)  # Its limits on sizes: no kernel is run.
# vLLM builds experts without a gate only for an accelerator. They are laid out alike on any.
moe_config = import_module("vllm.model_executor.layers.fused_moe.config")
moe_config.current_platform = mock.Mock(wraps=moe_config.current_platform, is_xpu=lambda: True)
ranks.CPUUnquantizedExperts._supports_no_act_and_mul = staticmethod(lambda: True)
ranks.CPUUnquantizedExperts._supports_activation = staticmethod(lambda _: True)
# Multimodal models import their image processors. No image is processed, and PyPI's torchvision needs a CUDA torch.
for module in ("", ".transforms", ".transforms.v2", ".transforms.v2.functional"):
    sys.modules[f"torchvision{module}"] = mock.MagicMock(__spec__=ModuleSpec(f"torchvision{module}", None))
import_module("vllm.config.model").processor_has_attr = mock.Mock(return_value=False)


def built(config):
    with ranks.set_current_vllm_config(config), dtypes.set_default_torch_dtype(config.model_config.dtype):
        return utils.initialize_model(vllm_config=config)


def loaded(config, unfilled=0):
    """Floats that the loader does not fill are `unfilled`."""
    model = built(config)
    with ranks.set_current_vllm_config(config), dtypes.set_default_torch_dtype(config.model_config.dtype):
        for parameter in model.parameters():
            parameter.data.fill_(unfilled if parameter.is_floating_point() else 0)
        loaders.get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


def in_ranks(work, config, folder):
    """Calls `work(rank)` in each rank. Only the groups of a config with experts serve all models."""
    tp, pp = config.parallel_config.tensor_parallel_size, config.parallel_config.pipeline_parallel_size

    def run(rank):
        with ranks.set_current_vllm_config(config):
            ranks.distributed.init_distributed_environment(tp * pp, rank, f"file://{folder}/store", rank, "gloo")
            ranks.distributed.ensure_model_parallel_initialized(tp, pp)
        work(rank)

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run, args=(rank,), daemon=True) for rank in range(tp * pp)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=1500)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * len(processes)
