"""The one interface under every place that a conversion writes to. `local` and `bucket` have the kinds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from fastconv.errors import FastconvError
from fastconv.formats.record import RECORD
from fastconv.io.location import Location
from fastconv.pipeline.provenance import Provenance
from fastconv.pipeline.target import Plan
from fastconv.run.to_files.belongings import check_only_checkpoint

Progress = Callable[[int, int], None]  # The bytes that are done, and the total.
Verifier = Callable[[Plan, Path], None]  # Reads a plan's files back from a folder.
IsWanted = Callable[[Provenance], bool]


class Demands(NamedTuple):
    """What a run asks of its destination."""

    format: str
    verify: bool
    resume: bool
    is_distributed: bool


@dataclass(frozen=True)
class Destination(ABC):
    """A place that holds a whole checkpoint or none."""

    path: Location
    overwrite: bool
    keeps_record: ClassVar[bool] = True  # Whether fastconv.json stays among its files, or only passes through staging.

    def __str__(self) -> str:
        return str(self.path)

    @abstractmethod
    def contents(self) -> Sequence[Location]:
        """What is there now."""

    @property
    def occupied(self) -> bool:
        return bool(self.contents())

    def check_demands(self, demands: Demands) -> None:  # noqa: B027
        """Refuses what this kind cannot give."""

    def check(self) -> None:
        """Refuses if something is there that may not be replaced."""
        if self.occupied:
            self._check_overwrite(self.path)
            check_only_checkpoint(self.path, self.contents())

    def _check_overwrite(self, existing: Location) -> None:
        if not self.overwrite:
            raise FastconvError(f"{existing}: it already exists. Pass --overwrite, or choose another destination.")

    @abstractmethod
    def check_spares(self, inputs: Iterable[Location]) -> None:
        """Refuses if the conversion would delete one of its own inputs."""

    def fitted(self, plan: Plan) -> Plan:
        """The plan with the files that this kind of destination holds."""
        return plan

    def sizes(self, made: Provenance) -> dict[str, int]:
        """Of all the files of a finished conversion."""
        if not self.keeps_record:
            return made.sizes
        return made.sizes | {RECORD: (self.path / RECORD).stat().st_size}

    def as_folder(self, plan: Plan) -> AbstractContextManager[Path]:
        """A finished conversion as it was staged, to be read back. Only for a kind that allows `verify`."""
        raise NotImplementedError


class Conversion(ExitStack, ABC):
    """One run: `reserve`, `write` and `commit`. Leaving the block any earlier leaves the destination as it was."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: set[str] = set()  # Files that an interrupted run had finished.

    @abstractmethod
    def reserve(self, inputs: Iterable[Path], is_wanted: IsWanted | None) -> Provenance | None:
        """Takes the destination, or refuses it. If it already holds a conversion that is wanted, returns that instead.

        inputs: The paths that the user named.
        """

    @abstractmethod
    def write(self, plan: Plan, made: Provenance, progress: Progress | None, verifier: Verifier | None) -> None:
        """Makes every file, where no reader finds it yet."""

    @abstractmethod
    def commit(self) -> list[str]:
        """Returns warnings."""
