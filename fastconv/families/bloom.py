"""BLOOM: LayerNorm and biases throughout, ALiBi instead of rotary, and an MLP with no gate."""

from __future__ import annotations

from fastconv.errors import FastconvError, naming
from fastconv.families.base import Family
from fastconv.families.blocks.attention import head_sizes
from fastconv.families.decoder import SAMPLE
from fastconv.families.dialects import InRtpLlm
from fastconv.limits import MAX_HIDDEN_SIZE, MAX_LAYERS
from fastconv.planning.dialect import Dialect
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import EMBED, HEAD, Config, Model
from fastconv.planning.table import Kind, Row, Table, linear, norm
from fastconv.settings import known
from fastconv.settings.checks import flag_field, number_field, size_field, with_defaults
from fastconv.settings.fields import Statement, fixed
from fastconv.settings.values import Setting, Values

_LAYER = "transformer.h.{layer}"
_ROWS = (
    Row("transformer.word_embeddings.weight", EMBED, "vocab dim", kind=Kind.EMBEDDING),
    *norm("transformer.word_embeddings_layernorm", "embed_norm"),
    *norm(f"{_LAYER}.input_layernorm", "attn_norm"),
    *linear(f"{_LAYER}.self_attention.query_key_value", "*", "(head (q: channel | k: channel | v: channel))", "dim"),
    *linear(f"{_LAYER}.self_attention.dense", "attn_out", "dim", "(head channel)"),
    *norm(f"{_LAYER}.post_attention_layernorm", "mlp_norm"),
    *linear(f"{_LAYER}.mlp.dense_h_to_4h", "plain_up", "ffn", "dim"),
    *linear(f"{_LAYER}.mlp.dense_4h_to_h", "plain_down", "dim", "ffn"),
    *norm("transformer.ln_f", "final_norm"),
    Row("lm_head.weight", HEAD, "vocab dim", unless_tied=True, kind=Kind.HEAD),
)
_DEFAULTS = {
    "architectures": ["BloomForCausalLM"],
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
    "apply_residual_connection_post_layernorm": False,
}
# The second spelling wins in transformers.
_SPELLINGS = {"hidden_size": "n_embed", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
_ALIBI = Setting("alibi", flag_field, False)
_RTP_LLM = InRtpLlm(alibi=True, fields=[fixed(_ALIBI, True), fixed(known.EPSILON, 1e-5)])
_IGNORED_RESIDUAL = "RTP-LLM ignores apply_residual_connection_post_layernorm, and would compute another model."


class Bloom(Family):
    def describe(self, config: Config, origin: object, headers: Headers) -> Model:
        with naming(origin):
            return _model(config)


def _model(config: Config) -> Model:
    config = with_defaults(config, _DEFAULTS)
    config |= {name: config[other] for name, other in _SPELLINGS.items() if config.get(other) is not None}
    dim, heads = size_field(config, "hidden_size", MAX_HIDDEN_SIZE), size_field(config, "n_head")
    if dim % heads:
        raise FastconvError(f"{heads} attention heads cannot share a hidden_size of {dim}.")
    number_field(config, "layer_norm_epsilon")
    sizes = {
        "layer": size_field(config, "n_layer", MAX_LAYERS),
        "vocab": size_field(config, "vocab_size"),
        "dim": dim,
        "ffn": 4 * dim,
        **head_sizes(heads, heads, dim // heads),
    }
    ties = {HEAD: EMBED} if flag_field(config, "tie_word_embeddings") else {}
    rtp_llm = _RTP_LLM | Dialect(
        refusal=_IGNORED_RESIDUAL if config["apply_residual_connection_post_layernorm"] else ""
    )
    settings: Values = {known.LAYERS: sizes["layer"], known.EPSILON: config["layer_norm_epsilon"], _ALIBI: True}
    dialects, statement = {"rtp-llm": rtp_llm}, Statement({}, (), settings)
    return Model("bloom", config, sizes, Table(_ROWS), ties, "transformer.", dialects=dialects, statement=statement)


BLOOM = Bloom("bloom", model_types=["bloom"], sample=SAMPLE | {"model_type": "bloom"}, exhaustive=True)
