"""Replaces a model's tokenizer, chat template and generation config with those of an adapter or of `--tokenizer`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from fastconv.errors import FastconvError, malformed_as
from fastconv.formats.side_files import TOKENIZER_FILES, side_files
from fastconv.io.json_files import json_bytes, read_json
from fastconv.io.location import Location, matches
from fastconv.pipeline.links import without_outside_links
from fastconv.pipeline.locate import SourceName, locate
from fastconv.pipeline.source import Opened
from fastconv.planning.model import Config, Model
from fastconv.planning.plan import Document

_SETTINGS = "tokenizer_config.json"
_GENERATION, _MODEL_CARD = "generation_config.json", "README.md"
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
_BESIDE_VOCABULARY = (_SETTINGS, "special_tokens_map.json", "added_tokens.json", "*.py", *_TEMPLATES)
_REPLACEABLE = (*TOKENIZER_FILES, _GENERATION, "*processor_config.json")


def _matching(names: Collection[str], patterns: Sequence[str]) -> set[str]:
    return {name for name in names if matches(name, patterns)}


def _has_vocabulary(names: Collection[str]) -> bool:
    return bool(_matching(names, TOKENIZER_FILES) - _matching(names, _BESIDE_VOCABULARY))


def has_tokenizer(folder: Location) -> bool:
    return folder.is_dir() and bool(_matching([file.name for file in side_files(folder)], TOKENIZER_FILES))


def tokenizer_folder(name: SourceName) -> Location:
    folder = locate(name)
    if not has_tokenizer(folder):
        raise FastconvError(f"--tokenizer {folder}: expected a folder with a tokenizer, such as tokenizer.json.")
    return folder


def files_to_copy(opened: Opened, tokenizer: Location | None, unpack: bool = False) -> list[Document]:
    """The source's side files, with those of `tokenizer`, or else of its adapters, laid over them.

    unpack: Whether to add those that the source's format keeps inside its weights' files.
    """
    notes, folders = opened.notes, opened.adapters if tokenizer is None else [tokenizer]
    files = {file.name: file for file in side_files(opened.folder)} if opened.folder else {}
    if opened.tokenizer_folder is not None and not _matching(files, TOKENIZER_FILES):
        files = {file.name: file for file in side_files(opened.tokenizer_folder)} | files
    if unpack:
        is_given = any(_has_vocabulary([file.name for file in side_files(folder)]) for folder in folders)
        files = opened.format.side_files_within(opened.files, files, not is_given, notes)
    for folder in folders:
        offered = {file.name: file for file in side_files(folder)}
        taken = sorted(_matching(offered, _REPLACEABLE))
        for name in sorted(_outdated(files, taken, folder).difference(taken)):
            del files[name]
            notes.replaced.pop(name, None)
            notes.dropped[name] = f"superseded by the files of {folder}"
        files |= {name: offered[name] for name in taken}
        notes.replaced |= dict.fromkeys(taken, f"from {folder}")
    files = {file.name: file for file in without_outside_links(files.values(), opened, folders)}
    if _matching(notes.replaced, TOKENIZER_FILES):
        _add_stop_token(files, opened)
    if opened.adapters and _MODEL_CARD in files:
        del files[_MODEL_CARD]
        notes.dropped[_MODEL_CARD] = "it does not describe the merged model"
    return list(files.values())


def generation_settings(opened: Opened) -> Config:
    """The contents of the generation config that a conversion would write, if any."""
    files = {file.name: file for file in files_to_copy(opened, None)}
    return json_in(files, _GENERATION)


def _add_stop_token(files: dict[str, Document], opened: Opened) -> None:
    """Trainer makes the model stop at its tokenizer's last token, but saves only the tokenizer with an adapter."""
    token = _end_token(files)
    if token is None:
        return
    token_id = _id_of(token, files)
    if token_id is None:
        opened.notes.warnings.append(
            f"the new tokenizer ends a text with {token!r}, but lists no id for it. transformers' generate() stops "
            f"there only if {_GENERATION} has that id."
        )
        return
    generation = json_in(files, _GENERATION) or _token_ids(opened.weights.model)
    stops = generation.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [stops]
    if token_id in stops:
        return
    generation["eos_token_id"] = [token_id, *(stop for stop in stops if stop is not None)]
    generation.pop("_from_model_config", None)  # With it, transformers 4 may go back to config.json's tokens.
    files[_GENERATION] = Document(_GENERATION, json_bytes(generation))
    opened.notes.replaced[_GENERATION] = f"it now also stops at {token}, as the new tokenizer does"


def json_in(files: Mapping[str, Document], name: str) -> Config:
    return files[name].read_json() if name in files else {}


def _token_ids(model: Model) -> Config:
    """What transformers generates with if there is no generation config."""
    config = model.text_config | {name: value for name, value in model.config.items() if value is not None}
    return {name: config[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id") if name in config}


def _end_token(files: Mapping[str, Document]) -> str | None:
    token = json_in(files, _SETTINGS).get("eos_token") or json_in(files, "special_tokens_map.json").get("eos_token")
    if isinstance(token, dict):
        token = token.get("content")
    return token if isinstance(token, str) else None


def _id_of(token: str, files: Mapping[str, Document]) -> int | None:
    """The small files are asked first."""
    with malformed_as(f"the new tokenizer's files are malformed where they list {token!r}", "Save it again."):
        for number, added in json_in(files, _SETTINGS).get("added_tokens_decoder", {}).items():
            if added["content"] == token:
                return int(number)
        tokenizer = json_in(files, "tokenizer.json")
        for added in tokenizer.get("added_tokens", ()):
            if added["content"] == token:
                return int(added["id"])
        vocabulary = tokenizer.get("model", {}).get("vocab") or json_in(files, "vocab.json")
        if isinstance(vocabulary, list):  # Unigram's has each token with its score.
            vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
        found = (vocabulary | json_in(files, "added_tokens.json")).get(token)
        return None if found is None else int(found)


def _outdated(present: Collection[str], taken: Collection[str], folder: Location) -> set[str]:
    """Files that a loader would prefer to the new ones, or mix with them."""
    outdated: set[str] = set()
    if _has_vocabulary(taken):
        outdated |= _matching(present, TOKENIZER_FILES) - _matching(present, (*_TEMPLATES, "*.py"))
    if _matching(taken, _TEMPLATES):
        outdated |= _matching(present, _TEMPLATES)
    elif _SETTINGS in taken and read_json(folder / _SETTINGS).get("chat_template"):
        outdated |= _matching(present, _TEMPLATES) - {"chat_template.json"}  # That one is the processor's.
    return outdated
