"""Makes a family of models that wrap a language model and a vision tower, each with a config of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fastconv.errors import FastconvError, naming
from fastconv.families.base import Family
from fastconv.families.blocks.block import Block, joined
from fastconv.families.blocks.towers import Carried
from fastconv.families.decoder import SAMPLE, Decoder, assemble
from fastconv.families.dialects import LOADED, InGguf
from fastconv.planning.dialect import Dialect
from fastconv.planning.infer_sizes import Headers
from fastconv.planning.model import HF, Config, Model
from fastconv.settings.checks import flag_field

Renames = Mapping[str, str]

# Where the language model's tensors may lie.
OUTSIDE: Renames = {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."}
INSIDE: Renames = {"model.": "model.language_model."}

_TIED = "tie_word_embeddings"
_OUTER = ("model_type", "vision_config")


@dataclass
class Multimodal(Family):
    """Its config is written as it came, but for a statement of whether the head is tied.

    Its name is its `model_type`, and its `sample` need give only what differs from `SAMPLE`.

    decoders: The language models that it may wrap. The first serves unless `text_config` names another.
    tower: Lists the blocks beside the language model. It is given the whole config, in which `text_config` is spelled
        out, and its `vision_config`.
    released, loaded: The renames that give the keys in its files, and those in a model that transformers has loaded.
    others: Those of any other spelling that transformers reads.
    """

    decoders: Sequence[Decoder]
    tower: Callable[[Config, Config], Sequence[Block]] | Carried
    released: Renames
    loaded: Renames
    others: Sequence[Renames] = ()

    def __post_init__(self) -> None:
        self.model_types = (self.name,)
        given = self.sample or {}
        self.sample = given | {"model_type": self.name, "text_config": SAMPLE | given.get("text_config", {})}

    def describe(self, config: Config, origin: object, headers: Headers) -> Model:
        with naming(origin):
            return self._model(config, headers)

    def _model(self, config: Config, headers: Headers) -> Model:
        # Early releases of Qwen's keep the language model's settings at the top.
        text = _nested(config, "text_config") or {name: config[name] for name in config if name not in _OUTER}
        if _TIED in config:
            text = text | {_TIED: config[_TIED]}
        decoder = self._decoder(text)
        text, language_model = decoder.compose(text)
        names = {HF: self.released, LOADED: self.loaded, "vllm": OUTSIDE}
        renaming = Block(dialects={format: Dialect(renames=renames) for format, renames in names.items()})
        text_family = Block(dialects={"gguf": InGguf(text_family=decoder.model_types[0])})
        whole = joined([text_family, language_model, *self._tower(config | {"text_config": text}, headers), renaming])
        config = config | {_TIED: flag_field(text, _TIED)}
        return assemble(self.name, config, whole, decoder.asks_transformers, text, self.others)

    def _tower(self, config: Config, headers: Headers) -> Sequence[Block]:
        if isinstance(self.tower, Carried):
            return [self.tower.block(headers)]
        return self.tower(config, _nested(config, "vision_config"))

    def _decoder(self, text: Config) -> Decoder:
        kind = text.get("model_type", self.name)
        if kind == self.name:
            return self.decoders[0]
        for decoder in self.decoders:
            if decoder.name == kind:
                return decoder
        raise FastconvError(f"fastconv has no table for a {self.name} model around a {kind} one.")


def _nested(config: Config, name: str) -> Config:
    nested = config.get(name) or {}
    if not isinstance(nested, dict):
        raise FastconvError(f"{name} must be an object, not {nested!r}.")
    return nested
