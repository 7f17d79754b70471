"""What an expert model's many tensors cost one rank before a byte is moved, in CPU time."""

from __future__ import annotations

import gc
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fastconv import loading
from fastconv.arguments import Origin, make_request
from fastconv.bench import system
from fastconv.bench.sparse import write_sparse
from fastconv.bench.timing import OURS, Contender, NotRun, Sample, Section, race
from fastconv.bench.workload import BenchOptions
from fastconv.errors import FastconvError
from fastconv.pipeline.target import plan_tensors
from fastconv.planning.layout import Rank
from fastconv.planning.model import Config

_TP = 8
_UNFIT_TP = 32  # It would cut through the experts' blocks.
_EXPERTS: Config = {"model_type": "qwen3_moe", "num_experts": 384, "num_experts_per_tok": 8, "num_key_value_heads": 8}
_TINY = {"hidden_size": 64, "head_dim": 8, "num_attention_heads": 8, "moe_intermediate_size": 16, "vocab_size": 128}
_REAL = {
    "hidden_size": 7168,
    "head_dim": 128,
    "num_attention_heads": 64,
    "moe_intermediate_size": 2048,
    "vocab_size": 163840,
}


def expert_planning(settings: BenchOptions) -> Section:
    layers = 1 if settings.quick else 61
    title = f"One rank of TP {_TP}, with {layers} x {_EXPERTS['num_experts']} experts: CPU time"
    if not system.keeps_holes(settings.scratch):
        raise NotRun("its models are sparse files, which this file system lacks.")
    tiny, real = settings.scratch / "experts-tiny", settings.scratch / "experts-fp8"
    write_sparse(tiny, _EXPERTS | _TINY | {"num_hidden_layers": layers})
    write_sparse(real, _EXPERTS | _REAL | {"num_hidden_layers": layers}, quant="fp8-block")
    headers = [_header(path) for path in tiny.glob("*.safetensors")]

    def contender(work: str, tool: str, keys: Callable[[], int], least: int) -> Contender:
        return Contender(work, tool, partial(_cpu_time, keys), lambda: keys() >= least)

    contenders = [
        contender("parse the tiny headers", "json.loads", lambda: sum(len(json.loads(text)) for text in headers), 1),
        contender("load tiny bf16 tensors", OURS, lambda: len(loading.load(tiny, "vllm", tp=_TP)), layers),
        contender("plan real sizes in block FP8", OURS, partial(_plan, real), layers),
        contender(f"refuse them at TP {_UNFIT_TP}", OURS, partial(_is_refused, real), True),
    ]
    return race(title, contenders, settings.effort())


def _header(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(int.from_bytes(stream.read(8), "little"))


def _plan(folder: Path, tp: int = _TP) -> int:
    request = make_request({"to": "vllm", "tp": tp})
    return len(plan_tensors(Origin(folder).open(None, None), request, None, [Rank()]).outputs[Rank()])


def _is_refused(folder: Path) -> bool:
    try:
        _plan(folder, _UNFIT_TP)
    except FastconvError as error:
        return "would work" in str(error)
    return False


def _cpu_time(work: Callable[[], object]) -> Sample:
    """Under the collector's default settings, as in a server. The command has its own."""
    own = gc.get_threshold()
    gc.set_threshold(700, 10, 10)
    try:
        started = time.process_time()
        work()
        return Sample(time.process_time() - started)
    finally:
        gc.set_threshold(*own)
