"""DeepSeek's latent attention: q, k and v are made through narrow bottlenecks, which every rank holds whole.

`channel` is the size of a value head. No format reorders the rotary rows, so they have no axis of their own.
"""

from __future__ import annotations

from dataclasses import replace

from fastconv.families.blocks.attention import ATTENTION, head_sizes
from fastconv.families.blocks.block import Block
from fastconv.families.dialects import TITAN_ATTENTION, InGguf, InMegatron, InTorchtitan, InVllm, gguf, megatron
from fastconv.planning.dialect import overlaid
from fastconv.planning.table import Row, rekeyed
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, count_field, flag_field, number_field, size_field
from fastconv.settings.fields import Field, field, fixed, named, write_only
from fastconv.settings.rope import ROPE
from fastconv.settings.values import Setting, Settings, Values

_DIRECT_Q = (Row(f"{ATTENTION}.q_proj.weight", "q_direct.weight", "([head] qk_channel) dim"),)
_LATENT_Q = (
    Row(f"{ATTENTION}.q_a_proj.weight",           "q_down.weight",       "q_rank dim"),
    Row(f"{ATTENTION}.q_a_layernorm.weight",      "q_down_norm.weight",  "q_rank"),
    Row(f"{ATTENTION}.q_b_proj.weight",           "q_up.weight",         "([head] qk_channel) q_rank"),
)  # fmt: skip
_OTHERS = (
    Row(f"{ATTENTION}.kv_a_proj_with_mqa.weight", "kv_down.weight",      "kv_latent dim"),
    Row(f"{ATTENTION}.kv_a_layernorm.weight",     "kv_down_norm.weight", "kv_rank"),
    Row(f"{ATTENTION}.kv_b_proj.weight",          "kv_up.weight",        "([head] kv_channel) kv_rank"),
    Row(f"{ATTENTION}.o_proj.weight",             "attn_out.weight",     "dim ([head] channel)"),
)  # fmt: skip
# Each module's name in transformers, in GGUF, in Megatron and in torchtitan.
_NAMES = (
    ("q_proj",             "attn_q",         "linear_q_proj",       "wq"),
    ("q_a_proj",           "attn_q_a",       "linear_q_down_proj",  "wq_a"),
    ("q_a_layernorm",      "attn_q_a_norm",  "q_layernorm",         "q_norm"),
    ("q_b_proj",           "attn_q_b",       "linear_q_up_proj",    "wq_b"),
    ("kv_a_proj_with_mqa", "attn_kv_a_mqa",  "linear_kv_down_proj", "wkv_a"),
    ("kv_a_layernorm",     "attn_kv_a_norm", "kv_layernorm",        "kv_norm"),
    ("kv_b_proj",          "attn_kv_b",      "linear_kv_up_proj",   "inner_attention.wkv_b"),
    ("o_proj",             "attn_output",    "linear_proj",         "wo"),
)  # fmt: skip
_GGUF_ROWS, _MEGATRON_ROWS, _TITAN_ROWS = (
    rekeyed(
        [*_DIRECT_Q, *_LATENT_Q, *_OTHERS], {f"{ATTENTION}.{names[0]}": f"{module}.{names[column]}" for names in _NAMES}
    )
    for column, module in enumerate((gguf.LAYER, megatron.ATTENTION, TITAN_ATTENTION), 1)
)
_VLLM_NAMES = {".q_": ".mla_attn.q_", ".o_proj.": ".mla_attn.o_proj."}
_VLLM_FUSED = Row(f"{ATTENTION}.fused_qkv_a_proj.weight", "*_down.weight", "(q: q_rank | kv: kv_latent) dim")

_HALVES = "vLLM ignores rope_interleave=false, and would pair the rotary channels wrongly."
_TITAN_HALVES = "torchtitan trains with interleaved rotary channels. Set rope_interleave to true in the config."

Q_RANK, KV_RANK, VALUE_SIZE = known.size("q_lora_rank", None), known.size("kv_lora_rank"), known.size("v_head_dim")
PLAIN_SIZE, ROTARY_SIZE = known.size("qk_nope_head_dim"), known.size("qk_rope_head_dim")
INTERLEAVED = Setting("rope_interleave", flag_field, True)
INNER_EPSILON = Setting("the epsilon of the norms inside latent attention", number_field)


def _inner_epsilon(args: Entries, settings: Settings) -> Values:
    name = "attention_latent_norm_epsilon"
    return {INNER_EPSILON: number_field(args, name) if args.get(name) else settings[known.EPSILON]}


_FIELDS = (
    *named(known.HEADS, Q_RANK, KV_RANK, VALUE_SIZE, PLAIN_SIZE, ROTARY_SIZE, INTERLEAVED),
    *named(known.CAUSAL, quiet=True),
    write_only("qk_head_dim", lambda settings: settings[PLAIN_SIZE] + settings[ROTARY_SIZE]),
    write_only("head_dim", lambda settings: settings[ROTARY_SIZE]),
    write_only("num_key_value_heads", lambda settings: settings[known.HEADS]),
    fixed(INNER_EPSILON, 1e-6),
    ROPE,
)
_MEGATRON = InMegatron(
    _MEGATRON_ROWS,
    fields=(
        *named(Q_RANK, KV_RANK, VALUE_SIZE),
        field("qk_head_dim", PLAIN_SIZE),
        field("qk_pos_emb_head_dim", ROTARY_SIZE),
        field("multi_latent_attention qk_layernorm", known.LATENT),
        Field("attention_latent_norm_epsilon", _inner_epsilon),
    ),
    local_rows=(
        Row(f"{megatron.ATTENTION}.linear_kv_down_proj.weight", "kv_down.weight", "[kv_latent] dim"),
        Row(f"{megatron.ATTENTION}.linear_q_down_proj.weight", "q_down.weight", "[q_rank] dim"),
    ),
    fused_norms={f"self_attention.linear_{name}_up_proj": f"self_attention.{name}_layernorm" for name in ("q", "kv")},
    prefers_te=True,
)


def _either_epsilon(args: Entries, settings: Settings) -> Values:
    """transformers has 1e-6 built in. Megatron-Bridge and vLLM take the config's, so that one means the same config."""
    return {INNER_EPSILON: 1e-6} if settings[INNER_EPSILON] == settings[known.EPSILON] else {}


EITHER_EPSILON = Field(read=_either_epsilon)  # For the families whose releases have an epsilon of 1e-5.


_GGUF_APART = (
    Row(f"{gguf.LAYER}.attn_k_b.weight", "kv_up.weight", "head kv_rank kv_channel_of_k"),
    Row(f"{gguf.LAYER}.attn_v_b.weight", "kv_up.weight", "head kv_channel_of_v kv_rank"),
)


def _read_gguf_sizes(entries: Entries, settings: Settings) -> Values:
    rotary = size_field(entries, "rope.dimension_count")
    return {
        Q_RANK: count_field(entries, "attention.q_lora_rank") or None,
        KV_RANK: size_field(entries, "attention.kv_lora_rank"),
        VALUE_SIZE: size_field(entries, "attention.value_length_mla"),
        PLAIN_SIZE: size_field(entries, "attention.key_length_mla") - rotary,
        ROTARY_SIZE: rotary,
    }


def gguf_departures(settings: Settings) -> list[str]:
    if settings[known.EPSILON] == settings[INNER_EPSILON]:
        return []
    return [
        f"llama.cpp gives the norms inside latent attention rms_norm_eps={settings[known.EPSILON]}, as vLLM does. "
        f"transformers gives them {settings[INNER_EPSILON]}."
    ]


_GGUF = InGguf(
    overlaid(_GGUF_ROWS, _GGUF_APART),
    fields=(
        # llama.cpp attends within the bottleneck, as if that were a single head.
        Field(read=_read_gguf_sizes, holds=(known.KV_HEADS, known.HEAD_SIZE)),
        write_only("attention.head_count_kv",    lambda own: 1),
        write_only("attention.key_length",       lambda own: own[KV_RANK] + own[ROTARY_SIZE]),
        write_only("attention.value_length",     lambda own: own[KV_RANK]),
        write_only("attention.key_length_mla",   lambda own: own[PLAIN_SIZE] + own[ROTARY_SIZE]),
        write_only("attention.value_length_mla", lambda own: own[VALUE_SIZE]),
        write_only("attention.q_lora_rank",      lambda own: own[Q_RANK] or 0),
        write_only("attention.kv_lora_rank",     lambda own: own[KV_RANK]),
        fixed(INNER_EPSILON, 1e-6),
    ),
    rotary_size=ROTARY_SIZE,
    rope_types=["yarn"],
    rope_details={name: f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow")},
    mscale_unit=0.1,
    departures=gguf_departures,
)  # fmt: skip


def latent_attention(config: Config) -> Block:
    """Without a `q_lora_rank`, q has no bottleneck."""
    heads, kv_rank = size_field(config, "num_attention_heads"), size_field(config, "kv_lora_rank")
    plain, rotary = size_field(config, "qk_nope_head_dim"), size_field(config, "qk_rope_head_dim")
    value = size_field(config, "v_head_dim")
    sizes = head_sizes(heads, heads, value)
    sizes |= {"kv_rank": kv_rank, "kv_latent": kv_rank + rotary}
    sizes |= {"qk_channel": plain + rotary, "kv_channel": plain + value}
    sizes |= {"kv_channel_of_k": f"kv_channel[0:{plain}]", "kv_channel_of_v": f"kv_channel[{plain}:{plain + value}]"}
    rows, fused = [*_DIRECT_Q, *_OTHERS], []
    if config.get("q_lora_rank") is not None:
        sizes["q_rank"] = size_field(config, "q_lora_rank")
        rows, fused = [*_LATENT_Q, *_OTHERS], [_VLLM_FUSED]
    vllm = InVllm(overlaid(rekeyed(rows, _VLLM_NAMES), fused), kernel="mla_attn.mla_attn")
    titan = InTorchtitan(_TITAN_ROWS, rotary="channel")
    if not config.get("rope_interleave", True):
        vllm, titan = replace(vllm, refusal=_HALVES), replace(titan, refusal=_TITAN_HALVES)
    settings: Values = {known.LATENT: True, known.KV_HEADS: heads, known.HEAD_SIZE: value}
    dialects = {"vllm": vllm, "torchtitan": titan, "gguf": _GGUF, "megatron": _MEGATRON}
    return Block(rows, sizes, dialects, fields=_FIELDS, settings=settings)
