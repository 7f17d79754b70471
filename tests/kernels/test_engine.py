"""The engine's routes, each against plain torch: strided targets, transposes through bands, and slow sources."""

import itertools
import random
import threading
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from benchmarks import every_kernel
from fastconv import FastconvError, _native
from fastconv.io.dtypes import BF16, FP16, FP32
from fastconv.io.view import File, View
from fastconv.planning.plan import EXACT, Decoding, Dequantized, Output, computed_view
from fastconv.run.jobs import Runner
from fastconv.run.machine import Machine
from fastconv.run.to_tensors.filling import TensorRunner
from fastconv.run.to_tensors.tensors import dtype_of
from tests.support.checkpoints import assert_same_bits
from tests.support.tensors import FLOATS, awkward, cast, random_values


def stored_views(rng, path, count):
    """Random permuted and narrowed views of one file, each as an output and as torch sees it."""
    values = random_values(rng, (400_000,), torch.bfloat16).clamp(-999, 999)
    path.write_bytes(b"odd" + values.view(torch.uint8).numpy().tobytes())
    file, found = File.at(path), []
    for number in range(count):
        shape = rng.choice([(96, 130), (5, 40, 64), (3, 2, 33, 70), (7, 3000), (2000, 9), (20_000,), (1,)])
        start, size = rng.randrange(300_000), torch.Size(shape).numel()
        view = values[start : start + size].view(shape)
        if rng.random() < 0.5:
            view = view[..., : shape[-1] // 3 + 1]
        view = view.permute(rng.sample(range(len(shape)), len(shape)))
        strides = tuple(2 * stride for stride in view.stride())
        found.append((Output.of(f"t{number}", View(file, 3 + 2 * start, BF16, tuple(view.shape), strides)), view))
    return found


def fill_and_check(rng, runner, views):
    pairs, expected = [], []
    for output, view in views:
        values = cast(view, rng.choice(FLOATS))
        target, storage = awkward(rng, values, runner.device)
        expected.append((storage, storage.clone()))
        target.fill_(7)
        pairs.append((output._replace(dtype=dtype_of(target, "target")), target))
    runner.fill(pairs)
    for got, wanted in expected:  # The whole storage, so also what lies between the target's elements.
        assert_same_bits(got.cpu(), wanted.cpu())


@pytest.mark.parametrize("max_memory", ["20K", "64K", "8M"])
def test_one_job_fills_targets_of_any_strides_from_sources_of_any_strides(max_memory, backend, tmp_path):
    rng = random.Random(max_memory)
    with TensorRunner(torch.device(backend.tensors), 3, max_memory) as runner:
        fill_and_check(rng, runner, stored_views(rng, tmp_path / "source", 12))


class Remote:
    """Serves a file through a callback, and notes each batch of ranges."""

    def __init__(self, runner, path, on_batch=lambda: None, **pace):
        self.data, self.batches, self._on_batch = path.read_bytes(), [], on_batch
        self.addresses = []
        self.shared = {}  # The ranges of each request that fills several windows, by where it ends.
        runner.sources.add_to = lambda job, file, when_cold: job.add_remote(self.read, file.size, **pace)

    def read(self, ranges):
        self.batches.append([len(room) for _, room, _ in ranges])
        self._on_batch()
        self.last = ranges[0][1]
        for offset, room, request_end in ranges:
            room[:] = self.data[offset : offset + len(room)]
            self.addresses.append(torch.frombuffer(room, dtype=torch.uint8).data_ptr())
            if request_end is not None:
                self.shared.setdefault(request_end, []).append((offset, offset + len(room)))


@pytest.mark.parametrize(
    "pace",
    [
        {"gap": 0},
        {"gap": 100, "request": 9000},
        {"gap": 100, "request": 9000, "longest": 1 << 20},
        {"gap": 1 << 20, "request": 1 << 18},
    ],
)
def test_a_callback_serves_as_a_source_at_any_pace(pace, backend, tmp_path):
    rng = random.Random(pace["gap"])
    views = stored_views(rng, tmp_path / "source", 8)
    with TensorRunner(torch.device(backend.tensors), 2, "6M" if pace["gap"] > 100 else "64K") as runner:
        remote = Remote(runner, tmp_path / "source", in_flight=3, **pace)
        fill_and_check(rng, runner, views)
    assert remote.batches


def rows_of_a_file(path, rows, columns, kept):
    """Each row of a matrix is a tensor: its first `kept` columns."""
    values = torch.arange(rows * columns, dtype=torch.int32).short().view(torch.bfloat16).view(rows, columns)
    path.write_bytes(values.view(torch.uint8).numpy().tobytes())
    file = File.at(path)
    return [Output.of(str(n), View(file, 2 * n * columns, BF16, (kept,), (2,))) for n in range(rows)], values[:, :kept]


def test_small_tensors_of_a_slow_source_share_large_requests_and_many_wait_at_once(tmp_path):
    outputs, values = rows_of_a_file(tmp_path / "source", 4096, 2048, 2048)
    together, waited = threading.Barrier(8, timeout=60), set()

    def wait_once():
        if threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            together.wait()

    with TensorRunner(torch.device("cpu"), 1, None) as runner:
        remote = Remote(runner, tmp_path / "source", wait_once, gap=1 << 16, request=1 << 20, in_flight=8)
        assert_same_bits(torch.stack(runner.make(outputs)), values)
    assert sum(map(sum, remote.batches)) == 16 << 20
    assert sum(map(len, remote.batches)) <= 24


@pytest.mark.parametrize("kept", [2048, 1536])
def test_a_long_request_fills_windows_in_order_and_to_its_end(kept, tmp_path):
    outputs, values = rows_of_a_file(tmp_path / "source", 4096, 2048, kept)
    with TensorRunner(torch.device("cpu"), 1, None) as runner:
        remote = Remote(runner, tmp_path / "source", gap=4096, request=1 << 18, longest=4 << 20)
        assert_same_bits(torch.stack(runner.make(outputs)), values)
    alone = sum(map(len, remote.batches)) - sum(map(len, remote.shared.values()))
    assert len(remote.batches) > 32 and len(remote.shared) + alone <= 5
    for request_end, ranges in remote.shared.items():
        assert ranges[-1][1] == request_end
        assert all(0 <= later[0] - earlier[1] <= 4096 for earlier, later in itertools.pairwise(ranges))


def test_a_remote_source_is_read_in_its_own_order(tmp_path):
    outputs, values = rows_of_a_file(tmp_path / "source", 4096, 2048, 2048)
    order = random.Random(0).sample(range(4096), 4096)
    with TensorRunner(torch.device("cpu"), 1, None) as runner:
        remote = Remote(runner, tmp_path / "source", gap=0, request=1 << 18, longest=2 << 20, in_flight=3)
        assert_same_bits(torch.stack(runner.make([outputs[row] for row in order])), values[order])
    assert sum(map(sum, remote.batches)) == 16 << 20
    assert sum(map(len, remote.batches)) == sum(map(len, remote.shared.values()))
    assert len(remote.shared) == 8


@pytest.mark.parametrize(("kept", "dtype", "is_direct"), [(2048, BF16, True), (1536, BF16, False), (2048, FP32, False)])
def test_a_remote_tensor_that_needs_no_change_is_fetched_straight_into_place(kept, dtype, is_direct, tmp_path):
    _, values = rows_of_a_file(tmp_path / "source", 1024, 2048, kept)
    output = Output.of("weight", View(File.at(tmp_path / "source"), 0, BF16, (1024, kept), (4096, 2)))
    with TensorRunner(torch.device("cpu"), 1, None) as runner:
        remote = Remote(runner, tmp_path / "source", gap=4096, request=2 << 20, longest=4 << 20)
        [made] = runner.make([output._replace(dtype=dtype)])
    assert_same_bits(made, cast(values, made.dtype))
    assert {0 <= address - made.data_ptr() < made.nbytes for address in remote.addresses} == {is_direct}


@pytest.mark.parametrize("is_transposed", [False, True])
def test_narrow_columns_of_a_remote_source_take_few_requests_through_a_small_window(is_transposed, tmp_path):
    _, values = rows_of_a_file(tmp_path / "source", 4096, 2048, 128)
    view = View(File.at(tmp_path / "source"), 0, BF16, (4096, 128), (4096, 2))
    if is_transposed:
        view, values = View(view.storage, 0, BF16, (128, 4096), (2, 4096)), values.T
    with TensorRunner(torch.device("cpu"), 1, "2MiB") as runner:
        remote = Remote(runner, tmp_path / "source", gap=4096, request=1 << 19, longest=4 << 20)
        assert_same_bits(runner.make([Output.of("columns", view)])[0], values.contiguous())
    assert sum(map(len, remote.batches)) == sum(map(len, remote.shared.values()))
    assert len(remote.shared) == 1


def test_a_tile_that_no_window_holds_is_one_request(tmp_path):
    _, values = rows_of_a_file(tmp_path / "source", 128, 16384, 512)
    view = View(File.at(tmp_path / "source"), 0, BF16, (512, 128), (2, 32768))
    with TensorRunner(torch.device("cpu"), 1, "2MiB") as runner:
        remote = Remote(runner, tmp_path / "source", gap=1 << 16, request=1 << 19, longest=4 << 20)
        assert_same_bits(runner.make([Output.of("columns", view)])[0], values.T.contiguous())
    [ranges] = remote.shared.values()
    assert len(ranges) == len(remote.batches) > 8
    assert (ranges[0][0], ranges[-1][1]) == (0, *remote.shared)
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(ranges))


@pytest.mark.parametrize(("gap", "most_requests", "most_bytes"), [(100, 1024, 1 << 20), (4096, 8, 4 << 20)])
def test_the_source_decides_which_gaps_are_read_through(gap, most_requests, most_bytes, tmp_path):
    _, values = rows_of_a_file(tmp_path / "source", 1024, 2048, 512)
    output = Output.of("columns", View(File.at(tmp_path / "source"), 0, BF16, (1024, 512), (4096, 2)))
    with TensorRunner(torch.device("cpu"), 1, None) as runner:
        remote = Remote(runner, tmp_path / "source", gap=gap, request=4 << 20, in_flight=2)
        assert_same_bits(runner.make([output])[0], values)
    assert sum(map(len, remote.batches)) <= most_requests
    assert sum(map(sum, remote.batches)) <= most_bytes


def test_comparing_a_slow_source_takes_large_requests_too(tmp_path):
    outputs, _ = rows_of_a_file(tmp_path / "source", 3, 1 << 20, 1 << 20)
    with (tmp_path / "source").open("r+b") as file:
        file.seek(2 * (2 << 20) + 2 * 777_777)
        file.write(b"\1\1")
    with Runner(Machine.choose(threads=1)) as runner:
        remote = Remote(runner, tmp_path / "source", gap=0, request=2 << 20, in_flight=2)
        assert runner.differences([(outputs[0], outputs[1]), (outputs[1], outputs[2])]) == [-1, 777_777]
    assert len(remote.batches) <= 5


@pytest.mark.parametrize("error", [TimeoutError("slow"), EOFError(), ArithmeticError(), FastconvError("denied")])
def test_what_a_source_raises_comes_out_unchanged_and_its_views_die(error, tmp_path):
    outputs, values = rows_of_a_file(tmp_path / "source", 4, 64, 64)
    failures = [error]

    def fail_once():
        if failures:
            raise failures.pop()

    with TensorRunner(torch.device("cpu"), 2, None) as runner:
        remote = Remote(runner, tmp_path / "source", fail_once, gap=0, request=1 << 20)
        with pytest.raises(type(error)) as raised:
            runner.make(outputs)
        assert raised.value is error
        assert_same_bits(torch.stack(runner.make(outputs)), values)
    with pytest.raises(ValueError, match="released"):
        remote.last[0]


@pytest.mark.parametrize("level", [level for level in _native.levels() if level != "portable"])
def test_the_cpus_shortcuts_give_the_bits_of_its_plain_arithmetic(level):
    """The scales are random, so that many compete for each of the tables that are remembered."""
    machine = Machine.choose()
    with Runner(replace(machine, level=level)) as quick, Runner(replace(machine, level="portable")) as plain:
        for code, dtype, block in product(
            ("e4m3", "e2m1", "e2m1-one-zero", "uint4", "table4"), (BF16, FP16), (16, 48, 64)
        ):
            case = partial(every_kernel.dequantizing, code, dtype, block)
            assert every_kernel.results_of(case, quick, "cpu") == every_kernel.results_of(case, plain, "cpu"), code


@pytest.mark.parametrize("power", [-130, -99, -9, 0, 99, 110])
def test_every_e4m3_code_is_scaled_as_torch_does(power, backend):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127] + [0, 0], dtype=torch.uint8)
    values = codes.view(torch.float8_e4m3fn).expand(512, 256).contiguous()
    scales = (1 + torch.rand(512, 1, generator=torch.Generator().manual_seed(0))) * 2.0**power
    with TensorRunner(torch.device(backend.tensors), 1, None) as runner:
        held = [Output.of("w", runner.view_of("w", t.to(backend.tensors), {})) for t in (values, scales)]
        matrix = Dequantized(BF16, (512, 256), "fp8", Decoding("e4m3", held[0], EXACT, held[1], (1, 256)))
        (got,) = runner.make([Output.of("w", computed_view(matrix))])
    assert_same_bits(got.cpu(), (values.float() * scales).bfloat16())
