"""The quantizers' arithmetic in plain torch, as their upstream libraries compute it on a CPU."""

import hashlib

import torch

from fastconv.bench.plain import NESTED, NF4, dequantize, quantize

__all__ = ["NESTED", "NF4", "SCHEMES", "dequantize", "digest", "quantize", "quantize_model"]

SCHEMES = ("fp8", "fp8-block", "int8", "int4", "nf4", "nf4-double", "nvfp4", "nvfp4-search", "mxfp4", "mxfp8")
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


def fused_with(tensors, key):
    module, name, _ = key.rsplit(".", 2)
    return [tensors[f"{module}.{other}.weight"] for group in FUSED if name in group for other in group]


def quantize_model(tensors, scheme, wanted=lambda key: key.endswith("_proj.weight")):
    result = {}
    for key, tensor in tensors.items():
        stored = quantize(tensor, scheme, fused_with(tensors, key)) if wanted(key) else {"weight": tensor}
        result |= {key + name.removeprefix("weight"): value for name, value in stored.items()}
    return result


def digest(tensors):
    found = hashlib.sha256()
    for key, t in sorted(tensors.items()):
        found.update(
            f"{key} {t.dtype} {list(t.shape)}".encode() + t.cpu().flatten().view(torch.uint8).numpy().tobytes()
        )
    return found.hexdigest()
