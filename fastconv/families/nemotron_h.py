"""Nemotron-H and Nemotron 3: each layer is a norm and one mixer, which is Mamba, attention, an MLP or experts.

Its MLPs have no gate, and its attention no rope. Experts may work in a narrower space than the hidden state.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families.blocks import Block, Dialect, attention, corrected_router, experts, megatron
from fastconv.families.blocks.attention import ATTENTION
from fastconv.families.blocks.block import LAYER, LOADED, joined, projection
from fastconv.families.blocks.mamba import MIXER, mamba
from fastconv.families.blocks.mlp import MLP, expert_count
from fastconv.families.blocks.prediction import JOIN, prediction_layer
from fastconv.families.decoder import decoder
from fastconv.families.nemotron_h_gguf import GGUF, in_gguf
from fastconv.families.nemotron_h_megatron import (
    LATENT_WIDTH,
    LETTERS,
    MEGATRON,
    PREDICTION_LETTERS,
    expert_rows,
    in_prediction_layer,
    mlp_rows,
)
from fastconv.io.dtypes import FP32
from fastconv.limits import MAX_LAYERS
from fastconv.planning.model import HF, Config
from fastconv.planning.table import Kind, Row
from fastconv.settings import known
from fastconv.settings.checks import Entries, flag_field, size_field
from fastconv.settings.fields import Field, field, named
from fastconv.settings.values import Settings

# Each kind of layer is a letter in the releases, and one of these words in what transformers saves.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
_OLD_NAMES = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
# The tensors show these, or only layers of some kind read them, or they serve to initialize and to choose kernels.
_IDLE = """
    mtp_layers_block_type mtp_hybrid_override_pattern num_nextn_predict_layers moe_latent_size n_shared_experts
    moe_shared_expert_intermediate_size moe_shared_expert_overlap chunk_size expand use_mamba_kernels num_logits_to_keep
    mamba_ssm_cache_dtype rescale_prenorm_residual residual_in_fp32 time_step_floor time_step_max time_step_min
    moe_intermediate_size n_routed_experts num_experts_per_tok n_group topk_group norm_topk_prob routed_scaling_factor
"""
_EXPERTS = f"{MIXER}.experts"
_ONE_SHARED = "vLLM multiplies the shared expert's width by n_shared_experts, and transformers does not. Set it to 1."


def _pattern(config: Config, prefix: str = "", default: str = "") -> str:
    words = config.get(f"{prefix}layers_block_type") or config.get(f"{prefix}layer_types")
    pattern = config.get(f"{prefix}hybrid_override_pattern", default)
    if isinstance(words, list):
        pattern = "".join(_LETTERS.get(str(word), "?") for word in words)
    if not isinstance(pattern, str) or not 0 < len(pattern) <= MAX_LAYERS or set(pattern) - set(_LETTERS.values()):
        raise FastconvError(f"{prefix}layers_block_type must give one of {', '.join(_LETTERS)} for each layer.")
    return pattern


def _norm(part: str, in_megatron: str) -> Block:
    row = Row(f"{LAYER}.norm.weight", f"{part}.weight", "dim")
    moved = replace(row, key=f"{megatron.LAYER}.{in_megatron}.weight")
    return Block([row], dialects={"vllm": Dialect([row]), megatron.PLAIN: Dialect([moved])})


def _plain_mlp(module: str, kind: str, bias: bool = False, side: str = "dim") -> list[Row]:
    """`kind` is what the names of its parts and of its width begin with."""
    return [
        *projection(f"{module}.up_proj", f"{kind}up", f"[{kind}ffn]", side, bias),
        *projection(f"{module}.down_proj", f"{kind}down", side, f"[{kind}ffn]", bias),
    ]


def _mamba_layer(config: Config) -> list[Block]:
    config.update({new: config[old] for old, new in _OLD_NAMES.items() if old in config})
    return [_norm("mamba_norm", "norm"), mamba(config)]


def _attention_layer(config: Config) -> list[Block]:
    block = attention(config, rope=False)
    rows = [replace(row, key=row.key.replace(ATTENTION, MIXER)) for row in block.rows]
    return [_norm("attn_norm", "input_layernorm"), replace(block, rows=rows)]


def _mlp_layer(config: Config) -> list[Block]:
    rows = _plain_mlp(MIXER, "", flag_field(config, "mlp_bias"))
    dialects = {"vllm": Dialect(rows), megatron.PLAIN: Dialect(mlp_rows(megatron.MLP, ""))}
    return [
        _norm("mlp_norm", "pre_mlp_layernorm"),
        Block(rows, {"ffn": size_field(config, "intermediate_size")}, dialects),
    ]


def _expert_layer(config: Config) -> list[Block]:
    config["n_routed_experts"] = expert_count(config)
    bias, is_latent = flag_field(config, "mlp_bias"), config.get("moe_latent_size") is not None
    side = "expert_dim" if is_latent else "dim"
    router = Row(f"{MIXER}.gate.weight", "router.weight", "route dim", kind=Kind.ROUTER)
    correction = Row(f"{MIXER}.gate.e_score_correction_bias", "router_correction", "route")
    rows = [
        router,
        correction,
        *_plain_mlp(f"{_EXPERTS}.{{expert}}", "expert_", side=side),
        *_plain_mlp(f"{MIXER}.shared_experts", "shared_", bias),
    ]
    loaded = [
        Row(f"{_EXPERTS}.up_proj", "expert_up.weight", f"expert expert_ffn {side}"),
        Row(f"{_EXPERTS}.down_proj", "expert_down.weight", f"expert {side} expert_ffn"),
    ]
    in_vllm = [
        replace(router, dtype=FP32),
        replace(correction, key=f"{_EXPERTS}.routed_experts.e_score_correction_bias", dtype=FP32),
        Row(f"{_EXPERTS}.routed_experts.w13_weight", "expert_up.weight", f"expert [expert_ffn] {side}"),
        Row(f"{_EXPERTS}.routed_experts.w2_weight", "expert_down.weight", f"expert {side} [expert_ffn]"),
        *_plain_mlp(f"{_EXPERTS}._shared_experts._layer", "shared_"),
    ]
    shared_width = size_field(config, "moe_shared_expert_intermediate_size")
    sizes = {"shared_ffn": shared_width}
    if is_latent:
        sizes["expert_dim"] = size_field(config, "moe_latent_size")
        rows += projection(f"{MIXER}.fc1_latent_proj", "latent_in", side, "dim", bias)
        rows += projection(f"{MIXER}.fc2_latent_proj", "latent_out", "dim", side, bias)
        in_vllm += projection(f"{_EXPERTS}.routed_input_transform", "latent_in", side, "dim", bias)
        in_vllm += projection(f"{_EXPERTS}.routed_output_transform", "latent_out", "dim", side, bias)
    refusal = "" if config.get("n_shared_experts", 1) == 1 else _ONE_SHARED
    usual = joined(
        [
            experts(config),
            corrected_router(),
            Block(sizes=sizes, fields=[field("moe_shared_expert_intermediate_size", known.SHARED_WIDTH)]),
        ]
    )
    dialects = {
        LOADED: Dialect(loaded),
        "vllm": Dialect(in_vllm, refusal=refusal),
        megatron.PLAIN: Dialect(expert_rows(side)),
    }
    fields = [*usual.fields, field("moe_shared_expert_intermediate_size", known.SHARED_WIDTH), *named(LATENT_WIDTH)]
    return [_norm("moe_norm", "pre_mlp_layernorm"), replace(usual, rows=rows, dialects=dialects, fields=fields)]


_LAYERS = {"M": _mamba_layer, "*": _attention_layer, "-": _mlp_layer, "E": _expert_layer}


def _prediction(config: Config) -> Block:
    """One prediction layer is several of these layers, with the join in the first and the last norm in the last."""
    pattern = _pattern(config, "mtp_", "*E")
    if len(set(pattern)) < len(pattern):
        raise FastconvError("fastconv has no table for a prediction layer that has one kind of layer twice.")
    blocks = []
    for number, letter in enumerate(pattern):
        layer = joined(_LAYERS[letter](config))

        def moved(rows: Sequence[Row], key: str = f"mtp.layers.{number}") -> list[Row]:
            return [replace(row, key=row.key.replace(LAYER, key)) for row in rows]

        loaded = moved(layer.dialects.get(LOADED, Dialect()).rows)
        dialects = {LOADED: Dialect(loaded), **in_prediction_layer(layer, number)}
        blocks.append(replace(layer, rows=moved(layer.rows), dialects=dialects))
    own = (
        Row("mtp.layers.0.enorm.weight", "embed_norm.weight", "dim"),
        Row("mtp.layers.0.hnorm.weight", "hidden_norm.weight", "dim"),
        Row("mtp.layers.0.eh_proj.weight", "join.weight", JOIN),
        Row(f"mtp.layers.{len(pattern) - 1}.final_layernorm.weight", "final_norm.weight", "dim"),
    )
    return prediction_layer(0, "mtp.layers.0", blocks, own, size_field(config, "hidden_size"))


def _write_pattern(settings: Settings) -> Entries:
    return {"hybrid_override_pattern": settings[LETTERS]}


def _blocks(config: Config) -> list[Block]:
    if flag_field(config, "tie_word_embeddings"):
        raise FastconvError("tie_word_embeddings is true, but neither transformers nor vLLM ties this family's head.")
    config.setdefault("head_dim", config.get("attention_head_dim", 128))
    pattern = _pattern(config)
    blocks = []
    for letter in dict.fromkeys(pattern):
        layers = [layer for layer, own in enumerate(pattern) if own == letter]
        blocks.append(joined(_LAYERS[letter](config)).on(layers))
    if config.get("num_nextn_predict_layers"):
        blocks.append(_prediction(config))
    fields = [
        field("layer_norm_epsilon", known.EPSILON),
        field("mlp_hidden_act", known.ACTIVATION),
        Field("layers_block_type hybrid_override_pattern num_hidden_layers", write=_write_pattern),
        Field(_IDLE),
        *named(known.HEADS, known.KV_HEADS, known.HEAD_SIZE),  # Megatron wants them even without attention.
    ]
    prediction = _pattern(config, "mtp_", "*E") if config.get("num_nextn_predict_layers") else None
    settings = {LETTERS: pattern, PREDICTION_LETTERS: prediction, LATENT_WIDTH: config.get("moe_latent_size")}
    gguf = in_gguf(pattern, has_latent=settings[LATENT_WIDTH] is not None)
    return [*blocks, Block(sizes={"layer": len(pattern)}, fields=fields, settings=settings), gguf]


_OUTER = {"model.embed_tokens.": "model.embeddings.", "model.norm.": "model.norm_f."}
_IN_VLLM = {f"{ATTENTION}.": f"{MIXER}.", f"{MLP}.": f"{MIXER}.", "model.norm.": "model.norm_f."}

NEMOTRON_H = decoder(
    "nemotron_h",
    "NemotronHForCausalLM",
    _blocks,
    {
        HF: Dialect(renames={**_OUTER, "model.": "backbone."}),
        LOADED: Dialect(renames=_OUTER),
        "vllm": Dialect(renames=_IN_VLLM),
        "gguf": GGUF,
        **MEGATRON,
    },
    sample={
        "hybrid_override_pattern": "MEM*MEME",
        "max_position_embeddings": 4096,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 64,
    },
    layer_norm_epsilon=1e-5,
    mlp_hidden_act="relu2",
    num_attention_heads=32,
    num_key_value_heads=8,
    mamba_num_heads=128,
    mamba_head_dim=64,
    n_groups=8,
    ssm_state_size=128,
    conv_kernel=4,
    use_conv_bias=True,
)
