"""Makes a family of language models from a function that lists a config's blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import fields as dataclass_fields
from typing import Any

from fastconv.errors import naming
from fastconv.families.base import Family
from fastconv.families.blocks.block import Block, joined
from fastconv.families.dialects import LOADED
from fastconv.limits import MAX_HIDDEN_SIZE, MAX_LAYERS
from fastconv.planning.dialect import Dialect
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import EMBED, HEAD, HF, Config, Model, Spellings
from fastconv.planning.table import Drop, Kind, Row, Table
from fastconv.settings import known
from fastconv.settings.checks import flag_field, number_field, size_field, with_defaults
from fastconv.settings.fields import Field, Fields, Statement, named
from fastconv.settings.rope import with_both_rope_spellings

# Given a copy of the config, in which it may spell out what it derives.
Blocks = Callable[[Config], Sequence[Block]]
# Given a config and the family's usual base, returns the config with its rope spelled out.
RopeSpelling = Callable[[Config, float], Config]
Renamings = Sequence[Mapping[str, str]]

SAMPLE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 32,
    "num_hidden_layers": 8,
    "vocab_size": 256,
}
_FIELDS = (
    *named(known.WIDTH, known.VOCABULARY, known.TIED, known.CONTEXT, known.EPSILON, known.MLP_WIDTH),
    *named(known.FIRST_TOKEN, known.END_TOKENS, known.PAD_TOKEN, quiet=True),
    Field("attention_bias mlp_bias"),  # The tensors show whether they are heeded.
)
_ROPE_BUFFERS = ("inv_freq", "original_inv_freq", "cos_cached", "sin_cached", "_cos_cached", "_sin_cached")
_DROPS = (
    *(Drop(f"*.rotary_emb.{name}", "follows from the rope settings") for name in _ROPE_BUFFERS),
    *(Drop(f"*.self_attn.{name}", "a causal mask") for name in ("bias", "masked_bias")),
    Drop("*.causal_mask", "a causal mask"),
    Drop("*.position_ids", "follows from the number of positions"),
)


@dataclass
class Decoder(Family):
    """An embedding, layers made of `blocks`, a norm and a head.

    The config's `num_hidden_layers` counts the layers, unless a block gives the size of `layer`. Its name is
    its `model_type` unless it lists others, and its `sample` need give only what differs from `SAMPLE`.

    theta, defaults: Those of the family's config class in transformers.
    rope: Spells out a config's rope settings, given `theta`. Without `theta` they are left as they are.
    fields: Those of its config that its blocks do not bring.
    others: The renames of any other spelling that transformers reads.
    asks_transformers: See `Model`. vLLM gets such a family through the plug-in, and has no rank files for it.
    """

    blocks: Blocks
    defaults: Mapping[str, Any]
    theta: float | None = None
    rope: RopeSpelling = with_both_rope_spellings
    fields: Fields = ()
    others: Renamings = ()
    asks_transformers: bool = False

    def __post_init__(self) -> None:
        self.model_types = self.model_types or (self.name,)
        self.defaults = {"tie_word_embeddings": False, **self.defaults}
        self.sample = SAMPLE | (self.sample or {}) | {"model_type": self.model_types[0]}

    def describe(self, config: Config, origin: object, headers: Headers) -> Model:
        with naming(origin):
            config, whole = self.compose(config)
            return assemble(self.name, config, whole, self.asks_transformers, others=self.others)

    def renamed(self, name: str, **defaults: Any) -> Decoder:
        """The same language model as a multimodal config names it, where it may have other `defaults`."""
        return replace(self, name=name, defaults={**self.defaults, **defaults})

    def compose(self, config: Config) -> tuple[Config, Block]:
        """The config with its defaults spelled out, and the whole model as one block."""
        config = with_defaults(config, self.defaults)
        if self.theta is not None:
            config = self.rope(config, self.theta)
        if "rms_norm_eps" in config:
            number_field(config, "rms_norm_eps")
        sizes = {"dim": size_field(config, "hidden_size", MAX_HIDDEN_SIZE), "vocab": size_field(config, "vocab_size")}
        if "num_hidden_layers" in config:  # Before any block lists its layers.
            size_field(config, "num_hidden_layers", MAX_LAYERS)
        layers = joined(self.blocks(config))
        fields = list(_FIELDS)
        if "layer" not in layers.sizes:
            sizes["layer"] = size_field(config, "num_hidden_layers", MAX_LAYERS)
            fields += named(known.LAYERS)
        ties = {HEAD: EMBED} if flag_field(config, "tie_word_embeddings") else {}
        first = Block(
            [Row("model.embed_tokens.weight", EMBED, "vocab dim", kind=Kind.EMBEDDING)], sizes, ties=ties, fields=fields
        )
        last = [
            Row("model.norm.weight", "final_norm.weight", "dim"),
            Row("lm_head.weight", HEAD, "vocab dim", unless_tied=True, kind=Kind.HEAD),
        ]
        return config, joined([first, layers, Block(last, dialects=self.dialects, fields=self.fields)])


def assemble(
    name: str, config: Config, whole: Block, asks_transformers: bool, text: Config | None = None, others: Renamings = ()
) -> Model:
    """`text` is the config of the language model inside, if it wraps one. For the rest, see `Decoder`."""
    dialects, plain = dict(whole.dialects), Table(whole.rows, _DROPS)
    saved, loaded = dialects.pop(HF, Dialect()), dialects.pop(LOADED, Dialect())
    if asks_transformers:  # Only its files are tabled, and not what transformers or vLLM make of them.
        refusal = f"vllm has no rank files for {name} models. Serve them with --load-format fastconv."
        dialects["vllm"] = Dialect(refusal=refusal)
    own = replace(saved, rows=()).applied(plain)  # With experts apart, as quantizers store them.
    further = [replace(saved, renames=renames).applied(plain) for renames in others]
    embedding = next(row for row in own.rows if row.part == EMBED)
    prefix = embedding.key.partition(".")[0] + "." if text is None else ""
    return Model(
        name,
        config,
        whole.sizes,
        own,
        whole.ties,
        prefix,
        spellings=Spellings(saved.applied(plain), loaded.applied(plain), [*further, own]),
        dialects=dialects,
        full_precision=whole.full_precision,
        optional=whole.optional,
        statement=Statement(text or config, whole.fields, {known.LAYERS: whole.sizes["layer"], **whole.settings}),
        asks_transformers=asks_transformers,
    )


def decoder(
    name: str, architecture: str, blocks: Blocks, dialects: Mapping[str, Dialect] | None = None, **keywords: Any
) -> Decoder:
    """A built-in family. Any of the `keywords` that is not a field of `Decoder` is a default of its config."""
    own = {one.name: keywords[one.name] for one in dataclass_fields(Decoder) if one.name in keywords}
    defaults = {key: value for key, value in keywords.items() if key not in own}
    return Decoder(name, blocks, defaults | {"architectures": [architecture]}, dialects=dialects or {}, **own)
