"""Lets vLLM build quantized models, and those for NVIDIA's GPUs, on a CPU. No kernel is run, so any will do."""

import builtins
import sys
from importlib import import_module
from unittest import mock

from tests.consumers.vllm_oracle import building  # noqa: F401  It sets vLLM up.

LAYERS = "vllm.model_executor.layers"
COMPRESSED = f"{LAYERS}.quantization.compressed_tensors"
SCHEMES = f"{COMPRESSED}.schemes.compressed_tensors"
EXPERTS = f"{COMPRESSED}.compressed_tensors_moe.compressed_tensors_moe"
CHOOSING_KERNELS = (
    f"{LAYERS}.fused_moe.unquantized_fused_moe_method",
    *(f"{LAYERS}.quantization.{method}" for method in ("fp8", "mxfp4")),
    *(f"{SCHEMES}_{scheme}" for scheme in ("w8a16_fp8", "wNa16")),
    f"{EXPERTS}_wna16",
    *(
        f"{module}_{scheme}"
        for module in (SCHEMES, EXPERTS)
        for scheme in ("w8a8_fp8", "w8a8_int8", "w8a8_mxfp8", "w4a4_nvfp4", "w4a4_mxfp4")
    ),
)
# On a CPU, vLLM would pick other classes for these, with other loaders.
FOR_NVIDIA = {
    "DeepseekV32ForCausalLM": "deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM": "deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "DeepseekV4ForCausalLM": "deepseek_v4.nvidia.model:DeepseekV4ForCausalLM",
    **{
        name: f"qwen3_5.nvidia.model:{name}"
        for model in ("Qwen3_5", "Qwen3_5Moe")
        for name in (f"{model}ForCausalLM", f"{model}ForConditionalGeneration")
    },
}
GPU_PACKAGES = ("cuda", "cutlass", "flashinfer", "quack", "tilelang")
KERNEL = mock.MagicMock(__name__="kernel")


def replace(target, value):
    mock.patch(target, value, create=True).start()


def accept_any_scheme():
    for module in map(import_module, CHOOSING_KERNELS):
        for name in dir(module):
            if name.startswith("select_") and name.endswith("_moe_backend"):
                setattr(module, name, mock.Mock(return_value=(KERNEL, KERNEL)))
            elif name.startswith(("init_", "choose_")) and name.endswith("_linear_kernel"):
                setattr(module, name, mock.Mock(return_value=KERNEL))
    replace(f"{COMPRESSED}.compressed_tensors.CompressedTensorsConfig._check_scheme_supported", mock.Mock())


def accept_any_model():
    for architecture, path in FOR_NVIDIA.items():
        import_module("vllm").ModelRegistry.register_model(architecture, f"vllm.models.{path}")
    real_import, cpu = builtins.__import__, import_module("vllm.platforms.cpu").CpuPlatform
    real_attention = cpu.get_attn_backend_cls

    def import_or_pretend(name, *arguments, **keywords):
        is_for_gpus = name.partition(".")[0] in GPU_PACKAGES
        return mock.MagicMock() if is_for_gpus else real_import(name, *arguments, **keywords)

    def dense_attention(backend, attn_selector_config, **_):
        return real_attention(backend, attn_selector_config._replace(use_sparse=False))

    builtins.__import__, cpu.get_attn_backend_cls = import_or_pretend, staticmethod(dense_attention)
    sys.modules["torchvision.transforms.functional"] = sys.modules["torchvision.transforms.v2.functional"]
    replace("vllm.v1.attention.backends.mla.cpu_mla.CPUMLAImpl.is_sparse", True)
    replace(f"{LAYERS}.fused_moe.config.current_platform", mock.Mock(wraps=cpu(), is_cuda_alike=lambda: True))
    replace("vllm.models.deepseek_v4.nvidia.flashmla.compute_fp8_einsum_recipe", lambda: ((1, 128, 128), False))
    for activation in ("gelu_new", "gelu_fast", "gelu_quick"):
        setattr(import_module("torch").ops._C, activation, KERNEL)
