"""Tells, without reading a weight, whether a folder already is a given conversion of a given source."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.record import RECORD
from fastconv.formats.side_files import side_files
from fastconv.io.json_files import json_bytes, parse_object, read_json
from fastconv.io.location import Location
from fastconv.pipeline.source import Opened
from fastconv.pipeline.target import Plan
from fastconv.planning.plan import Document
from fastconv.version import __version__

_FIELD = "conversion"  # Of the record.
_SETTINGS = (".json", ".yaml", ".yml")
_ADAPTER_FILES = (*_SETTINGS, ".safetensors", ".bin", ".pt", ".txt", ".jinja", ".model")


class Provenance(NamedTuple):
    """What the record keeps of a conversion: enough to recognise it, and to report it again."""

    digest: str
    family: str
    source_format: str
    source_layout: str
    layout: str
    tensors: int
    quantized_share: float | None
    sizes: dict[str, int]  # Of each file but the record.
    warnings: list[str]


def digest_of(opened: Opened, settings: object, others: Iterable[Location]) -> str:
    """`settings` are the user's choices, as plain data. `others` are the adapter and whatever else was named."""
    from hashlib import sha256  # Slow to import.

    files = set(opened.files)
    for folder in filter(None, (opened.root, opened.folder)):
        files |= {path for path in folder.iterdir() if path.suffix in _SETTINGS}
        files |= {file.content for file in side_files(folder) if not isinstance(file.content, bytes)}
    files |= {path for other in others for path in _files_of(other)}
    # The change time reveals an edit whose modification time was set back. Paths may differ between containers.
    statuses = [(path.name, path.stat()) for path in files if path.is_file()]
    states = sorted((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses)
    return sha256(ascii((__version__, settings, opened.weights.model.config, states)).encode()).hexdigest()


def _files_of(place: Location) -> Iterator[Location]:
    if place.is_dir():
        yield from (path for path in place.rglob("*") if path.suffix in _ADAPTER_FILES)
    else:
        yield from (place, place.with_name("adapter_config.json"))


def provenance_of(plan: Plan, digest: str) -> Provenance:
    return Provenance(
        digest=digest,
        family=plan.family,
        source_format=plan.source_format,
        source_layout=str(plan.source_layout),
        layout=str(plan.layout),
        tensors=sum(len(file.outputs) for file in plan.tensor_files),
        quantized_share=plan.notes.quantized_share,
        sizes={file.name: file.size for file in plan.files if file.name != RECORD},
        warnings=list(plan.notes.warnings),
    )


def stamped(plan: Plan, provenance: Provenance) -> Plan:
    """The same plan, with its provenance in the record."""
    *files, record = plan.files
    assert isinstance(record, Document) and isinstance(record.content, bytes)
    content = parse_object(record.content, RECORD) | {_FIELD: provenance._asdict()}
    return replace(plan, files=[*files, Document(RECORD, json_bytes(content))])


def done_already(folder: Path, digest: str) -> Provenance | None:
    """None unless the folder holds this conversion, with every file at its full size."""
    with suppress(FastconvError, OSError, KeyError, TypeError, AttributeError):  # A missing or foreign record.
        found = Provenance(**read_json(folder / RECORD)[_FIELD])
        if found.digest == digest and all((folder / name).stat().st_size == size for name, size in found.sizes.items()):
            return found
    return None
