"""What a GGUF file says beside the model itself: its name, its licence, and how to sample from it."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from fastconv.errors import FastconvError
from fastconv.formats.base import Target
from fastconv.formats.gguf.parts import Metadata
from fastconv.io.gguf import Int32
from fastconv.limits import MAX_YAML_BYTES
from fastconv.planning.model import Config

SPACE_ONLY_FIRST = "general.tokenizer.space_only_first"  # llama.cpp has no such key. It serves the way back.
NAME, GENERATION = "general.name", "generation_config.json"
PHI3_NAME = "Phi-3"
# In a model whose name has one of these, llama.cpp lets special tokens swallow spaces.
_SWALLOWING_NAME = re.compile(r"(phi)-?(3)|(modern)-(bert)", re.IGNORECASE)

_SAMPLING, _LICENCE = "general.sampling.", "general.license"
_SAMPLING_KEYS = {
    "temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat",
}  # fmt: skip
_CARD_KEYS = {"license": _LICENCE, "license_name": f"{_LICENCE}.name", "license_link": f"{_LICENCE}.link"}
# Those of a GGUF source that describe its types, its layout or how it was made, and so do not carry over.
_OF_THE_FILE = ("architecture", "type", "file_type", "quantization_version", "quantized_by", "alignment", "uuid")
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---\r?\n(.*?)\n---", re.DOTALL)


def label_settings(target: Target, stored: Metadata, swallows: bool) -> Metadata:
    """`stored` are the source's settings, if it is a GGUF file, and `swallows` is as `swallows_spaces` is to say."""
    card = _model_card(target)
    labels: Metadata = {key: text for name, key in _CARD_KEYS.items() if (text := _text(card.get(name)))}
    if not stored and (name := _text(card.get("model_name")) or _text(target.name)):
        labels[NAME] = name
    for key, value in stored.items():
        if key.startswith("general.") and key.removeprefix("general.") not in _OF_THE_FILE and key != SPACE_ONLY_FIRST:
            labels[key] = value
    if swallows or NAME in labels:
        labels[NAME] = _safe_name(str(labels.get(NAME, "")), swallows)
    if not stored or GENERATION in target.notes.replaced:
        labels |= _sampling(generation_config(target))
    return labels


def generation_config(target: Target) -> Config:
    return next((file.read_json() for file in target.side_files if file.name == GENERATION), {})


def sampling_in(settings: Metadata) -> Config:
    """As a generation config has it."""
    found = {name: settings.get(_SAMPLING + key) for name, key in _SAMPLING_KEYS.items()}
    config: Config = {name: round(value, 6) for name, value in found.items() if isinstance(value, int | float)}
    if config.get("temperature") == 0:
        return {name: value for name, value in config.items() if name == "repetition_penalty"}
    return config | ({"do_sample": True} if config.keys() - {"repetition_penalty"} else {})


def _sampling(generation: Config) -> Metadata:
    settings: Metadata = {}
    for name, key in _SAMPLING_KEYS.items():
        value = generation.get(name)
        if value is None:
            continue
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise FastconvError(f"{GENERATION}: {name} is {value!r}, which is no number to sample with. Correct it.")
        settings[_SAMPLING + key] = Int32(value) if name == "top_k" else float(value)
    return settings


def swallows_spaces(settings: Metadata) -> bool:
    found = _SWALLOWING_NAME.search(str(settings.get(NAME, "")))
    return bool(found and found[1])


def _safe_name(name: str, swallows: bool) -> str:
    if not swallows:
        return _SWALLOWING_NAME.sub(lambda found: " ".join(filter(None, found.groups())), name)
    if _SWALLOWING_NAME.search(name):
        return name
    return f"{name} ({PHI3_NAME})" if name else PHI3_NAME


def _text(value: object) -> str:
    texts = value if isinstance(value, list) else [value]
    return ",".join(text for text in texts if isinstance(text, str)).encode(errors="replace").decode()


def _model_card(target: Target) -> dict[Any, Any]:
    """The fields at the top of README.md. They are only labels, so a malformed card counts as none."""
    card = next((file.content for file in target.side_files if file.name == "README.md"), None)
    if card is None or isinstance(card, bytes):
        return {}
    with card.open("rb") as stream:
        found = _FRONT_MATTER.match(stream.read(MAX_YAML_BYTES))
    if found:
        from fastconv.io.yaml_files import parse_yaml  # Slow to import.

        with suppress(FastconvError):
            return parse_yaml(found[1], card)
    return {}
