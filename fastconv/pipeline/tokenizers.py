"""Replaces a model's tokenizer, chat template and generation config with those of an adapter or of `--tokenizer`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from fastconv.errors import FastconvError
from fastconv.formats.side_files import TOKENIZER_FILES, side_files
from fastconv.io.json_files import read_json
from fastconv.io.location import Location
from fastconv.pipeline.locate import SourceName, locate
from fastconv.pipeline.source import Opened
from fastconv.planning.plan import Document

_SETTINGS = "tokenizer_config.json"
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
_BESIDE_VOCABULARY = (_SETTINGS, "special_tokens_map.json", "added_tokens.json", "*.py", *_TEMPLATES)
_REPLACEABLE = (*TOKENIZER_FILES, "generation_config.json", "*processor_config.json")


def _matching(names: Collection[str], patterns: Sequence[str]) -> set[str]:
    return {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}


def tokenizer_folder(name: SourceName) -> Location:
    folder = locate(name)
    if not folder.is_dir() or not _matching([file.name for file in side_files(folder)], TOKENIZER_FILES):
        raise FastconvError(f"--tokenizer {folder}: expected a folder with a tokenizer, such as tokenizer.json.")
    return folder


def files_to_copy(opened: Opened, tokenizer: Location | None) -> list[Document]:
    """The source's side files, with those of `tokenizer`, or else of its adapters, laid over them."""
    notes, folders = opened.notes, opened.adapters if tokenizer is None else [tokenizer]
    files = {file.name: file for file in side_files(opened.folder)} if opened.folder else {}
    for folder in folders:
        offered = {file.name: file for file in side_files(folder)}
        taken = sorted(_matching(offered, _REPLACEABLE))
        for name in sorted(_outdated(files, taken, folder).difference(taken)):
            del files[name]
            notes.replaced.pop(name, None)
            notes.dropped[name] = f"superseded by the files of {folder}"
        files |= {name: offered[name] for name in taken}
        notes.replaced |= dict.fromkeys(taken, f"from {folder}")
    return list(files.values())


def _outdated(present: Collection[str], taken: Collection[str], folder: Location) -> set[str]:
    """Files that a loader would prefer to the new ones, or mix with them."""
    outdated: set[str] = set()
    if _matching(taken, TOKENIZER_FILES) - _matching(taken, _BESIDE_VOCABULARY):
        outdated |= _matching(present, TOKENIZER_FILES) - _matching(present, (*_TEMPLATES, "*.py"))
    if _matching(taken, _TEMPLATES):
        outdated |= _matching(present, _TEMPLATES)
    elif _SETTINGS in taken and read_json(folder / _SETTINGS).get("chat_template"):
        outdated |= _matching(present, _TEMPLATES) - {"chat_template.json"}  # That one is the processor's.
    return outdated
