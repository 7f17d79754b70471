"""The indexer of DeepSeek's sparse attention, which picks the tokens that latent attention looks at."""

from __future__ import annotations

from fastconv.errors import FastconvError
from fastconv.families.blocks.attention import ATTENTION
from fastconv.families.blocks.block import Block
from fastconv.planning.model import Config
from fastconv.planning.table import Row
from fastconv.settings import known
from fastconv.settings.checks import Entries, count_field, flag_field, size_field
from fastconv.settings.fields import Field, named
from fastconv.settings.values import Setting, Settings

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
_OWN, _SHARED = "full", "shared"


def _write_layers(settings: Settings) -> Entries:
    has_one = settings.each(INDEXER)
    return {} if all(has_one) else {"indexer_types": [_OWN if has else _SHARED for has in has_one]}


_FIELDS = (
    *named(HEADS, HEAD_SIZE, TOKENS),
    Field("indexer_types index_topk_pattern index_topk_freq index_skip_topk_offset", write=_write_layers),
    Field("layer_types indexer_rope_interleave"),  # transformers heeds neither.
)


def indexer(config: Config, interleaved: bool) -> Block:
    """`interleaved`: the two members of a rotary pair are adjacent."""
    size_field(config, "q_lora_rank")
    sizes = {"index_head": size_field(config, HEADS.name), "index_channel": size_field(config, HEAD_SIZE.name)}
    settings = {INDEXER: True, INTERLEAVED: interleaved}
    return Block(_ROWS, sizes, full_precision=["index_mix.weight"], fields=_FIELDS, settings=settings)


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
