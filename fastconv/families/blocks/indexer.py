"""The indexer of DeepSeek's sparse attention, which picks the tokens that latent attention looks at."""

from __future__ import annotations

from fastconv.errors import FastconvError
from fastconv.families.blocks.attention import ATTENTION
from fastconv.families.blocks.block import Block
from fastconv.families.blocks.latent import EITHER_EPSILON
from fastconv.families.dialects import InGguf, InMegatron, gguf, megatron
from fastconv.planning.table import Row, rekeyed
from fastconv.settings import known
from fastconv.settings.checks import Config, Entries, count_field, flag_field, size_field
from fastconv.settings.fields import Field, field, fixed, named, write_only
from fastconv.settings.values import Setting, Settings, Values, by_layer

INDEXER = Setting("layers with an indexer", flag_field, False, per_layer=True)
HEADS, HEAD_SIZE = known.size("index_n_heads"), known.size("index_head_dim")
TOKENS: Setting[int | None] = Setting("index_topk", size_field)
INTERLEAVED = Setting("indexer_rope_interleave", flag_field, False)

_MODULE = f"{ATTENTION}.indexer"
_ROWS = (
    Row(f"{_MODULE}.wq_b.weight",         "index_q.weight",      "(index_head index_channel) q_rank"),
    Row(f"{_MODULE}.wk.weight",           "index_k.weight",      "index_channel dim"),
    Row(f"{_MODULE}.k_norm.weight",       "index_k_norm.weight", "index_channel"),
    Row(f"{_MODULE}.k_norm.bias",         "index_k_norm.bias",   "index_channel"),
    Row(f"{_MODULE}.weights_proj.weight", "index_mix.weight",    "index_head dim"),
)  # fmt: skip
_GGUF = InGguf(
    rekeyed(_ROWS, {ATTENTION: gguf.LAYER, ".wq_b.": ".attn_q_b.", ".wk.": ".attn_k.", ".weights_proj.": ".proj."}),
    fields=(
        field("attention.indexer.head_count", HEADS),
        field("attention.indexer.key_length", HEAD_SIZE),
        field("attention.indexer.top_k", TOKENS),
        fixed(INDEXER, True),
        fixed(INTERLEAVED, True),
    ),
    biases=["index_k_norm"],
)
_OWN, _SHARED = "full", "shared"


def _write_layers(settings: Settings) -> Entries:
    has_one = settings.each(INDEXER)
    return {} if all(has_one) else {"indexer_types": [_OWN if has else _SHARED for has in has_one]}


_FIELDS = (
    *named(HEADS, HEAD_SIZE, TOKENS),
    Field("indexer_types index_topk_pattern index_topk_freq index_skip_topk_offset", write=_write_layers),
    Field("layer_types"),
    write_only(INTERLEAVED.name, lambda settings: settings[INTERLEAVED]),  # Only vLLM and Megatron-Bridge heed it.
)


_IN_MEGATRON = f"{megatron.ATTENTION}.core_attention.indexer"
_PERIOD, _OFFSET = "dsa_indexer_topk_freq", "dsa_indexer_skip_topk_offset"


def _schedule(layers: int, period: int, offset: int) -> list[bool]:
    return [max(layer + 1 - max(offset, 1), 0) % period == 0 for layer in range(layers)]


def _read_schedule(args: Entries, settings: Settings) -> Values:
    period, offset = count_field(args, _PERIOD) or 1, count_field(args, _OFFSET)
    return {INDEXER: by_layer(_schedule(settings[known.LAYERS], period, offset))}


def _write_schedule(settings: Settings) -> Entries:
    """Megatron has an indexer in some first layers, and then at even steps."""
    has_one = [*settings.each(INDEXER), True]
    if all(has_one):
        return {_PERIOD: 1, _OFFSET: 0}
    first = has_one.index(False)
    return {_PERIOD: has_one.index(True, first) - first + 1, _OFFSET: first}


MEGATRON_SIZES = (
    field("dsa_indexer_n_heads", HEADS),
    field("dsa_indexer_head_dim", HEAD_SIZE),
    field("dsa_indexer_topk", TOKENS),
)
_BUILT_IN = {
    "experimental_attention_variant": "dsa",
    "dsa_indexer_k_norm_epsilon": 1e-6,
    "dsa_indexer_mode": "standard",
    "dsa_indexer_scoring_relu": True,
    "dsa_indexer_kpool": 1,
}
_TRAINING = {
    "dsa_indexer_loss_coeff": 0.001,
    "dsa_indexer_use_sparse_loss": True,
    "dsa_indexer_rotate_activation": False,
}
_GLM5 = "glm_moe_dsa.glm5_config.GLM5Model"
_MEGATRON = InMegatron(
    rekeyed(_ROWS, {f"{_MODULE}.w": f"{_MODULE}.linear_w", _MODULE: _IN_MEGATRON}),
    model_class=megatron.HYBRID,
    irregular=True,
    needs_te=True,
    numbers_layers=True,
    norms_apart=("self_attention.q_layernorm", "self_attention.kv_layernorm"),
    bridge=megatron.Bridge(f"{_GLM5}Config", f"{_GLM5}Builder", entries=lambda model, args: _TRAINING),
    fields=(
        *MEGATRON_SIZES,
        field("dsa_indexer_rope_interleaved", INTERLEAVED),
        Field(f"{_PERIOD} {_OFFSET}", _read_schedule, _write_schedule),
        megatron.expected("DeepSeek's sparse attention", _BUILT_IN),
        EITHER_EPSILON,
    ),
)


def indexer(config: Config, interleaved: bool) -> Block:
    """`interleaved`: the two members of a rotary pair are adjacent."""
    size_field(config, "q_lora_rank")
    sizes = {"index_head": size_field(config, HEADS.name), "index_channel": size_field(config, HEAD_SIZE.name)}
    settings = {INDEXER: True, INTERLEAVED: interleaved}
    dialects = {"megatron": _MEGATRON, "gguf": _GGUF}
    return Block(_ROWS, sizes, dialects, full_precision=["index_mix.weight"], fields=_FIELDS, settings=settings)


def indexed_layers(config: Config) -> list[int]:
    """Any other layer takes the choice of the last one that has an indexer."""
    layers = range(size_field(config, "num_hidden_layers"))
    kinds = config.get("indexer_types") or config.get("index_topk_pattern")
    if kinds is None:
        period = count_field(config, "index_topk_freq") or 1
        offset = count_field({"index_skip_topk_offset": 2, **config}, "index_skip_topk_offset")
        return [layer for layer in layers if max(layer - offset + 1, 0) % period == 0]
    if not isinstance(kinds, list | str) or len(kinds) != len(layers):
        raise FastconvError(f"indexer_types must give {_OWN} or {_SHARED} for each of the {len(layers)} layers.")
    return [layer for layer in layers if kinds[layer] in (_OWN, "F")]
