"""A `torch.save` of each FSDP rank's own state dict, as verl writes them, and accelerate without DCP."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection

from fastconv.errors import FastconvError
from fastconv.formats.base import Source
from fastconv.formats.chunks import Placed, joined
from fastconv.formats.ranks import check_ranks
from fastconv.formats.training.adapters import VERL_SETTINGS
from fastconv.formats.training.format import RUN_FILES, Saved, TrainingFormat
from fastconv.io.json_files import read_json
from fastconv.io.location import Location, for_each
from fastconv.io.pickle_reader import kind_of, mapping_of
from fastconv.io.sharded_tensors import RankReader, Share
from fastconv.io.view import Shape
from fastconv.io.weights import read_torch

_SETTINGS = "fsdp_config.json"
_OF_VERL = re.compile(r"(model_world_size_([1-9][0-9]{0,5})_rank_)(0|[1-9][0-9]{0,5})(\.pt)")
_OF_ACCELERATE = re.compile(r"(pytorch_model_fsdp(_0)?_rank)(0|[1-9][0-9]{0,5})(\.bin)")
_WHOLE = "pytorch_model_fsdp.bin"


class Fsdp(TrainingFormat):
    name = "fsdp"
    summary = "verl's and accelerate's file for each FSDP rank, with DTensors or ShardedTensors. Read only"
    own_files = (*RUN_FILES, _SETTINGS, VERL_SETTINGS)

    def is_own_file(self, name: str) -> bool:
        return name == _WHOLE or _match(name) is not None

    def read_step(self, folder: Location, source: Source) -> Saved:
        paths = _rank_paths(folder)
        ranks = for_each(_read_rank, paths)
        # accelerate's file names do not say how many there are, but the tensors do.
        stated = max((share.ranks for shares in ranks for share in shares.values()), default=1)
        if stated > len(paths) and (match := _match(paths[0].name)):
            _all_paths(folder, match, range(len(paths)), stated)
        shapes: dict[str, Shape] = {}
        chunks: dict[str, list[Placed]] = defaultdict(list)
        for path, shares in zip(paths, ranks, strict=True):
            for key, share in shares.items():
                if shapes.setdefault(key, share.shape) != share.shape:
                    raise FastconvError(
                        f"{path}: {key} has shape {list(share.shape)}, but {list(shapes[key])} on an earlier rank. "
                        "Check that the files belong together."
                    )
                chunks[key] += share.chunks
        return Saved({key: joined(key, shape, chunks[key], folder) for key, shape in shapes.items()})


def _match(name: str) -> re.Match[str] | None:
    """Its groups: all before the rank, any number of ranks, the rank, and the suffix."""
    return _OF_VERL.fullmatch(name) or _OF_ACCELERATE.fullmatch(name)


def _rank_paths(folder: Location) -> list[Location]:
    saves: dict[str, list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, (_match(path.name) for path in sorted(folder.iterdir()))):
        saves[match[1]].append(match)
    if not saves:
        return [folder / _WHOLE]
    # A run that was resumed on another number of ranks may have saved this step twice.
    stated = read_json(folder / _SETTINGS).get("world_size") if len(saves) > 1 and (folder / _SETTINGS).exists() else 0
    matches = saves.get(f"model_world_size_{stated}_rank_")
    if matches is None and len(saves) > 1:
        first, second, *_ = (own[0][0] for own in saves.values())
        raise FastconvError(f"{folder}: {first} and {second} are from different saves. Remove the files of one.")
    matches = matches or next(iter(saves.values()))
    found = [int(match[3]) for match in matches]
    count = int(matches[0][2]) if matches[0].re is _OF_VERL else max(found) + 1
    return _all_paths(folder, matches[0], set(found), count)


def _all_paths(folder: Location, like: re.Match[str], found: Collection[int], count: int) -> list[Location]:
    reason = f"the run had {count} ranks"
    return check_ranks(range(count), found, lambda rank: folder / f"{like[1]}{rank}{like[4]}", reason)


def _read_rank(path: Location) -> dict[str, Share]:
    file, match = read_torch(path), _match(path.name)
    items = mapping_of(file.root)
    if not items or not all(isinstance(key, str) for key in items):
        raise FastconvError(f"{path}: expected a dict of named tensors, found {kind_of(file.root)}. Save it again.")
    if flat := next((key for key in items if key.endswith("_flat_param")), None):
        raise FastconvError(
            f"{path}: {flat} joins many weights, and their shapes were not saved. "
            "Save with SHARDED_STATE_DICT instead of LOCAL_STATE_DICT."
        )
    reader = RankReader(file, int(match[3]) if match else 0)
    return {key: reader.share(key, value) for key, value in items.items() if not key.endswith("_extra_state")}
