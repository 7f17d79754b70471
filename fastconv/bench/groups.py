"""What the ranks of a server read together, from S3 or a cold disk: each for itself, and as a group."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fastconv.bench import plain, remote, system
from fastconv.bench.lazy_loads import load_weights
from fastconv.bench.plain import Tensors
from fastconv.bench.ranks import RankProcesses
from fastconv.bench.s3_server import HOST, Relay
from fastconv.bench.timing import OURS, Contender, NotRun, Sample, Section, race, timed
from fastconv.bench.workload import BenchOptions, Workload
from fastconv.lazy_tensors.block import lazy
from fastconv.loading import load

_SIZES = (4, 8)
_WAYS = ("by table", "lazily")
_DELAY_SECONDS = 0.02


class _Source(NamedTuple):
    """Where the ranks find the model, what they need in their environment for that, and how one load is timed."""

    name: str | Path
    variables: Mapping[str, str]
    measure: Callable[[Callable[[], object]], Sample]


def expert_groups(settings: BenchOptions) -> Section:
    with settings.with_model("a DeepSeek-shaped model") as own:
        return groups(own)


def groups(settings: BenchOptions) -> Section:
    title = f"All ranks loading {settings.model} from SeaweedFS on {HOST}, with 20 ms a request"
    remote.need_seaweedfs()
    settings.need_space(settings.model.size)
    with remote.serving(settings) as port, Relay(port, _DELAY_SECONDS) as relay:

        def measure(work: Callable[[], object]) -> Sample:
            relay.answers.clear()
            return timed(work)._replace(fetched=sum(relay.answers) / settings.model.size)

        variables = dict(variable.split("=", 1) for variable in remote.variables(relay.port))
        return _races(title, settings, _Source(f"s3://{remote.BUCKET}/model", variables, measure))


def cold_groups(settings: BenchOptions) -> Section:
    model = settings.model
    if not system.can_evict(model.path):
        raise NotRun("the model's folder is in memory.")

    def measure(work: Callable[[], object]) -> Sample:
        system.evict(model.files)
        system.touch_free_memory(3 * model.size)
        return timed(work)

    return _races(f"All ranks loading {model} from a cold cache", settings, _Source(model.path, {}, measure))


def _races(title: str, settings: BenchOptions, source: _Source) -> Section:
    rows = []
    for size in _SIZES:
        with RankProcesses(size, source.variables) as ranks:
            for way in _WAYS:
                pair = [_contender(settings.model, ranks, source, way, is_shared) for is_shared in (False, True)]
                rows += race(title, pair, settings.effort()).rows
    return Section(title, [replace(row, ratio=row.seconds / rows[0].seconds) for row in rows])


def _contender(model: Workload, ranks: RankProcesses, source: _Source, way: str, is_shared: bool) -> Contender:
    def on_all_ranks(local: Path | None) -> bool:
        results = ranks.run(_load_and_compare, source.name, way, is_shared, local)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return all(results)

    tool = OURS if is_shared else f"{OURS} without a group"
    run = partial(source.measure, partial(on_all_ranks, None))
    return Contender(f"{ranks.size} ranks, {way}", tool, run, partial(on_all_ranks, model.path), model.size)


def _load_and_compare(group: Any, source: str | Path, way: str, is_shared: bool, local: Path | None) -> bool:
    tensors = _load(source, way, group.size(), group.rank(), group if is_shared else None)
    return local is None or plain.same_tensors(tensors, _load(local, way, group.size(), group.rank(), None))


def _load(source: str | Path, way: str, size: int, rank: int, group: object) -> Tensors:
    if way == "by table":
        return load(source, "vllm", tp=size, tp_rank=rank, options={"moe_backend": "triton"}, group=group)
    with lazy(source, batch=True, group=group) as weights:
        return load_weights(weights.items(), "cpu", size, rank)
