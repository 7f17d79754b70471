"""DCP's safetensors writer, when it does not consolidate: each rank's files hold pieces under whole tensors' names."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from fastconv.errors import FastconvError
from fastconv.formats.chunks import Placed, joined
from fastconv.formats.ranks import check_ranks, names_matching
from fastconv.io.json_files import parse_object
from fastconv.io.location import Location, for_each
from fastconv.io.view import is_shape
from fastconv.io.weights import read_with_metadata
from fastconv.planning.binding import Stored

PIECES_FILE = re.compile(r"shard-([0-9]{5})(-model-[0-9]{5}-of-[0-9]{5}\.safetensors)")
_MARK = "DCP_SHARDING_INFO"


def read_pieces(folder: Location) -> dict[str, Stored]:
    """No whole shape is saved. So only the config can show that the last rank is missing."""
    matches = names_matching(folder, PIECES_FILE)
    found, end = {int(match[1]) for match in matches}, matches[0][2]
    check_ranks(range(1, max(found) + 1), found, lambda n: folder / f"shard-{n:05d}{end}", "shards are numbered from 1")
    chunks: dict[str, list[Placed]] = defaultdict(list)
    for pieces in for_each(_read_file, [folder / match[0] for match in matches]):
        for key, piece in pieces.items():
            chunks[key].append(piece)
    tensors = {}
    for key, held in chunks.items():
        ends = [[at + length for at, length in zip(start, view.shape, strict=True)] for start, view in held]
        tensors[key] = joined(key, tuple(map(max, zip(*ends, strict=False))), held, folder)
    return tensors


def _read_file(path: Location) -> dict[str, Placed]:
    views, metadata = read_with_metadata(path)
    places = parse_object(metadata.get(_MARK, "{}").encode(errors="replace"), f"{path}: {_MARK}")
    pieces = {}
    for key, view in views.items():
        place = places.get(key)
        start: Any = place.get("saved_offsets", 0) if isinstance(place, dict) else 0
        if not is_shape(start) or len(start) != len(view.shape):
            raise FastconvError(f"{path}: its {_MARK} does not say where its piece of {key} belongs. Save it again.")
        pieces[key] = tuple(start), view
    return pieces
