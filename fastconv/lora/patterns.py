"""peft's `rank_pattern` and `alpha_pattern`, in time and memory that grow no faster than the adapter."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from typing import Any

import regex

from fastconv.errors import FastconvError
from fastconv.limits import MAX_PATTERN_LENGTH, MAX_PATTERN_SECONDS

_PLAIN_NAME = re.compile(r"\^?[\w.-]+")
_SECONDS_FOR_EACH_NAME = 1e-3  # Enough for hundreds of sound patterns.
_ADVICE = "Name the modules plainly."


@dataclass
class Budget:
    """What is left for the regular expressions of one adapter."""

    length: int = MAX_PATTERN_LENGTH
    seconds: float = MAX_PATTERN_SECONDS


def tails(name: str) -> list[str]:
    """The name, and what follows each of its dots."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


class Patterns:
    """Values by regular expression. The first that matches a whole name, or its whole tail after a dot, wins.

    Tools that choose a rank for each module list every one by name. Those are looked up, and their dots are dots.
    """

    def __init__(self, field: str, values: Any, default: Any, budget: Budget) -> None:
        self._field, self._budget = field, budget
        self._names: dict[str, int] = {}  # Each has its place in `_values`.
        self._expressions: list[tuple[int, regex.Pattern[str]]] = []
        try:
            self._values = [*(values or {}).values(), default]
            for place, pattern in enumerate(values or {}):
                name = pattern.replace(r"\.", ".")
                if _PLAIN_NAME.fullmatch(name):
                    self._names.setdefault(name, place)
                else:
                    self._expressions.append((place, self._compiled(pattern)))
        except (AttributeError, ValueError, RecursionError, regex.error):
            raise FastconvError(f"{field} must map regular expressions to numbers.") from None

    def _compiled(self, pattern: str) -> regex.Pattern[str]:
        length = len(pattern)
        for count in re.findall(r"\{\s*(\d+)", pattern):  # Compiling writes repeats out.
            length = min(length * max(int(count), 1), MAX_PATTERN_LENGTH + 1)
        self._budget.length -= length
        if self._budget.length < 0:
            raise FastconvError(
                f"the patterns of {self._field} exceed the limit of {MAX_PATTERN_LENGTH:,} characters, with their "
                f"repeats written out. {_ADVICE}"
            )
        return regex.compile(rf"(.*\.)?({pattern})")

    def value_for(self, name: str) -> Any:
        default = len(self._values) - 1
        first = min(self._names.get(spelling, default) for spelling in (f"^{name}", *tails(name)))
        self._budget.seconds += _SECONDS_FOR_EACH_NAME
        for place, expression in self._expressions:
            if place > first:
                break
            if self._matches(expression, name):
                return self._values[place]
        return self._values[first]

    def _matches(self, expression: regex.Pattern[str], name: str) -> bool:
        """Unlike `re`, `regex` can give up on a pattern that backtracks without end."""
        started = time.thread_time()
        try:
            match = expression.fullmatch(name, timeout=max(self._budget.seconds, 0))
        except TimeoutError:
            raise FastconvError(
                f"the patterns of {self._field} take more than the limit of {MAX_PATTERN_SECONDS:g} s to match. "
                f"{_ADVICE}"
            ) from None
        self._budget.seconds -= time.thread_time() - started
        return match is not None
