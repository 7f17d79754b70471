"""A tokenizer's tokens by id, as llama.cpp's converter lists them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fastconv.errors import FastconvError
from fastconv.io.sentencepiece import SentencePiece

PREFIX = "tokenizer.ggml."  # Of the keys that describe it.
# llama.cpp lets special tokens swallow the spaces after them only in a model named Phi-3, which must have these.
KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")

# Kinds of token, numbered as SentencePiece does.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 2, 3, 4, 5, 6

_ADDED_SCORE, _FILLER_SCORE = -1000.0, -10000.0
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>", re.DOTALL)
SPACE_MARK = "\u2581"


class Added(NamedTuple):
    """A token that is found in a text as a whole, before the rest is split."""

    id: int
    text: str
    special: bool = False
    strips_left: bool = False  # Whether it swallows the spaces on that side.
    strips_right: bool = False

    @classmethod
    def of(cls, id: object, fields: Mapping[str, Any]) -> Added:
        flags = (bool(fields.get(name)) for name in ("special", "lstrip", "rstrip"))
        return cls(int(str(id)), fields["content"], *flags)

    def as_listed(self) -> Added:
        """Many tokenizers fail to mark their control tokens. And llama.cpp matches the others against plain text."""
        if self.special or _LOOKS_SPECIAL.fullmatch(self.text):
            return self._replace(special=True)
        return self._replace(text=self.text.replace(SPACE_MARK, " "))


class Vocabulary:
    """One token for each row of the embedding. Rows that the tokenizer does not use get fillers."""

    def __init__(self, size: int, origin: object) -> None:
        self.origin = origin
        self.texts = [""] * size
        self.kinds = [UNUSED] * size
        self.scores = [_FILLER_SCORE] * size

    def set_plain(self, ids: Mapping[str, int]) -> None:
        self._check_range(min(ids.values()), max(ids.values()))
        for text, id in ids.items():
            self.texts[id], self.kinds[id] = text, NORMAL

    def set_pieces(self, model: SentencePiece) -> None:
        count = len(model.texts)
        self._check_range(0, count - 1)
        self.texts[:count], self.scores[:count] = model.texts, model.scores
        self.kinds[:count] = [NORMAL if kind == USER_DEFINED else kind for kind in model.kinds]

    def _check_range(self, lowest: int, highest: int) -> None:
        if lowest < 0 or highest >= len(self.texts):
            raise FastconvError(
                f"{self.origin}: its ids run from {lowest:,} to {highest:,}, but the model has {len(self.texts):,} "
                "tokens. Check that the tokenizer belongs to these weights."
            )

    def has_id(self, id: object) -> bool:
        return type(id) is int and 0 <= id < len(self.texts)

    def matches_whole(self, token: Added) -> bool:
        """Whether llama.cpp would find the token in a text already."""
        if not self.has_id(token.id):
            return False
        return self.texts[token.id] == token.text and self.kinds[token.id] in (UNKNOWN, CONTROL, USER_DEFINED)

    def add(self, tokens: Iterable[Added]) -> None:
        """Those that the model has no row for are left out, like Gemma's image token in its text models."""
        for token in tokens:
            if self.has_id(token.id):
                self.texts[token.id], self.scores[token.id] = token.text, _ADDED_SCORE
                self.kinds[token.id] = CONTROL if token.special else USER_DEFINED

    def normal_texts(self) -> list[str]:
        return [text for text, kind in zip(self.texts, self.kinds, strict=True) if kind == NORMAL]

    def id_of(self, text: str | None) -> int | None:
        return self.texts.index(text) if text and text in self.texts else None

    def filled_texts(self) -> list[str]:
        texts = [text or f"[PAD{id}]" for id, text in enumerate(self.texts)]
        if len(set(texts)) < len(texts):
            repeated = Counter(texts).most_common(1)[0][0]
            raise FastconvError(
                f"{self.origin}: two ids stand for {repeated!r}, which llama.cpp refuses. Give the token one id."
            )
        return texts
