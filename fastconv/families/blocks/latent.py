"""DeepSeek's latent attention: q, k and v are made through narrow bottlenecks, which every rank holds whole.

`channel` is the size of a value head. No format reorders the rotary rows, so they have no axis of their own.
"""

from __future__ import annotations

from fastconv.families.blocks import megatron
from fastconv.families.blocks.attention import ATTENTION, MEGATRON_OUT, head_sizes
from fastconv.families.blocks.block import GGUF_LAYER, TITAN, TITAN_ATTENTION, Block
from fastconv.planning.dialect import Dialect
from fastconv.planning.model import Config
from fastconv.planning.table import Row
from fastconv.settings import known
from fastconv.settings.checks import Entries, count_field, flag_field, number_field, size_field
from fastconv.settings.fields import Field, field, fixed, named
from fastconv.settings.rope import ROPE
from fastconv.settings.values import Setting, Settings, Values

_INNER = f"{ATTENTION}.mla_attn"

_KV = (
    Row(f"{ATTENTION}.kv_a_proj_with_mqa.weight", "kv_down.weight",      "kv_latent dim"),
    Row(f"{ATTENTION}.kv_a_layernorm.weight",     "kv_down_norm.weight", "kv_rank"),
    Row(f"{ATTENTION}.kv_b_proj.weight",          "kv_up.weight",        "([head] kv_channel) kv_rank"),
)  # fmt: skip
_OUT = Row(f"{ATTENTION}.o_proj.weight", "attn_out.weight", "dim (head channel)")
_VLLM_OUT = Row(f"{_INNER}.o_proj.weight", "attn_out.weight", "dim ([head] channel)")

_DIRECT_Q = Row(f"{ATTENTION}.q_proj.weight", "q_direct.weight", "(head qk_channel) dim")
_VLLM_DIRECT_Q = Row(f"{_INNER}.q_proj.weight", "q_direct.weight", "([head] qk_channel) dim")

_LATENT_Q = (
    Row(f"{ATTENTION}.q_a_proj.weight",      "q_down.weight",      "q_rank dim"),
    Row(f"{ATTENTION}.q_a_layernorm.weight", "q_down_norm.weight", "q_rank"),
    Row(f"{ATTENTION}.q_b_proj.weight",      "q_up.weight",        "(head qk_channel) q_rank"),
)  # fmt: skip
_VLLM_LATENT_Q = (
    Row(f"{ATTENTION}.fused_qkv_a_proj.weight", "*_down.weight",      "(q: q_rank | kv: kv_latent) dim"),
    Row(f"{_INNER}.q_a_layernorm.weight",       "q_down_norm.weight", "q_rank"),
    Row(f"{_INNER}.q_b_proj.weight",            "q_up.weight",        "([head] qk_channel) q_rank"),
)  # fmt: skip

_MEGATRON = (
    Row(f"{megatron.ATTENTION}.linear_q_proj.weight",       "q_direct.weight",     "([head] qk_channel) dim"),
    Row(f"{megatron.ATTENTION}.linear_q_down_proj.weight",  "q_down.weight",       "q_rank dim"),
    Row(f"{megatron.ATTENTION}.q_layernorm.weight",         "q_down_norm.weight",  "q_rank"),
    Row(f"{megatron.ATTENTION}.linear_q_up_proj.weight",    "q_up.weight",         "([head] qk_channel) q_rank"),
    Row(f"{megatron.ATTENTION}.linear_kv_down_proj.weight", "kv_down.weight",      "kv_latent dim"),
    Row(f"{megatron.ATTENTION}.kv_layernorm.weight",        "kv_down_norm.weight", "kv_rank"),
    Row(f"{megatron.ATTENTION}.linear_kv_up_proj.weight",   "kv_up.weight",        "([head] kv_channel) kv_rank"),
    *MEGATRON_OUT,
)  # fmt: skip
_CUT = (
    Row(f"{megatron.ATTENTION}.linear_kv_down_proj.weight", "kv_down.weight",      "[kv_latent] dim"),
    Row(f"{megatron.ATTENTION}.linear_q_down_proj.weight",  "q_down.weight",       "[q_rank] dim"),
)  # fmt: skip
_HOSTS = {f"self_attention.linear_{name}_up_proj": f"self_attention.{name}_layernorm" for name in ("q", "kv")}
_TITAN = (
    Row(f"{TITAN_ATTENTION}.wq.weight",                    "q_direct.weight",     "(head qk_channel) dim"),
    Row(f"{TITAN_ATTENTION}.wq_a.weight",                  "q_down.weight",       "q_rank dim"),
    Row(f"{TITAN_ATTENTION}.q_norm.weight",                "q_down_norm.weight",  "q_rank"),
    Row(f"{TITAN_ATTENTION}.wq_b.weight",                  "q_up.weight",         "(head qk_channel) q_rank"),
    Row(f"{TITAN_ATTENTION}.wkv_a.weight",                 "kv_down.weight",      "kv_latent dim"),
    Row(f"{TITAN_ATTENTION}.kv_norm.weight",               "kv_down_norm.weight", "kv_rank"),
    Row(f"{TITAN_ATTENTION}.inner_attention.wkv_b.weight", "kv_up.weight",        "(head kv_channel) kv_rank"),
    Row(f"{TITAN_ATTENTION}.wo.weight",                    "attn_out.weight",     "dim (head channel)"),
)  # fmt: skip

_HALVES = "vLLM ignores rope_interleave=false, and would pair the rotary channels wrongly."
_TITAN_HALVES = "torchtitan trains with interleaved rotary channels. Set rope_interleave to true in the config."

Q_RANK, KV_RANK, VALUE_SIZE = known.size("q_lora_rank", None), known.size("kv_lora_rank"), known.size("v_head_dim")
PLAIN_SIZE, ROTARY_SIZE = known.size("qk_nope_head_dim"), known.size("qk_rope_head_dim")
INTERLEAVED = Setting("rope_interleave", flag_field, True)
INNER_EPSILON = Setting("the epsilon of the norms inside latent attention", number_field)


def _derived_sizes(settings: Settings) -> Entries:
    rotary = settings[ROTARY_SIZE]
    sizes = {"qk_head_dim": settings[PLAIN_SIZE] + rotary, "head_dim": rotary}
    return sizes | {"num_key_value_heads": settings[known.HEADS]}


def _inner_epsilon(args: Entries, settings: Settings) -> Values:
    name = "attention_latent_norm_epsilon"
    return {INNER_EPSILON: number_field(args, name) if args.get(name) else settings[known.EPSILON]}


_FIELDS = (
    *named(known.HEADS, Q_RANK, KV_RANK, VALUE_SIZE, PLAIN_SIZE, ROTARY_SIZE, INTERLEAVED),
    *named(known.CAUSAL, quiet=True),
    Field("qk_head_dim head_dim num_key_value_heads", write=_derived_sizes),
    fixed(INNER_EPSILON, 1e-6),
    ROPE,
)
_MEGATRON_FIELDS = (
    *named(Q_RANK, KV_RANK, VALUE_SIZE),
    field("qk_head_dim", PLAIN_SIZE),
    field("qk_pos_emb_head_dim", ROTARY_SIZE),
    field("multi_latent_attention qk_layernorm", known.LATENT),
    Field("attention_latent_norm_epsilon", _inner_epsilon),
)


def _either_epsilon(args: Entries, settings: Settings) -> Values:
    """transformers has 1e-6 built in. Megatron-Bridge and vLLM take the config's, so that one means the same config."""
    return {INNER_EPSILON: 1e-6} if settings[INNER_EPSILON] == settings[known.EPSILON] else {}


EITHER_EPSILON = Field(read=_either_epsilon)  # For the families whose releases have an epsilon of 1e-5.


_GGUF_ROWS = (
    Row(f"{GGUF_LAYER}.attn_q.weight",         "q_direct.weight",     "(head qk_channel) dim"),
    Row(f"{GGUF_LAYER}.attn_q_a.weight",       "q_down.weight",       "q_rank dim"),
    Row(f"{GGUF_LAYER}.attn_q_a_norm.weight",  "q_down_norm.weight",  "q_rank"),
    Row(f"{GGUF_LAYER}.attn_q_b.weight",       "q_up.weight",         "(head qk_channel) q_rank"),
    Row(f"{GGUF_LAYER}.attn_kv_a_mqa.weight",  "kv_down.weight",      "kv_latent dim"),
    Row(f"{GGUF_LAYER}.attn_kv_a_norm.weight", "kv_down_norm.weight", "kv_rank"),
    Row(f"{GGUF_LAYER}.attn_k_b.weight",       "kv_up.weight",        "head kv_rank kv_channel_of_k"),
    Row(f"{GGUF_LAYER}.attn_v_b.weight",       "kv_up.weight",        "head kv_channel_of_v kv_rank"),
    Row(f"{GGUF_LAYER}.attn_output.weight",    "attn_out.weight",     "dim (head channel)"),
)  # fmt: skip
_GGUF_NAMES = (
    "head_count_kv", "key_length", "value_length", "key_length_mla", "value_length_mla", "q_lora_rank", "kv_lora_rank",
)  # fmt: skip


def _write_gguf_sizes(settings: Settings) -> Entries:
    """llama.cpp attends within the bottleneck, as if that were a single head."""
    rank, rotary = settings[KV_RANK], settings[ROTARY_SIZE]
    sizes = (1, rank + rotary, rank, settings[PLAIN_SIZE] + rotary, settings[VALUE_SIZE], settings[Q_RANK] or 0, rank)
    return {f"attention.{name}": size for name, size in zip(_GGUF_NAMES, sizes, strict=True)}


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


_GGUF = Dialect(
    _GGUF_ROWS,
    fields=(
        Field(
            " ".join(f"attention.{name}" for name in _GGUF_NAMES),
            _read_gguf_sizes,
            _write_gguf_sizes,
            (known.KV_HEADS, known.HEAD_SIZE),
        ),
        fixed(INNER_EPSILON, 1e-6),
    ),
    settings={
        "rotary_size": ROTARY_SIZE,
        "rope_types": ("yarn",),
        "rope_details": {name: f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow")},
        "mscale_unit": 0.1,
        "departures": gguf_departures,
    },
)
_DIALECTS = {
    "gguf": _GGUF,
    megatron.PLAIN: Dialect(_MEGATRON, fields=_MEGATRON_FIELDS),
    megatron.TE: megatron.fused_norms(_HOSTS),
    megatron.LOCAL: Dialect(_CUT),
    megatron.DIST: Dialect(settings={"prefers_te": True}),
}


def latent_attention(config: Config) -> Block:
    """Without a `q_lora_rank`, q has no bottleneck."""
    heads, kv_rank = size_field(config, "num_attention_heads"), size_field(config, "kv_lora_rank")
    plain, rotary = size_field(config, "qk_nope_head_dim"), size_field(config, "qk_rope_head_dim")
    value = size_field(config, "v_head_dim")
    sizes = head_sizes(heads, heads, value)
    sizes |= {"kv_rank": kv_rank, "kv_latent": kv_rank + rotary}
    sizes |= {"qk_channel": plain + rotary, "kv_channel": plain + value}
    sizes |= {"kv_channel_of_k": f"kv_channel[0:{plain}]", "kv_channel_of_v": f"kv_channel[{plain}:{plain + value}]"}
    query, vllm_query = [_DIRECT_Q], [_VLLM_DIRECT_Q]
    if config.get("q_lora_rank") is not None:
        sizes["q_rank"] = size_field(config, "q_lora_rank")
        query, vllm_query = list(_LATENT_Q), list(_VLLM_LATENT_Q)
    vllm = Dialect([*_KV, _VLLM_OUT], settings={"kernel": "mla_attn.mla_attn"}) | Dialect(vllm_query)
    titan = Dialect(_TITAN, settings={"rotary": "channel"})
    if not config.get("rope_interleave", True):
        vllm |= Dialect(refusal=_HALVES)
        titan |= Dialect(refusal=_TITAN_HALVES)
    settings: Values = {known.LATENT: True, known.KV_HEADS: heads, known.HEAD_SIZE: value}
    dialects = {"vllm": vllm, TITAN: titan, **_DIALECTS}
    return Block([*query, *_KV, _OUT], sizes, dialects, fields=_FIELDS, settings=settings)
