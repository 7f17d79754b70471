"""The rows that torchtitan has for the blocks of gpt-oss and Qwen3.5. Where releases differ, the newest comes first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fastconv.planning.dialect import Dialect
from fastconv.planning.table import Row

_ATTENTION, _MLP, _MOE = (f"layers.{{layer}}.{name}" for name in ("attention", "feed_forward", "moe"))
_SETTINGS = {"rotary": "channel"}


def _biased_experts(module: str, names: str) -> list[Row]:
    """Before 0.4, gate and up channels alternate."""
    up, up_bias, down, down_bias = (f"{module}.{name}" for name in names.split())
    return [
        Row(up,        "expert_*.weight",    "expert (expert_ffn (gate: 1 | up: 1)) dim"),
        Row(up_bias,   "expert_*.bias",      "expert (expert_ffn (gate: 1 | up: 1))"),
        Row(down,      "expert_down.weight", "expert dim expert_ffn"),
        Row(down_bias, "expert_down.bias",   "expert dim"),
    ]  # fmt: skip


_ROUTED, _INNER = f"{_MLP}.routed_experts", f"{_MOE}.routed_experts.inner_experts"
GPT_OSS = Dialect(
    (
        Row(f"{_ATTENTION}.qkv_linear.wqkv.bias", "*.bias", "(kv_head (q: group channel | k: channel | v: channel))"),
        *(
            Row(f"{module}.w{name}.bias", f"{name}.bias", "(head channel)" if name == "q" else "(kv_head channel)")
            for module in (f"{_ATTENTION}.qkv_linear", _ATTENTION)
            for name in "qkv"
        ),
        Row(f"{_ATTENTION}.wo.bias",    "attn_out.bias",      "dim"),
        Row(f"{_ATTENTION}.sinks",      "sinks",              "head"),
        Row(f"{_MLP}.router.gate.bias", "router.bias",        "route"),
        Row(f"{_MOE}.router.gate.bias", "router.bias",        "route"),
        Row(f"{_ROUTED}.w13.weight",    "expert_*.weight",    "expert (gate: 1 | up: 1) expert_ffn dim"),
        Row(f"{_ROUTED}.w13.bias",      "expert_*.bias",      "expert (gate: 1 | up: 1) expert_ffn"),
        Row(f"{_ROUTED}.w2.weight",     "expert_down.weight", "expert dim expert_ffn"),
        Row(f"{_ROUTED}.w2.bias",       "expert_down.bias",   "expert dim"),
        *_biased_experts(_INNER, "mlp1_weight_EGD mlp1_bias_EG mlp2_weight_EDF mlp2_bias_ED"),
        *_biased_experts(f"{_MOE}.experts", "mlp1_weight mlp1_bias mlp2_weight mlp2_bias"),
    ),
    settings=_SETTINGS,
)  # fmt: skip

_KEYS, _HEADS = "(delta_head key_channel)", "(delta_head delta_group)"
_VALUES = "(delta_head delta_group value_channel)"
_CONVOLVED = {"q": _KEYS, "k": _KEYS, "v": _VALUES}
_PROJECTED = {**_CONVOLVED, "z": _VALUES, "a": _HEADS, "b": _HEADS}
QWEN3_5 = Dialect(
    (
        Row(f"{_ATTENTION}.wq.weight",           "*.weight",             "(head (q: channel | q_gate: channel)) dim"),
        Row(f"{_ATTENTION}.wk.weight",           "k.weight",             "(kv_head channel) dim"),
        Row(f"{_ATTENTION}.wv.weight",           "v.weight",             "(kv_head channel) dim"),
        Row(f"{_ATTENTION}.A_log",               "delta_decay",          _HEADS),
        Row(f"{_ATTENTION}.dt_bias",             "delta_step",           _HEADS),
        Row(f"{_ATTENTION}.norm.weight",         "delta_norm.weight",    "value_channel"),
        Row(f"{_ATTENTION}.out_proj.weight",     "delta_out.weight",     f"dim {_VALUES}"),
        Row(f"{_MLP}.shared_experts.gate.weight", "shared_router.weight", "1 dim"),
        Row(f"{_MOE}.shared_experts.gate.weight", "shared_router.weight", "1 dim"),
        *(
            Row(f"{_ATTENTION}.in_proj_{name}.weight", f"delta_{name}.weight", f"{rows} dim")
            for name, rows in _PROJECTED.items()
        ),
        *(
            Row(f"{_ATTENTION}.conv_{name}.weight", f"conv_{name}.weight", f"{rows} 1 conv_width")
            for name, rows in _CONVOLVED.items()
        ),
    ),
    settings=_SETTINGS,
)  # fmt: skip

_TOWER_NAMES = {
    "visual.": "vision_encoder.",
    ".blocks.": ".layers.",
    ".patch_embed.proj.": ".patch_embed.",
    ".pos_embed.weight": ".pos_embed",
}


def qwen_tower(rows: Sequence[Row], patch: str) -> Dialect:
    """Its patches pass through a linear layer. `patch` are their axes."""
    found = []
    for row in rows:
        key = row.key
        for old, new in _TOWER_NAMES.items():
            key = key.replace(old, new)
        found.append(replace(row, key=key, pattern=row.pattern.replace(patch, f"({patch})")))
    return Dialect(found)
