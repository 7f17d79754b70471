"""The one interface under every place that a conversion writes to. `local` and `bucket` have the kinds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import NamedTuple

from fastconv.io.location import Location
from fastconv.pipeline.provenance import Provenance
from fastconv.pipeline.target import Plan

Progress = Callable[[int, int], None]  # The bytes that are done, and the total.
Verifier = Callable[[Plan, Path], None]  # Reads a plan's files back from a folder.


class Demands(NamedTuple):
    """What a run asks of its destination."""

    format: str
    verify: bool
    resume: bool
    is_distributed: bool


class Destination(ABC):
    """A place that holds a whole checkpoint or none. Its text is its name in messages."""

    overwrite: bool
    keeps_record = True  # Whether fastconv.json stays among its files, and does not just pass through staging.

    def check_demands(self, demands: Demands) -> None:  # noqa: B027
        """Refuses what this kind cannot give."""

    @abstractmethod
    def check(self) -> None:
        """Refuses if something is there that may not be replaced."""

    @abstractmethod
    def check_spares(self, inputs: Iterable[Location]) -> None:
        """Refuses if the conversion would delete one of its own inputs."""

    def fitted(self, plan: Plan) -> Plan:
        """The plan with the files that this kind of destination holds."""
        return plan

    @abstractmethod
    def sizes(self, made: Provenance) -> dict[str, int]:
        """Of all the files of a finished conversion."""

    def as_folder(self, plan: Plan) -> AbstractContextManager[Path]:
        """A finished conversion as it was staged, to be read back. Only for a kind that allows `verify`."""
        raise NotImplementedError


class Conversion(ExitStack, ABC):
    """One run: `reserve`, `write` and `commit`. Leaving the block any earlier leaves the destination as it was."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: set[str] = set()  # Files that an interrupted run had finished.

    @abstractmethod
    def reserve(self, inputs: Iterable[Path]) -> None:
        """Takes the destination, or refuses it. `inputs` are the paths that the user named."""

    @abstractmethod
    def reserve_unless_done(self, inputs: Iterable[Path], is_wanted: Callable[[Provenance], bool]) -> Provenance | None:
        """As `reserve`, unless the destination holds a conversion that is wanted."""

    @abstractmethod
    def write(self, plan: Plan, made: Provenance, progress: Progress | None, verifier: Verifier | None) -> None:
        """Makes every file, where no reader finds it yet."""

    @abstractmethod
    def commit(self) -> list[str]:
        """Returns warnings."""
