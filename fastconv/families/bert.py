"""BERT without a head, as embedding models are saved. Each layer's norms follow its two sums."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from fastconv.errors import naming
from fastconv.families import untabled
from fastconv.families.base import Family
from fastconv.families.blocks.block import Block
from fastconv.families.decoder import SAMPLE, assemble
from fastconv.families.dialects import InGguf, gguf
from fastconv.io.dtypes import FP32
from fastconv.limits import MAX_HIDDEN_SIZE, MAX_LAYERS
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import EMBED, HF, Config, Model
from fastconv.planning.table import Kind, Row, linear
from fastconv.settings import known
from fastconv.settings.checks import any_field, size_field, with_defaults
from fastconv.settings.fields import Field, field, fixed, named, write_only
from fastconv.settings.values import Setting

_LAYER, _CLASS = "encoder.layer.{layer}", "BertModel"
_WORDS = "embeddings.word_embeddings.weight"
# Each module's key, its name in GGUF, its part and its axes.
_MODULES = (
    ("embeddings.LayerNorm",                 "token_embd_norm",                 "embed_norm",     "dim", ""),
    (f"{_LAYER}.attention.self.query",       f"{gguf.LAYER}.attn_q",            "q",              "inner", "dim"),
    (f"{_LAYER}.attention.self.key",         f"{gguf.LAYER}.attn_k",            "k",              "inner", "dim"),
    (f"{_LAYER}.attention.self.value",       f"{gguf.LAYER}.attn_v",            "v",              "inner", "dim"),
    (f"{_LAYER}.attention.output.dense",     f"{gguf.LAYER}.attn_output",       "attn_out",       "dim", "inner"),
    (f"{_LAYER}.attention.output.LayerNorm", f"{gguf.LAYER}.attn_output_norm",  "attn_post_norm", "dim", ""),
    (f"{_LAYER}.intermediate.dense",         f"{gguf.LAYER}.ffn_up",            "up",             "ffn", "dim"),
    (f"{_LAYER}.output.dense",               f"{gguf.LAYER}.ffn_down",          "down",           "dim", "ffn"),
    (f"{_LAYER}.output.LayerNorm",           f"{gguf.LAYER}.layer_output_norm", "mlp_post_norm",  "dim", ""),
)  # fmt: skip
_ROWS = (
    Row(_WORDS,                                    EMBED,             "vocab dim",      kind=Kind.EMBEDDING),
    Row("embeddings.position_embeddings.weight",   "position.weight", "position dim",   kind=Kind.EMBEDDING),
    Row("embeddings.token_type_embeddings.weight", "type.weight",     "token_type dim", kind=Kind.EMBEDDING),
    *(row for key, _, part, rows, columns in _MODULES for row in linear(key, part, rows, columns)),
    *linear("pooler.dense", "pooler", "inner", "dim"),
)  # fmt: skip

_TYPES = known.size("type_vocab_size")
_POSITIONS = Setting("position_embedding_type", any_field, "absolute")
_FIELDS = (
    *named(known.WIDTH, known.VOCABULARY, known.CONTEXT, known.MLP_WIDTH, known.HEADS, known.LAYERS, _TYPES),
    *named(known.ACTIVATION, _POSITIONS),
    *named(known.PAD_TOKEN, quiet=True),
    field("layer_norm_eps", known.EPSILON),
    field("is_decoder", known.CAUSAL, default=False),
    Field("tie_word_embeddings attention_probs_dropout_prob hidden_dropout_prob"),
)
_GGUF = InGguf(
    (
        Row("position_embd.weight", "position.weight", "position dim", dtype=FP32),
        Row("token_types.weight", "type.weight", "token_type dim", dtype=FP32),
        *(row for _, key, part, rows, columns in _MODULES for row in linear(key, part, rows, columns)),
    ),
    name="bert",
    rope=False,
    biases=[part for _, _, part, _, _ in _MODULES],
    fields=(
        Field(holds=(known.KV_HEADS, known.HEAD_SIZE)),  # llama.cpp derives them.
        field("attention.layer_norm_epsilon", known.EPSILON),
        field("attention.causal", known.CAUSAL),
        fixed(known.ACTIVATION, "gelu"),
        write_only("tokenizer.ggml.token_type_count", lambda settings: settings[_TYPES]),
        gguf.shown(_TYPES, lambda shapes: prod(shapes.get("token_types.weight", ())[:-1])),
    ),
)
_DEFAULTS = {
    "architectures": [_CLASS],
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
}
_SIZES = {
    "vocab": "vocab_size",
    "ffn": "intermediate_size",
    "position": "max_position_embeddings",
    "token_type": "type_vocab_size",
}


class Bert(Family):
    def describe(self, config: Config, origin: object, headers: Headers) -> Model:
        if headers.table == HF and (config.get("architectures") != [_CLASS] or _WORDS not in headers.chunks[0]):
            # A class from the model's own code is simply unknown.
            return untabled.describe(config, headers, "" if "auto_map" in config else f"other than a {_CLASS}")
        config = with_defaults(config, _DEFAULTS)
        with naming(origin):
            width = size_field(config, "hidden_size", MAX_HIDDEN_SIZE)
            sizes = {"dim": width, "inner": width, "layer": size_field(config, "num_hidden_layers", MAX_LAYERS)}
            sizes |= {axis: size_field(config, name) for axis, name in _SIZES.items()}
        whole = Block(_ROWS, sizes, self.dialects, optional={"pooler.": "pooling in pretraining"}, fields=_FIELDS)
        return replace(assemble(self.name, config, whole, asks_transformers=True), prefix="")


BERT = Bert("bert", model_types=["bert"], dialects={"gguf": _GGUF}, sample=SAMPLE | {"model_type": "bert"})
