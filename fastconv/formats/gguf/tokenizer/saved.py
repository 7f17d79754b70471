"""A tokenizer's files, as transformers or the model's makers save them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from fastconv.errors import malformed_as
from fastconv.formats.gguf.tokenizer.plain_files import READERS, Json
from fastconv.formats.gguf.tokenizer.splitting import Step, steps_of
from fastconv.formats.gguf.tokenizer.vocabulary import SPACE_MARK, Added
from fastconv.io.json_files import parse_object, read_json
from fastconv.io.location import Location
from fastconv.io.sentencepiece import is_sentencepiece, read_sentencepiece, read_tokenizer_file

JSON, CONFIG = "tokenizer.json", "tokenizer_config.json"
REBUILT = "rebuilt_from_gguf"  # In the config of a tokenizer that was.


def optional_json(files: Mapping[str, Location], name: str) -> Json:
    return read_json(files[name]) if name in files else {}


def sentencepiece_file(files: Mapping[str, Location]) -> Location | None:
    models = [path for name, path in sorted(files.items()) if name.startswith("tokenizer.model")]
    return next(filter(is_sentencepiece, models), None)


def vocabulary_file(files: Mapping[str, Location]) -> Location | None:
    """The one that the tokens are taken from."""
    return sentencepiece_file(files) or next((files[name] for name in (JSON, *READERS) if name in files), None)


def refusing_malformed(origin: object) -> AbstractContextManager[None]:
    """Any JSON may be in the files."""
    fault = f"{origin}: this tokenizer's files are not as transformers saves them"
    return malformed_as(fault, "Copy them again, or load the tokenizer and call save_pretrained.")


class SavedTokenizer:
    """`whole` is tokenizer.json, or another file in its form. Beside SentencePiece's `pieces` it lacks its model."""

    def __init__(self, files: Mapping[str, Location], origin: Location) -> None:
        self.files, self.origin = files, origin
        self.pieces = origin if origin.name.startswith("tokenizer.model") else None
        self.config = optional_json(files, "special_tokens_map.json") | optional_json(files, CONFIG)
        self.whole: Json = {}
        if origin.name in READERS:
            self.whole, defaults = READERS[origin.name](origin, self.config, files)
            self.config = defaults | self.config
        elif JSON in files:
            self.whole = _read_whole(files[JSON], with_model=not self.pieces)

    def declared(self) -> list[Added]:
        return [Added.of(id, fields) for id, fields in (self.config.get("added_tokens_decoder") or {}).items()]

    def built_in(self) -> list[Added]:
        return [Added.of(fields["id"], fields) for fields in self.whole.get("added_tokens") or ()]

    def added(self) -> list[Added]:
        return [*self.built_in(), *self.declared()]

    def normalizers(self) -> list[Step]:
        return steps_of(self.whole.get("normalizer"), "normalizers")

    def pre_tokenizers(self) -> list[Step]:
        return steps_of(self.whole.get("pre_tokenizer"), "pretokenizers")

    def adds_space_only_first(self) -> bool:
        """Rather than after every special token too, if it adds one at all."""
        is_stated = any(step.get("prepend_scheme") == "first" for step in self.pre_tokenizers())
        return is_stated or self.config.get("legacy") is False

    def merges(self) -> list[str]:
        return [merge if isinstance(merge, str) else " ".join(merge) for merge in self.whole["model"]["merges"]]

    def text_of(self, role: str) -> Any:
        named = self.config.get(f"{role}_token")
        return named.get("content") if isinstance(named, dict) else named


def tokens_by_id(files: Mapping[str, Location], origin: Location) -> dict[int, str]:
    """With spaces for SentencePiece's marks, since a GGUF file spells some tokens so."""
    with refusing_malformed(origin):
        saved = SavedTokenizer(files, origin)
        if saved.pieces:
            texts = dict(enumerate(read_sentencepiece(saved.pieces).texts))
        elif isinstance(vocabulary := saved.whole["model"]["vocab"], list):  # Unigram's has each token with its score.
            texts = {id: text for id, (text, _) in enumerate(vocabulary)}
        else:
            texts = {id: text for text, id in vocabulary.items()}
        texts |= {id: text for text, id in optional_json(files, "added_tokens.json").items()}
        texts |= {token.id: token.text for token in saved.added()}
        return {id: text.replace(SPACE_MARK, " ") for id, text in texts.items()}


def _read_whole(path: Location, with_model: bool) -> Json:
    """Parsing its `model` takes ten times the file's size. The library saves that last, so it can be cut off."""
    data = read_tokenizer_file(path)
    if not with_model:
        head, cut, _ = data.partition(b',\n  "model": {')
        if cut and b'\n  "added_tokens":' in head and b'\n  "post_processor":' in head:
            data = head + b"}"
    return parse_object(data, path)
