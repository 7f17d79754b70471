"""The check that a sharded checkpoint has every rank's file, and no other."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from fastconv.errors import FastconvError
from fastconv.io.location import Location

R = TypeVar("R")


def check_ranks(expected: Iterable[R], found: Collection[R], path_of: Callable[[R], Location], reason: str) -> None:
    """`reason` says what calls for the expected ranks. They may be absurdly many: the first gap ends the search."""
    seen = set()
    for rank in expected:
        if rank not in found:
            raise FastconvError(f"{path_of(rank)}: this shard is missing, and {reason}. Copy or download it again.")
        seen.add(rank)
    for rank in found:
        if rank not in seen:
            raise FastconvError(f"{path_of(rank)}: {reason}, so this shard is left over. Remove it.")
