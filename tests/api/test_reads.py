"""How sources are read, by counts of calls and bytes."""

import ctypes
import mmap
import os
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fastconv
from fastconv.bench import system
from fastconv.run import cores
from fastconv.run.jobs import Job
from fastconv.run.machine import Machine
from tests.support.checkpoints import assert_same_bits, assert_same_tensors
from tests.support.counts import REFERENCE_LAYER, bytes_per_read, bytes_read
from tests.support.models import write_llama, write_sparse_llama

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux does the counting")


def test_transposing_reads_whole_rows_into_memory_and_into_files(tmp_path):
    write_sparse_llama(tmp_path / "hf", **REFERENCE_LAYER)
    assert bytes_per_read(lambda: fastconv.load(tmp_path / "hf", "rtp-llm", threads=8)) >= 64_000
    convert = fastconv.convert
    assert (
        bytes_per_read(lambda: convert(tmp_path / "hf", tmp_path / "rtp", "rtp-llm", threads=8, sync=False)) >= 64_000
    )
    # A row of q, k, v, gate or up is only a part of a fused tensor's row.
    assert bytes_per_read(lambda: fastconv.load(tmp_path / "rtp", threads=8)) >= 8_000


@pytest.mark.parametrize(
    ("columns", "max_memory", "reads"),
    [(512, None, 1.2), (4096, None, 1.2), (4096, "256K", 1.2), (1000, "64K", 3)],  # The last has no room to share.
)
def test_ranks_share_one_read_of_the_rows_whose_columns_they_divide(columns, max_memory, reads, tmp_path):
    tensors = write_llama(tmp_path / "hf", hidden_size=256, intermediate_size=columns, num_key_value_heads=8)
    keywords = {"tp": 8, "sync": False, "max_memory": max_memory}
    fastconv.convert(tmp_path / "hf", tmp_path / "first", "vllm", **keywords)  # Imports are reads too.

    read = bytes_read(fastconv.convert, tmp_path / "hf", tmp_path / "out", "vllm", **keywords)

    assert read < reads * sum(tensor.nbytes for tensor in tensors.values())
    for rank in range(8):
        stored = load_file(tmp_path / f"out/model-rank-{rank}-part-0.safetensors")
        for key in ("model.layers.0.mlp.down_proj.weight", "model.layers.1.self_attn.o_proj.weight"):
            assert_same_bits(stored[key], tensors[key].chunk(8, 1)[rank])


def opens_in(folder, work):
    libc, opened, closed = ctypes.CDLL(None), 0x20, 0x10
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        libc.inotify_add_watch(events.fileno(), os.fsencode(folder), opened | closed)
        work()
        data, count = events.read(), 0
    while data:
        _, mask, _, name_size = struct.unpack_from("iIII", data)
        count += bool(mask & opened)
        data = data[16 + name_size :]
    return count


def test_merging_many_ranks_keeps_their_files_open(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 8, "num_hidden_layers": 8}
    write_llama(tmp_path / "hf", **sizes)
    fastconv.convert(tmp_path / "hf", tmp_path / "meta", "meta", tp=8, sync=False)
    opens = opens_in(tmp_path / "meta", lambda: fastconv.load(tmp_path / "meta", threads=1, max_memory="256K"))
    assert 8 <= opens <= 8 * 10  # Headers, the comparison of replicas, and the copies.


def cached_share(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        pages = (ctypes.c_ubyte * -(-len(mapped) // mmap.PAGESIZE))()
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
        ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(mapped)), pages)
    return sum(page & 1 for page in pages) / len(pages)


@pytest.fixture
def cold(tmp_path):
    tensors = write_llama(tmp_path, hidden_size=512, intermediate_size=3000, num_hidden_layers=6)
    file = tmp_path / "model.safetensors"
    system.evict([file])
    if cached_share(file) > 0 or system.file_system(tmp_path) not in ("ext4", "xfs"):
        pytest.skip("needs a file system with direct reads")
    return file, tensors


def test_a_cold_load_bypasses_the_page_cache_unless_other_ranks_will_want_it(cold, monkeypatch):
    file, tensors = cold
    assert_same_tensors(fastconv.load(file.parent), tensors)
    assert cached_share(file) < 0.5
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert_same_tensors(fastconv.load(file.parent), tensors)
    assert cached_share(file) > 0.9


def test_a_lazy_rank_that_sees_one_gpu_still_leaves_the_file_in_the_cache_for_its_group(cold, monkeypatch):
    file, tensors = cold
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 4)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with fastconv.lazy(file.parent, batch=True) as weights:
        copied = {key: torch.empty_like(tensors[key]).copy_(weight) for key, weight in weights.items()}
    assert_same_tensors(copied, tensors)
    assert cached_share(file) > 0.9


@pytest.mark.parametrize("tp", [1, 2])
def test_a_cold_file_that_is_cut_short_while_reads_are_under_way_is_an_error(tp, cold, monkeypatch):
    file, _ = cold
    write = Job.write

    def cut_and_write(job, **keywords):
        os.truncate(file, file.stat().st_size * 3 // 4)
        return write(job, **keywords)

    monkeypatch.setattr(Job, "write", cut_and_write)
    with pytest.raises(fastconv.FastconvError, match=r"model\.safetensors: it was cut short"):
        fastconv.load(file.parent, "vllm", tp=tp, dtype="fp32")


def test_threads_that_share_a_file_on_tmpfs_write_all_of_it(tmp_path):
    if system.file_system(Path("/dev/shm")) != "tmpfs" or shutil.disk_usage("/dev/shm").free < 128 << 20:
        pytest.skip("needs room on tmpfs")
    tensors = write_llama(tmp_path / "hf", hidden_size=512, intermediate_size=3000, num_hidden_layers=4)
    fastconv.convert(tmp_path / "hf", tmp_path / "rtp", "rtp-llm", threads=1, sync=False)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        fastconv.convert(tmp_path / "rtp", Path(folder, "hf"), "hf", threads=8, max_memory="32M")
        assert_same_tensors(load_file(Path(folder, "hf/model.safetensors")), tensors)


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/pod/box\n", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "400000 100000"}, 2.5),
        ("0::/outside/view\n", {"cpu.max": "50000 100000"}, 0.5),
        (
            "5:cpuset:/\n4:cpu,cpuacct:/job\n",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "300000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("4:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_the_quota_is_the_strictest_of_the_control_groups(membership, files, quota, tmp_path):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cpu_quota(tmp_path, tmp_path / "membership") == quota


@pytest.mark.parametrize(
    ("allowed", "quota", "variables", "cpu", "gpu"),
    [
        (64, 99, {}, 8, 16),
        (64, 2.5, {}, 3, 3),
        (64, 99, {"LOCAL_WORLD_SIZE": "16"}, 4, 4),
        (64, 24, {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 8, 12),
        (8, 99, {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}, 8, 8),  # Bound to cores of its own.
        (64, 0.5, {"LOCAL_WORLD_SIZE": "8"}, 1, 1),
    ],
)
def test_threads_default_to_the_cores_that_a_rank_really_has(allowed, quota, variables, cpu, gpu, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(allowed))
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    monkeypatch.setattr("fastconv.run.machine.check_gpu", lambda index: None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (Machine.choose("cpu").threads, Machine.choose("cuda:0").threads) == (cpu, gpu)
