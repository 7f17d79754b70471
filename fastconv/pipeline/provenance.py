"""Tells, without reading a weight, whether a folder already is a given conversion of a given source."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.record import RECORD
from fastconv.io.json_files import read_json
from fastconv.io.location import Location, name_within
from fastconv.io.watch import OpenedFiles
from fastconv.pipeline.source import Opened
from fastconv.pipeline.target import Plan
from fastconv.version import build_identity

_FIELD = "conversion"  # Of the record.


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


def digest_of(opened: Opened, settings: object, inputs: OpenedFiles) -> str:
    """`settings` are the user's choices, as plain data. `inputs` are all the files that opening and planning read."""
    from hashlib import sha256  # Slow to import.

    # The change time reveals an edit whose modification time was set back.
    states = sorted(
        (_portable_name(path, opened), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path, status in inputs.items()
    )
    adapters = [adapter.name for adapter in opened.adapters]  # For their order.
    return sha256(
        ascii((build_identity(), settings, opened.weights.model.config, adapters, states)).encode()
    ).hexdigest()


def _portable_name(path: Location, opened: Opened) -> str:
    """Another container may see the same files under other paths."""
    return name_within(path, opened.root) if opened.root and opened.root in path.parents else path.name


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
    return plan.recording({_FIELD: provenance._asdict()})


def recorded_provenance(folder: Location) -> Provenance | None:
    """None unless fastconv wrote the folder."""
    with suppress(FastconvError, OSError, KeyError, TypeError):  # A missing or foreign record.
        found = Provenance(**read_json(folder / RECORD)[_FIELD])
        if isinstance(found.sizes, dict):
            return found
    return None
