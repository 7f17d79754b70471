"""The back ends that kernel tests run on: each CPU instruction set, a real GPU, or the CUDA emulator."""

import ctypes
import os
from typing import NamedTuple

import pytest
import torch

from fastconv import _native
from fastconv.run.to_tensors.tensors import GpuStream

EMULATED = "FASTCONV_TEST_EMULATOR" in os.environ


class Backend(NamedTuple):
    name: str
    device: str  # For `convert`.
    tensors: str  # Where its tensors live.


def backends():
    found = [pytest.param(Backend(level, "cpu", "cpu"), id=level) for level in _native.levels()]
    if EMULATED:
        orders = [Backend(f"emulated-{order}", "cuda", "cpu") for order in ("forward", "reverse")]
        return [*found, *(pytest.param(backend, id=backend.name) for backend in orders)]
    return [*found, pytest.param(Backend("cuda", "cuda", "cuda"), id="cuda", marks=pytest.mark.gpu)]


def emulator():
    """The shim's controls; see tests/emulator/shim.cpp."""
    return ctypes.CDLL(_native.__file__)


def activate(backend, monkeypatch):
    if backend.device == "cpu":
        monkeypatch.setenv("FASTCONV_ISA", backend.name)
    elif EMULATED:
        emulator().shim_set_reverse(backend.name.endswith("reverse"))
        # Emulated device memory is host memory, so CPU tensors stand in for CUDA ones.
        monkeypatch.setattr("fastconv.run.to_tensors.tensors.gpu_stream", lambda device, name: GpuStream(0, 0))
    else:
        assert torch.cuda.is_available()
