"""Runs the CUDA sources, and every CPU level, under the shim and the sanitizers."""

import ctypes
import itertools
import subprocess
import sys

import pytest
import torch

import fastconv
from fastconv import ops
from fastconv.run.to_tensors.tensors import GpuStream
from tests import emulator as emulated_build
from tests.support.backends import EMULATED, emulator
from tests.support.checkpoints import DATA, assert_same_bits

inside_emulator = pytest.mark.emulated


@pytest.mark.slow
@pytest.mark.skipif(EMULATED or sys.platform != "linux", reason="starts the emulated run, which needs Linux")
def test_kernel_tests_pass_under_the_emulator():
    environment = emulated_build.environment(emulated_build.build())
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-s", "-m", "(kernels or emulated) and not slow"]
    result = subprocess.run(command, env=environment, cwd=DATA.parents[1], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


@inside_emulator
def test_ops_queue_on_the_callers_stream_and_leave_the_current_device_alone(monkeypatch):
    shim = emulator()
    shim.shim_new_stream.restype = ctypes.c_void_p
    stream = shim.shim_new_stream()
    monkeypatch.setattr("fastconv.run.to_tensors.tensors.gpu_stream", lambda device, name: GpuStream(1, stream))
    x, out = torch.arange(4096.0).reshape(32, 128), torch.zeros(128, 32)

    ops.transpose(x, out=out)
    assert not out.any()
    assert shim.shim_current_device() == 0
    shim.shim_finish_stream(ctypes.c_void_p(stream))

    assert_same_bits(out, x.T)


@inside_emulator
def test_one_launch_moves_q_k_and_v(monkeypatch):
    monkeypatch.setattr("fastconv.run.to_tensors.tensors.gpu_stream", lambda device, name: GpuStream(0, 0))
    before = emulator().shim_launches()
    ops.qkv_split(torch.zeros(96, 64), 8, 2)
    assert emulator().shim_launches() == before + 1


@inside_emulator
def test_a_cuda_error_at_any_point_is_an_exception_and_leaks_nothing(tmp_path):
    shim, source = emulator(), DATA / "rtp-qwen3/hf"
    for calls in itertools.chain(range(45), range(45, 10_000, 23)):
        shim.shim_fail_after(calls)
        try:
            fastconv.convert(
                source, tmp_path / "out", "rtp-llm", device="cuda:1", threads=1, max_memory="64K", sync=False
            )
        except fastconv.SystemFailure as error:
            assert "injected failure" in str(error)
            assert not list(tmp_path.iterdir())
        else:
            break
        finally:
            shim.shim_fail_after(-1)
            assert shim.shim_live_objects() == 0
    assert calls > 45
    assert (tmp_path / "out/done").exists()
