"""Turns a tokenizer's files into the `tokenizer.*` settings of a GGUF file."""

from __future__ import annotations

from fastconv.errors import listed
from fastconv.formats.gguf.labels import NAME, PHI3_NAME, SWALLOWING_NAME
from fastconv.formats.gguf.tokenizer.models import BYTE_LEVEL, PIECES, WORD_PIECES, Listing
from fastconv.formats.gguf.tokenizer.plain_files import TEKKEN
from fastconv.formats.gguf.tokenizer.special import around_word_pieces, further_stops, special_tokens
from fastconv.formats.gguf.tokenizer.templates import template_settings
from fastconv.formats.gguf.tokenizer.vocabulary import Settings
from fastconv.io.gguf import Array
from fastconv.planning.model import Config

PREFIX = "tokenizer.ggml."
SPACE_ONLY_FIRST = "general.tokenizer.space_only_first"  # llama.cpp has no such key. It serves the way back.
# llama.cpp lets special tokens swallow the spaces after them only in a model named Phi-3, which must have these.
KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")
_PHI3_TOKENS = (*KEEP_SPACES, "</s>")


def settings_for(listing: Listing, config: Config, stops: object) -> Settings:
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


def swallows_spaces(settings: Settings) -> bool:
    found = SWALLOWING_NAME.search(str(settings.get(NAME, "")))
    return bool(found and found[1])


def _name(listing: Listing) -> Settings:
    added = listing.saved.added()
    is_phi3 = any(token.strips_right for token in added) and set(_PHI3_TOKENS) <= set(listing.vocabulary.texts)
    lost = sorted({token.text for token in added if token.strips_left or (token.strips_right and not is_phi3)})
    if lost:
        listing.notes.warnings.append(
            f"{listed(lost)} swallow the spaces beside them, which llama.cpp keeps as tokens."
        )
    return {NAME: PHI3_NAME} if is_phi3 else {}
