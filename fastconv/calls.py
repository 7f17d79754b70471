"""What the loading functions share: their keywords, and the steps of one call.

`Keywords` lists the keywords. The layout is `tp` and `pp` alone: there is no `ep`, `vpp` or `pp_layers`. They mean
what they do for `fastconv.convert`, apart from these:

tp_rank, pp_rank: Which rank of the target layout to make.
device: Where results go, and where the kernels run.
max_memory: The limit for buffers, on the host and again on a GPU.
progress: Called with the bytes made so far and the total.
group: A torch.distributed group whose ranks all make this call. They fetch each byte once, and pass it on.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypedDict

import torch

from fastconv.api import log, warn_of
from fastconv.arguments import Accept, ConfigLike, Loras, Origin, following_stub, make_request
from fastconv.errors import FastconvError, as_callers_own, translated_os_errors
from fastconv.notes import Notes, Risk
from fastconv.pipeline.locate import SourceName
from fastconv.pipeline.source import Opened
from fastconv.pipeline.target import Request, checks_for_rank, plan_tensors
from fastconv.planning.layout import Rank
from fastconv.planning.plan import Output
from fastconv.run.exchange.member import Exchange
from fastconv.run.exchange.runner import GroupRunner
from fastconv.run.jobs import Progress
from fastconv.run.link import is_one_rank
from fastconv.run.to_tensors.filling import TensorRunner, torch_device


class SourceKeywords(TypedDict, total=False):
    revision: str | None
    accept: Accept
    dtype: object
    device: object
    quant: str | None
    skip: str | None
    lora: Loras
    lora_alpha: float | None
    options: Mapping[str, Any] | None
    src_options: Mapping[str, Any] | None
    threads: int | None
    max_memory: int | str | None
    progress: Callable[[int, int], None] | None
    group: object


class Keywords(SourceKeywords, total=False):
    tp: int
    tp_rank: int
    pp: int
    pp_rank: int


@contextmanager
def together(keywords: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The same keywords, with the exchange of its ranks in the place of a group. All that may fail belongs inside."""
    group = keywords.get("group")
    if group is None or isinstance(group, Exchange) or is_one_rank(group):
        yield keywords
        return
    with Exchange(group) as exchange:
        yield {**keywords, "group": exchange}


def new_runner(keywords: Mapping[str, Any], device: object) -> TensorRunner:
    chosen = torch_device("cpu" if device is None else device)  # 0 is the first GPU.
    threads, max_memory = keywords.get("threads"), keywords.get("max_memory")
    if isinstance(exchange := keywords.get("group"), Exchange):
        return GroupRunner(exchange, chosen, threads, max_memory)
    return TensorRunner(chosen, threads, max_memory, shares_sources=keywords.get("tp", 1) > 1)


def settle(notes: Notes, accepted: Collection[Risk]) -> None:
    """Raises the objections that are not accepted, and logs the rest."""
    notes.check_accepted(accepted)
    warn_of(notes.warnings)
    for remark in notes.remarks:
        log.info("%s", remark)


class Call(NamedTuple):
    """The checked keywords of one call, and a runner for its device."""

    request: Request
    rank: Rank
    origin: Origin
    keywords: Mapping[str, Any]
    runner: TensorRunner

    def open(self) -> Opened:
        return self.origin.open(self.request.dtype, self.runner.same)

    def outputs(self, opened: Opened) -> Sequence[Output]:
        target = plan_tensors(opened, self.request, self.runner.measure, [self.rank])
        settle(target.notes, self.request.accepted)
        opened.download()
        self.runner.check(checks_for_rank(opened, self.request, self.rank))
        return target.outputs[self.rank]

    def progress(self, total: int, before: int = 0) -> Progress:
        callback = as_callers_own(self.keywords.get("progress"))
        return lambda done: callback(min(before + done, total), total) if callback else None

    def make_all(self, opened: Opened) -> dict[str, torch.Tensor]:
        outputs = self.outputs(opened)
        total = sum(output.size for output in outputs)
        tensors = self.runner.make(outputs, self.progress(total))
        self.runner.check_sources_unchanged()
        self.progress(total)(total)
        return {output.key: tensor for output, tensor in zip(outputs, tensors, strict=True)}


@contextmanager
def calling(
    src: SourceName,
    to: str,
    source: str | None,
    config: ConfigLike | None,
    given: Mapping[str, Any],
    allowed: type = Keywords,
) -> Iterator[Call]:
    """`src` is empty for tensors in memory."""
    with together(given) as keywords, translated_os_errors():
        if unknown := keywords.keys() - allowed.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        arguments = {**keywords, "src": src, "to": to, "source": source, "config": config}
        origin, request = Origin.of(arguments), make_request(arguments)
        rank = Rank(keywords.get("tp_rank", 0), keywords.get("pp_rank", 0))
        for axis, size, at in (("tp", request.layout.tp, rank.tp), ("pp", request.layout.pp, rank.pp)):
            if type(at) is not int or not 0 <= at < size:
                raise FastconvError(f"{axis}_rank is {at!r}, but with {axis}={size} it must be from 0 to {size - 1}.")
        if src:
            origin, request = following_stub(origin, request)
        with new_runner(keywords, keywords.get("device")) as runner:
            yield Call(request, rank, origin, keywords, runner)
