"""Makes a family of language models from a function that lists a config's blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastconv.errors import FastconvError
from fastconv.families.base import Family
from fastconv.families.blocks.block import LOADED, Block, joined
from fastconv.families.config import flag_field, number_field, size_field, with_both_rope_spellings, with_defaults
from fastconv.limits import MAX_HIDDEN_SIZE, MAX_LAYERS
from fastconv.planning.dialect import Dialect, merged
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import EMBED, HEAD, HF, Config, Model, Spellings
from fastconv.planning.table import Drop, Row, Table

# Given a copy of the config, in which it may spell out what it derives.
Blocks = Callable[[Config], Sequence[Block]]

SAMPLE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 32,
    "num_hidden_layers": 8,
    "vocab_size": 256,
}
DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_ROPE_BUFFERS = ("inv_freq", "original_inv_freq", "cos_cached", "sin_cached", "_cos_cached", "_sin_cached")
_DROPS = (
    *(Drop(f"*.rotary_emb.{name}", "follows from the rope settings") for name in _ROPE_BUFFERS),
    *(Drop(f"*.self_attn.{name}", "a causal mask") for name in ("bias", "masked_bias")),
    Drop("*.causal_mask", "a causal mask"),
    Drop("*.position_ids", "follows from the number of positions"),
)


@dataclass(frozen=True)
class Decoder:
    """An embedding, layers made of `blocks`, a norm and a head.

    theta, defaults: Those of the family's config class in transformers.
    rope: Spells out a config's rope settings, given `theta`.
    others: The renames of any other spelling that transformers reads.
    """

    name: str
    blocks: Blocks
    theta: float
    defaults: Mapping[str, Any]
    dialects: Mapping[str, Dialect]
    rope: Callable[[Config, float], Config] = with_both_rope_spellings
    others: Sequence[Mapping[str, str]] = ()

    def __call__(self, config: Config, origin: object, headers: Headers) -> Model:
        try:
            config, whole = self.compose(config)
            saved = whole.dialects.get(HF, Dialect())
            return assemble(self.name, config, whole, others=[replace(saved, renames=names) for names in self.others])
        except FastconvError as error:
            raise FastconvError(f"{origin}: {error}") from None

    def compose(self, config: Config) -> tuple[Config, Block]:
        """The config with its defaults spelled out, and the whole model as one block."""
        config = self.rope(with_defaults(config, self.defaults), self.theta)
        number_field(config, "rms_norm_eps")
        sizes = {
            "dim": size_field(config, "hidden_size", MAX_HIDDEN_SIZE),
            "layer": size_field(config, "num_hidden_layers", MAX_LAYERS),
            "vocab": size_field(config, "vocab_size"),
        }
        ties = {HEAD: EMBED} if flag_field(config, "tie_word_embeddings") else {}
        first = Block([Row("model.embed_tokens.weight", EMBED, "vocab dim")], sizes, ties=ties)
        last = [
            Row("model.norm.weight", "final_norm.weight", "dim"),
            Row("lm_head.weight", HEAD, "vocab dim", unless_tied=True),
        ]
        return config, joined([first, *self.blocks(config), Block(last, dialects=self.dialects)])


def assemble(name: str, config: Config, whole: Block, prefix: str = "model.", others: Sequence[Dialect] = ()) -> Model:
    """`others` are further ways in which transformers may have stored it."""
    dialects, plain = dict(whole.dialects), Table(whole.rows, _DROPS)
    saved, loaded = dialects.pop(HF, Dialect()), dialects.pop(LOADED, Dialect())
    own = replace(saved, rows=()).applied(plain)  # With experts apart, as quantizers store them.
    return Model(
        name,
        config,
        whole.sizes,
        own,
        whole.ties,
        prefix,
        spellings=Spellings(
            saved.applied(plain), loaded.applied(plain), [*(other.applied(plain) for other in others), own]
        ),
        dialects=dialects,
        features=whole.features,
        full_precision=whole.full_precision,
        optional=whole.optional,
    )


def decoder(
    name: str,
    architecture: str,
    blocks: Blocks,
    dialects: Mapping[str, Dialect] | None = None,
    *,
    theta: float = 1e4,
    rope: Callable[[Config, float], Config] = with_both_rope_spellings,
    others: Sequence[Mapping[str, str]] = (),
    sample: Config | None = None,
    exhaustive: bool = False,
    **defaults: Any,
) -> Family:
    """`name` is its `model_type`. See `Decoder` and `Family` for the rest."""
    defaults = {"architectures": [architecture], **DEFAULTS, **defaults}
    dialects = merged(dialects or {})
    describe = Decoder(name, blocks, theta, defaults, dialects, rope, others)
    sample = SAMPLE | (sample or {}) | {"model_type": name}
    return Family(name, (name,), describe, dialects, sample=sample, exhaustive=exhaustive)
