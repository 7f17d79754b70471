"""Nemotron-H and Nemotron 3: each layer is a norm and one mixer, which is Mamba, attention, an MLP or experts.

Its MLPs have no gate, and its attention no rope. Experts may work in a narrower space than the hidden state.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fastconv.errors import FastconvError
from fastconv.families.blocks import Block, Dialect, attention, corrected_router, experts, mlp, shared_expert
from fastconv.families.blocks.attention import ATTENTION, norm
from fastconv.families.blocks.block import LAYER, joined, projection
from fastconv.families.blocks.mamba import MAMBA, MIXER, mamba
from fastconv.families.blocks.mlp import MEGATRON_EXPERT, MLP, VLLM_SHARED, expert_count
from fastconv.families.blocks.prediction import around, prediction_layer
from fastconv.families.decoder import decoder
from fastconv.families.dialects import LOADED, InGguf, InMegatron, gguf, megatron
from fastconv.io.dtypes import FP32
from fastconv.limits import MAX_LAYERS
from fastconv.planning.model import HF, Config
from fastconv.planning.table import Kind, Row, rekeyed
from fastconv.settings import known
from fastconv.settings.checks import Entries, any_field, flag_field, size_field
from fastconv.settings.fields import Field, field, fixed, named, write_only
from fastconv.settings.values import Role, Setting, Settings, Values, by_layer

_PATTERN = Setting("hybrid_override_pattern", any_field, role=Role.SHOWN)
_PREDICTION_PATTERN = Setting("mtp_hybrid_override_pattern", any_field, role=Role.SHOWN)
_LATENT_WIDTH = known.size("moe_latent_size", None)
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


def _layer(norm_part: str, norm_in_megatron: str, mixer: Block) -> Block:
    first = norm(norm_part, "norm", "attn_norm", norm_in_megatron)
    return joined([first.amended(first.rows, {"vllm": Dialect(first.rows)}), mixer])


def _ungated(module: str, kind: str, bias: bool = False, names: Sequence[str] = ("up_proj", "down_proj")) -> list[Row]:
    """`kind` is what the names of its parts and of its width begin with."""
    up, down = names
    side = "expert_dim" if kind == "expert_" else "dim"
    return [
        *projection(f"{module}.{up}", f"{kind}up", f"[{kind}ffn]", side, bias),
        *projection(f"{module}.{down}", f"{kind}down", side, f"[{kind}ffn]", bias),
    ]


def _in_megatron(module: str, kind: str) -> list[Row]:
    return _ungated(module, kind, bias=True, names=("linear_fc1", "linear_fc2"))


def _mamba_layer(config: Config) -> Block:
    config.update({new: config[old] for old, new in _OLD_NAMES.items() if old in config})
    return _layer("mamba_norm", "norm", mamba(config))


def _attention_layer(config: Config) -> Block:
    usual = attention(config, rope=False)
    return _layer("attn_norm", "input_layernorm", replace(usual, rows=rekeyed(usual.rows, {ATTENTION: MIXER})))


def _mlp_layer(config: Config) -> Block:
    rows = _ungated(MIXER, "", flag_field(config, "mlp_bias"))
    dialects = {"vllm": Dialect(rows), "megatron": Dialect(_in_megatron(megatron.MLP, ""))}
    return _layer("mlp_norm", "pre_mlp_layernorm", mlp(config).amended(rows, dialects))


def _latent(down: str, up: str, bias: bool = False) -> list[Row]:
    """The projections into the width in which the routed experts work, and out of it."""
    return [
        *projection(down, "latent_in", "expert_dim", "dim", bias),
        *projection(up, "latent_out", "dim", "expert_dim", bias),
    ]


def _stacked(up: str, down: str) -> list[Row]:
    return [
        Row(up, "expert_up.weight", "expert [expert_ffn] expert_dim"),
        Row(down, "expert_down.weight", "expert expert_dim [expert_ffn]"),
    ]


_ROUTER = Row(f"{MIXER}.gate.weight", "router.weight", "route dim", kind=Kind.ROUTER)
_CORRECTION = Row(f"{MIXER}.gate.e_score_correction_bias", "router_correction", "route")
_VLLM_EXPERTS = (
    replace(_ROUTER, dtype=FP32),
    replace(_CORRECTION, key=f"{_EXPERTS}.routed_experts.e_score_correction_bias", dtype=FP32),
    *_stacked(f"{_EXPERTS}.routed_experts.w13_weight", f"{_EXPERTS}.routed_experts.w2_weight"),
    *_ungated(VLLM_SHARED, "shared_"),
    *_latent(f"{_EXPERTS}.routed_input_transform", f"{_EXPERTS}.routed_output_transform", bias=True),
)
_MEGATRON_EXPERTS = (
    *_latent(f"{megatron.MLP}.fc1_latent_proj", f"{megatron.MLP}.fc2_latent_proj"),
    *_in_megatron(MEGATRON_EXPERT, "expert_"),
    *_in_megatron(f"{megatron.MLP}.shared_experts", "shared_"),
)
_GGUF_EXPERTS = InGguf(
    [
        *_stacked(f"{gguf.LAYER}.ffn_up_exps.weight", f"{gguf.LAYER}.ffn_down_exps.weight"),
        *_latent(f"{gguf.LAYER}.ffn_latent_down", f"{gguf.LAYER}.ffn_latent_up"),
    ],
    fields=(*named(_LATENT_WIDTH), write_only("expert_shared_count", lambda _: 1)),
)


def _expert_layer(config: Config) -> Block:
    config["n_routed_experts"] = expert_count(config)
    bias, width = flag_field(config, "mlp_bias"), "moe_shared_expert_intermediate_size"
    rows = [
        _ROUTER,
        _CORRECTION,
        *_ungated(f"{_EXPERTS}.{{expert}}", "expert_"),
        *_ungated(f"{MIXER}.shared_experts", "shared_", bias),
    ]
    sizes: dict[str, int | str] = {"expert_dim": "dim"}
    if config.get(_LATENT_WIDTH.name) is not None:
        sizes["expert_dim"] = size_field(config, _LATENT_WIDTH.name)
        rows += _latent(f"{MIXER}.fc1_latent_proj", f"{MIXER}.fc2_latent_proj", bias)
    own = Block(sizes=sizes, fields=[field(width, known.SHARED_WIDTH), *named(_LATENT_WIDTH)])
    usual = joined([shared_expert(size_field(config, width)), experts(config), corrected_router(), own])
    dialects = {
        LOADED: Dialect(_stacked(f"{_EXPERTS}.up_proj", f"{_EXPERTS}.down_proj")),
        "vllm": Dialect(_VLLM_EXPERTS, refusal="" if config.get("n_shared_experts", 1) == 1 else _ONE_SHARED),
        "megatron": Dialect(_MEGATRON_EXPERTS),
        "gguf": _GGUF_EXPERTS,
    }
    return _layer("moe_norm", "pre_mlp_layernorm", usual.amended(rows, dialects))


_LAYERS = {"M": _mamba_layer, "*": _attention_layer, "-": _mlp_layer, "E": _expert_layer}


def _prediction(config: Config, pattern: str) -> Block:
    """One prediction layer is several of these layers, with the join in the first and the last norm in the last."""
    if len(set(pattern)) < len(pattern):
        raise FastconvError("fastconv has no table for a prediction layer that has one kind of layer twice.")
    blocks = []
    for number, letter in enumerate(pattern):
        keys = {LAYER: f"mtp.layers.{number}", megatron.LAYER: f"mtp.layers.0.mtp_model_layer.layers.{number}"}
        blocks.append(_LAYERS[letter](config).with_rows(partial(rekeyed, replacements=keys)))
    first, last = "mtp.layers.0", f"mtp.layers.{len(pattern) - 1}"
    own = around(f"{first}.enorm", f"{first}.hnorm", f"{first}.eh_proj", f"{last}.final_layernorm")
    return prediction_layer(0, first, blocks, own, size_field(config, "hidden_size"))


def _blocks(config: Config) -> list[Block]:
    if flag_field(config, "tie_word_embeddings"):
        raise FastconvError("tie_word_embeddings is true, but neither transformers nor vLLM ties this family's head.")
    config.setdefault("head_dim", config.get("attention_head_dim", 128))
    pattern = _pattern(config)
    blocks = []
    for letter in dict.fromkeys(pattern):
        layers = [layer for layer, own in enumerate(pattern) if own == letter]
        blocks.append(_LAYERS[letter](config).on(layers))
    prediction = _pattern(config, "mtp_", "*E") if config.get("num_nextn_predict_layers") else None
    if prediction:
        blocks.append(_prediction(config, prediction))
    settings = {_PATTERN: pattern, _PREDICTION_PATTERN: prediction, _LATENT_WIDTH: config.get(_LATENT_WIDTH.name)}
    in_gguf = InGguf(name="nemotron_h_moe" if "E" in pattern else "nemotron_h")
    return [*blocks, Block(sizes={"layer": len(pattern)}, dialects={"gguf": in_gguf}, settings=settings)]


_FIELDS = (
    field("layer_norm_epsilon", known.EPSILON),
    field("mlp_hidden_act", known.ACTIVATION),
    write_only(_PATTERN.name, lambda settings: settings[_PATTERN]),
    Field(f"layers_block_type num_hidden_layers {_IDLE}"),
    *named(known.HEADS, known.KV_HEADS, known.HEAD_SIZE),  # Megatron wants them even without attention.
)
_KV_HEADS, _WIDTHS = "attention.head_count_kv", "feed_forward_length"


def _write_gguf_layers(settings: Settings) -> Entries:
    widths = {"-": known.MLP_WIDTH, "E": known.EXPERT_WIDTH}
    return {
        _KV_HEADS: [settings[known.KV_HEADS] if letter == "*" else 0 for letter in settings[_PATTERN]],
        _WIDTHS: [settings.values[widths[letter]] if letter in widths else 0 for letter in settings[_PATTERN]],
    }


def _read_gguf_layers(entries: Entries, settings: Settings) -> Values:
    """A layer with neither heads nor a width is a Mamba mixer. With experts, llama.cpp has no plain MLPs."""
    heads, widths = gguf.in_each_layer(entries, _KV_HEADS, settings), gguf.in_each_layer(entries, _WIDTHS, settings)
    letters = ["*" if count else "M" for count in heads]
    wide = "E" if entries.get("expert_count") else "-"
    letters = [wide if width else letter for width, letter in zip(widths, letters, strict=True)]
    return {
        _PATTERN: "".join(letters),
        known.KV_HEADS: max(heads),
        known.MLP_WIDTH: max(widths) or settings[known.WIDTH],
        known.SPARSE: by_layer(letter == "E" for letter in letters),
        MAMBA: by_layer(letter == "M" for letter in letters),
    }


_GGUF = InGguf(
    also_reads=("nemotron_h", "nemotron_h_moe"),
    rope=False,
    biases=("up", "down"),
    samples={False: {_PATTERN.name: "M-*"}},
    fields=(
        Field(
            f"{_KV_HEADS} {_WIDTHS}",
            _read_gguf_layers,
            _write_gguf_layers,
            (known.KV_HEADS, known.MLP_WIDTH, known.SPARSE),
        ),
        Field("rope.dimension_count rope.scaling.finetuned attention.layer_norm_epsilon"),  # It has no use for these.
        fixed(known.ACTIVATION, "relu2"),
    ),
)


def _read_activation(args: Entries, settings: Settings) -> Values:
    return {known.ACTIVATION: "relu2" if args["squared_relu"] else "another than relu2"}


def _rebuilt_config(args: Entries) -> Config:
    """A config has the sizes of experts even if no layer has any."""
    own = {
        "mtp_hybrid_override_pattern": args["mtp_hybrid_override_pattern"],
        "num_nextn_predict_layers": args["mtp_num_layers"] or 0,
        "n_routed_experts": args.get("num_experts"),
        "n_shared_experts": 1,
        "num_experts_per_tok": args.get("moe_router_topk"),
        "moe_intermediate_size": args.get("moe_ffn_hidden_size"),
        "moe_shared_expert_intermediate_size": args.get("moe_shared_expert_intermediate_size"),
        "moe_latent_size": args.get("moe_latent_size"),
        "routed_scaling_factor": args.get("moe_router_topk_scaling_factor"),
        "use_conv_bias": True,
    }
    return {name: value for name, value in own.items() if value is not None}


_SQUARED_RELU = {"swiglu": False, "squared_relu": True}
_MEGATRON = InMegatron(
    fields=(
        field("hybrid_layer_pattern", _PATTERN),
        *named(_PREDICTION_PATTERN, _LATENT_WIDTH, quiet=True),
        write_only("is_hybrid_model", lambda _: True),
        Field("swiglu squared_relu", _read_activation, lambda _: _SQUARED_RELU, [known.ACTIVATION]),
    ),
    fused_norms={"self_attention.linear_qkv": "input_layernorm", "mlp.linear_fc1": "pre_mlp_layernorm"},
    needs_te=True,
    model_class=megatron.HYBRID,
    sole_class=True,
    whole_layers=True,
    irregular=True,
    config=_rebuilt_config,
)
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
        "gguf": _GGUF,
        "megatron": _MEGATRON,
    },
    fields=_FIELDS,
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
