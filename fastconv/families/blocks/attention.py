"""Grouped-query attention, and the norms around a layer's two halves.

A query head is (kv_head, group). A head's channels are (pair, freq): transformers keeps the first members
of all rotary pairs ahead of the second ones.
"""

from __future__ import annotations

from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families.blocks.block import LAYER, Block, joined, projection
from fastconv.families.dialects import TITAN_ATTENTION, InMegatron, InTorchtitan, gguf, megatron
from fastconv.planning.dialect import Dialect
from fastconv.planning.table import Row, linear, rekeyed
from fastconv.settings import known
from fastconv.settings.checks import Config, size_field
from fastconv.settings.fields import named, write_only
from fastconv.settings.rope import ROPE
from fastconv.settings.values import Values
from fastconv.settings.windows import FULL

ATTENTION = f"{LAYER}.self_attn"

# Each KV head follows its own queries. Megatron's ranks cut this order evenly, even through a head.
_QKV = "[kv_head (q: group channel | k: channel | v: channel)]"
_GATED_QKV = "[kv_head (q: group channel | q_gate: group channel | k: channel | v: channel)]"
_MEGATRON = (
    *linear(f"{megatron.ATTENTION}.linear_qkv",                "*",             _QKV, "dim"),
    Row(f"{megatron.ATTENTION}.q_layernorm.weight",            "q_norm.weight", "channel"),
    Row(f"{megatron.ATTENTION}.k_layernorm.weight",            "k_norm.weight", "channel"),
    Row(f"{megatron.ATTENTION}.core_attention.softmax_offset", "sinks",         "[head]"),
    *linear(f"{megatron.ATTENTION}.linear_proj",               "attn_out",      "dim", "([head] channel)"),
)  # fmt: skip
_GGUF = (
    *linear(f"{gguf.LAYER}.attn_q",         "q",             "(head channel)", "dim"),
    *linear(f"{gguf.LAYER}.attn_k",         "k",             "(kv_head channel)", "dim"),
    *linear(f"{gguf.LAYER}.attn_v",         "v",             "(kv_head channel)", "dim"),
    *linear(f"{gguf.LAYER}.attn_output",    "attn_out",      "dim", "(head channel)"),
    Row(f"{gguf.LAYER}.attn_q_norm.weight", "q_norm.weight", "channel"),
    Row(f"{gguf.LAYER}.attn_k_norm.weight", "k_norm.weight", "channel"),
)  # fmt: skip
_TITAN_QKV = "(kv_head (q: group pair freq | k: pair freq | v: channel))"
_TITAN = (
    *linear(f"{TITAN_ATTENTION}.qkv_linear.wqkv", "*",             _TITAN_QKV, "dim"),
    *linear(f"{TITAN_ATTENTION}.wo",              "attn_out",      "dim", "(head channel)"),
    Row(f"{TITAN_ATTENTION}.q_norm.weight",       "q_norm.weight", "channel"),
    Row(f"{TITAN_ATTENTION}.k_norm.weight",       "k_norm.weight", "channel"),
)  # fmt: skip
_OLDER_TITAN = (
    *linear(f"{TITAN_ATTENTION}.qkv_linear.wq", "q", "(head pair freq)", "dim"),
    *linear(f"{TITAN_ATTENTION}.qkv_linear.wk", "k", "(kv_head pair freq)", "dim"),
    *linear(f"{TITAN_ATTENTION}.qkv_linear.wv", "v", "(kv_head channel)", "dim"),
)
MEGATRON_NORM = {"self_attention.linear_qkv": "input_layernorm"}
_DIALECTS = {
    "megatron": InMegatron(_MEGATRON, fused_norms=MEGATRON_NORM),
    "gguf": Dialect(_GGUF),
    "torchtitan": InTorchtitan(_TITAN, older_rows=_OLDER_TITAN),
}


def head_sizes(heads: int, kv_heads: int, head_dim: int) -> dict[str, int | str]:
    if heads % kv_heads:
        raise FastconvError(f"{heads} attention heads cannot share {kv_heads} key-value heads.")
    pair = 1 if head_dim % 2 else 2
    sizes = {"kv_head": kv_heads, "group": heads // kv_heads, "pair": pair, "freq": head_dim // pair}
    return {**sizes, "head": "kv_head group", "channel": "pair freq"}


def stated_head_sizes(config: Config) -> dict[str, int | str]:
    """Also spells out, in `config`, those that it leaves to be derived."""
    heads = size_field(config, "num_attention_heads")
    if config.get("num_key_value_heads") is None:
        config["num_key_value_heads"] = heads
    if config.get("head_dim") is None:
        config["head_dim"] = size_field(config, "hidden_size") // heads
    return head_sizes(heads, size_field(config, "num_key_value_heads"), size_field(config, "head_dim"))


def attention(
    config: Config, qkv_bias: bool = False, out_bias: bool = False, qk_norm: bool = False, rope: bool = True
) -> Block:
    """`qk_norm`: each head of q and of k passes through a norm."""
    rows = [
        *projection(f"{ATTENTION}.q_proj", "q", "(head channel)", "dim", qkv_bias),
        *projection(f"{ATTENTION}.k_proj", "k", "(kv_head channel)", "dim", qkv_bias),
        *projection(f"{ATTENTION}.v_proj", "v", "(kv_head channel)", "dim", qkv_bias),
        *projection(f"{ATTENTION}.o_proj", "attn_out", "dim", "(head channel)", out_bias),
    ]
    if qk_norm:
        rows += [Row(f"{ATTENTION}.{name}.weight", f"{name}.weight", "channel") for name in ("q_norm", "k_norm")]
    fields = [*named(known.HEADS, known.KV_HEADS, known.HEAD_SIZE), *named(known.CAUSAL, quiet=True)]
    if rope:
        fields.append(ROPE)
    settings: Values = {known.QKV_BIAS: qkv_bias, known.OUT_BIAS: out_bias, known.QK_NORM: qk_norm}
    return Block(rows, stated_head_sizes(config), _DIALECTS, fields=fields, settings=settings)


def norm(part: str, name: str, in_gguf: str, in_megatron: str = "", in_titan: str = "") -> Block:
    """A norm of the hidden state, within a layer. `name` and the others are what each format calls its module."""

    def rows(layer: str, module: str) -> list[Row]:
        return [Row(f"{layer}.{module}.weight", f"{part}.weight", "dim")] if module else []

    dialects = {
        "gguf": Dialect(rows(gguf.LAYER, in_gguf)),
        "megatron": Dialect(rows(megatron.LAYER, in_megatron)),
        "torchtitan": Dialect(rows("layers.{layer}", in_titan)),
    }
    return Block(rows(LAYER, name), dialects=dialects)


def norms() -> Block:
    """One before the attention, and one before the MLP."""
    first = norm("attn_norm", "input_layernorm", "attn_norm", "input_layernorm", "attention_norm")
    second = norm("mlp_norm", "post_attention_layernorm", "ffn_norm", "pre_mlp_layernorm", "ffn_norm")
    return joined([first, second])


def whole_qk_norms() -> Block:
    """A norm of q and one of k, each across all heads."""
    axes = {"q": "([head] channel)", "k": "(kv_head channel)"}
    rows = [Row(f"{ATTENTION}.{name}_norm.weight", f"whole_{name}_norm.weight", axes[name]) for name in axes]
    return Block(rows, dialects={"gguf": Dialect(rekeyed(rows, {f"{ATTENTION}.": f"{gguf.LAYER}.attn_"}))})


def gated_attention(config: Config) -> Block:
    """Each query head is followed by a gate for its output. q and k have norms."""
    gated = "(q: channel | q_gate: channel)"
    query = Row(f"{ATTENTION}.q_proj.weight", "*.weight", f"(head {gated}) dim")
    fused = f"([head] {gated} | k: [kv_head kv_copy] channel | v: [kv_head kv_copy] channel) dim"
    plain = attention(config, qk_norm=True)
    rows = [query, *(row for row in plain.rows if row.part != "q.weight")]
    switch = write_only("attention_output_gate", lambda _: True)
    in_titan = [
        replace(query, key=f"{TITAN_ATTENTION}.wq.weight"),
        *(Row(f"{TITAN_ATTENTION}.w{name}.weight", f"{name}.weight", "(kv_head channel) dim") for name in "kv"),
    ]
    dialects = {
        "vllm": Dialect([Row(f"{ATTENTION}.qkv_proj.weight", "*.weight", fused)]),
        "megatron": Dialect(linear(f"{megatron.ATTENTION}.linear_qkv", "*", _GATED_QKV, "dim"), fields=[switch]),
        "gguf": Dialect([replace(query, key=f"{gguf.LAYER}.attn_q.weight")]),
        "torchtitan": InTorchtitan(in_titan, older_rows=in_titan),
    }
    return plain.amended(rows, dialects)


def sandwich_norms() -> Block:
    """One on each side of the attention and of the MLP. `post_attention_layernorm` has another job than in a Llama."""
    four = joined(
        [
            norm("attn_norm",      "input_layernorm",            "attn_norm"),
            norm("attn_post_norm", "post_attention_layernorm",   "post_attention_norm"),
            norm("mlp_norm",       "pre_feedforward_layernorm",  "ffn_norm"),
            norm("mlp_post_norm",  "post_feedforward_layernorm", "post_ffw_norm"),
        ]
    )  # fmt: skip
    return four.amended(four.rows, {"vllm": Dialect(four.rows)})


def layer_types(config: Config, usual: str, period: int) -> list[str]:
    """Each layer's kind of attention. By default every `period`-th is full, which is then spelled out in `config`."""
    layers = size_field(config, "num_hidden_layers")
    if config.get("layer_types") is None:
        config["layer_types"] = [usual if (layer + 1) % period else FULL for layer in range(layers)]
    kinds = config["layer_types"]
    if not isinstance(kinds, list) or len(kinds) != layers or not all(kind in (usual, FULL) for kind in kinds):
        raise FastconvError(f"layer_types must give {usual} or {FULL} for each of the {layers} layers.")
    return kinds
