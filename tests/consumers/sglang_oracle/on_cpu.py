"""Lets the official SGLang wheel run on a CPU, by torch's own operators. Import it before sglang.

It touches private names, which is why SGLang's version is pinned.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType

os.environ.update(
    SGLANG_HOST_IP="127.0.0.1",  # Or it finds its own address by connecting to a public one.
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    TORCH_COMPILE_DISABLE="1",
    TORCHDYNAMO_DISABLE="1",
    SGLANG_EXTERNAL_MODEL_PACKAGE=f"{__package__}.models",
    SGLANG_CACHE_DIR=os.path.join(sys.prefix, "cache"),
)
KERNEL_PACKAGES = {"sgl_kernel", "soundfile", "torchvision", "triton", "vllm"}


class Placeholder(type):
    """Whatever such a package is asked for: a base class, a decorator, a constant or a namespace."""

    def __getattr__(cls, name):
        return placeholder(name)

    def __getitem__(cls, key):
        return cls

    def __call__(cls, *args, **keywords):
        passes_through = len(args) == 1 and isinstance(args[0], FunctionType | int)
        return args[0] if passes_through else cls


def placeholder(name):
    if name.startswith("__") or name == "get_current_target":  # SGLang takes the CPU if Triton has no target.
        raise AttributeError(name)
    return Placeholder(name, (), {})


class KernelImporter:
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in KERNEL_PACKAGES else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        vars(module).update(__getattr__=placeholder, __version__="3.0.0")


# These look for the same packages, and must find them absent.
for module in (
    "torch._dynamo",
    "torch._inductor.runtime.triton_heuristics",
    "transformers.modeling_utils",
    "transformers.image_utils",
    "transformers.processing_utils",
    "compressed_tensors",
):
    import_module(module)
import_module("transformers.utils.import_utils").is_torchvision_available()
import_module("torch")._C._cpu._is_amx_tile_supported = lambda: False  # With AMX it would call compiled kernels.
sys.meta_path.insert(0, KernelImporter())

network = import_module("sglang.srt.utils.network")
addresses_to_bind = network._get_addrinfos_for_bind
network._get_addrinfos_for_bind = lambda host=None, port=0: addresses_to_bind("127.0.0.1", port)  # Not every interface.
