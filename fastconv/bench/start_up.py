"""The costs that do not depend on the bytes moved: starting the command, and planning."""

from __future__ import annotations

import shutil
import sys
from functools import partial

from fastconv import api
from fastconv.bench import models, system
from fastconv.bench.conversions import COMMAND
from fastconv.bench.sparse import LLAMA_405B, write_sparse
from fastconv.bench.timing import OURS, Contender, Sample, Section, race
from fastconv.bench.workload import BenchOptions

_PLAN = "import sys, fastconv; fastconv.plan(sys.argv[1], 'meta', tp=16)"


def start_up(settings: BenchOptions) -> Section:
    tiny, huge, out = (settings.scratch / name for name in ("tiny", "405b", "tiny-out"))
    models.write_model(tiny, models.TINY)

    def convert(*flags: str) -> Sample:
        shutil.rmtree(out, ignore_errors=True)
        return system.run_process(*COMMAND, "convert", tiny, out, "--to", "meta", "--tp", 2, *flags)

    def converts() -> bool:
        convert("--verify")
        return out.exists()

    def plans() -> bool:
        """Every weight is planned once, except that each of the 8 KV heads goes to two ranks, and norms to all."""
        sizes = [output.size for file in api.plan(huge, "meta", tp=16).tensor_files for output in file.outputs]
        return 1 < sum(sizes) / models.size_of(LLAMA_405B) < 1.02

    import_torch = partial(system.run_process, sys.executable, "-c", "import torch")
    contenders = [
        Contender("import torch", "python", import_torch, lambda: True),
        Contender("tiny model to meta, TP 2", OURS, convert, converts),
    ]
    notes = []
    if system.keeps_holes(settings.scratch):
        write_sparse(huge, LLAMA_405B, "meta", tp=8)
        plan = partial(system.run_process, sys.executable, "-c", _PLAN, huge)
        contenders.append(Contender("plan 405B, TP 8 to 16", OURS, plan, plans))
    else:
        notes.append("Left out planning: its model is made of sparse files, which this file system lacks.")
    return race("Start-up and planning: whole process", contenders, settings.effort(), notes)
