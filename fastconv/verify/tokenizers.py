"""Compares two checkpoints' tokenizers by what they do, since each release of transformers saves them differently."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

from fastconv.errors import FastconvError
from fastconv.formats.gguf.parts import metadata_in, settings_file
from fastconv.formats.gguf.tokenizer.saved import REBUILT, tokens_by_id, vocabulary_file
from fastconv.formats.side_files import TOKENIZER_FILES
from fastconv.io.location import matches
from fastconv.io.sentencepiece import read_tokenizer_file
from fastconv.pipeline.source import Opened
from fastconv.pipeline.tokenizers import files_to_copy, json_in
from fastconv.planning.plan import Document

_Files = Mapping[str, Document]
_Traits = dict[str, Any]

_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_SETTINGS = ("bos_token", "eos_token", "unk_token", "add_bos_token", "add_eos_token", "do_lower_case")
_TEMPLATE, _TOKENS = "the chat template", "the tokens"
# These are read for single traits. Code is no trait.
_READ_APART = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.*", "generation_config.json",
    "*.py",
)  # fmt: skip


def differing_tokenizers(a: Opened, b: Opened) -> list[str] | None:
    """What differs, of all that both state. None if they have nothing to compare."""
    first, second = _traits(a), _traits(b)
    shared = [name for name in first if name in second]
    if first.get(REBUILT) != second.get(REBUILT):  # Its steps do the same, but are written otherwise.
        first[_TOKENS], second[_TOKENS] = _common_tokens(a, b)
        shared = [name for name in shared if name == _TEMPLATE] + [_TOKENS]
    if not shared:
        return None
    return [name for name in shared if first[name] != second[name]]


def _common_tokens(a: Opened, b: Opened) -> tuple[list[str], list[str]]:
    """At the ids that both have. A GGUF file lacks those that its model has no row for."""
    first, second = _tokens(a), _tokens(b)
    ids = [id for id in first if id in second]
    return [first[id] for id in ids], [second[id] for id in ids]


def _tokens(opened: Opened) -> dict[int, str]:
    paths = {file.name: file.source for file in files_to_copy(opened, None) if file.source}
    origin = vocabulary_file(paths)
    return {} if origin is None else tokens_by_id(paths, origin)


def _traits(opened: Opened) -> _Traits:
    files = {file.name: file for file in files_to_copy(opened, None)}
    try:
        return dict(_from_files(files)) | _from_gguf(opened)
    except (AttributeError, KeyError, TypeError):
        raise FastconvError(f"{opened.folder}: its tokenizer's files are malformed. Save it again.") from None


def _from_files(files: _Files) -> Iterator[tuple[str, Any]]:
    for name, file in files.items():
        if matches(name, TOKENIZER_FILES) and not matches(name, _READ_APART):
            yield name, json_in(files, name) if name.endswith(".json") else sha256(_bytes(file)).digest()
    if tokenizer := json_in(files, "tokenizer.json"):
        yield from _from_tokenizer_json(tokenizer)
    settings = json_in(files, "special_tokens_map.json") | json_in(files, "tokenizer_config.json")
    for name in (*_SETTINGS, REBUILT):
        if (value := settings.get(name)) is not None:
            yield name, value["content"] if isinstance(value, dict) else value
    if "chat_template.jinja" in files:
        yield _TEMPLATE, _bytes(files["chat_template.jinja"]).decode(errors="replace")
    elif settings:
        stated = settings.get("chat_template") or json_in(files, "chat_template.json").get("chat_template")
        yield _TEMPLATE, _default_template(stated)
    if (stops := json_in(files, "generation_config.json").get("eos_token_id")) is not None:
        yield "the stop tokens", set(stops) if isinstance(stops, list) else {stops}


def _default_template(stated: Any) -> Any:
    """There may be several, each with a name."""
    if not isinstance(stated, list):
        return stated
    return next((entry["template"] for entry in stated if entry["name"] == "default"), None)


def _from_tokenizer_json(tokenizer: _Traits) -> Iterator[tuple[str, Any]]:
    model = dict(tokenizer.get("model") or {})
    yield "the vocabulary", model.pop("vocab", None)
    yield "the merges", [pair if isinstance(pair, str) else " ".join(pair) for pair in model.pop("merges", ())]
    yield "the added tokens", {token["id"]: token["content"] for token in tokenizer.get("added_tokens") or ()}
    yield "the model's settings", _switched_on(model)
    for step in _STEPS:
        yield f"the {step}", _switched_on(tokenizer.get(step))


def _switched_on(value: Any) -> Any:
    """A newer release also writes its new options, switched off."""
    if isinstance(value, list):
        return list(map(_switched_on, value))
    if isinstance(value, dict):
        return {name: _switched_on(inner) for name, inner in value.items() if inner}
    return value


def _from_gguf(opened: Opened) -> _Traits:
    settings = metadata_in(settings_file(opened.files))
    if "tokenizer.ggml.tokens" not in settings:
        return {}
    own = {name: value for name, value in settings.items() if name.startswith("tokenizer.ggml.")}
    return own | {_TEMPLATE: settings.get("tokenizer.chat_template")}


def _bytes(file: Document) -> bytes:
    return read_tokenizer_file(file.source) if file.source else file.read_bytes()
