"""Takes a plan from nothing to a committed folder, alone or as one rank of several."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from fastconv.errors import FastconvError, SystemFailure, translated_os_errors
from fastconv.pipeline.provenance import Provenance
from fastconv.pipeline.target import Plan
from fastconv.planning.plan import Document
from fastconv.run.jobs import Runner
from fastconv.run.rank_group import RankGroup
from fastconv.run.to_files.destination import Conversion, IsWanted, Progress, Verifier
from fastconv.run.to_files.files import write_files
from fastconv.run.to_files.local.disk import free_space
from fastconv.run.to_files.local.folder import Folder
from fastconv.run.to_files.local.journal import Journal, fingerprint
from fastconv.run.to_files.local.staging import Staging, staged_folder
from fastconv.units import format_size


def lack_of_space(destination: Folder, size: int) -> str | None:
    free = free_space(destination.workspace)
    if free is None or size <= free:
        return None
    return f"{destination.path}: it needs {format_size(size)}, but only {format_size(free)} is free."


class LocalConversion(Conversion):
    """Every rank makes the same calls: `reserve`, `write`, `commit`. Rank 0 alone manages the folders."""

    def __init__(self, destination: Folder, runner: Runner, group: RankGroup, sync: bool, resume: bool) -> None:
        super().__init__()
        self._resume = resume
        self._destination, self._runner, self._group, self._sync = destination, runner, group, sync
        self._staging: Staging | None = None

    def reserve(self, inputs: Iterable[Path], is_wanted: IsWanted | None) -> Provenance | None:
        if is_wanted:
            return self._group.broadcast(self._find_or_reserve(inputs, is_wanted) if self._group.rank == 0 else None)
        if self._group.rank == 0:
            self._lock(inputs, wait=False)
            self._destination.check()
        return None

    def _find_or_reserve(self, inputs: Iterable[Path], is_wanted: IsWanted) -> Provenance | None:
        """It waits for another writer."""
        # The first look takes no lock, so that a finished destination may be read-only.
        before = None if self._destination.workspace.exists() else self._destination.finished_conversion()
        if before and is_wanted(before):
            return before
        self._lock(inputs, wait=True)
        found = self._destination.finished_conversion()
        if found and found != before and is_wanted(found):
            return found
        self._destination.check()
        return None

    def _lock(self, inputs: Iterable[Path], wait: bool) -> None:
        self._destination.check_spares(inputs)
        self._staging = self.enter_context(Staging(self._destination, wait))
        self.enter_context(translated_os_errors())  # What staging keeps depends on whose fault a failure is.

    def write(self, plan: Plan, made: Provenance, progress: Progress | None, verifier: Verifier | None) -> None:
        """Rank 0 verifies, once every rank has written its files."""
        group, size = self._group, plan.size
        identity = fingerprint(plan.files) if self._sync or self._resume or group.size > 1 else ""
        _check_agreement(group.gather(identity))
        self._runner.check(plan.equalities[group.rank :: group.size])
        group.gather(None)
        token, self.kept = group.broadcast(self._prepare(plan, identity if self._resume else None))
        folder = staged_folder(self._destination, token)
        if not folder.is_dir():
            raise FastconvError(f"{self._destination.path}: every rank must see this path on one shared file system.")
        before = sum(file.size for file in plan.tensor_files if file.name in self.kept)

        def advance(written: int) -> None:
            done = before + group.progress(written)
            if progress:
                progress(done, size)

        share = group.share([file for file in plan.tensor_files if file.name not in self.kept])
        documents = [file for file in plan.files if isinstance(file, Document) and group.rank == 0]
        record = partial(Journal(folder).record, conversion=identity, rank=group.rank) if self._sync else None
        write_files([*share, *documents], folder, self._runner, advance, record)
        self._runner.check_sources_unchanged()
        group.gather(None, lambda: advance(sum(file.size for file in share)))
        if progress:
            progress(size, size)
        if verifier and group.rank == 0:
            verifier(plan, folder)

    def commit(self) -> list[str]:
        if self._staging:
            self._group.progress(0)  # The last chance to hear of a rank's failure.
            self._staging.commit(self._sync)
        return self._group.broadcast(self._staging.warnings if self._staging else [])

    def _prepare(self, plan: Plan, resuming: str | None) -> tuple[str, set[str]]:
        if not self._staging:
            return "", set()
        if self._destination.overwrite:  # The source may hold links into it.
            self._destination.check_spares(plan.inputs())
        kept = self._staging.begin(resuming)
        if message := lack_of_space(self._destination, sum(file.size for file in plan.files if file.name not in kept)):
            raise SystemFailure(message)
        folder = staged_folder(self._destination, self._staging.token)
        for parent in {(folder / file.name).parent for file in plan.files}:
            parent.mkdir(parents=True, exist_ok=True)
        return self._staging.token, kept


def _check_agreement(identities: Sequence[str]) -> None:
    for rank, identity in enumerate(identities):
        if identity != identities[0]:
            raise FastconvError(
                f"ranks 0 and {rank} planned different conversions. Give every rank the same options, the same "
                "fastconv and the same source path on a shared file system."
            )
