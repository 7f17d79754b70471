"""Other threads. Nothing sees their torch calls, so they must never find a copy pending."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from fastconv.run.rank_group import EXCHANGE_THREAD

# By class: tqdm's timer, and the placeholder of a native thread that once ran a callback, which is listed for ever.
_HARMLESS = ("TMonitor", "_DummyThread")


def is_alone() -> bool:
    """Whether no other thread could use a tensor."""
    if threading.active_count() == 1:
        return True
    current = threading.current_thread()
    return all(thread is current or _is_harmless(thread) for thread in threading.enumerate())


def _is_harmless(thread: threading.Thread) -> bool:
    return type(thread).__name__ in _HARMLESS or thread.name.startswith(EXCHANGE_THREAD)


@contextmanager
def before_any_start(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back in any thread that is about to start another.

    Python's own hooks will not do: an audit hook cannot be removed, and a trace function runs in the new thread.
    """
    thread_class: Any = threading.Thread
    start = thread_class.start

    @wraps(start)
    def announced(thread: threading.Thread) -> None:
        if not has_ended:
            callback()
        start(thread)

    has_ended = False
    thread_class.start = announced
    try:
        yield
    finally:
        has_ended = True
        if thread_class.start is announced:  # Or else something has wrapped it since, and still calls it.
            thread_class.start = start
