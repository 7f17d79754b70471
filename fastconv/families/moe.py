"""Llama-like decoders in which every layer's MLP is a mixture of experts.

`expert` is an index axis, which expert parallelism divides. The router's rows are `route`, which it does not.
"""

from __future__ import annotations

from fastconv.errors import FastconvError
from fastconv.families.config import flag_field, size_field
from fastconv.families.llama import LAYER, attention, decoder
from fastconv.limits import MAX_EXPERTS
from fastconv.planning.model import Config
from fastconv.planning.table import Row

_COUNT_NAMES = ("num_local_experts", "num_experts")  # transformers takes either, and saves one or the other.


def _mixture(module: str, gate: str, up: str, down: str) -> list[Row]:
    expert = f"{LAYER}.{module}.experts.{{expert}}"
    return [
        Row(f"{LAYER}.{module}.gate.weight", "router.weight", "route dim"),
        Row(f"{expert}.{gate}.weight", "expert_gate.weight", "ffn dim"),
        Row(f"{expert}.{up}.weight", "expert_up.weight", "ffn dim"),
        Row(f"{expert}.{down}.weight", "expert_down.weight", "dim ffn"),
    ]


def _sizes(config: Config, width: str, default_count: int) -> dict[str, int]:
    counts = {size_field(config, name, MAX_EXPERTS) for name in _COUNT_NAMES if name in config} or {default_count}
    if len(counts) > 1:
        raise FastconvError(f"{' and '.join(_COUNT_NAMES)} differ. Keep one.")
    count = config["num_local_experts"] = counts.pop()
    size_field(config, "num_experts_per_tok", count)
    return {"ffn": size_field(config, width), "expert": count, "route": count}


def _dense_layers(config: Config) -> str:
    dense = config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1
    return "with dense layers (mlp_only_layers or decoder_sparse_step)" if dense else ""


def _qwen3_sizes(config: Config) -> dict[str, int]:
    sizes = _sizes(config, "moe_intermediate_size", 128)
    config["num_experts"] = sizes["expert"]  # The only name that transformers 4 knows.
    return sizes


def _qwen3(config: Config) -> list[Row]:
    bias = flag_field(config, "attention_bias")
    return attention(bias, bias, qk_norm=True) + _mixture("mlp", "gate_proj", "up_proj", "down_proj")


FAMILIES = (
    decoder(
        "mixtral",
        "MixtralForCausalLM",
        lambda _: attention() + _mixture("block_sparse_moe", "w1", "w3", "w2"),
        lambda config: _sizes(config, "intermediate_size", 8),
        theta=1e6,
        max_position_embeddings=131072,
        num_key_value_heads=8,
        num_experts_per_tok=2,
        rms_norm_eps=1e-5,
        sliding_window=None,
    ),
    decoder(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        _qwen3,
        _qwen3_sizes,
        unsupported_reason=_dense_layers,
        max_position_embeddings=32768,
        num_key_value_heads=4,
        intermediate_size=6144,
        moe_intermediate_size=768,
        num_experts_per_tok=8,
        norm_topk_prob=False,
        attention_bias=False,
        use_sliding_window=False,
    ),
)
