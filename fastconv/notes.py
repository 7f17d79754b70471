"""What planning has to tell the user: objections that stop a conversion, warnings, and lines for the report."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from copy import copy
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import NamedTuple

from fastconv.errors import FastconvError, NotAccepted


class Risk(str, Enum):
    """A way in which a result may not be the same model. Its value is the name that `--accept` takes."""

    LOST_SETTINGS = "lost-settings"  # The target cannot hold a setting that changes what is computed.
    LOST_WEIGHTS = "lost-weights"  # Tensors that take part in the computation are left behind.
    GUESSES = "guesses"  # The files allow two readings, and the likelier one is taken.
    UNLOADABLE = "unloadable"  # No consumer that fastconv knows can load the result as it is.


def risks_named(names: str | Iterable[str] | None) -> frozenset[Risk]:
    """What `--accept` or `accept=` was given: one name, or several."""
    given = [names] if isinstance(names, str) or not isinstance(names, Iterable | None) else list(names or ())
    known = [risk.value for risk in Risk]
    for name in given:
        if name not in known:
            raise FastconvError(f"--accept {name}: there is no such name. Choose from {', '.join(known)}.")
    return frozenset(map(Risk, given))


class Objection(NamedTuple):
    risk: Risk
    message: str

    def __str__(self) -> str:
        return f"needs --accept {self.risk.value}: {self.message}"


@dataclass
class Notes:
    """A warning never stands for a wrong model. That is an objection, which stops the run unless it is accepted."""

    warnings: list[str] = field(default_factory=list)
    objections: list[Objection] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)  # The names that lifted an objection.
    remarks: list[str] = field(default_factory=list)  # For the report: nothing that is computed changes.
    assumptions: list[str] = field(default_factory=list)  # Made because only headers were read.
    dropped: dict[str, str] = field(default_factory=dict)  # Key, and why.
    replaced: dict[str, str] = field(default_factory=dict)  # Side files, and where they come from instead.
    unquantized: dict[str, str] = field(default_factory=dict)  # Keys that --quant leaves alone, and why.
    quantized_share: float | None = None  # Of the bytes that the model would take without --quant.

    def copy(self) -> Notes:
        return Notes(**{field.name: copy(getattr(self, field.name)) for field in fields(self)})

    def refuse_unless_accepted(self, risk: Risk, message: str) -> None:
        """The message says what is wrong, and names any option that settles it. `check_accepted` adds the rest."""
        self.objections.append(Objection(risk, message))

    def check_accepted(self, accepted: Collection[Risk]) -> None:
        """Raises every open objection at once, so that one more run is enough. Accepted ones become warnings."""
        objections = list(dict.fromkeys(self.objections))
        if open_ones := [objection for objection in objections if objection.risk not in accepted]:
            messages = [objection.message for objection in open_ones]
            names = list(dict.fromkeys(objection.risk.value for objection in open_ones))
            flags = " ".join(f"--accept {name}" for name in names)
            refusal = NotAccepted("\n  ".join([*messages, f"To take the result all the same, pass {flags}"]))
            refusal.accept = names
            raise refusal
        self.warnings += [objection.message for objection in objections]
        self.accepted = sorted({*self.accepted, *(objection.risk.value for objection in objections)})
        self.objections.clear()
