"""Finds the files of a sharded checkpoint, which must have every rank's and no other."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from fastconv.errors import FastconvError
from fastconv.io.location import Location

R = TypeVar("R")


def names_matching(folder: Location, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    return [match for path in sorted(folder.iterdir()) if (match := pattern.fullmatch(path.name))]


def check_ranks(
    expected: Iterable[R], found: Collection[R], path_of: Callable[[R], Location], reason: str
) -> list[Location]:
    """Returns the paths of the expected ranks. These may be absurdly many, so the first gap ends the search.

    reason: What calls for the expected ranks.
    """
    paths = {}
    for rank in expected:
        if rank not in found:
            raise FastconvError(f"{path_of(rank)}: this shard is missing, and {reason}. Copy or download it again.")
        paths[rank] = path_of(rank)
    for rank in found:
        if rank not in paths:
            raise FastconvError(f"{path_of(rank)}: {reason}, so this shard is left over. Remove it.")
    return list(paths.values())
