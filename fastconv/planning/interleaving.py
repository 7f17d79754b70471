"""Two parts may alternate in both source and target, as gpt-oss's gate and up channels do.

Copied one after the other, each would skip every second element, which no kernel does quickly.
"""

from __future__ import annotations

from collections.abc import Sequence

from fastconv.planning.plan import Copy


def interleaved(first: Sequence[Copy], second: Sequence[Copy]) -> list[Copy] | None:
    """One copy for each pair, if every copy of `second` fills the gaps of its partner in `first`."""
    if len(first) != len(second):
        return None
    joined = []
    for even, odd in zip(first, second, strict=True):
        both = _both(even, odd)
        if both is None:
            return None
        joined.append(both)
    return joined


def _both(even: Copy, odd: Copy) -> Copy | None:
    source_step, target_step = odd.source - even.source, odd.target - even.target
    for number, (count, source_stride, target_stride) in enumerate(even.axes):
        if (source_stride, target_stride) == (2 * source_step, 2 * target_step):
            if odd._replace(source=even.source, target=even.target) != even:
                return None
            axes = list(even.axes)
            axes[number] = (2 * count, source_step, target_step)
            return even._replace(axes=tuple(axes))
    return None
