import importlib.util
import os
import sys

import pytest

# tests/kernels/test_emulator.py runs parts of this suite again, on an extension built against the CUDA shim.
if library := os.environ.get("FASTCONV_TEST_EMULATOR"):
    spec = importlib.util.spec_from_file_location("fastconv._native", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

import torch

from tests.support.backends import EMULATED, activate, backends


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="Without a GPU, fail instead of skipping its tests.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if EMULATED or not item.get_closest_marker("emulated")]
    for item in items:
        if "backend" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.kernels)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            if config.getoption("--require-gpu"):
                raise pytest.UsageError("--require-gpu: torch sees no GPU.")
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=backends())
def backend(request, monkeypatch):
    activate(request.param, monkeypatch)
    return request.param
