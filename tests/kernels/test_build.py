"""What the build makes of the toolkits that people have."""

import pytest

from csrc import build
from fastconv import FastconvError, _native
from fastconv.run.machine import check_gpu


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Installs an nvcc that only describes itself."""

    def install(release, architectures):
        nvcc, listed = tmp_path / "bin/nvcc", " ".join(f"compute_{n}" for n in architectures)
        nvcc.parent.mkdir()
        nvcc.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "tools, release {release}, V0" || echo {listed}\n')
        nvcc.chmod(0o755)
        return str(nvcc)

    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("FASTCONV_CUDA", raising=False)
    monkeypatch.delenv("FASTCONV_CUDA_ARCHS", raising=False)
    return install


def test_too_old_a_toolkit_builds_the_cpu_back_end_unless_cuda_is_insisted_on(toolkit, monkeypatch, capsys):
    toolkit("11.5", [70, 80])
    assert build.find_nvcc() is None
    assert "release 11.5, and 11.8 or later is needed" in capsys.readouterr().err
    monkeypatch.setenv("FASTCONV_CUDA", "1")
    with pytest.raises(SystemExit, match=r"11\.8 or later"):
        build.find_nvcc()


@pytest.mark.parametrize(
    ("release", "known", "codes"),
    [
        ("12.4", [50, 70, 75, 80, 86, 89, 90], "sm_80 sm_89 sm_90 compute_70 compute_90"),
        ("13.0", [75, 80, 89, 90, 100, 110, 120], "sm_80 sm_89 sm_90 sm_100 sm_120 compute_75 compute_120"),
    ],
)
def test_every_card_has_machine_code_or_ptx(release, known, codes, toolkit):
    nvcc = toolkit(release, known)
    assert build.find_nvcc() == nvcc
    assert build.cuda_codes(nvcc) == codes.split()


def test_a_driver_that_is_older_than_the_toolkit_is_named_as_the_cause(monkeypatch):
    def no_devices():
        raise _native.CudaError("looking for GPUs: CUDA driver version is insufficient")

    monkeypatch.setattr(_native, "cuda_architectures", "sm_90")
    monkeypatch.setattr(_native, "cuda_devices", no_devices, raising=False)
    monkeypatch.setattr(_native, "cuda_versions", lambda: (13000, 12080), raising=False)
    with pytest.raises(FastconvError, match=r"CUDA 13\.0, but the driver runs only up to 12\.8\..*with nvcc 12"):
        check_gpu(0)
