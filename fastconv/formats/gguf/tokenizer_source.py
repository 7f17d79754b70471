"""Finds the tokenizer for a GGUF file: among the side files, or in the GGUF file that the weights come from."""

from __future__ import annotations

import re
from typing import Any

from fastconv.formats.base import Option, Target, flag
from fastconv.formats.gguf.files import SUFFIX, model_files
from fastconv.formats.gguf.tokenizer import Settings, Tokenizer
from fastconv.io.gguf import read_gguf
from fastconv.io.view import File
from fastconv.planning.inputs import input_files
from fastconv.planning.layout import Rank
from fastconv.planning.model import Config


def _pre_name(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]{1,64}", value, re.ASCII):
        raise ValueError("a name such as llama-bpe")
    return value


TOKENIZER_OPTIONS = (
    Option("pre", None, "llama.cpp's name for the pre-tokenizer, if it is not recognised", _pre_name, reading=False),
    Option("no_vocab", False, "write no tokenizer; llama.cpp then takes only token ids", flag, reading=False),
)


def tokenizer_settings(target: Target, config: Config, literal: bool) -> Settings:
    if target.options["no_vocab"]:
        return {"tokenizer.ggml.model": "no_vocab"}
    pre, is_replaced = target.options["pre"], any(name.startswith("tokenizer") for name in target.notes.replaced)
    source = next((path for path in input_files(target.outputs[Rank()]) if path.suffix == SUFFIX), None)
    if source is None or is_replaced:
        files = {file.name: file.content for file in target.side_files if not isinstance(file.content, bytes)}
        return Tokenizer(files, config, target.notes.warnings).settings(pre, literal)
    stored = read_gguf(File.at(model_files(source.parent, source)[0])).settings
    # The name comes along, since llama.cpp tokenizes some models by it.
    settings = {key: value for key, value in stored.items() if key.startswith("tokenizer.") or key == "general.name"}
    return settings | ({"tokenizer.ggml.pre": pre} if pre else {})
