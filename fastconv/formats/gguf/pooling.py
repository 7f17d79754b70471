"""How an embedding model makes one vector of a text: sentence-transformers' modules, and GGUF's `pooling_type`."""

from __future__ import annotations

import json
from collections.abc import Mapping

from fastconv.errors import FastconvError, listed, malformed_as
from fastconv.io.location import Location
from fastconv.limits import MAX_JSON_BYTES
from fastconv.notes import Notes, Risk
from fastconv.planning.model import Config
from fastconv.planning.plan import Document
from fastconv.settings.checks import Entries

POOLING = "pooling_type"
MODULES = "modules.json"
# Each type's flag in a pooling config, and its name in newer ones.
_TYPES = {
    1: ("pooling_mode_mean_tokens", "mean"),
    2: ("pooling_mode_cls_token", "cls"),
    3: ("pooling_mode_lasttoken", "lasttoken"),
}
_BUILT_IN = ("Transformer", "Pooling", "Normalize")  # llama.cpp normalizes unless a request says otherwise.


def pooling_entries(files: Mapping[str, Document], notes: Notes) -> Config:
    if MODULES not in files:
        return {}
    modules = _modules(files[MODULES].content)
    if others := [kind for kind in modules if kind not in _BUILT_IN]:
        notes.refuse_unless_accepted(
            Risk.LOST_WEIGHTS, f"gguf has no place for {listed(others)} of {MODULES}, so the embeddings would differ."
        )
    if "Pooling" not in modules:
        return {}
    name = f"{modules['Pooling']}/config.json"
    if name not in files:
        raise FastconvError(f"{MODULES} lists a pooling, but {name} is missing. Check that the folder is complete.")
    return _pooling_type(files[name].read_json(), name, notes)


def _modules(content: Location | bytes) -> dict[str, str]:
    """The folder of each kind of module."""
    if not isinstance(content, bytes):
        with content.open("rb") as stream:
            content = stream.read(MAX_JSON_BYTES)
    with malformed_as(f"{MODULES} must list modules, each with a type and a path", "Repair it."):
        return {module["type"].rpartition(".")[2]: module["path"] for module in json.loads(content)}


def _pooling_type(config: Config, name: str, notes: Notes) -> Config:
    stated = config.get("pooling_mode") or [key for key in config if key.startswith("pooling_mode_") and config[key]]
    modes = stated if isinstance(stated, list) else [stated]
    for number, names in _TYPES.items():
        if len(modes) == 1 and modes[0] in names and config.get("include_prompt", True):
            return {POOLING: number}
    notes.refuse_unless_accepted(
        Risk.LOST_SETTINGS,
        f"gguf cannot hold the pooling of {name}: llama.cpp takes the mean of all tokens, the first or the last.",
    )
    return {}


def pooling_files(stored: Entries) -> list[Document]:
    """sentence-transformers' files for a stored `pooling_type`."""
    pooling, width = stored.get(POOLING), stored.get("embedding_length")
    if not isinstance(pooling, int) or pooling not in _TYPES:
        return []
    folders = dict(zip(_BUILT_IN, ("", "1_Pooling", "2_Normalize"), strict=True))
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(folders.items())
    ]
    config = {"word_embedding_dimension": width} | {flag: number == pooling for number, (flag, _) in _TYPES.items()}
    contents = {MODULES: modules, "1_Pooling/config.json": config}
    return [Document(name, json.dumps(content, indent=2).encode()) for name, content in contents.items()]
