"""What vLLM and SGLang have in common. They fuse layers, and look modules up by the names in the files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from fastconv.consumers.consumer import Consumer, Misread
from fastconv.consumers.ignore_list import BLOCK_FP8, COMPRESSED_TENSORS, IgnoreList
from fastconv.io.view import Shape
from fastconv.structure import Kind, module_of
from fastconv.structure.structure import experts_of

Release = tuple[int, ...]

_USUALLY_FUSED = {
    "qkv": ("q_proj", "k_proj", "v_proj"),
    "gate_up": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "qkv_a": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_LAYER_OF = {name: layer for layer, names in _USUALLY_FUSED.items() for name in names}


def usually_fused(module: str) -> str | None:
    """The layer that a module of this name is part of in most models."""
    parent, _, name = module.rpartition(".")
    return f"{parent} ({_LAYER_OF[name]})" if name in _LAYER_OF else None


class RankFiles(NamedTuple):
    """What a server's `sharded_state` files hold."""

    vllm_release: Release | None = None
    cache_scales: bool = False  # Each attention has scales for the KV cache.
    routed_experts: bool = False  # The experts lie in a module of their own, beside their router.
    stages: bool = False  # Pipeline stages have files of their own. Otherwise they overwrite each other's.
    quantized: bool = False  # Parameters are filled before a kernel repacks them, so the files suit any GPU.
    newer_scales: bool = False  # Latent attention has scales too, and that of q starts out as -1.
    every_family: bool = False  # The layout is also known for the families that have tensors of their own.


class Server(Consumer):
    methods = (COMPRESSED_TENSORS, BLOCK_FP8)

    def fused_layer(self, key: str) -> str | None:
        return usually_fused(module_of(key))

    def row_parts(self, key: str, shape: Shape) -> list[int]:
        return [shape[0]] if self.structure.kinds[key] is Kind.EXPERT or self.fused_layer(key) else []

    def mismatches(self, quantized: Collection[str], ignored: IgnoreList) -> Iterator[Misread]:
        """Which other layers it quantizes depends on its code for the model, so they are left to transformers' rule."""
        stacks: dict[str, list[str]] = defaultdict(list)
        for key, kind in self.structure.kinds.items():
            if kind in (Kind.EXPERT, Kind.STACKED_EXPERTS) and (experts := experts_of(key)):
                stacks[experts].append(key)
            elif key in quantized and not self.selects(module_of(key), ignored):
                yield Misread(self.name, module_of(key), [key], True)
        for experts, keys in stacks.items():
            is_apart, is_quantized = self.structure.kinds[keys[0]] is Kind.EXPERT, keys[0] in quantized
            first = module_of(keys[0]) if is_apart else f"{experts}.0.gate_proj"
            if self.selects(first, ignored) != is_quantized:
                yield Misread(self.name, experts, keys, is_quantized)

    def selects(self, module: str, ignored: IgnoreList) -> bool:
        """Whether it takes the module's weight for codes."""
        if self.method == COMPRESSED_TENSORS:
            return ignored.selects(module)
        if experts := experts_of(module):
            return not any(experts in entry for entry in ignored.for_servers)
        return module not in ignored.for_servers
