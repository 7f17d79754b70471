"""Finds the tokenizer for a GGUF file: among the side files, or in the GGUF file that the weights come from."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from fastconv.errors import FastconvError, listed
from fastconv.formats.base import Option, Target, flag
from fastconv.formats.gguf.architecture import Architecture
from fastconv.formats.gguf.labels import GENERATION, NAME, generation_config, label_settings
from fastconv.formats.gguf.parts import settings_file
from fastconv.formats.gguf.tokenizer.models import Listing
from fastconv.formats.gguf.tokenizer.rebuild import Embedded
from fastconv.formats.gguf.tokenizer.saved import JSON, SavedTokenizer, refusing_malformed, vocabulary_file
from fastconv.formats.gguf.tokenizer.settings import PREFIX, SPACE_ONLY_FIRST, settings_for, swallows_spaces
from fastconv.formats.gguf.tokenizer.special import further_stops
from fastconv.formats.gguf.tokenizer.templates import TEMPLATE, template_settings
from fastconv.formats.gguf.tokenizer.vocabulary import Settings, Vocabulary
from fastconv.formats.side_files import side_files
from fastconv.io.gguf import read_gguf
from fastconv.io.location import Location
from fastconv.io.view import File
from fastconv.notes import Risk
from fastconv.planning.inputs import input_files
from fastconv.planning.layout import Rank
from fastconv.planning.model import Config


def _pre_name(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]{1,64}", value, re.ASCII):
        raise ValueError("a name such as llama-bpe")
    return value


TOKENIZER_OPTIONS = (
    Option("pre", None, "llama.cpp's name for the pre-tokenizer, if it is not recognised", _pre_name, reading=False),
    Option("no_vocab", False, "write no tokenizer; llama.cpp then takes only token ids", flag, reading=False),
)


def tokenizer_settings(target: Target, config: Config, architecture: Architecture) -> Settings:
    """With the labels, since llama.cpp tokenizes some models by their name."""
    stored = _source_settings(target)
    settings = _tokenizer(target, config, architecture, stored)
    stored.pop(SPACE_ONLY_FIRST, None)
    return settings | label_settings(target, stored, swallows_spaces(settings))


def _tokenizer(target: Target, config: Config, architecture: Architecture, stored: Settings) -> Settings:
    if target.options["no_vocab"]:
        return {f"{PREFIX}model": "no_vocab"}
    files = {file.name: file.source for file in target.side_files if file.source}
    replaced = {name: path for name, path in files.items() if name in target.notes.replaced}
    pre = target.options["pre"]
    origin = vocabulary_file(files)
    is_replaced = any(name.startswith("tokenizer") for name in replaced) or vocabulary_file(replaced)
    if stored and not (origin and is_replaced):
        return _passed_on(stored, replaced) | _new_stops(stored, target) | ({f"{PREFIX}pre": pre} if pre else {})
    if origin is None:
        raise FastconvError(
            f"a GGUF file holds its tokenizer, but there is no {JSON} and no SentencePiece model.\n  Name the folder "
            "or the model that has it with --tokenizer. With --opt no_vocab=true, llama.cpp takes only token ids."
        )
    stops = generation_config(target).get("eos_token_id", config.get("eos_token_id"))
    with refusing_malformed(origin):
        vocabulary = Vocabulary(config["vocab_size"], origin)
        listing = Listing(SavedTokenizer(files, origin), vocabulary, architecture, pre, target.notes)
        settings = settings_for(listing, config, stops)
        if vocabulary_file(replaced):
            _check_keeps_added_tokens(target, vocabulary)
    return settings


def _check_keeps_added_tokens(target: Target, vocabulary: Vocabulary) -> None:
    """A base's tokenizer lacks those that a fine-tune added, and their rows would become fillers."""
    if target.source_folder is None:
        return
    own = {file.name: target.source_folder / file.name for file in side_files(target.source_folder)}
    if (origin := vocabulary_file(own)) is None:
        return
    try:
        with refusing_malformed(origin):
            added = SavedTokenizer(own, origin).added()
    except FastconvError:  # It may be replaced because it is damaged.
        return
    lost = {token.text for token in added if vocabulary.has_id(token.id) and not vocabulary.texts[token.id]}
    if lost:
        target.notes.refuse_unless_accepted(
            Risk.LOST_SETTINGS,
            f"{vocabulary.origin} lacks {listed(sorted(lost))}, which the model's own tokenizer adds. Leave out "
            "--tokenizer, or name one that has them.",
        )


def _source_settings(target: Target) -> Settings:
    """Those of the GGUF file that the weights come from, if they do."""
    source = settings_file(input_files(target.outputs[Rank()]))
    return read_gguf(File.at(source)).settings if source else {}


def _new_stops(stored: Settings, target: Target) -> Settings:
    """Those that an adapter or --tokenizer brings to a GGUF source."""
    embedded = Embedded(stored)
    if GENERATION not in target.notes.replaced or "tokens" not in embedded.own:
        return {}
    with refusing_malformed("the source"):
        vocabulary = Vocabulary(len(embedded.texts), "the source")
        vocabulary.texts = embedded.texts
        stops = further_stops(generation_config(target).get("eos_token_id"), embedded.own, vocabulary, target.notes)
    return {PREFIX + key: id for key, id in stops.items()}


def _passed_on(stored: Settings, replaced: Mapping[str, Location]) -> Settings:
    labels = (NAME, SPACE_ONLY_FIRST)
    settings = {key: value for key, value in stored.items() if key.startswith("tokenizer.") or key in labels}
    with refusing_malformed("the new chat template"):
        templates = template_settings(replaced)
    if templates:
        settings = {key: value for key, value in settings.items() if not key.startswith(TEMPLATE)}
    return settings | templates
