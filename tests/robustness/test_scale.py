"""Large models, many tensors and many files. The checkpoints are sparse, so they take no room."""

import gc
import itertools
import random
import sys

import pytest
import torch
from safetensors import safe_open

import fastconv
from fastconv.bench.sparse import LLAMA_405B, write_sparse
from fastconv.planning.binding import tiles
from tests.support.checkpoints import assert_same_tensors, read_hf
from tests.support.counts import bytes_read
from tests.support.measured import MB, measured
from tests.support.models import SIZES, llama_shapes, write_llama

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

EXPERTS = {"model_type": "qwen3_moe", **SIZES, "hidden_size": 16, "head_dim": 2, "moe_intermediate_size": 4}


def test_a_sparse_checkpoint_is_a_real_one_that_takes_no_room(tmp_path):
    write_sparse(tmp_path, LLAMA_405B | {"num_hidden_layers": 1})
    shapes = {}
    for path in tmp_path.glob("*.safetensors"):
        assert path.stat().st_blocks * 512 < MB
        with safe_open(path, "pt") as file:
            shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    assert shapes == llama_shapes(LLAMA_405B | {"num_hidden_layers": 1})


def test_plans_405b_from_8_to_16_ranks_in_little_memory(tmp_path):
    write_sparse(tmp_path, LLAMA_405B, "meta", tp=8)
    error, peak = measured("plan", tmp_path, "meta", tp=16)
    assert error is None and peak < 300 * MB


def steps(function, *args):
    """Counts calls, which unlike seconds do not depend on the machine's load."""
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize(("source", "to"), [("hf", "megatron-dist"), ("megatron-dist", "hf")])
def test_work_is_linear_in_the_number_of_experts(source, to, tmp_path):
    work = []
    for experts in (128, 512):
        write_sparse(tmp_path / str(experts), EXPERTS | {"num_experts": experts}, source)
        work.append(steps(fastconv.plan, tmp_path / str(experts), to))
    assert work[1] < 4.2 * work[0]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["hf", "megatron-dist"])
def test_converts_50_000_tensors_in_modest_memory(source, tmp_path):
    write_sparse(tmp_path / "source", EXPERTS | {"num_experts": 256, "num_hidden_layers": 65}, source)
    error, peak = measured("convert", tmp_path / "source", tmp_path / "out", "hf", sync=False, threads=2)
    assert error is None and peak < 400 * MB
    with safe_open(tmp_path / "out/model.safetensors", "pt") as file:
        assert len(file.keys()) == 65 * (256 * 3 + 9) + 3


@pytest.mark.parametrize(
    ("to", "layout"),
    [
        ("hf", {"max_shard_size": 1}),
        ("nanotron", {"tp": 2}),
        ("megatron", {"tp": 8, "pp": 8}),
        ("megatron-dist", {"tp": 8, "pp": 8}),
    ],
)
def test_more_files_than_may_be_open(to, layout, tmp_path):
    tensors = write_llama(tmp_path / "source", num_hidden_layers=8, num_key_value_heads=8)
    keywords = {"limits": {"NOFILE": 40}, "sync": False, "threads": 4}
    assert measured("convert", tmp_path / "source", tmp_path / "many", to, **layout, **keywords).error is None
    assert sum(path.is_file() for path in (tmp_path / "many").rglob("*")) > 60
    assert measured("convert", tmp_path / "many", tmp_path / "back", "hf", **keywords).error is None
    assert_same_tensors(read_hf(tmp_path / "back"), tensors)


def test_the_library_leaves_the_garbage_collector_alone(tmp_path):
    write_llama(tmp_path / "source")
    before = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()
    fastconv.convert(tmp_path / "source", tmp_path / "out", "meta", sync=False)
    assert (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()) == before


def test_the_coverage_check_agrees_with_counting():
    rng, outcomes = random.Random(0), set()
    for _ in range(500):
        shape = tuple(rng.randint(2, 5) for _ in range(rng.randint(1, 3)))
        cuts = [itertools.pairwise(sorted({0, size, rng.randrange(size), rng.randrange(size)})) for size in shape]
        boxes = list(itertools.product(*cuts))
        for at in rng.sample(range(len(boxes)), min(rng.randint(0, 2), len(boxes))):  # Moved, so the volume is kept.
            starts = [rng.randint(0, size - (b - a)) for (a, b), size in zip(boxes[at], shape, strict=True)]
            boxes[at] = tuple((start, start + b - a) for start, (a, b) in zip(starts, boxes[at], strict=True))
        covered = torch.zeros(shape)
        for box in boxes:
            covered[tuple(slice(*edge) for edge in box)] += 1
        outcomes.add(exact := bool((covered == 1).all()))
        assert tiles(tuple(boxes), shape) == exact
    assert outcomes == {True, False}


def test_a_rank_compares_only_its_own_share_of_the_replicas(tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 64, "num_key_value_heads": 8, "moe_intermediate_size": 16}
    write_sparse(tmp_path, EXPERTS | sizes | {"num_experts": 8}, "megatron", ep=4)
    rank = {"to": "vllm", "tp": 8, "tp_rank": 3}
    share = sum(tensor.nbytes for tensor in fastconv.load(tmp_path, **rank).values())

    unchecked = bytes_read(fastconv.load, tmp_path, **rank, src_options={"replicas": "first"})
    checked = bytes_read(fastconv.load, tmp_path, **rank)

    assert 0 < checked - unchecked < 4 * 4 * share


def test_a_replica_that_differs_stops_exactly_the_rank_that_holds_that_place(tmp_path):
    write_sparse(tmp_path / "hf", EXPERTS | {"num_experts": 8, "num_key_value_heads": 2})
    fastconv.convert(tmp_path / "hf", tmp_path / "run", "megatron", ep=2, sync=False)
    path = sorted((tmp_path / "run").rglob("*.pt"))[-1]
    saved = torch.load(path, weights_only=False)
    saved["model"]["decoder.layers.1.self_attention.linear_proj.weight"][0, -1] = 1
    torch.save(saved, path)

    fastconv.load(tmp_path / "run", to="vllm", tp=2, tp_rank=0)
    fastconv.load(tmp_path / "run", to="vllm", pp=2, pp_rank=0)
    with pytest.raises(fastconv.FastconvError, match=r"linear_proj\.weight differs"):
        fastconv.load(tmp_path / "run", to="vllm", tp=2, tp_rank=1)


def test_a_rank_spends_a_few_calls_on_each_expert_tensor(tmp_path):
    work = []
    for experts in (64, 320):
        write_sparse(tmp_path / str(experts), EXPERTS | {"num_experts": experts, "num_hidden_layers": 8})
        work.append(steps(lambda path: fastconv.load(path, to="vllm", tp=2), tmp_path / str(experts)))
    assert work[1] - work[0] < 60 * (256 * 8 * 3)
