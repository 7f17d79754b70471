"""Makes the files that transformers loads from the tokenizer inside a GGUF file."""

from __future__ import annotations

import json
import re
from functools import cached_property
from typing import Any

from fastconv.formats.gguf.labels import GENERATION, SPACE_ONLY_FIRST, sampling_in, swallows_spaces
from fastconv.formats.gguf.parts import Metadata
from fastconv.formats.gguf.tokenizer.models import (
    ADDS_SPACE,
    BYTE_LEVEL,
    COMPOSING,
    CONTINUES,
    MARKS_SPACES,
    MERGED_PIECES,
    PIECES,
    WORD_PIECES,
)
from fastconv.formats.gguf.tokenizer.plain_files import Json, merges_of
from fastconv.formats.gguf.tokenizer.saved import CONFIG, JSON, REBUILT
from fastconv.formats.gguf.tokenizer.special import ROLES, STOP_KEYS, named_stops
from fastconv.formats.gguf.tokenizer.splitting import pre_tokenizer_of, splitting_named, step_for
from fastconv.formats.gguf.tokenizer.templates import TEMPLATE, plain_name
from fastconv.formats.gguf.tokenizer.vocabulary import (
    CONTROL,
    KEEP_SPACES,
    NORMAL,
    PREFIX,
    SPACE_MARK,
    UNKNOWN,
    USER_DEFINED,
)
from fastconv.io.json_files import json_bytes
from fastconv.planning.plan import Document

_FILLER = re.compile(r"\[PAD\d+\]")
_DEFAULT_IDS = {
    PIECES: {"unknown": 0, "bos": 1, "eos": 2},
    WORD_PIECES: {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102, "mask": 103},
}
_UNMARKS_SPACES = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}


class Embedded:
    """The tokenizer in a file's settings, with llama.cpp's defaults for those that are missing."""

    def __init__(self, stored: Metadata) -> None:
        self.stored = stored
        self.own: dict[str, Any] = {key.removeprefix(PREFIX): stored[key] for key in stored if key.startswith(PREFIX)}
        self.model = self.own.get("model")
        self.splitting = splitting_named(self.own.get("pre"))

    @property
    def unknown_kind(self) -> str | None:
        """What keeps it from being rebuilt."""
        if self.model not in (BYTE_LEVEL, PIECES, MERGED_PIECES, WORD_PIECES):
            return f"tokenizer model {self.model!r}"
        if self.model == BYTE_LEVEL and self.splitting is None:
            return f"pre-tokenizer {self.own.get('pre', 'default')!r}"
        return None

    @cached_property
    def texts(self) -> list[str]:
        """Without the fillers at the end, which stand for rows that no token has."""
        texts: list[str] = self.own["tokens"].texts()
        while _FILLER.fullmatch(texts[-1]):
            texts.pop()
        return texts

    @cached_property
    def kinds(self) -> list[int]:
        return list(self.own["token_type"].numbers()) if "token_type" in self.own else [NORMAL] * len(self.texts)

    @cached_property
    def spelled(self) -> list[str]:
        """The texts as tokenizer.json has them."""
        if self.model != WORD_PIECES:
            return self.texts
        return [_unmarked(text) if self.kinds[id] == NORMAL else text for id, text in enumerate(self.texts)]

    def id_of(self, role: str) -> int | None:
        id = self.own.get(f"{role}_token_id", _DEFAULT_IDS.get(str(self.model), {}).get(role))
        return id if type(id) is int and 0 <= id < len(self.texts) else None

    def text_of(self, role: str) -> str | None:
        id = self.id_of(role)
        return None if id is None else self.spelled[id]

    def tokenizer_files(self) -> list[Document]:
        ids = {text: id for id, text in enumerate(self.spelled)}
        if len(ids) < len(self.spelled):
            raise ValueError("two ids stand for one text")
        whole = {"version": "1.0", "added_tokens": self._added_tokens(), "post_processor": self._post_processor()}
        if self.model == BYTE_LEVEL:
            whole |= self._byte_level(ids)
        elif self.model == WORD_PIECES:
            whole |= self._word_pieces(ids)
        else:
            whole |= self._pieces(ids)
        # Indenting would treble its size, and take seconds.
        return [Document(JSON, json.dumps(whole, ensure_ascii=False).encode()), Document(CONFIG, self._config())]

    def template_files(self) -> list[Document]:
        files = []
        for key, template in self.stored.items():
            if key == TEMPLATE:
                files.append(Document("chat_template.jinja", str(template).encode()))
            elif key.startswith(f"{TEMPLATE}."):
                name = plain_name(key.removeprefix(f"{TEMPLATE}."))[:100]
                files.append(Document(f"additional_chat_templates/{name}.jinja", str(template).encode()))
        return files

    def generation_file(self) -> Document:
        """The model stops where it does in llama.cpp."""
        stated = [self.id_of(key.removesuffix("_token_id")) for key in STOP_KEYS]
        named = sorted(self.texts.index(text) for text in named_stops(self.texts))
        stops = [id for id in dict.fromkeys([*stated, *named]) if id is not None]
        ids = {"bos_token_id": self.id_of("bos"), "eos_token_id": stops or None, "pad_token_id": self.id_of("padding")}
        config = {name: value for name, value in ids.items() if value is not None}
        return Document(GENERATION, json_bytes(config | sampling_in(self.stored)))

    def _config(self) -> bytes:
        roles = ROLES
        if self.model == WORD_PIECES:
            roles = {"cls": "bos"} | {role: name for role, name in ROLES.items() if role not in ("bos", "eos")}
        config: Json = {f"{role}_token": text for role, name in roles.items() if (text := self.text_of(name))}
        config["tokenizer_class"] = "BertTokenizer" if self.model == WORD_PIECES else "PreTrainedTokenizerFast"
        config["clean_up_tokenization_spaces"] = bool(self.own.get("clean_spaces"))
        if self.model != WORD_PIECES:
            config["model_input_names"] = ["input_ids", "attention_mask"]
        if self.model in (PIECES, MERGED_PIECES):  # For the models whose own class transformers insists on.
            config |= {"add_prefix_space": self._adds_space(), "legacy": not self.stored.get(SPACE_ONLY_FIRST)}
        return json_bytes(config | {REBUILT: True})

    def _added_tokens(self) -> list[Json]:
        swallows = swallows_spaces(self.stored)
        flags = {"single_word": False, "lstrip": False, "normalized": False}
        added = []
        for id, text in enumerate(self.spelled):
            if self.kinds[id] in (UNKNOWN, CONTROL, USER_DEFINED):
                own = {"rstrip": swallows and text not in KEEP_SPACES, "special": self.kinds[id] != USER_DEFINED}
                added.append({"id": id, "content": text, **flags, **own})
        return added

    def _post_processor(self) -> Json:
        """What goes around a text, and around each of a pair."""
        implies_bos = self.model != BYTE_LEVEL or bool(self.splitting and self.splitting.skips_merges)
        first = self.id_of("bos") if self.own.get("add_bos_token", implies_bos) else None
        last = self.id_of("eos") if self.own.get("add_eos_token") else None
        if self.model == WORD_PIECES:
            first, last = self.id_of("bos"), self.id_of("seperator")
        ends = {self.spelled[id]: id for id in (first, last) if id is not None}

        def around(text: str, type_id: int, before: int | None) -> list[Json]:
            sides = [[] if id is None else [{"id": self.spelled[id], "type_id": type_id}] for id in (before, last)]
            start, end = ([{"SpecialToken": token} for token in side] for side in sides)
            return [*start, {"Sequence": {"id": text, "type_id": type_id}}, *end]

        second = around("B", 1, None if self.model == WORD_PIECES else first)
        return {
            "type": "TemplateProcessing",
            "single": around("A", 0, first),
            "pair": around("A", 0, first) + second,
            "special_tokens": {text: {"id": text, "ids": [id], "tokens": [text]} for text, id in ends.items()},
        }

    def _merges(self, ids: dict[str, int]) -> list[Any]:
        if "merges" in self.own and self.model != PIECES:
            return [merge.split(" ", 1) for merge in self.own["merges"].texts()]
        ranked = [id for id in ids.values() if self.kinds[id] == NORMAL]
        if "scores" in self.own:
            scores = self.own["scores"].numbers()
            ranked.sort(key=lambda id: -scores[id])
        return merges_of([self.texts[id] for id in ranked], ids)

    def _byte_level(self, ids: dict[str, int]) -> Json:
        assert self.splitting is not None
        composes = self.own.get("normalizer.nfc", self.own["pre"] in COMPOSING)
        skips_merges = self.splitting.skips_merges or self.splitting.either_way
        return {
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": pre_tokenizer_of(self.splitting),
            "decoder": step_for(),
            "model": {"type": "BPE", "ignore_merges": skips_merges, "vocab": ids, "merges": self._merges(ids)},
        }

    def _adds_space(self) -> bool:
        return bool(self.own.get("add_space_prefix", self.model == PIECES))

    def _pieces(self, ids: dict[str, int]) -> Json:
        decoders: list[Json] = [_UNMARKS_SPACES, {"type": "ByteFallback"}, {"type": "Fuse"}]
        steps: Json = {"normalizer": MARKS_SPACES, "pre_tokenizer": None}
        if self._adds_space():
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
            steps["normalizer"] = {"type": "Sequence", "normalizers": [ADDS_SPACE, MARKS_SPACES]}
        if self._adds_space() and self.stored.get(SPACE_ONLY_FIRST):
            marking = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": "first", "split": False}
            steps = {"normalizer": None, "pre_tokenizer": marking}
        model: Json = {"type": "BPE", "unk_token": self.text_of("unknown"), "fuse_unk": True, "byte_fallback": True}
        model |= {"vocab": ids, "merges": self._merges(ids)}
        return steps | {"decoder": {"type": "Sequence", "decoders": decoders}, "model": model}

    def _word_pieces(self, ids: dict[str, int]) -> Json:
        cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
        model = {"type": "WordPiece", "unk_token": self.text_of("unknown") or "[UNK]", "max_input_chars_per_word": 100}
        return {
            "normalizer": {"type": "BertNormalizer", **cleaning},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "decoder": {"type": "WordPiece", "prefix": CONTINUES, "cleanup": True},
            "model": model | {"continuing_subword_prefix": CONTINUES, "vocab": ids},
        }


def _unmarked(text: str) -> str:
    """llama.cpp's own converter leaves the pieces in brackets as they are."""
    if text.startswith(SPACE_MARK):
        return text.removeprefix(SPACE_MARK)
    return text if len(text) > 2 and text[0] + text[-1] == "[]" else CONTINUES + text
