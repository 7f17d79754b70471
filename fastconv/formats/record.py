"""`fastconv.json`: what a written folder is, and the settings that its format cannot hold."""

from __future__ import annotations

from dataclasses import asdict
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.base import Options, Target
from fastconv.io.dtypes import BY_NAME, DType
from fastconv.io.json_files import json_bytes, read_json
from fastconv.io.location import Location, is_listed
from fastconv.planning.binding import Weights
from fastconv.planning.model import Config
from fastconv.planning.plan import Document

RECORD = "fastconv.json"
POINTER = "fastconv-source.json"  # In a stub.
VERSION = 1
_OTHERS = "*"


class Record(NamedTuple):
    format: str
    options: Options
    config: Config
    dtype: str | None  # The cast that was asked for.
    source_dtypes: dict[str, str]  # By Hugging Face key, with "*" for all others.

    def dtype_of(self, key: str) -> DType | None:
        """A tensor's dtype, unless its format widened it."""
        return BY_NAME.get(str(self.dtype)) if self.dtype else self.source_dtype(key)

    def source_dtype(self, key: str) -> DType | None:
        return BY_NAME.get(str(self.source_dtypes.get(key, self.source_dtypes.get(_OTHERS))))


def read_record(folder: Location) -> Record | None:
    path = folder / RECORD
    if not is_listed(path):  # A broken link is an error: the record may hold the rotary order.
        return None
    found = read_json(path)
    if (version := found.get("version")) != VERSION:
        advice = "Upgrade fastconv." if isinstance(version, int) and version > VERSION else "Restore the file."
        raise FastconvError(f"{path}: its version is {version!r}, and this fastconv reads {VERSION}. {advice}")
    kinds = {"format": str, "options": dict, "config": dict, "source_dtypes": dict}
    if wrong := [name for name, kind in kinds.items() if not isinstance(found.get(name), kind)]:
        raise FastconvError(f"{path}: {wrong[0]} is missing or malformed. Restore the file, or delete it.")
    return Record(found["format"], found["options"], found["config"], found.get("dtype"), found["source_dtypes"])


def record_file(format_name: str, target: Target, weights: Weights, dtype: DType | None) -> Document:
    main = weights.main_dtype()
    others = [dtype for dtype in weights.tensors.dtype_counts() if dtype != main]
    unusual = {weights.model.key_of(id): other.name for other in others for id in weights.tensors.with_dtype(other)}
    record = {
        "version": VERSION,
        "format": format_name,
        "layout": asdict(target.layout),
        "options": {name: value for name, value in target.options.items() if value is not None},
        "dtype": dtype.name if dtype else None,
        "source_dtypes": {_OTHERS: main.name, **unusual},
        "config": {} if target.model.beyond_config else target.config,  # Then the format's own settings say more.
        "accepted": target.notes.accepted,
    }
    return Document(RECORD, json_bytes(record))
