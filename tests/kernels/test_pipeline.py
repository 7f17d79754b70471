"""What the CUDA pipeline asks of the driver, counted under the emulator."""

import ctypes
import re
import subprocess
from collections import Counter

import pytest
import torch

import fastconv
from benchmarks import every_kernel
from fastconv import _native
from fastconv.bench import models, sparse
from fastconv.run.lending import TorchLender
from fastconv.run.to_tensors import transfers
from fastconv.run.to_tensors.tensors import GpuStream
from tests.support.backends import emulator
from tests.support.checkpoints import DATA, assert_same_tensors, read_hf, read_json
from tests.support.counts import REFERENCE_LAYER, bytes_per_read
from tests.support.models import SIZES, save_hf, write_llama, write_sparse_llama

pytestmark = pytest.mark.emulated
TILE = 4 << 20


@pytest.fixture(autouse=True)
def shim(monkeypatch):
    """The caller's stream is one that runs nothing until it is waited for, and nothing may be left on it."""
    shim = emulator()
    shim.shim_new_stream.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(shim.shim_new_stream())
    monkeypatch.setattr("fastconv.run.to_tensors.tensors.gpu_stream", lambda device, name: GpuStream(0, stream.value))
    yield shim
    shim.shim_set_runs_kernels(True)
    shim.shim_set_has_kernels(True)
    assert shim.shim_queued(stream) == 0
    shim.shim_finish_stream(stream)


@pytest.fixture
def lent(monkeypatch):
    """The size of each block that is taken from torch, and whether it is pinned."""
    blocks, lend = [], TorchLender.lend

    def noting(self, key, size, pinned):
        blocks.append((size, pinned))
        return lend(self, key, size, pinned)

    monkeypatch.setattr(TorchLender, "lend", noting)
    return blocks


def counted(shim, work):
    def counts():
        return Counter(
            {
                name: getattr(shim, f"shim_{name}")()
                for name in ("calls", "allocations", "downloads", "launches", "uploaded_kilobytes")
            }
        )

    before = counts()
    work()
    return counts() - before


@pytest.mark.parametrize(("to", "most_launches"), [("vllm", 16), ("rtp-llm", 160)])
def test_a_load_makes_four_driver_calls_a_tile_in_large_reads_and_allocates_nothing(
    to, most_launches, shim, lent, tmp_path
):
    write_sparse_llama(tmp_path / "hf", **REFERENCE_LAYER | {"num_hidden_layers": 4})
    shim.shim_set_runs_kernels(False)
    tiles = 0

    def load():
        nonlocal tiles
        tiles = sum(-(-tensor.nbytes // TILE) for tensor in fastconv.load(tmp_path / "hf", to, threads=8).values())

    assert bytes_per_read(load) >= 64_000
    first = sorted(lent)
    lent.clear()
    counts = counted(shim, load)
    assert counts["calls"] <= 4 * tiles + 8 * 10  # Each thread also makes and destroys a stream and two events.
    assert counts["launches"] <= most_launches
    assert counts["allocations"] == 0
    assert counts["downloads"] == (to == "rtp-llm")  # Its final norm's bias is generated in fp32, and narrowed.
    assert sorted(lent) == first  # So torch has every one of them in its cache.


@pytest.mark.parametrize("source", ["adapter", "fp8-block", "nvfp4"])
def test_a_computed_load_makes_eight_driver_calls_for_4_mib_and_uploads_little_twice(source, shim, tmp_path):
    config = {"model_type": "llama", **SIZES, **REFERENCE_LAYER, "num_hidden_layers": 2}
    if source == "adapter":
        sparse.write_sparse(tmp_path / "hf", config)
        models.write_adapter(tmp_path / "adapter", models.shapes(config), rank=16)
    else:
        sparse.write_sparse(tmp_path / "hf", config, quant=source)
    keywords = {"lora": tmp_path / "adapter"} if source == "adapter" else {"dtype": "bf16"}
    stored = sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors"))
    shim.shim_set_runs_kernels(False)

    # Each of 16 threads has this much of the default memory.
    counts = counted(shim, lambda: fastconv.load(tmp_path / "hf", "vllm", threads=1, max_memory="16M", **keywords))

    uploaded = 1024 * counts["uploaded_kilobytes"]
    assert 0.99 * stored <= uploaded <= 1.05 * stored
    assert counts["calls"] <= 8 * uploaded / TILE


def test_a_fault_names_its_tensor_although_many_share_a_download(shim, tmp_path):
    tensors = write_llama(tmp_path, torch.float32)
    counts = counted(shim, lambda: fastconv.load(tmp_path, dtype="fp16", threads=1))
    assert counts["downloads"] == 1
    for key in list(tensors)[::5]:
        save_hf(tmp_path, read_json(tmp_path / "config.json"), tensors | {key: tensors[key] + 1e6})
        with pytest.raises(fastconv.FastconvError, match=re.escape(key)):
            fastconv.load(tmp_path, dtype="fp16", threads=1)


def test_a_transposing_conversion_on_the_gpu_reads_whole_rows(shim, tmp_path):
    write_sparse_llama(tmp_path / "hf", **REFERENCE_LAYER)
    shim.shim_set_runs_kernels(False)
    keywords = {"device": "cuda", "threads": 8, "sync": False}
    assert bytes_per_read(lambda: fastconv.convert(tmp_path / "hf", tmp_path / "out", "rtp-llm", **keywords)) >= 64_000


def test_large_dense_copies_are_uploaded_into_place(shim, tmp_path):
    tensors = write_llama(tmp_path, hidden_size=512, intermediate_size=1000, num_hidden_layers=1)
    loaded = {}
    counts = counted(shim, lambda: loaded.update(fastconv.load(tmp_path, threads=1, max_memory="2M")))
    assert_same_tensors(loaded, tensors)
    assert counts["launches"] <= 6  # For the small ones, and the ragged ends.


@pytest.mark.parametrize(("dtype", "downloads"), [("fp32", False), ("fp16", True)])
def test_only_steps_that_can_fault_download_anything(dtype, downloads, shim, tmp_path):
    write_llama(tmp_path)
    assert bool(counted(shim, lambda: fastconv.load(tmp_path, "rtp-llm", dtype=dtype))["downloads"]) == downloads


@pytest.mark.parametrize(("keywords", "most_calls"), [({"to": "rtp-llm"}, 25), ({"quant": "fp8"}, 50)])
def test_work_between_gpu_tensors_is_not_tiled(keywords, most_calls, shim, tmp_path):
    state = write_llama(tmp_path, hidden_size=512, intermediate_size=2048, num_hidden_layers=1)
    config = read_json(tmp_path / "config.json")
    shim.shim_set_runs_kernels(False)
    counts = counted(shim, lambda: fastconv.convert_state_dict(state, config, max_memory="64K", **keywords))
    assert counts["calls"] <= most_calls


def test_strided_targets_are_complete_without_the_callers_stream(tmp_path):
    tensors = write_llama(tmp_path)
    target = {key: torch.zeros_like(tensor.t().contiguous()).t() for key, tensor in tensors.items()}
    fastconv.load_into(target, tmp_path)
    assert_same_tensors({key: tensor.contiguous() for key, tensor in target.items()}, tensors)


@pytest.mark.parametrize("quant", [None, "fp8"])
def test_buffers_stay_within_max_memory_on_the_host_and_on_the_gpu(quant, shim, lent, tmp_path):
    write_llama(tmp_path / "hf", hidden_size=256, intermediate_size=1024, num_hidden_layers=1)
    fastconv.convert(tmp_path / "hf", tmp_path / "rtp", "rtp-llm")
    fastconv.load(tmp_path / "rtp", quant=quant, max_memory=200_000)
    for where in (False, True):
        assert 0 < sum(size for size, pinned in lent if pinned == where) <= 200_000
    shim.shim_take_peak_device_bytes()
    fastconv.convert(tmp_path / "rtp", tmp_path / "out", "hf", quant=quant, device="cuda", max_memory=200_000)
    assert 0 < shim.shim_take_peak_device_bytes() <= 200_000
    assert shim.shim_live_objects() == 0


def test_on_a_card_that_was_not_built_for_a_load_warns_and_a_conversion_is_refused(shim, tmp_path, caplog):
    source = DATA / "rtp-qwen3/hf"
    shim.shim_set_has_kernels(False)
    transfers._warn_once.cache_clear()
    assert_same_tensors(fastconv.load(source), read_hf(source))
    assert "FASTCONV_CUDA_ARCHS" in caplog.text
    with pytest.raises(fastconv.FastconvError, match=r"--device cuda: emulator cannot run .* CUDA 13\.0"):
        fastconv.convert(source, tmp_path / "out", "hf", device="cuda")


def test_the_sanitizers_script_launches_every_kernel(shim):
    listed = subprocess.check_output(["nm", "--demangle", _native.__file__], text=True)
    symbols = listed.replace("(anonymous namespace)::", "").replace("fastconv::cuda::", "")
    # A kernel is a function that takes just a Batch or a Task.
    kernels = re.findall(r"^(\w+) [tTW] ([^(\n]*)\((?:Batch|Task)<[\w:]+>\)$", symbols, re.MULTILINE)
    assert len(kernels) > 80
    shim.shim_forget_launches()
    every_kernel.launch_all("cpu")
    assert [name for address, name in kernels if not shim.shim_was_launched(int(address, 16))] == []
