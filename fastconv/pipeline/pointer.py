"""`fastconv-source.json`: where a stub's weights are, and how they are converted on the way."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastconv.errors import FastconvError, translated_os_errors
from fastconv.formats.folders import CONFIG
from fastconv.formats.record import POINTER
from fastconv.io.json_files import json_bytes, read_json
from fastconv.io.location import Location
from fastconv.pipeline.contradictions import Expected
from fastconv.pipeline.locate import SourceName, is_url
from fastconv.planning.model import Config
from fastconv.planning.plan import Document

_REQUIRED = {"src": str, "source": str, "src_options": dict}
_OPTIONAL = {
    "lora": list, "lora_alpha": float, "dtype": str, "quant": str, "skip": str, "accept": list,
    "source_config": dict, "overruled": list, "files": list,
}  # fmt: skip
_UNSET: Sequence[object] = (None, (), [], {})
_ADVICE = "Write the stub again with `fastconv stub`."


class Pointer(NamedTuple):
    """Up to `accept`, these are the keywords of `load`.

    source_config: The fields of the stub's config that the conversion changes, as they were before it.
    overruled: The settings in which the source's own config differed from the stub's from the start.
    files: The names of the stub's other files.
    """

    src: SourceName
    source: str
    src_options: Mapping[str, Any]
    lora: Sequence[SourceName] = ()
    lora_alpha: float | None = None
    dtype: str | None = None
    quant: str | None = None
    skip: str | None = None
    accept: Sequence[str] = ()
    source_config: Config | None = None
    overruled: Sequence[str] = ()
    files: Sequence[str] = ()

    def document(self) -> Document:
        used = {name: value for name, value in self._asdict().items() if name in _REQUIRED or value not in _UNSET}
        return Document(POINTER, json_bytes(used))

    def __str__(self) -> str:
        steps = [*(f"merged with {adapter}" for adapter in self.lora), self.dtype and f"in {self.dtype}"]
        return ", ".join(filter(None, [str(self.src), *steps, self.quant and f"quantized to {self.quant}"]))

    def config_of_source(self, stub: Location, given: Config | Path | None) -> Config:
        """What to open the source with. `given` is a config for the stub, in place of its own."""
        config = given if isinstance(given, dict) else read_json(given or stub / CONFIG)
        earlier = self.source_config or {}  # A field that the conversion adds is null there.
        config = {name: value for name, value in (config | earlier).items() if value is not None or name not in earlier}
        return config if given else Expected(config, str(stub / CONFIG), _ADVICE, overruled=self.overruled)


def read_pointer(folder: Location) -> Pointer | None:
    """None unless the folder is a stub."""
    path = folder / POINTER
    with translated_os_errors():
        if not folder.is_dir() or not path.exists():
            return None
        found = read_json(path)
    kinds = _REQUIRED | _OPTIONAL
    if unknown := [name for name in found if name not in kinds]:
        raise FastconvError(f"{path}: this fastconv does not know its field {unknown[0]}. Upgrade fastconv.")
    if wrong := [name for name in (*_REQUIRED, *found) if not _is_a(found.get(name), kinds[name])]:
        raise FastconvError(f"{path}: {wrong[0]} is missing or malformed. {_ADVICE}")
    pointer = Pointer(**found)
    return pointer._replace(src=_place(found["src"], folder), lora=[_place(str(name), folder) for name in pointer.lora])


def _is_a(value: object, kind: type) -> bool:
    if isinstance(value, list):
        return kind is list and all(isinstance(item, str) for item in value)
    return isinstance(value, int | float if kind is float else kind)


def _place(name: str, stub: Location) -> SourceName:
    if not is_url(name) and not os.path.isabs(name):
        return stub / name
    if str(stub).startswith("hf:") and not name.startswith("hf:"):  # Anyone may have written it.
        raise FastconvError(f"{stub / POINTER}: a stub on the hub may name only what is on the hub, and not {name}.")
    return name if is_url(name) else Path(name)
