"""Builds and loads SGLang's models, one forked process per rank. No kernel will run, so nothing is repacked for one."""

import multiprocessing
from importlib import import_module

import torch

import_module("tests.consumers.sglang_oracle.on_cpu")


def sglang(module):
    return import_module(f"sglang.srt.{module}")


torch.set_num_threads(1)  # A thread pool does not survive a fork.
torch.cuda.get_device_capability = lambda *_: (9, 0)  # Quantized layers ask for it.
sglang("plugins").load_plugins()
loaders, registry = sglang("model_loader.loader"), sglang("models.registry").ModelRegistry
loaders.DefaultModelLoader.postprocess_weights = staticmethod(lambda *_: None)
registry._default_models_loaded = True
build = loaders._initialize_model


def build_zeroed(*arguments):
    model = build(*arguments)
    for parameter in model.parameters():
        parameter.data.zero_()
    return model


loaders._initialize_model = build_zeroed


def add_models(module):
    entry = sglang(f"models.{module}").EntryClass
    registry.models.update({kind.__name__: kind for kind in (entry if isinstance(entry, list) else [entry])})


def start(folder, load_format, **settings):
    """The config and the loaded model."""
    config = sglang("configs.model_config").ModelConfig(str(folder), dtype="bfloat16")
    load_config = loaders.LoadConfig(load_format=load_format, model_loader_extra_config=settings)
    device = sglang("configs.device_config").DeviceConfig("cpu")
    return config, loaders.get_model_loader(load_config, config).load_model(model_config=config, device_config=device)


def tensors_of(model):
    """Also those that it derives from its weights, as latent attention does."""
    found = dict(model.state_dict())
    for name, module in model.named_modules():
        found |= {f"{name}.{key}": value for key, value in vars(module).items() if isinstance(value, torch.Tensor)}
    assert {type(tensor) for tensor in found.values()} <= {torch.Tensor, torch.nn.Parameter}
    return {name: tensor.detach().clone() for name, tensor in found.items()}


def in_ranks(work, tp, folder):
    """Calls `work(rank)` in each rank."""

    def run(rank):
        arguments = sglang("server_args").ServerArgs(
            model_path="dummy", device="cpu", tp_size=tp, disable_custom_all_reduce=True
        )
        arguments.resolve_once()
        context, groups = sglang("runtime_context"), sglang("distributed.parallel_state")
        context.publish(arguments, role="scheduler", ranks=context.SpawnRanks(world_rank=rank, gpu_id=rank))
        sglang("layers.moe").initialize_moe_config()
        groups.init_distributed_environment(tp, rank, f"file://{folder}/store-{tp}", rank, "gloo")
        groups.initialize_model_parallel()
        sglang("layers.dp_attention").initialize_dp_attention(arguments)
        work(rank)

    processes = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(tp)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=1500)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * tp
