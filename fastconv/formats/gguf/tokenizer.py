"""Turns a Hugging Face tokenizer's files into the `tokenizer.*` settings of a GGUF file."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from typing import Any

from fastconv.errors import FastconvError, listed
from fastconv.formats.gguf.splitting import KNOWN, pre_tokenizer_name, steps_of
from fastconv.formats.gguf.vocabulary import Added, Vocabulary
from fastconv.io.gguf import Array, Value
from fastconv.io.json_files import parse_object, read_json
from fastconv.io.location import Location
from fastconv.io.sentencepiece import is_sentencepiece, read_sentencepiece, read_tokenizer_file
from fastconv.planning.model import Config

Settings = dict[str, Value]

_ADVICE = "Name the folder or the model that has it with --tokenizer."
_JSON, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}  # Sic.
_TEMPLATE = "tokenizer.chat_template"
# llama.cpp lets special tokens swallow the spaces after them only in a model named Phi-3, which must have these.
_PHI3_NAME, _PHI3_TOKENS = "Phi-3", ("<unk>", "<s>", "</s>", "<|endoftext|>")


class Tokenizer:
    """`files` are by name. What llama.cpp would do differently, if only a little, is added to `warnings`."""

    def __init__(self, files: Mapping[str, Location], config: Config, warnings: list[str]) -> None:
        self.files, self.model_config, self.warnings = files, config, warnings
        models = [path for name, path in sorted(files.items()) if name.startswith("tokenizer.model")]
        self.pieces = next(filter(is_sentencepiece, models), None)
        self.origin = self.pieces or files.get(_JSON)
        if self.origin is None:
            raise FastconvError(
                f"a GGUF file holds its tokenizer, but there is no {_JSON} and no SentencePiece model.\n"
                f"  {_ADVICE} With --opt no_vocab=true, llama.cpp takes only token ids."
            )
        self.whole = _read_whole(files[_JSON], with_model=not self.pieces) if _JSON in files else {}
        self.config = self._optional("special_tokens_map.json") | self._optional(_CONFIG)
        self.vocabulary = Vocabulary(config["vocab_size"], self.origin)

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self.files[name]) if name in self.files else {}

    def settings(self, pre: str | None, literal: bool) -> Settings:
        """literal: Whether SentencePiece's added tokens are listed just as they are marked and spelled."""
        try:
            own = self._sentencepiece(self.pieces, pre, literal) if self.pieces else self._byte_level(pre)
            own |= self._listing() | self._special_tokens() | self._flags()
            return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | self._name() | self._templates()
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:  # Any JSON may be there.
            raise FastconvError(
                f"{self.origin}: this tokenizer's files are not as transformers saves them ({error!r}).\n"
                "  Copy them again, or load the tokenizer and call save_pretrained."
            ) from None

    def _declared(self) -> list[Added]:
        return [Added.of(id, fields) for id, fields in (self.config.get("added_tokens_decoder") or {}).items()]

    def _built_in(self) -> list[Added]:
        return [Added.of(fields["id"], fields) for fields in self.whole.get("added_tokens") or ()]

    def _byte_level(self, pre: str | None) -> Settings:
        model = self.whole["model"]
        splits = steps_of(self.whole.get("pre_tokenizer"), "pretokenizers")
        if model.get("type", "BPE") != "BPE" or not any(step["type"] == "ByteLevel" for step in splits):
            raise FastconvError(
                f"{self.origin}: this is not byte-level BPE, and llama.cpp needs the scores of the SentencePiece "
                f"tokenizer.model that it was made from.\n  {_ADVICE}"
            )
        normalizers = {step["type"] for step in steps_of(self.whole.get("normalizer"), "normalizers")}
        self._check_plain(model, normalizers, pre)
        name = pre or pre_tokenizer_name(self.whole)
        if name is None:
            raise FastconvError(
                f"{self.origin}: its pre_tokenizer is none of {', '.join(KNOWN)}. With other rules than its own, "
                "a model silently gets other tokens.\n  If llama.cpp has a name for it, pass that with --opt pre=NAME."
            )
        self.vocabulary.set_plain(model["vocab"])
        self.vocabulary.add(token.as_listed() for token in [*self._built_in(), *self._declared()])
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        settings: Settings = {"model": "gpt2", "pre": name, "merges": Array.of_texts(merges)}
        # Some names imply a BOS token, but this tokenizer adds one only if its files say so.
        return settings | {"add_bos_token": False} | ({"normalizer.nfc": True} if "NFC" in normalizers else {})

    def _check_plain(self, model: Mapping[str, Any], normalizers: set[str], pre: str | None) -> None:
        extras = sorted(normalizers - {"NFC"})
        extras += [name for name in ("continuing_subword_prefix", "end_of_word_suffix") if model.get(name)]
        if not extras:
            return
        fault = f"{self.origin}: llama.cpp has no {listed(extras)} in its BPE, so it would give other tokens."
        if pre is None:
            raise FastconvError(f"{fault}\n  To convert it all the same, name its pre-tokenizer with --opt pre=NAME.")
        self.warnings.append(fault)

    def _sentencepiece(self, path: Location, pre: str | None, literal: bool) -> Settings:
        model, vocabulary = read_sentencepiece(path), self.vocabulary
        if not model.is_bpe:
            raise FastconvError(f"{path}: this model is not BPE, but llama.cpp would merge its pieces as if it were.")
        if model.normalizes:
            self.warnings.append(f"{path} normalizes characters or spaces, which llama.cpp leaves as they are.")
        if pre is not None:
            self.warnings.append("--opt pre has no effect: a SentencePiece tokenizer has no pre-tokenizer.")
        vocabulary.set_pieces(model)
        vocabulary.add(Added(id, text) for text, id in self._optional("added_tokens.json").items())
        if literal:
            vocabulary.add([*self._declared(), *self._built_in()])
        else:
            vocabulary.add(token.as_listed() for token in self._declared())
            built_in = [token.as_listed() for token in self._built_in()]
            vocabulary.add([token for token in built_in if not vocabulary.matches_whole(token)])
        scores = Array.of_floats(vocabulary.scores)
        return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": model.adds_space}

    def _listing(self) -> Settings:
        texts = self.vocabulary.filled_texts()
        return {"tokens": Array.of_texts(texts), "token_type": Array.of_integers(self.vocabulary.kinds)}

    def _special_tokens(self) -> Settings:
        """Their ids, and whether a text gets one at either end."""
        settings: Settings = {}
        for role, name in _ROLES.items():
            if (id := self._id_of(role)) is not None:
                settings[f"{name}_token_id"] = id
            if role in ("bos", "eos") and isinstance(adds := self.config.get(f"add_{role}_token"), bool):
                settings[f"add_{role}_token"] = adds
        processors = steps_of(self.whole.get("post_processor"), "processors")
        adds_nothing: Settings = {"add_bos_token": False, "add_eos_token": False}
        if any(processor["type"] == "ByteLevel" for processor in processors):
            settings |= adds_nothing
        for processor in processors:
            if processor["type"] != "ByteLevel":
                settings = adds_nothing | settings | self._wrapping(processor, settings.get("eos_token_id"))
        return settings

    def _id_of(self, role: str) -> int | None:
        named = self.config.get(f"{role}_token")
        text = named.get("content") if isinstance(named, dict) else named
        stated = self.model_config.get(f"{role}_token_id")
        candidates: list[Any] = [token.id for token in self._built_in() if token.text == text]
        candidates += [stated, self.vocabulary.id_of(text), *(stated if isinstance(stated, list) else ())]
        return next(filter(self.vocabulary.has_id, candidates), None)

    def _wrapping(self, processor: Mapping[str, Any], eos: Value | None) -> Settings:
        """What a template puts around a text. llama.cpp can put its BOS before it, and its EOS after."""
        sides: list[list[int]] = [[]]
        for item in processor["single"] if processor["type"] == "TemplateProcessing" else ():
            if "Sequence" in item:
                sides.append([])
            else:
                sides[-1] += processor["special_tokens"][item["SpecialToken"]["id"]]["ids"]
        if len(sides) != 2 or any(len(ids) > 1 or not all(map(self.vocabulary.has_id, ids)) for ids in sides):
            raise FastconvError(
                f"{self.files[_JSON]}: llama.cpp can put one of the model's tokens at each end of a text, "
                "which is not what this post_processor does."
            )
        before, after = sides
        settings: Settings = {"add_sep_token": False}
        if before:
            settings |= {"add_bos_token": True, "bos_token_id": before[0]}
        if after:
            settings |= {"add_eos_token": True, "eos_token_id": after[0]}
        if after and eos not in (None, after[0]):
            settings["eot_token_id"] = eos  # So that it still ends an answer.
        return settings

    def _flags(self) -> Settings:
        names = {"add_space_prefix": "add_prefix_space", "clean_spaces": "clean_up_tokenization_spaces"}
        return {key: self.config[name] for key, name in names.items() if isinstance(self.config.get(name), bool)}

    def _name(self) -> Settings:
        added = [*self._built_in(), *self._declared()]
        is_phi3 = any(token.strips_right for token in added) and set(_PHI3_TOKENS) <= set(self.vocabulary.texts)
        lost = sorted({token.text for token in added if token.strips_left or (token.strips_right and not is_phi3)})
        if lost:
            self.warnings.append(f"{listed(lost)} swallow the spaces beside them, which llama.cpp keeps as tokens.")
        return {"general.name": _PHI3_NAME} if is_phi3 else {}

    def _templates(self) -> Settings:
        stated = self._optional("chat_template.json").get("chat_template") or self.config.get("chat_template") or []
        templates = {"default": stated} if isinstance(stated, str) else {t["name"]: t["template"] for t in stated}
        if "chat_template.jinja" in self.files:
            paths = {path.stem: path for name, path in self.files.items() if name.endswith(".jinja")}
            paths["default"] = paths.pop("chat_template")
            templates = {name: _text_of(path) for name, path in paths.items()}
        settings: Settings = {}
        others = []
        for name, template in templates.items():
            template.encode()  # Raises unless it is text that a file can hold.
            if name == "default":
                settings[_TEMPLATE] = template
            else:
                others.append(re.sub(r"[^A-Za-z0-9]", "_", name))
                settings[f"{_TEMPLATE}.{others[-1]}"] = template
        return settings | ({"tokenizer.chat_templates": Array.of_texts(others)} if others else {})


def _read_whole(path: Location, with_model: bool) -> dict[str, Any]:
    """Parsing its `model` takes ten times the file's size. The library saves that last, so it can be cut off."""
    data = read_tokenizer_file(path)
    if not with_model:
        head, cut, _ = data.partition(b',\n  "model": {')
        if cut and b'\n  "added_tokens":' in head and b'\n  "post_processor":' in head:
            data = head + b"}"
    return parse_object(data, path)


def _text_of(path: Location) -> str:
    """As transformers reads it."""
    with io.TextIOWrapper(path.open("rb"), encoding="utf-8") as stream:
        return stream.read()
