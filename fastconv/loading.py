"""One rank's tensors, converted as they are read. No file is written.

calls.py describes the keywords. No process-wide setting changes. Warnings go to the `fastconv` logger.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from typing_extensions import Unpack

from fastconv.arguments import ConfigLike, StrPath, given_config
from fastconv.calls import Call, Keywords, calling, new_runner, settle
from fastconv.errors import FastconvError
from fastconv.formats import format_named
from fastconv.formats.spellings import respelled
from fastconv.io.json_files import read_json
from fastconv.io.view import Memory
from fastconv.lazy_tensors import rearranging
from fastconv.notes import Notes
from fastconv.pipeline.locate import SourceName
from fastconv.pipeline.source import Opened, open_shards
from fastconv.planning.binding import Shard, Stored
from fastconv.planning.layout import Rank
from fastconv.planning.model import HF, TensorId
from fastconv.planning.plan import Output
from fastconv.run.exchange.member import Exchange
from fastconv.run.to_tensors import parameters
from fastconv.run.to_tensors.buffers import remade_buffers
from fastconv.run.to_tensors.filling import in_batches


def load(
    src: StrPath,
    to: str = "hf",
    *,
    source: str | None = None,
    config: ConfigLike | None = None,
    **keywords: Unpack[Keywords],
) -> dict[str, torch.Tensor]:
    """Exactly the tensors that `convert` would write for this rank. Each owns its memory."""
    with calling(src, to, source, config, keywords) as call:
        return call.make_all(call.open())


def stream(
    src: StrPath,
    to: str = "hf",
    *,
    source: str | None = None,
    config: ConfigLike | None = None,
    **keywords: Unpack[Keywords],
) -> Iterator[tuple[str, torch.Tensor]]:
    """As `load`, a few tensors at a time: at most `max_memory`, or one tensor, is made ahead. They stay valid."""

    def pairs() -> Iterator[Any]:
        with calling(src, to, source, config, keywords) as call:
            outputs = call.outputs(call.open())
            yield None
            yield from _in_turn(call, outputs)

    planned = pairs()
    next(planned)  # So that a bad checkpoint is refused before the first tensor is asked for.
    return planned


def _in_turn(call: Call, outputs: Sequence[Output]) -> Iterator[tuple[str, torch.Tensor]]:
    total, done = sum(output.size for output in outputs), 0
    for batch in in_batches(outputs, call.runner.machine.memory):
        tensors = deque(call.runner.make(batch, call.progress(total, done)))
        call.runner.check_sources_unchanged()
        done += sum(output.size for output in batch)
        call.progress(total)(done)
        if batch[-1] is outputs[-1] and isinstance(exchange := call.keywords.get("group"), Exchange):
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
    with calling(src, to, source, config, keywords) as call:
        found = parameters.parameters_of(target)
        if keywords.get("quant") is None and not parameters.holds_quantized(found):  # Also if a stub would quantize.
            dtype = call.request.dtype or parameters.main_dtype(found)
            call = call._replace(request=replace(call.request, dtype=dtype, quant=None, skip=None))
        fill(target, found, call.open(), call)


def fill(target: parameters.Holder, found: list[parameters.Parameter], opened: Opened, call: Call) -> None:
    """`load_into`, from a source that is open already. `found` has the target's parameters."""
    runner, is_hf = call.runner, call.request.format.name == HF
    shapes = {name: parameter.shape for parameter in found for name in parameter.names}
    if is_hf and not parameters.holds_quantized(found):
        opened = opened.with_model(respelled(opened.weights.model, shapes))
    outputs = _with_tied_names(opened, call.outputs(opened))
    if is_hf and rearranging.is_needed(target, shapes, outputs, opened.weights.model):
        found, outputs = rearranging.in_memory(target, found, outputs, call)
    parameters.match(found, outputs, runner)
    notes = Notes()
    remade = remade_buffers(target, found, runner.device, notes)
    settle(notes, call.request.accepted)
    by_device = defaultdict(list)
    for parameter in found:
        by_device[runner.device if parameter.tensor.is_meta else parameter.tensor.device].append(parameter)
    runners = {runner.device: runner}
    for device in by_device.keys() - runners.keys():
        runners[device] = runner.enter_context(new_runner(call.keywords, device))
    total, done = sum(p.tensor.nbytes for p in found), 0
    for device, group in by_device.items():
        parameters.fill(group, runners[device], call.progress(total, done))
        runners[device].check_sources_unchanged()
        done += sum(p.tensor.nbytes for p in group)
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
    format = format_named(source, "source")
    given = given_config(getattr(config, "to_dict", lambda: config)()) or {}
    ranks = [state_dict] if isinstance(state_dict, Mapping) else list(state_dict)
    ranks = [{key: value for key, value in rank.items() if not key.endswith("_extra_state")} for rank in ranks]
    if not ranks or not all(ranks) or not all(isinstance(t, torch.Tensor) for rank in ranks for t in rank.values()):
        raise FastconvError("convert_state_dict needs a dict of tensors, or a list with one for each rank.")
    if len(ranks) > 1 and "tp" not in format.axes:
        raise FastconvError(f"{source} has no tensor parallelism, so it cannot be {len(ranks)} state dicts.")
    if keywords.get("device") is None:
        keywords["device"] = next(iter(ranks[0].values())).device
    with calling("", to, source, None, keywords) as call:
        runner = call.runner
        runner.wait_for_caller()
        storages: dict[tuple[int, int], Memory] = {}
        shards = []
        for tp, rank in enumerate(ranks):
            name = f"state dict {tp}" if len(ranks) > 1 else "the state dict"
            stored = {key: Stored.whole(name, runner.view_of(key, tensor, storages)) for key, tensor in rank.items()}
            shards.append(Shard(Rank(tp), name, stored))
        settings = read_json(given) if isinstance(given, Path) else given
        origin, dtype = call.origin, call.request.dtype
        opened = open_shards(format, shards, settings, origin.options, runner.same, dtype)
        return call.make_all(origin.adapted(opened, dtype))
