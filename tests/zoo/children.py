"""Gives each model a process of its own: some change global state, or crash."""

import gc
import multiprocessing
from collections import deque

from fastconv.run.cores import cpu_count

SECONDS_EACH, MOST_CHILDREN = 600, 8


def _start(work, name, if_dead):
    """Returns a function that waits for the answer."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(work(name)))
    child.start()

    def answer():
        child.join(SECONDS_EACH)
        child.kill()
        return name, receiver.recv() if receiver.poll() else if_dead

    return answer


def answers(work, names, if_dead):
    """Each name, and what `work` returns for it."""
    gc.freeze()  # Otherwise each child copies the pages that its collector visits.
    running = deque()
    for name in names:
        running.append(_start(work, name, if_dead))
        if len(running) >= min(cpu_count(), MOST_CHILDREN):
            yield running.popleft()()
    yield from (answer() for answer in running)
