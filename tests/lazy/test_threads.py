"""No thread finds a copy missing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastconv
from tests.lazy.test_lazy import NORM, O, Q
from tests.support.checkpoints import assert_same_bits, assert_same_tensors


@pytest.fixture
def by_default(stored, tmp_path, monkeypatch):
    """A block that does not see the threads which other tests have left behind."""
    earlier, everyone = set(threading.enumerate()), threading.enumerate
    monkeypatch.setattr(threading, "enumerate", lambda: [thread for thread in everyone() if thread not in earlier])
    return fastconv.lazy(tmp_path / "hf")


def test_copies_are_batched_until_a_thread_starts_and_again_once_it_has_ended(by_default, stored, jobs):
    targets, start = torch.zeros(4, 48), threading.Thread.start
    with by_default as weights:
        targets[0], targets[1] = weights[NORM], weights[Q][0]
        with ThreadPoolExecutor(1) as pool:
            pool.submit(targets.mul_, 2).result()
        targets[2], targets[3] = weights[NORM], weights[Q][0]
    assert_same_bits(targets, torch.stack([2 * stored[NORM], 2 * stored[Q][0], stored[NORM], stored[Q][0]]))
    assert jobs == [96, 96] and threading.Thread.start is start


def test_a_worker_that_was_there_before_the_block_finds_each_copy_done(by_default, stored):
    target = torch.zeros(48)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with by_default as weights:
            target.copy_(weights[NORM])
            pool.submit(target.mul_, 2).result()
    assert_same_bits(target, 2 * stored[NORM])


def test_a_generator_that_holds_the_block_may_be_finished_by_another_thread(by_default, stored):
    def weights():
        with by_default as tensors:
            yield tensors[NORM]

    generator, target = weights(), torch.zeros(48)
    with ThreadPoolExecutor(1) as pool:
        target.copy_(pool.submit(next, generator).result())
        generator.close()
        assert_same_bits(pool.submit(target.mul, 2).result(), 2 * stored[NORM])


def test_without_batching_no_copy_waits(stored, tmp_path, jobs):
    with fastconv.lazy(tmp_path / "hf", batch=False) as weights:
        target = torch.zeros(48).copy_(weights[NORM])
        assert jobs == [48]
    assert_same_bits(target, stored[NORM])


def test_other_threads_may_load_and_find_earlier_copies_done(block, stored):
    got = {key: torch.zeros_like(tensor) for key, tensor in stored.items()}
    with block as weights, ThreadPoolExecutor(3) as pool:
        got[Q].copy_(weights[O])
        sums = list(pool.map(lambda key: got[key].copy_(weights[key]).sum(), got))
    assert_same_tensors(got, stored)
    assert sums == [tensor.sum() for tensor in stored.values()]


def test_flush_shows_the_copies_to_a_thread_that_uses_no_lazy_tensor(block, stored):
    target = torch.zeros(48)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with block as weights:
            target.copy_(weights[NORM])
            weights.flush()
            assert_same_bits(pool.submit(target.clone).result(), stored[NORM])
