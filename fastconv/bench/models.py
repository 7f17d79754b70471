"""The random models that are measured when the user names no checkpoint."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from fastconv.errors import FastconvError
from fastconv.families import describe
from fastconv.planning.layout import Rank
from fastconv.planning.placement import RankMap

_POOL = 1_000_003  # A prime, so that its repeats do not line up with rows or tensors.

REFERENCE: dict[str, Any] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
SMALL = REFERENCE | {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 2, "vocab_size": 4096}
TINY = SMALL | {"hidden_size": 64, "intermediate_size": 192, "vocab_size": 256}
# DeepSeek-V3's blocks and proportions at 2 GB. At TP 8, each expert's columns are cut into strips of 128 bytes.
EXPERTS: dict[str, Any] = {
    "model_type": "deepseek_v3",
    "hidden_size": 1792,
    "intermediate_size": 4608,
    "moe_intermediate_size": 512,
    "n_routed_experts": 64,
    "num_hidden_layers": 6,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "num_attention_heads": 32,
    "q_lora_rank": 384,
    "kv_lora_rank": 128,
    "vocab_size": 32000,
    "torch_dtype": "bfloat16",
}
SMALL_EXPERTS = EXPERTS | {"hidden_size": 256, "n_routed_experts": 8, "num_hidden_layers": 2, "vocab_size": 4096}
# Nemotron 3 Nano's blocks and proportions at 2 GB.
HYBRID: dict[str, Any] = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*EMEME",
    "hidden_size": 1536,
    "moe_intermediate_size": 1024,
    "moe_shared_expert_intermediate_size": 2048,
    "n_routed_experts": 52,
    "num_experts_per_tok": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "mamba_num_heads": 32,
    "max_position_embeddings": 4096,
    "vocab_size": 32000,
    "torch_dtype": "bfloat16",
}
SMALL_HYBRID = HYBRID | {
    "hybrid_override_pattern": "M*E",
    "hidden_size": 256,
    "n_routed_experts": 8,
    "vocab_size": 4096,
}
# Those that a section may ask for by name: each in full, and small.
KINDS = {"a DeepSeek-shaped model": (EXPERTS, SMALL_EXPERTS), "a Nemotron-shaped model": (HYBRID, SMALL_HYBRID)}


def projections(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """The shape of every linear layer inside the decoder, by module."""
    dim, ffn = config["hidden_size"], config["intermediate_size"]
    kv = dim // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "self_attn.q_proj": (dim, dim),
        "self_attn.k_proj": (kv, dim),
        "self_attn.v_proj": (kv, dim),
        "self_attn.o_proj": (dim, dim),
        "mlp.gate_proj": (ffn, dim),
        "mlp.up_proj": (ffn, dim),
        "mlp.down_proj": (dim, ffn),
    }
    return {f"model.layers.{n}.{name}": s for n in range(config["num_hidden_layers"]) for name, s in layer.items()}


def shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    if "n_routed_experts" in config:
        model = describe(config, "the benchmark's config")
        rank_map = RankMap(model, model.table, model.unsharded, Rank())
        return dict(sorted((slot.key, rank_map.shape(slot.row)) for slot in rank_map.slots()))
    dim, vocab = config["hidden_size"], config["vocab_size"]
    layers = range(config["num_hidden_layers"])
    norms = [f"model.layers.{n}.{name}_layernorm" for n in layers for name in ("input", "post_attention")]
    modules = {"model.embed_tokens": (vocab, dim), "lm_head": (vocab, dim), **projections(config)}
    return {
        f"{name}.weight": shape for name, shape in (modules | dict.fromkeys([*norms, "model.norm"], (dim,))).items()
    }


def size_of(config: dict[str, Any]) -> int:
    return 2 * sum(map(prod, shapes(config).values()))


def random_weights(count: int, seed: int = 0) -> torch.Tensor:
    """Normal bf16 values. A pool is repeated, since drawing billions would take most of a minute."""
    pool = torch.randn(min(count, _POOL), generator=torch.Generator().manual_seed(seed)).mul_(0.02).bfloat16()
    return pool.repeat(-(-count // len(pool)))[:count]


def write_model(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    sizes = {key: 2 * prod(shape) for key, shape in shapes(config).items()}
    header = {
        key: {"dtype": "BF16", "shape": shape, "data_offsets": [end - sizes[key], end]}
        for (key, shape), end in zip(shapes(config).items(), accumulate(sizes.values()), strict=True)
    }
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    # One stream of values runs through all tensors, so the model is never in memory.
    pool, left = bytearray(2 * _POOL), sum(sizes.values())
    torch.frombuffer(pool, dtype=torch.bfloat16).copy_(random_weights(_POOL))
    with (folder / "model.safetensors").open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        while left:
            left -= stream.write(memoryview(pool)[:left])


def write_adapter(folder: Path, weights: Mapping[str, Sequence[int]], rank: int = 16) -> None:
    """A PEFT adapter on every projection among `weights`."""
    modules = {key.removesuffix(".weight"): s for key, s in weights.items() if key.endswith("_proj.weight")}
    if not modules:
        raise FastconvError("the model has no projections to put an adapter on.")
    factors = {
        f"base_model.model.{module}.lora_{name}.weight": random_weights(prod(shape), seed).view(shape).float()
        for seed, (module, (rows, columns)) in enumerate(modules.items())
        for name, shape in (("A", (rank, columns)), ("B", (rows, rank)))
    }
    targets = sorted({module.rpartition(".")[2] for module in modules})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(factors, folder / "adapter_model.safetensors")
