"""The tokens that have a role: those put around a text, and those at which the model stops."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from fastconv.errors import FastconvError, listed
from fastconv.formats.gguf.parts import Metadata
from fastconv.formats.gguf.tokenizer.saved import SavedTokenizer
from fastconv.formats.gguf.tokenizer.splitting import steps_of
from fastconv.formats.gguf.tokenizer.vocabulary import Vocabulary
from fastconv.io.gguf import Value
from fastconv.notes import Notes, Risk
from fastconv.planning.model import Config

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}  # Sic.
# llama.cpp stops at the tokens under these keys, and at the names below. It has no other use for the last key.
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id", "fim_pad_token_id")
_STOP_NAMES = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|endoftext|>", "<|end_of_text|>",
    "<end_of_turn>", "</s>", "<EOT>", "[EOT]", "[EOS]", "<eos>", "<turn|>", "<|tool_response>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
})  # fmt: skip


def named_stops(texts: Collection[str]) -> set[str]:
    """The tokens of a vocabulary at which llama.cpp stops for their names alone."""
    names = set(_STOP_NAMES.intersection(texts))
    if {"<|return|>", "<|call|>"} <= names:
        names.discard("<|end|>")
    if "<|tool_response>" in names:
        names.discard("</s>")
    return names


def special_tokens(saved: SavedTokenizer, vocabulary: Vocabulary, config: Config) -> Metadata:
    """Their ids, and whether a text gets one at either end."""
    settings: Metadata = {}
    for role, name in ROLES.items():
        if (id := _id_of(saved.text_of(role), config.get(f"{role}_token_id"), saved, vocabulary)) is not None:
            settings[f"{name}_token_id"] = id
        if role in ("bos", "eos") and isinstance(adds := saved.config.get(f"add_{role}_token"), bool):
            settings[f"add_{role}_token"] = adds
    processors = steps_of(saved.whole.get("post_processor"), "processors")
    adds_nothing: Metadata = {"add_bos_token": False, "add_eos_token": False}
    if any(processor["type"] == "ByteLevel" for processor in processors):
        settings |= adds_nothing
    for processor in processors:
        if processor["type"] != "ByteLevel":
            settings = adds_nothing | settings | _wrapping(processor, settings.get("eos_token_id"), vocabulary)
    return settings


def around_word_pieces(settings: Metadata, saved: SavedTokenizer, vocabulary: Vocabulary) -> Metadata:
    """llama.cpp always puts its BOS and its separator around these."""
    first, last = settings.get("bos_token_id"), settings.get("eos_token_id")
    if not saved.whole.get("post_processor"):
        first, last = vocabulary.id_of(saved.text_of("cls")), vocabulary.id_of(saved.text_of("sep"))
    elif not (settings["add_bos_token"] and settings["add_eos_token"]):
        first = None
    if first is None or last is None:
        raise FastconvError(
            f"{saved.origin}: llama.cpp puts a token at each end of WordPiece's text, and this does not."
        )
    ids: Metadata = {"bos_token_id": first, "eos_token_id": last, "seperator_token_id": last}
    return ids | {"add_bos_token": True, "add_eos_token": True, "add_sep_token": True}


def further_stops(stated: Any, settings: Metadata, vocabulary: Vocabulary, notes: Notes) -> Metadata:
    """Keys for those of a generation config's `eos_token_id` at which llama.cpp would not stop yet."""
    ids = [id for id in (stated if isinstance(stated, list) else [stated]) if vocabulary.has_id(id)]
    if missing := [str(id) for id in ids if not vocabulary.texts[id]]:
        notes.refuse_unless_accepted(
            Risk.LOST_SETTINGS,
            f"{vocabulary.origin}: the model stops at token {listed(missing)}, which this tokenizer lacks. Use the "
            "tokenizer that the model was trained with.",
        )
    taken, named = [settings.get(key) for key in STOP_KEYS], named_stops(vocabulary.texts)
    if "eos_token_id" not in settings:
        named = set()  # llama.cpp would take an arbitrary token for it.
    further = [id for id in dict.fromkeys(ids) if id not in taken and vocabulary.texts[id] not in named]
    free = [key for key in STOP_KEYS if key not in settings]
    if lost := [vocabulary.texts[id] for id in further[len(free) :]]:
        notes.refuse_unless_accepted(
            Risk.LOST_SETTINGS,
            f"a GGUF file has room for {len(STOP_KEYS)} stop tokens, so llama.cpp would not stop at {listed(lost)}.",
        )
    return dict(zip(free, further, strict=False))


def _id_of(text: str | None, stated: object, saved: SavedTokenizer, vocabulary: Vocabulary) -> int | None:
    candidates: list[Any] = [token.id for token in saved.built_in() if token.text == text]
    candidates += [stated, vocabulary.id_of(text), *(stated if isinstance(stated, list) else ())]
    return next(filter(vocabulary.has_id, candidates), None)


def _sides(processor: Mapping[str, Any]) -> list[list[int]]:
    if processor["type"] in ("BertProcessing", "RobertaProcessing"):
        return [[processor["cls"][1]], [processor["sep"][1]]]
    sides: list[list[int]] = [[]]
    for item in processor["single"] if processor["type"] == "TemplateProcessing" else ():
        if "Sequence" in item:
            sides.append([])
        else:
            sides[-1] += processor["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    return sides


def _wrapping(processor: Mapping[str, Any], eos: Value | None, vocabulary: Vocabulary) -> Metadata:
    """What a template puts around a text. llama.cpp can put its BOS before it, and its EOS after."""
    sides = _sides(processor)
    if len(sides) != 2 or any(len(ids) > 1 or not all(map(vocabulary.has_id, ids)) for ids in sides):
        raise FastconvError(
            f"{vocabulary.origin}: llama.cpp can put one of the model's tokens at each end of a text, "
            "which is not what this tokenizer's post_processor does."
        )
    before, after = sides
    settings: Metadata = {"add_sep_token": False}
    if before:
        settings |= {"add_bos_token": True, "bos_token_id": before[0]}
    if after:
        settings |= {"add_eos_token": True, "eos_token_id": after[0]}
    if after and eos not in (None, after[0]):
        settings["eot_token_id"] = eos  # So that it still ends an answer.
    return settings
