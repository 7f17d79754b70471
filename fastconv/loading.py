"""One rank's tensors, converted as they are read. No file is written.

`Keywords` lists the keywords. The layout is `tp` and `pp` alone: there is no `ep`, `vpp` or `pp_layers`. They mean
what they do for `fastconv.convert`, apart from these:

tp_rank, pp_rank: Which rank of the target layout to make.
device: Where results go, and where the kernels run.
max_memory: The limit for buffers, on the host and again on a GPU.
progress: Called with the bytes made so far and the total.
group: A torch.distributed group whose ranks all make this call. They fetch each byte once, and pass it on.

No process-wide setting changes. Warnings go to the `fastconv` logger.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, TypeVar, cast

import torch
from typing_extensions import Unpack

from fastconv.api import log
from fastconv.arguments import Accept, ConfigLike, Loras, Origin, StrPath, following_stub, given_config, make_request
from fastconv.errors import FastconvError, as_callers_own, translated_os_errors
from fastconv.formats import format_named
from fastconv.formats.base import Checkpoint, Source
from fastconv.formats.spellings import respelled
from fastconv.io.json_files import read_json
from fastconv.io.view import Memory
from fastconv.lora.apply import adapted
from fastconv.notes import Notes, Risk
from fastconv.pipeline.locate import SourceName
from fastconv.pipeline.source import Opened, open_stored
from fastconv.pipeline.target import Request, checks_for_rank, plan_tensors
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Layout, Rank
from fastconv.planning.model import HF, TensorId
from fastconv.planning.plan import Output
from fastconv.run.exchange.link import is_one_rank
from fastconv.run.exchange.member import Exchange
from fastconv.run.exchange.runner import GroupRunner
from fastconv.run.jobs import Progress
from fastconv.run.to_tensors import parameters, rearranging
from fastconv.run.to_tensors.buffers import remade_buffers
from fastconv.run.to_tensors.filling import TensorRunner, in_batches, torch_device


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


Given = TypeVar("Given", bound=SourceKeywords)


@contextmanager
def together(keywords: Given) -> Iterator[Given]:
    """The same keywords, with the exchange of its ranks in the place of a group. All that may fail belongs inside."""
    group = keywords.get("group")
    if group is None or isinstance(group, Exchange) or is_one_rank(group):
        yield keywords
        return
    with Exchange(group) as exchange:
        yield cast(Given, {**keywords, "group": exchange})


class Call(NamedTuple):
    """The checked keywords of one call."""

    request: Request
    rank: Rank
    origin: Origin
    keywords: Keywords

    @classmethod
    def of(cls, src: SourceName, to: str, source: str | None, config: ConfigLike | None, given: Keywords) -> Call:
        if unknown := given.keys() - Keywords.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        get: Callable[..., Any] = given.get
        layout, rank = Layout(get("tp", 1), get("pp", 1)), Rank(get("tp_rank", 0), get("pp_rank", 0))
        for axis, size, at in (("tp", layout.tp, rank.tp), ("pp", layout.pp, rank.pp)):
            if type(at) is not int or not 0 <= at < size:
                raise FastconvError(f"{axis}_rank is {at!r}, but with {axis}={size} it must be from 0 to {size - 1}.")
        request = make_request(
            to, layout, get("options"), get("dtype"), get("quant"), get("skip"), accept=get("accept")
        )
        origin = Origin(src, source, config, get("src_options"), get("lora"), get("lora_alpha"), get("revision"))
        if src:
            with translated_os_errors():
                origin, request = following_stub(origin, request)
        return cls(request, rank, origin, given)

    def runner(self, device: object = None) -> TensorRunner:
        device = self.keywords.get("device") if device is None else device
        chosen = torch_device("cpu" if device is None else device)  # 0 is the first GPU.
        threads, max_memory = self.keywords.get("threads"), self.keywords.get("max_memory")
        if isinstance(exchange := self.keywords.get("group"), Exchange):
            return GroupRunner(exchange, chosen, threads, max_memory)
        return TensorRunner(chosen, threads, max_memory, shares_sources=self.request.layout.tp > 1)

    def outputs(self, opened: Opened, runner: TensorRunner) -> Sequence[Output]:
        target = plan_tensors(opened, self.request, runner.measure, [self.rank])
        self.settle(target.notes)
        opened.download()
        runner.check(checks_for_rank(opened, self.request, self.rank))
        return target.outputs[self.rank]

    def settle(self, notes: Notes) -> None:
        """Raises the objections that are not accepted, and logs the rest."""
        notes.check_accepted(self.request.accepted)
        for warning in notes.warnings:
            log.warning("%s", warning)
        for remark in notes.remarks:
            log.info("%s", remark)

    def progress(self, total: int, before: int = 0) -> Progress:
        callback = as_callers_own(self.keywords.get("progress"))
        return lambda done: callback(min(before + done, total), total) if callback else None

    def make_all(self, opened: Opened, runner: TensorRunner) -> dict[str, torch.Tensor]:
        outputs = self.outputs(opened, runner)
        total = sum(output.size for output in outputs)
        tensors = runner.make(outputs, self.progress(total))
        runner.check_sources_unchanged()
        self.progress(total)(total)
        return {output.key: tensor for output, tensor in zip(outputs, tensors, strict=True)}


def load(
    src: StrPath,
    to: str = "hf",
    *,
    source: str | None = None,
    config: ConfigLike | None = None,
    **keywords: Unpack[Keywords],
) -> dict[str, torch.Tensor]:
    """Exactly the tensors that `convert` would write for this rank. Each owns its memory."""
    with together(keywords) as keywords, translated_os_errors():
        call = Call.of(src, to, source, config, keywords)
        with call.runner() as runner:
            return call.make_all(call.origin.open(call.request.dtype, runner.same), runner)


def stream(
    src: StrPath,
    to: str = "hf",
    *,
    source: str | None = None,
    config: ConfigLike | None = None,
    **keywords: Unpack[Keywords],
) -> Iterator[tuple[str, torch.Tensor]]:
    """As `load`, a few tensors at a time: at most `max_memory`, or one tensor, is made ahead. They stay valid."""
    pairs = _streamed(src, to, source, config, keywords)
    next(pairs)  # Planned now, so that a bad checkpoint is refused before the first tensor is asked for.
    return cast(Iterator[tuple[str, torch.Tensor]], pairs)


def _streamed(
    src: StrPath, to: str, source: str | None, config: ConfigLike | None, keywords: Keywords
) -> Generator[tuple[str, torch.Tensor] | None, None, None]:
    """First None, once it has planned."""
    with together(keywords) as keywords, translated_os_errors():
        call = Call.of(src, to, source, config, keywords)
        with call.runner() as runner:
            outputs = call.outputs(call.origin.open(call.request.dtype, runner.same), runner)
            yield None
            total, done = sum(output.size for output in outputs), 0
            for batch in in_batches(outputs, runner.machine.memory):
                tensors = deque(runner.make(batch, call.progress(total, done)))
                runner.check_sources_unchanged()
                done += sum(output.size for output in batch)
                call.progress(total)(done)
                if batch[-1] is outputs[-1] and isinstance(exchange := keywords.get("group"), Exchange):
                    exchange.finish()  # The caller may never ask for what follows the last tensor.
                for output in batch:
                    yield output.key, tensors.popleft()  # So that only the caller keeps it alive.


def load_into(
    target: parameters.Holder,
    src: SourceName,
    to: str = "hf",
    *,
    source: str | None = None,
    config: ConfigLike | None = None,
    **keywords: Unpack[Keywords],
) -> None:
    """Fills a module's parameters, or a dict's tensors, in place and in their own dtypes.

    Every name and shape is checked before anything is written. Tensors on the meta device are made on `device`,
    also those buffers of a transformers or diffusers model that no checkpoint holds.
    """
    with together(keywords) as keywords:
        _load_into(target, Call.of(src, to, source, config, keywords))


def _load_into(target: parameters.Holder, call: Call) -> None:
    found = parameters.parameters_of(target)
    if call.keywords.get("quant") is None and not parameters.holds_quantized(found):  # Also if a stub would quantize.
        dtype = call.request.dtype or parameters.main_dtype(found)
        call = call._replace(request=replace(call.request, dtype=dtype, quant=None, skip=None))
    with translated_os_errors(), call.runner() as runner:
        opened = call.origin.open(call.request.dtype, runner.same)
        fill(target, opened, call, runner)


def fill(target: parameters.Holder, opened: Opened, call: Call, runner: TensorRunner) -> None:
    """`load_into`, from a source that is open already."""
    found = parameters.parameters_of(target)
    if call.request.format.name == HF and not parameters.holds_quantized(found):
        shapes = {name: parameter.shape for parameter in found for name in parameter.names}
        opened = opened.with_model(respelled(opened.weights.model, shapes))
    outputs = _with_tied_names(opened, call.outputs(opened, runner))
    generated = {o.key for o in outputs if o.copies and all(isinstance(c.storage, bytes) for c in o.copies)}
    matching = rearranging.Matching(found, outputs)
    if call.request.format.name == HF and rearranging.is_needed(target, matching, opened.weights.model):
        matching = rearranging.in_memory(target, matching)
    parameters.match(matching.parameters, matching.outputs, generated | matching.spare, runner)
    notes = Notes()
    remade = remade_buffers(target, matching.filled(), runner.device, notes)
    call.settle(notes)
    by_device = defaultdict(list)
    for parameter in matching.parameters:
        by_device[runner.device if parameter.tensor.is_meta else parameter.tensor.device].append(parameter)
    runners = {
        device: runner if device == runner.device else runner.enter_context(call.runner(device)) for device in by_device
    }
    total, done = sum(p.tensor.nbytes for p in found), 0
    for device, group in by_device.items():
        parameters.fill(group, runners[device], call.progress(total, done))
        runners[device].check_sources_unchanged()
        done += sum(p.tensor.nbytes for p in group)
    for rearrangement, targets in matching.deferred:
        with call.runner(None if targets[0].tensor.is_meta else targets[0].tensor.device) as own:
            rearrangement.fill(targets, own)
            own.check_sources_unchanged()
    for mapping, key, value in remade:
        mapping[key] = value
    call.progress(total)(total)


def _with_tied_names(opened: Opened, outputs: Sequence[Output]) -> list[Output]:
    """A format stores a tied pair under one name, and a model may know it by the other."""
    model, by_key = opened.weights.model, {output.key: output for output in outputs}
    for parts in model.ties.items():
        names = [model.key_of(TensorId(part, ())) for part in parts]
        if present := next((by_key[name] for name in names if name in by_key), None):
            by_key |= {name: present._replace(key=name) for name in names if name not in by_key}
    return list(by_key.values())


def convert_state_dict(
    state_dict: Mapping[str, torch.Tensor] | Sequence[Mapping[str, torch.Tensor]],
    config: ConfigLike | None,
    source: str = "hf",
    to: str = "hf",
    **keywords: Unpack[Keywords],
) -> dict[str, torch.Tensor]:
    """As `load`, from tensors in memory: one state dict, or one for each tensor-parallel rank.

    `config` is a Hugging Face config: a dict, a file or a transformers object. `device` defaults to that of the
    tensors, and those on a GPU never leave it.
    """
    if keywords.get("group") is not None:
        raise FastconvError("convert_state_dict reads no files, so it takes no group.")
    call = Call.of("", to, source, None, keywords)
    format = format_named(source, "source")
    given = given_config(getattr(config, "to_dict", lambda: config)()) or {}
    ranks = [state_dict] if isinstance(state_dict, Mapping) else list(state_dict)
    ranks = [{key: value for key, value in rank.items() if not key.endswith("_extra_state")} for rank in ranks]
    if not ranks or not all(ranks) or not all(isinstance(t, torch.Tensor) for rank in ranks for t in rank.values()):
        raise FastconvError("convert_state_dict needs a dict of tensors, or a list with one for each rank.")
    if len(ranks) > 1 and "tp" not in format.axes:
        raise FastconvError(f"{source} has no tensor parallelism, so it cannot be {len(ranks)} state dicts.")
    device = next(iter(ranks[0].values())).device if keywords.get("device") is None else None
    with translated_os_errors(), call.runner(device) as runner:
        runner.wait_for_caller()
        storages: dict[tuple[int, int], Memory] = {}
        shards = []
        for tp, rank in enumerate(ranks):
            origin = f"state dict {tp}" if len(ranks) > 1 else "the state dict"
            stored = {key: Stored.whole(origin, runner.view_of(key, tensor, storages)) for key, tensor in rank.items()}
            shards.append(Shard(Rank(tp), origin, stored))
        settings = read_json(given) if isinstance(given, Path) else given
        checkpoint = Checkpoint(Layout(len(ranks)), shards, settings, "the given config")
        options = format.parsed_options(call.origin.options or {}, reading=True)
        opened = open_stored(
            format, checkpoint, Source(Path(), None, options, settings, Notes(), runner.same), None, call.request.dtype
        )
        for name in format.unshown_options(opened.weights.model):
            if options[name] is None:
                doubt = f"a state dict of {source} does not show whether {name} is on. Say so in src_options."
                opened.notes.refuse_unless_accepted(Risk.GUESSES, doubt)
        return call.make_all(adapted(opened, call.origin.wanted, call.request.dtype, runner.same), runner)
