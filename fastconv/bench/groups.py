"""What the ranks of a server fetch from S3 together: each for itself, and as a group."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastconv.bench import plain, remote
from fastconv.bench.lazy_loads import load_weights
from fastconv.bench.plain import Tensors
from fastconv.bench.ranks import RankProcesses
from fastconv.bench.s3_server import HOST, Relay
from fastconv.bench.timing import OURS, Contender, Sample, Section, race, timed
from fastconv.bench.workload import BenchOptions
from fastconv.lazy_tensors.block import lazy
from fastconv.loading import load

_SIZES = (4, 8)
_WAYS = ("by table", "lazily")
_DELAY_SECONDS = 0.02


def expert_groups(settings: BenchOptions) -> Section:
    with settings.with_model("a DeepSeek-shaped model") as own:
        return groups(own)


def groups(settings: BenchOptions) -> Section:
    title = f"All ranks loading {settings.model} from SeaweedFS on {HOST}, with 20 ms a request"
    remote.need_seaweedfs()
    settings.need_space(settings.model.size)
    rows = []
    with remote.serving(settings) as port, Relay(port, _DELAY_SECONDS) as relay:
        variables = dict(variable.split("=", 1) for variable in remote.variables(relay.port))
        for size in _SIZES:
            with RankProcesses(size, variables) as ranks:
                for way in _WAYS:
                    pair = [_contender(settings, ranks, relay, way, is_shared) for is_shared in (False, True)]
                    rows += race(title, pair, settings.effort()).rows
    return Section(title, [replace(row, ratio=row.seconds / rows[0].seconds) for row in rows])


def _contender(settings: BenchOptions, ranks: RankProcesses, relay: Relay, way: str, is_shared: bool) -> Contender:
    model = settings.model

    def on_all_ranks(local: Path | None) -> bool:
        results = ranks.run(_load_and_compare, way, is_shared, local)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return all(results)

    def run() -> Sample:
        relay.answers.clear()
        sample = timed(partial(on_all_ranks, None))
        return sample._replace(fetched=sum(relay.answers) / model.size)

    tool = OURS if is_shared else f"{OURS} without a group"
    return Contender(f"{ranks.size} ranks, {way}", tool, run, partial(on_all_ranks, model.path), model.size)


def _load_and_compare(group: Any, way: str, is_shared: bool, local: Path | None) -> bool:
    tensors = _load(f"s3://{remote.BUCKET}/model", way, group.size(), group.rank(), group if is_shared else None)
    return local is None or plain.same_tensors(tensors, _load(local, way, group.size(), group.rank(), None))


def _load(source: str | Path, way: str, size: int, rank: int, group: object) -> Tensors:
    if way == "by table":
        return load(source, "vllm", tp=size, tp_rank=rank, options={"moe_backend": "triton"}, group=group)
    with lazy(source, batch=True, group=group) as weights:
        return load_weights(weights.items(), "cpu", size, rank)
