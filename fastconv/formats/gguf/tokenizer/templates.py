"""Chat templates, as settings of a GGUF file."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping

from fastconv.formats.gguf.parts import Metadata
from fastconv.formats.gguf.tokenizer.saved import CONFIG, optional_json
from fastconv.io.gguf import Array
from fastconv.io.location import Location

TEMPLATE = "tokenizer.chat_template"


def template_settings(files: Mapping[str, Location]) -> Metadata:
    settings: Metadata = {}
    others = []
    for name, template in _templates(files).items():
        template.encode()  # Raises unless it is text that a file can hold.
        if name == "default":
            settings[TEMPLATE] = template
        else:
            others.append(plain_name(name))
            settings[f"{TEMPLATE}.{others[-1]}"] = template
    return settings | ({f"{TEMPLATE}s": Array.of_texts(others)} if others else {})


def plain_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", name)


def _templates(files: Mapping[str, Location]) -> dict[str, str]:
    if "chat_template.jinja" in files:
        paths = {path.stem: path for name, path in files.items() if name.endswith(".jinja")}
        paths["default"] = paths.pop("chat_template")
        return {name: _text_of(path) for name, path in paths.items()}
    stated = optional_json(files, "chat_template.json").get("chat_template")
    stated = stated or optional_json(files, CONFIG).get("chat_template") or []
    return {"default": stated} if isinstance(stated, str) else {item["name"]: item["template"] for item in stated}


def _text_of(path: Location) -> str:
    """As transformers reads it."""
    with io.TextIOWrapper(path.open("rb"), encoding="utf-8") as stream:
        return stream.read()
