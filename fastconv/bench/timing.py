"""Times contenders against each other, in turns, so that a noisy moment falls on all of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from statistics import median
from typing import NamedTuple

from fastconv.errors import SystemFailure

OURS = "fastconv"


class Sample(NamedTuple):
    seconds: float
    memory: int | None = None
    start_up: float | None = None  # The part of `seconds` that went on starting Python and importing.
    fetched: float | None = None  # What a server sent, as a multiple of the model.


class Contender(NamedTuple):
    """`check` does the work once, untimed, and says whether the result is right. `needs` names a module."""

    work: str
    tool: str
    run: Callable[[], Sample]
    check: Callable[[], bool]
    size: int | None = None  # The bytes that go in; for a GPU's kernels, also those that come out.
    needs: str | None = None


class Effort(NamedTuple):
    """A contender that has used up `patience` seconds sits out the remaining rounds."""

    rounds: int
    patience: float


@dataclass(frozen=True)
class Figures:
    """`seconds` is the median, and `ratio` compares it with the first row's."""

    work: str
    tool: str
    runs: int
    seconds: float
    fastest: float
    slowest: float
    ratio: float
    gb_per_second: float | None
    memory: int | None
    start_up: float | None
    fetched: float | None = None


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[Figures] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # Of fastconv itself, where they did not end the section.
    name: str = ""  # What --only calls it.


class NotRun(Exception):
    """Says why a section cannot be measured here."""


def timed(work: Callable[[], object]) -> Sample:
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    del result  # Freeing it is not part of the work.
    return Sample(seconds)


def race(
    title: str, contenders: Sequence[Contender], effort: Effort, notes: Sequence[str] = (), keep_going: bool = False
) -> Section:
    """The first contender is the baseline. A peer that is absent, fails or is wrong gets a note instead of a row.

    keep_going: So does fastconv, and the failure is recorded. Time on a GPU is too dear to lose the other rows.
    """
    section = Section(title, notes=list(notes))
    if absent := {c.needs: None for c in contenders if c.needs and not find_spec(c.needs)}:
        section.notes.append(f"Not installed: {', '.join(absent)}.")
    baseline = contenders[0]
    samples: dict[Contender, list[Sample]] = {}

    @contextmanager
    def excusing(contender: Contender) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_ours = contender.tool.startswith(OURS)
            if contender is baseline or (is_ours and not keep_going):
                raise
            samples.pop(contender, None)
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            section.notes.append(f"Left out {contender.tool} for {contender.work}: {reason}")
            if is_ours:
                section.failures.append(f"{contender.work}: {reason}")

    for contender in (c for c in contenders if c.needs not in absent):
        with excusing(contender):
            if not contender.check():
                raise SystemFailure(f"{contender.tool} gave a wrong result for {contender.work}, so it was not timed.")
            samples[contender] = []
    for turn in range(effort.rounds):
        # Back and forth, so that nobody always follows the same neighbour.
        for contender, taken in list(samples.items())[:: -1 if turn % 2 else 1]:
            if contender is baseline or sum(sample.seconds for sample in taken) < effort.patience:
                with excusing(contender):
                    taken.append(contender.run())
    unit = median(sample.seconds for sample in samples[baseline])
    section.rows.extend(_row(contender, taken, unit) for contender, taken in samples.items())
    return section


def _row(contender: Contender, samples: Sequence[Sample], unit: float) -> Figures:
    times = [sample.seconds for sample in samples]
    start_ups = [sample.start_up for sample in samples if sample.start_up is not None]
    return Figures(
        work=contender.work,
        tool=contender.tool,
        runs=len(times),
        seconds=median(times),
        fastest=min(times),
        slowest=max(times),
        ratio=median(times) / unit,
        gb_per_second=contender.size / median(times) / 1e9 if contender.size else None,
        memory=max((sample.memory for sample in samples if sample.memory is not None), default=None),
        start_up=median(start_ups) if start_ups else None,
        fetched=max((sample.fetched for sample in samples if sample.fetched is not None), default=None),
    )
