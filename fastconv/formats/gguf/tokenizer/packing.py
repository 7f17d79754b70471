"""The `tokenizer.*` settings of a GGUF file: made from the side files, or taken from a source that is one too."""

from __future__ import annotations

from collections.abc import Mapping

from fastconv.errors import FastconvError, listed
from fastconv.families.dialects import InGguf
from fastconv.formats.base import Option, Target, flag, matching
from fastconv.formats.gguf.labels import (
    GENERATION,
    NAME,
    PHI3_NAME,
    SPACE_ONLY_FIRST,
    generation_config,
    label_settings,
    swallows_spaces,
)
from fastconv.formats.gguf.parts import Metadata
from fastconv.formats.gguf.tokenizer.models import BYTE_LEVEL, PIECES, WORD_PIECES, Listing
from fastconv.formats.gguf.tokenizer.plain_files import TEKKEN
from fastconv.formats.gguf.tokenizer.rebuild import Embedded
from fastconv.formats.gguf.tokenizer.saved import JSON, SavedTokenizer, refusing_malformed, vocabulary_file
from fastconv.formats.gguf.tokenizer.special import around_word_pieces, further_stops, special_tokens
from fastconv.formats.gguf.tokenizer.templates import TEMPLATE, template_settings
from fastconv.formats.gguf.tokenizer.vocabulary import KEEP_SPACES, PREFIX, Vocabulary
from fastconv.formats.side_files import side_files
from fastconv.io.gguf import Array
from fastconv.io.location import Location
from fastconv.notes import Risk
from fastconv.planning.model import Config

_PHI3_TOKENS = (*KEEP_SPACES, "</s>")
_PRE_NAME = matching(r"[A-Za-z0-9_.-]{1,64}", "a name such as llama-bpe")
TOKENIZER_OPTIONS = (
    Option("pre", None, "llama.cpp's name for the pre-tokenizer, if it is not recognised", _PRE_NAME, reading=False),
    Option("no_vocab", False, "write no tokenizer; llama.cpp then takes only token ids", flag, reading=False),
)


def tokenizer_settings(target: Target, config: Config, architecture: InGguf, stored: Metadata) -> Metadata:
    """With the labels, since llama.cpp tokenizes some models by their name. `stored` are those of a GGUF source."""
    settings = _tokenizer(target, config, architecture, stored)
    return settings | label_settings(target, stored, swallows_spaces(settings))


def _tokenizer(target: Target, config: Config, architecture: InGguf, stored: Metadata) -> Metadata:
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
        settings = _from_files(listing, config, stops)
        if vocabulary_file(replaced):
            _check_keeps_added_tokens(target, vocabulary)
    return settings


def _from_files(listing: Listing, config: Config, stops: object) -> Metadata:
    """stops: The `eos_token_id` that the model generates with."""
    saved, vocabulary = listing.saved, listing.vocabulary
    own = listing.settings()
    own |= {"tokens": Array.of_texts(vocabulary.filled_texts()), "token_type": Array.of_integers(vocabulary.kinds)}
    own |= special_tokens(saved, vocabulary, config)
    if own["model"] == WORD_PIECES:
        own |= around_word_pieces(own, saved, vocabulary) | {"token_type_count": config.get("type_vocab_size", 2)}
    else:
        own |= further_stops(stops, own, vocabulary, listing.notes)
    if own["model"] == BYTE_LEVEL and isinstance(saved.config.get("add_prefix_space"), bool):
        own["add_space_prefix"] = saved.config["add_prefix_space"]
    if isinstance(saved.config.get("clean_up_tokenization_spaces"), bool):
        own["clean_spaces"] = saved.config["clean_up_tokenization_spaces"]
    settings = {PREFIX + key: value for key, value in own.items()}
    if own["model"] == PIECES and own["add_space_prefix"] and saved.adds_space_only_first():
        settings[SPACE_ONLY_FIRST] = True
        listing.notes.warnings.append(
            "llama.cpp puts a space after every special token, and this tokenizer only before a whole text. To "
            "serve chats without it, pass llama.cpp --override-kv tokenizer.ggml.add_space_prefix=bool:false."
        )
    templates = template_settings(saved.files)
    if saved.origin.name == TEKKEN and not templates:
        listing.notes.warnings.append(
            f"{TEKKEN} has no chat template, so llama.cpp would chat with another model's. To add one, name a folder "
            "with a chat_template.jinja with --tokenizer."
        )
    return settings | _name(listing) | templates


def _name(listing: Listing) -> Metadata:
    added = listing.saved.added()
    is_phi3 = any(token.strips_right for token in added) and set(_PHI3_TOKENS) <= set(listing.vocabulary.texts)
    lost = sorted({token.text for token in added if token.strips_left or (token.strips_right and not is_phi3)})
    if lost:
        listing.notes.warnings.append(
            f"{listed(lost)} swallow the spaces beside them, which llama.cpp keeps as tokens."
        )
    return {NAME: PHI3_NAME} if is_phi3 else {}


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


def _new_stops(stored: Metadata, target: Target) -> Metadata:
    """Those that an adapter or --tokenizer brings to a GGUF source."""
    embedded = Embedded(stored)
    if GENERATION not in target.notes.replaced or "tokens" not in embedded.own:
        return {}
    with refusing_malformed("the source"):
        vocabulary = Vocabulary(len(embedded.texts), "the source")
        vocabulary.texts = embedded.texts
        stops = further_stops(generation_config(target).get("eos_token_id"), embedded.own, vocabulary, target.notes)
    return {PREFIX + key: id for key, id in stops.items()}


def _passed_on(stored: Metadata, replaced: Mapping[str, Location]) -> Metadata:
    labels = (NAME, SPACE_ONLY_FIRST)
    settings = {key: value for key, value in stored.items() if key.startswith("tokenizer.") or key in labels}
    with refusing_malformed("the new chat template"):
        templates = template_settings(replaced)
    if templates:
        settings = {key: value for key, value in settings.items() if not key.startswith(TEMPLATE)}
    return settings | templates
