"""Runs vLLM's own model code and loaders on the CPU, one forked process per rank.

The official wheel has no CPU kernels. The patches here touch private names, which is why its version is pinned.
"""

import multiprocessing
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

# By default vLLM reports usage, and finds its own address by connecting to a public one.
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CACHE_ROOT=str(Path(sys.prefix) / "cache"),
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)
import_module("vllm.v1.worker.cpu.shm")  # vLLM's own stand-ins for torch.accelerator.

import torch  # noqa: E402
from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts  # noqa: E402
from vllm.model_executor.model_loader import ShardedStateLoader, get_model  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402

torch.set_num_threads(1)  # A thread pool does not survive a fork.
for module in ("transformers", "mistral", "mixtral", "qwen3", "qwen3_moe"):  # Once, rather than in every rank.
    import_module(f"vllm.model_executor.models.{module}")
CPUUnquantizedExperts.process_weights_after_loading = lambda *args, **keywords: None  # It needs a compiled kernel.
torch.cpu._is_amx_tile_supported = lambda: False  # So does repacking small matrices for AMX.
load_general_plugins()


def _config(tp, pp, model, **arguments):
    # Otherwise vLLM imports itself again, in a subprocess, for each model class.
    in_process = mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    with in_process, mock.patch("vllm.triton_utils.HAS_TRITON", True):
        return EngineArgs(
            model=str(model),
            tensor_parallel_size=tp,
            pipeline_parallel_size=pp,
            enforce_eager=True,
            skip_tokenizer_init=True,
            distributed_executor_backend="mp",
            max_model_len=32,
            **arguments,
        ).create_engine_config()


def _rank(rank, tp, pp, configs, scratch, save_to):
    with set_current_vllm_config(configs[0]):
        distributed.init_distributed_environment(tp * pp, rank, f"file://{scratch}/store", rank, "gloo")
        distributed.ensure_model_parallel_initialized(tp, pp)
    results = []
    for config in configs:
        with set_current_vllm_config(config), mock.patch("fastconv.integrations.vllm.log") as log:
            model = get_model(vllm_config=config)
        if save_to and not results:
            ShardedStateLoader.save_model(model, str(save_to))
        parameters = {name: value.data for name, value in model.named_parameters(remove_duplicate=False)}
        results.append((parameters, [call.args[-1] for call in log.info.call_args_list]))
    torch.save(results, scratch / str(rank))


def load(starts, tp, pp=1, save_to=None):
    """For each start, a dict of engine arguments: every rank's parameters, and why the plug-in used no table.

    The first start's model is also saved by vLLM into `save_to`.
    """
    configs = [_config(tp, pp, **start) for start in starts]
    with tempfile.TemporaryDirectory() as scratch:
        context = multiprocessing.get_context("fork")
        arguments = (tp, pp, configs, Path(scratch), save_to)
        ranks = [context.Process(target=_rank, args=(rank, *arguments), daemon=True) for rank in range(tp * pp)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(timeout=240)
            process.kill()
        assert [process.exitcode for process in ranks] == [0] * len(ranks)
        saved = [torch.load(Path(scratch) / str(rank)) for rank in range(len(ranks))]
    return [
        (
            {f"rank {rank}: {name}": t for rank, (tensors, _) in enumerate(results) for name, t in tensors.items()},
            [text for _, reasons in results for text in reasons],
        )
        for results in zip(*saved, strict=True)
    ]
