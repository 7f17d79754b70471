"""Chooses among llama.cpp's kinds of tokenizer, and lists a vocabulary as that kind reads it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from fastconv.errors import FastconvError, listed
from fastconv.families.dialects import InGguf
from fastconv.formats.gguf.parts import Metadata
from fastconv.formats.gguf.tokenizer.saved import SavedTokenizer, optional_json
from fastconv.formats.gguf.tokenizer.splitting import SPLITTINGS, Step, pre_tokenizer_name
from fastconv.formats.gguf.tokenizer.vocabulary import BYTE, SPACE_MARK, UNKNOWN, Added, Vocabulary
from fastconv.io.gguf import Array
from fastconv.io.location import Location
from fastconv.io.sentencepiece import read_sentencepiece
from fastconv.notes import Notes, Risk

BYTE_LEVEL, PIECES, MERGED_PIECES, WORD_PIECES = "gpt2", "llama", "gemma4", "bert"  # llama.cpp's names.

MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
ADDS_SPACE = {"type": "Prepend", "prepend": SPACE_MARK}
CONTINUES = "##"
COMPOSING = ("qwen2", "qwen35")  # Names that stand for NFC unless a file says otherwise, as older ones do not.

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# llama.cpp's parser of Gemma 4's thoughts and tool calls sees only tokens that are not marked as control tokens.
_PARSED = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}


@dataclass
class Listing:
    """Fills `vocabulary`. `pre` is the user's name for the pre-tokenizer."""

    saved: SavedTokenizer
    vocabulary: Vocabulary
    architecture: InGguf
    pre: str | None
    notes: Notes

    def settings(self) -> Metadata:
        saved = self.saved
        is_byte_level = any(step["type"] == "ByteLevel" for step in saved.pre_tokenizers())
        if self.pre and (saved.pieces or not is_byte_level):
            self.notes.remarks.append("--opt pre has no effect: only byte-level BPE has a named pre-tokenizer.")
        if saved.pieces:
            return self._scored_pieces(saved.pieces)
        model = saved.whole["model"]
        kind = model.get("type", "BPE" if "merges" in model else "WordPiece")
        if kind == "WordPiece":
            return self._word_pieces()
        if kind != "BPE" or not (is_byte_level or model.get("byte_fallback")):
            raise FastconvError(
                f"{saved.origin}: this is neither WordPiece nor BPE that can spell every byte, which llama.cpp needs."
                "\n  If it was made from a SentencePiece tokenizer.model, name the folder of that with --tokenizer."
            )
        self._lacks(name for name in ("continuing_subword_prefix", "end_of_word_suffix") if model.get(name))
        return self._byte_level() if is_byte_level else self._merged_pieces()

    def _lacks(self, steps: Iterable[str]) -> None:
        if names := sorted(set(steps)):
            self.notes.refuse_unless_accepted(
                Risk.LOST_SETTINGS,
                f"{self.saved.origin}: a GGUF file cannot hold this tokenizer's {listed(names)}, so llama.cpp would "
                "give other tokens.",
            )

    def _byte_level(self) -> Metadata:
        saved = self.saved
        name = self.pre or pre_tokenizer_name(saved.whole)
        if name is None:
            raise FastconvError(
                f"{saved.origin}: its pre_tokenizer is none of {', '.join(SPLITTINGS)}. With other rules than its own, "
                "a model silently gets other tokens.\n  If llama.cpp has a name for it, pass that with --opt pre=NAME."
            )
        normalizers = {step["type"] for step in saved.normalizers()}
        self._lacks(normalizers - {"NFC"})
        self.vocabulary.set_plain(saved.whole["model"]["vocab"])
        self.vocabulary.add(token.as_listed() for token in saved.added())
        merges = saved.merges()
        self._warn_of_departures(name, merges)
        settings: Metadata = {"model": BYTE_LEVEL, "pre": name, "merges": Array.of_texts(merges)}
        # Some names imply a BOS token, but this tokenizer adds one only if its files say so.
        settings["add_bos_token"] = False
        if "NFC" in normalizers or name in COMPOSING:
            settings["normalizer.nfc"] = "NFC" in normalizers
        return settings

    def _warn_of_departures(self, name: str, merges: list[str]) -> None:
        splitting = SPLITTINGS.get(name)
        if splitting is None:
            return
        if splitting.departure:
            self.notes.warnings.append(f"unlike this tokenizer, llama.cpp's {name} {splitting.departure}.")
        if splitting.skips_merges == bool(self.saved.whole["model"].get("ignore_merges")):
            return
        made = {merge.replace(" ", "") for merge in merges}
        if words := [text for text in self.vocabulary.normal_texts() if len(text) > 1 and text not in made]:
            self.notes.warnings.append(
                f"llama.cpp's {name} does not follow this tokenizer's ignore_merges, and gives other tokens for the "
                f"words that no merge makes: {listed(words)}."
            )

    def _scored_pieces(self, path: Location) -> Metadata:
        model, saved, vocabulary = read_sentencepiece(path), self.saved, self.vocabulary
        if not model.is_bpe:
            raise FastconvError(f"{path}: this model is not BPE, but llama.cpp would merge its pieces as if it were.")
        if saved.whole:  # transformers goes by that.
            self._lacks(step["type"] for step in saved.normalizers() if step not in (MARKS_SPACES, ADDS_SPACE))
        elif model.normalizes:
            self._lacks(["normalization of characters or spaces"])
        vocabulary.set_pieces(model)
        vocabulary.add(Added(id, text) for text, id in optional_json(saved.files, "added_tokens.json").items())
        if self.architecture.literal_tokens:
            vocabulary.add([*saved.declared(), *saved.built_in()])
        else:
            vocabulary.add(token.as_listed() for token in saved.declared())
            built_in = [token.as_listed() for token in saved.built_in()]
            vocabulary.add([token for token in built_in if not vocabulary.matches_whole(token)])
        return self._with_scores(model.adds_space)

    def _merged_pieces(self) -> Metadata:
        """SentencePiece as tokenizer.json has it. Only the order of its scores matters, which is that of the merges."""
        saved, vocabulary, model = self.saved, self.vocabulary, self.saved.whole["model"]
        adds_space, merges, ids = self._adds_space(), saved.merges(), model["vocab"]
        vocabulary.set_plain(ids)
        made = dict.fromkeys(merge.replace(" ", "", 1) for merge in merges)
        for text, id in ids.items():
            vocabulary.scores[id] = -float(len(made))
            if _BYTE_TOKEN.fullmatch(text):
                vocabulary.kinds[id] = BYTE
        for rank, text in enumerate(made):
            vocabulary.scores[ids[text]] = -float(rank)
        # A run of spaces is listed as an added token too, but a text reaches it through the merges.
        added = [token for token in saved.added() if token.special or not _is_merged_space(token.text, made)]
        vocabulary.add(token if self.architecture.literal_tokens else token.as_listed() for token in added)
        if (unknown := model.get("unk_token") or saved.text_of("unk")) in ids:
            vocabulary.kinds[ids[unknown]] = UNKNOWN
        if self.architecture.name != MERGED_PIECES or adds_space:
            return self._with_scores(adds_space) | {"add_bos_token": False}
        vocabulary.add(token._replace(special=False) for token in added if token.text in _PARSED)
        return {"model": MERGED_PIECES, "merges": Array.of_texts(merges), "add_space_prefix": False}

    def _adds_space(self) -> bool:
        """Refuses any step but those that mark the spaces and put one in front."""
        steps = [*self.saved.normalizers(), *self.saved.pre_tokenizers()]
        marking = [step for step in steps if step["type"] == "Metaspace" and step["replacement"] == SPACE_MARK]
        if not marking and MARKS_SPACES not in steps:
            raise FastconvError(f"{self.saved.origin}: llama.cpp needs BPE that spells a space as {SPACE_MARK}.")
        known = [MARKS_SPACES, ADDS_SPACE, *marking]
        self._lacks(step["type"] for step in steps if step not in known and not _splits_at_spaces(step))
        if any(step.get("split", True) for step in marking):
            joined = [text for text in self.saved.whole["model"]["vocab"] if SPACE_MARK in text[1:]]
            self._lacks(["split at every space"] if joined else [])
        schemes = {step.get("prepend_scheme") for step in marking if step.get("add_prefix_space", True)}
        return ADDS_SPACE in steps or bool(schemes - {"never"})

    def _with_scores(self, adds_space: bool) -> Metadata:
        saved = self.saved
        if isinstance(saved.config.get("add_prefix_space"), bool) and saved.pieces:
            adds_space = saved.config["add_prefix_space"]
        scores = Array.of_floats(self.vocabulary.scores)
        return {"model": PIECES, "pre": "default", "scores": scores, "add_space_prefix": adds_space}

    def _word_pieces(self) -> Metadata:
        saved, model = self.saved, self.saved.whole["model"]
        steps = [*saved.normalizers(), *saved.pre_tokenizers()]
        if [step["type"] for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
            self._lacks(["own way to normalize and split a text"])
        elif not steps[0]["lowercase"] or steps[0].get("strip_accents") is False:
            self._lacks(["keeping of capitals or accents"])
        elif not steps[0].get("handle_chinese_chars", True):
            self._lacks(["keeping of Chinese characters together"])
        prefix = model.get("continuing_subword_prefix", CONTINUES)
        self.vocabulary.set_plain({_word_piece(text, prefix): id for text, id in model["vocab"].items()})
        self.vocabulary.add(saved.added())
        return {"model": WORD_PIECES, "pre": "default"}


def _splits_at_spaces(step: Step) -> bool:
    """Gemma's does, after they have all been replaced."""
    return (step["type"], step.get("pattern")) == ("Split", {"String": " "})


def _is_merged_space(text: str, made: dict[str, None]) -> bool:
    return SPACE_MARK in text and text in made


def _word_piece(text: str, prefix: str) -> str:
    """llama.cpp marks the pieces that begin a word, where WordPiece marks the others."""
    if text.startswith(prefix) and text != prefix:
        return text.removeprefix(prefix)
    return SPACE_MARK + text
