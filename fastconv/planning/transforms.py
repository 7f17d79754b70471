"""Functions between the values of a small tensor and those that a format stores for it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import add

_EXP_ERROR = 2.0**-22  # Of another program's exponential in fp32: two steps.


@dataclass(frozen=True)
class Transform:
    """Each function is applied on the host to one value at a time, and its result is rounded to fp32.

    name: A formula for messages. Transforms of the same name must compute the same.
    """

    name: str
    to_stored: Callable[[float], float] = field(compare=False)
    from_stored: Callable[[float], float] = field(compare=False)


def plus(amount: float) -> Transform:
    """Frameworks disagree on whether a norm's weight includes its 1."""
    return Transform(f"x{amount:+}", partial(add, amount), partial(add, -amount))


def _negated_exp(value: float) -> float:
    return -math.exp(value)


def _log_of_negated(stored: float) -> float:
    """Several fp32 values have the same exponential. A bf16 or fp16 one among them is the one that was trained."""
    if stored == 0:
        return -math.inf
    found = math.log(-stored)
    if not math.isfinite(found):
        return found
    fraction, exponent = math.frexp(found)
    for digits in (8, 11):
        narrow = math.ldexp(round(fraction * 2**digits), exponent - digits)
        if math.isclose(_negated_exp(narrow), stored, rel_tol=_EXP_ERROR):
            return narrow
    return found


# A state space's decay rate, which is trained as `A_log`.
NEGATED_EXP = Transform("-exp(x)", _negated_exp, _log_of_negated)
