"""DeepSeek-V4: attention over a window and over compressed tokens, and several residual streams.

Hyper-connections mix the streams around each half of a layer. Its release has names of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fastconv.families import deepseek_v4_settings as own
from fastconv.families.blocks import Block, Dialect, corrected_router, experts, shared_expert
from fastconv.families.blocks.block import LAYER, joined
from fastconv.families.blocks.mlp import MLP, expert_count
from fastconv.families.blocks.prediction import prediction_layer
from fastconv.families.decoder import decoder
from fastconv.families.dialects import LOADED, InMegatron, megatron
from fastconv.io.dtypes import INT32, INT64
from fastconv.planning.model import HF, Config
from fastconv.planning.table import Kind, Row, rekeyed
from fastconv.settings import known
from fastconv.settings.checks import size_field
from fastconv.settings.values import Values

_INNER = f"{megatron.LAYER}.inner_layer"
_SA, _CORE, _LOADED = "self_attention", "self_attention.core_attention", "self_attn.compressor"


def _block(*entries: tuple[str, str, str, str]) -> Block:
    """Each entry is a name within a layer in the release, in transformers and in Megatron, and a pattern."""
    rows = [Row(f"{LAYER}.{name}", name, pattern) for name, _, _, pattern in entries]
    loaded = [Row(f"{LAYER}.{key}", name, pattern) for name, key, _, pattern in entries]
    in_megatron = [Row(f"{_INNER}.{key}", name, pattern) for name, _, key, pattern in entries]
    return Block(rows, dialects={LOADED: Dialect(loaded), "megatron": Dialect(in_megatron)})


def _weight(name: str, loaded: str, in_megatron: str, pattern: str) -> tuple[str, str, str, str]:
    return f"{name}.weight", f"{loaded}.weight", f"{in_megatron}.weight", pattern


_ATTENTION = _block(
    _weight("attn_norm",    "input_layernorm",          "input_layernorm",           "dim"),
    _weight("ffn_norm",     "post_attention_layernorm", "pre_mlp_layernorm",         "dim"),
    _weight("attn.wq_a",    "self_attn.q_a_proj",       f"{_SA}.linear_q_down_proj", "q_rank dim"),
    _weight("attn.q_norm",  "self_attn.q_a_norm",       f"{_SA}.q_layernorm",        "q_rank"),
    _weight("attn.wq_b",    "self_attn.q_b_proj",       f"{_SA}.linear_q_up_proj",   "(head channel) q_rank"),
    _weight("attn.wkv",     "self_attn.kv_proj",        f"{_SA}.linear_kv_proj",     "channel dim"),
    _weight("attn.kv_norm", "self_attn.kv_norm",        f"{_SA}.kv_layernorm",       "channel"),
    _weight("attn.wo_b",    "self_attn.o_b_proj",       f"{_SA}.linear_proj",        "dim out_rank"),
    ("attn.wo_a.weight",    "self_attn.o_a_proj.weight", f"{_SA}.linear_o_group_proj", "out_rank group_channel"),
    ("attn.attn_sink",      "self_attn.sinks",          f"{_CORE}.attn_sink",        "head"),
)  # fmt: skip


def _compressor(name: str, loaded: str, tokens: str, rows: str, channel: str) -> Block:
    """It makes one key of several `tokens`."""
    released, in_megatron = f"attn.{name}", f"{_CORE}.{name}"
    block = _block(
        (f"{released}.ape", f"{loaded}.position_bias", f"{in_megatron}.ape", f"{tokens} {rows}"),
        _weight(f"{released}.wkv", f"{loaded}.kv_proj", f"{in_megatron}.linear_wkv", f"{rows} dim"),
        _weight(f"{released}.wgate", f"{loaded}.gate_proj", f"{in_megatron}.linear_wgate", f"{rows} dim"),
        _weight(f"{released}.norm", f"{loaded}.kv_norm", f"{in_megatron}.norm", channel),
    )
    return block.prefixed(f"{tokens}.")  # The two kinds of layer share keys, but not shapes.


def _of_indexer(name: str, loaded: str, pattern: str) -> tuple[str, str, str, str]:
    return _weight(f"attn.indexer.{name}", f"{_LOADED}.indexer.{loaded}", f"{_CORE}.indexer.linear_{name}", pattern)


_COMPRESSION = {
    own.HEAVY: [_compressor("compressor", _LOADED, "heavy", "channel", "channel")],
    own.SPARSE: [
        _compressor("compressor", _LOADED, "sparse", "(overlap channel)", "channel"),
        _compressor("indexer.compressor", f"{_LOADED}.indexer", "sparse", "(overlap index_channel)", "index_channel"),
        _block(
            _of_indexer("wq_b", "q_b_proj", "(index_head index_channel) q_rank"),
            _of_indexer("weights_proj", "scorer.weights_proj", "index_head dim"),
        ),
    ],
}


def _hyper_connection(half: str, numbering: tuple[int, int]) -> Block:
    name, module, scales = f"hc_{half}", f"{megatron.LAYER}.hyper_connection", ("pre", "post", "res")
    patterns = {"fn": "mix (stream dim)", "base": "mix", "scale": "(pre: 1 | post: 1 | res: 1)"}
    parts = {"fn": f"{name}_fn", "base": f"{name}_base", "scale": f"{name}_*"}
    in_megatron = [
        Row(f"{module}.mapping_proj.weight", parts["fn"], patterns["fn"], numbering=numbering),
        Row(f"{module}.bias", parts["base"], "mix", numbering=numbering),
        *(Row(f"{module}.alpha_{scale}", f"{name}_{scale}", "1", numbering=numbering) for scale in scales),
    ]
    loaded = [Row(f"{LAYER}.{half}_hc.{end}", parts[end], patterns[end]) for end in parts]
    return Block(
        [Row(f"{LAYER}.{name}_{end}", parts[end], patterns[end]) for end in parts],
        dialects={LOADED: Dialect(loaded), "megatron": Dialect(in_megatron)},
    )


def _stream_head(module: str, in_megatron: str) -> Block:
    """It makes one hidden state of the streams."""
    patterns = {"fn": "mixed_stream (stream dim)", "base": "mixed_stream", "scale": "1"}

    def rows(start: str) -> list[Row]:
        return [Row(f"{start}{end}", f"hc_head_{end}", pattern) for end, pattern in patterns.items()]

    last = [replace(row, stage="last") for row in rows(f"{in_megatron}.hc_head_")]
    dialects = {LOADED: Dialect(rows(f"{module}.hc_head.hc_")), "megatron": Dialect(last)}
    return Block(rows(f"{module}.hc_head_"), dialects=dialects)


def _as_released(block: Block) -> Block:
    """DeepSeek-V3's mixture, under this family's names."""
    names = {".mlp.": ".ffn.", ".gate_proj.": ".w1.", ".down_proj.": ".w2.", ".up_proj.": ".w3."}
    rows = rekeyed(block.rows, names | {".e_score_correction_bias": ".bias"})
    inner = rekeyed(block.dialects["megatron"].rows, {megatron.LAYER: _INNER})
    loaded = Dialect(block.rows) | block.dialects.get(LOADED, Dialect())
    return replace(block, rows=rows, dialects={LOADED: loaded, "megatron": Dialect(inner)})


_CHOICES = Row(f"{MLP}.gate.tid2eid", "token_experts", "vocab choice", dtype=INT64, kind=Kind.OTHER)
_HASHING = Block(
    [_CHOICES],
    dialects={"megatron": Dialect([replace(_CHOICES, key=f"{megatron.MLP}.router.tid2eid", dtype=INT32)])},
)
_CONNECTIONS = [_hyper_connection("attn", megatron.FIRST_HALF), _hyper_connection("ffn", megatron.SECOND_HALF)]


def _prediction(layer: Sequence[Block], dim: int) -> Block:
    rows = (
        Row(f"{LAYER}.enorm.weight",  "embed_norm.weight",  "dim"),
        Row(f"{LAYER}.hnorm.weight",  "hidden_norm.weight", "dim"),
        Row(f"{LAYER}.norm.weight",   "final_norm.weight",  "dim"),
        Row(f"{LAYER}.e_proj.weight", "e_proj.weight",      "dim hidden"),
        Row(f"{LAYER}.h_proj.weight", "h_proj.weight",      "dim hidden"),
    )  # fmt: skip
    joins = Block(dialects={"megatron": Dialect([replace(row, key=f"mtp.layers.0.{row.part}") for row in rows[3:]])})
    return prediction_layer(0, "mtp.0", [*layer, joins, _stream_head(LAYER, "mtp.layers.0")], rows, dim)


def _sizes(config: Config) -> dict[str, int]:
    heads, channels = size_field(config, "num_attention_heads"), size_field(config, "head_dim")
    streams, groups = size_field(config, own.STREAMS.name), size_field(config, own.OUT_GROUPS.name)
    return {
        "head": heads,
        "channel": channels,
        "q_rank": size_field(config, "q_lora_rank"),
        "out_rank": groups * size_field(config, own.OUT_RANK.name),
        "group_channel": heads * channels // groups,
        "index_head": size_field(config, "index_n_heads"),
        "index_channel": size_field(config, "index_head_dim"),
        "sparse": own.SPARSE,
        "heavy": own.HEAVY,
        "overlap": 2,
        "stream": streams,
        "mixed_stream": streams,
        "mix": (2 + streams) * streams,
        "choice": size_field(config, "num_experts_per_tok"),
    }


def _blocks(config: Config) -> list[Block]:
    config["n_routed_experts"] = expert_count(config, 256)
    ratios, hashed = own.ratios(config), own.hashed_layers(config)
    mixture = joined([experts(config), shared_expert(size_field(config, "moe_intermediate_size"))])
    layer, router = [_ATTENTION, *_CONNECTIONS, _as_released(mixture)], _as_released(corrected_router())
    blocks = [
        *layer,
        _as_released(_HASHING).on(range(hashed)),
        replace(router, rows=router.on(range(hashed, len(ratios))).rows),
        _stream_head("model", "decoder"),
    ]
    for ratio, compression in _COMPRESSION.items():
        blocks.append(joined(compression).on(number for number, its in enumerate(ratios) if its == ratio))
    if config.get("num_nextn_predict_layers"):
        blocks.append(_prediction([*layer, router], size_field(config, "hidden_size")))
    parts = [part for block in blocks for row in block.rows for part in row.parts]
    in_fp32 = [part for part in parts if "hc_" in part or part.endswith((".ape", ".attn_sink"))]
    settings: Values = {known.KV_HEADS: 1, known.LATENT: True}
    return [*blocks, Block(sizes=_sizes(config), full_precision=in_fp32, fields=own.CONFIG_FIELDS, settings=settings)]


_BRIDGE = "deepseek.deepseek_v4_config.DeepSeekV4"
_MEGATRON = InMegatron(
    fields=own.MEGATRON_FIELDS,
    needs_te=True,
    model_class=megatron.HYBRID,
    sole_class=True,
    irregular=True,
    whole_attention=True,
    older_names={".linear_o_group_proj": ".linear_o_group_proj.weight"},  # With Transformer Engine's own layer.
    bridge=megatron.Bridge(
        f"{_BRIDGE}ModelConfig",
        f"{_BRIDGE}ModelBuilder",
        f"{_BRIDGE}TransformerConfig",
        entries=lambda model, args: {"dsa_indexer_loss_coeff": 0.0, "dsa_kernel_backend": "none"},
    ),
)
_RELEASED = {"model.embed_tokens.": "embed.", "lm_head.": "head.", "model.": ""}
_SAVED_BY_TRANSFORMERS = {
    "lm_head.": "head.",
    "model.hc_head_": "model.hc_head.hc_",
    f"{LAYER}.attn.kv_norm.": f"{LAYER}.attn.norm.",
}

DEEPSEEK_V4 = decoder(
    "deepseek_v4",
    "DeepseekV4ForCausalLM",
    _blocks,
    {HF: Dialect(renames=_RELEASED), "megatron": _MEGATRON},
    others=[_SAVED_BY_TRANSFORMERS],
    asks_transformers=True,
    num_key_value_heads=1,
    head_dim=512,
    q_lora_rank=1024,
    o_groups=8,
    o_lora_rank=1024,
    moe_intermediate_size=2048,
    n_shared_experts=1,
    num_experts_per_tok=6,
    norm_topk_prob=True,
    routed_scaling_factor=1.5,
    scoring_func="sqrtsoftplus",
    topk_method="noaux_tc",
    swiglu_limit=10.0,
    sliding_window=128,
    index_n_heads=64,
    index_head_dim=128,
    index_topk=512,
    hc_mult=4,
    hc_sinkhorn_iters=20,
    rope_theta=1e4,
    compress_rope_theta=160000.0,
    rms_norm_eps=1e-6,
    hidden_act="silu",
    max_position_embeddings=1048576,
    num_nextn_predict_layers=1,
)
