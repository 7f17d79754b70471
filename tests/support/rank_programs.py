"""What the ranks of tests/api/test_group.py run. Each imports this, so it imports little."""

import hashlib
import json
import os
import threading
import time
import tracemalloc
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

import fastconv
from fastconv.calls import calling
from fastconv.io.remote.path import _Ranges
from fastconv.planning.plan import Output, computed_view
from fastconv.quant.round_trip import round_trip
from fastconv.run.exchange import member, runner
from fastconv.run.link import Link

BY_COLUMNS = ("o_proj.weight", "down_proj.weight")


def digests(tensors):
    def digest(tensor):
        return hashlib.sha256(tensor.contiguous().view(-1).view(torch.uint8).numpy()).hexdigest()

    return {key: (tensor.dtype, tuple(tensor.shape), digest(tensor)) for key, tensor in tensors.items()}


def share_of(key, tensor, rank, size, whole_experts=False):
    """What a server's loader takes, or None."""
    if whole_experts and ".experts." in key:
        return tensor if int(key.split(".experts.")[1].split(".")[0]) % size == rank else None
    if tensor.dim() < 2 or tensor.shape[1] == 1:
        return tensor
    return tensor.chunk(size, int(key.endswith(BY_COLUMNS)))[rank]


def shares_of(weights, rank, size, whole_experts=False, after_each=lambda: None):
    made = {}
    for key in sorted(weights):
        if (share := share_of(key, weights[key], rank, size, whole_experts)) is not None:
            made[key] = torch.empty(share.shape, dtype=share.dtype)
            made[key].copy_(share)
            after_each()
    return made


def counting_headers(group, program, *arguments):
    """Also returns the bytes that were read from streams, as headers are and weights are not."""
    sizes, read = [], _Ranges.readinto

    def counting(stream, buffer):
        sizes.append(size := read(stream, buffer))
        return size

    with patch.object(_Ranges, "readinto", counting):
        return program(group, *arguments), sum(sizes)


def by_table(group, src, keywords):
    layout = {"to": "vllm", "tp": group.size(), "tp_rank": group.rank()}
    return digests(fastconv.load(src, **(layout | keywords), group=group))


def whole(group, src, keywords):
    return digests(fastconv.load(src, **keywords, group=group))


def in_tiny_rounds(group, src, keywords):
    """Also returns how many reads found their bytes in no delivery."""
    with patch.object(runner, "_LEAST_ROOM", 4096), patch.object(runner, "read_into", wraps=runner.read_into) as read:
        return whole(group, src, {"max_memory": 4096, **keywords}), read.call_count


def beside_its_round_trip(group, src):
    """A weight and then QLoRA's version of it, as one output. Building its job takes a first pass."""
    with calling(src, "hf", None, None, {"group": group}) as call:
        weight = call.outputs(call.open())[0]
        [copy] = Output.of(weight.key, computed_view(round_trip(weight, "nf4-double"))).copies
        copies = (*weight.copies, copy._replace(target=weight.shape[0] * weight.shape[1]))
        return digests({"both": call.runner.make([weight._replace(shape=(2, *weight.shape), copies=copies)])[0]})


def lazily(group, src, keywords, whole_experts=False, flushing=()):
    with fastconv.lazy(src, **keywords, group=group) as weights:
        after_each = weights.flush if group.rank() in flushing else lambda: None
        made = shares_of(weights, group.rank(), group.size(), whole_experts, after_each)
    return digests(made)


def into_strided(group, src, shapes, keywords):
    targets = {key: torch.empty(shape[::-1]).t() for key, shape in shapes[group.rank()].items()}
    fastconv.load_into(targets, src, "vllm", tp=group.size(), tp_rank=group.rank(), **keywords, group=group)
    return digests(targets)


def streamed(group, src, keywords, quitter):
    """The caller's own collectives run on the same group meanwhile."""
    made = {}
    for key, tensor in fastconv.stream(src, "vllm", tp=group.size(), tp_rank=group.rank(), **keywords, group=group):
        made[key] = tensor
        if quitter is None:
            dist.all_reduce(torch.ones(1), group=group)
        elif group.rank() == quitter:
            break
    dist.barrier(group)
    return digests(made)


def one_reads_while_others_wait_for_it(group, src, key):
    patience, member.PATIENCE_SECONDS = member.PATIENCE_SECONDS, 0.1
    try:
        with fastconv.lazy(src, group=group) as weights:
            made = {key: weights[key] + 0} if group.rank() == 0 else {}
            dist.barrier(group)
    finally:
        member.PATIENCE_SECONDS = patience
    return digests(made), digests({key: weights[key] + 0})


def peak_of_buffers(group, src, keywords):
    """numpy reports its memory to tracemalloc, and torch does not."""
    tracemalloc.start()
    try:
        by_table(group, src, keywords)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def served(group, src, folder, settings):
    """The parameters after a start by the vLLM plug-in, and the shares that a reload then gives."""
    import pytest

    from tests.support.vllm_stand_in import Model, starter

    with pytest.MonkeyPatch.context() as monkeypatch:
        start = starter(monkeypatch, group)
        start.stage.world_size = 1
        model = start(folder, Model(fastconv.load(folder, "vllm", tp=2)), src=src, **settings)
        reloaded = {}
        for key, tensor in model.loader.get_all_weights(model.config, model):
            reloaded |= shares_of({key: tensor}, group.rank(), 2)
    return digests({key: tensor.data for key, tensor in model.tensors().items()}), digests(reloaded)


def with_a_fault(group, src, fault):
    def progress(done, total):
        if fault == "dies":
            os._exit(1)
        raise ZeroDivisionError

    faults = {"keyword": {"tp_rank": 99}, "raises": {"progress": progress}, "dies": {"progress": progress}}
    if fault == "dies first" and group.rank() == 1:
        time.sleep(0.1)
        os._exit(1)
    return by_table(group, src, {"max_memory": "1MB"} | (faults.get(fault, {}) if group.rank() == 1 else {}))


def dying_amid_a_message(group, is_sender):
    """Rank 1 dies once rank 0's long message has begun to arrive. Rank 2 waits for rank 0 alone."""
    link, rank = Link(group), group.rank()
    outgoing, incoming = np.ones(128 << 20, np.uint8), np.zeros(128 << 20, np.uint8)

    def die():
        while not incoming[0]:
            time.sleep(0.001)
        os._exit(1)

    link.swap(b"")
    if rank == 0:
        link.transfer({1: outgoing}, {1: incoming} if is_sender else {})
    if rank == 1:
        threading.Thread(target=die).start()
        link.transfer({0: outgoing} if is_sender else {}, {0: incoming})
        time.sleep(60)
    if rank == 2:
        link.transfer({}, {0: incoming})
    link.swap(b"")


def dying_in_the_last_beat(group):
    """Rank 0 hears that rank 1 has finished, and leaves. Rank 2 does not hear it."""
    if group.rank() == 1:
        link = Link(group)
        link._peers = [0]
        with suppress(KeyError):  # It has no message from rank 2.
            link.swap(json.dumps(member._News(has_finished=True)).encode())
        os._exit(1)
    exchange = member.Exchange(group)
    exchange.finish()
    with exchange:
        pass
