"""A view of a weight that is quantized on the way has the codes of the whole, and reads only its own blocks."""

from pathlib import Path

import pytest
import torch

import fastconv
from fastconv.quant.schemes import SCHEMES
from tests.lazy.test_lazy import bytes_read
from tests.support.checkpoints import assert_same_bits
from tests.support.models import write_llama, write_sparse_llama

VIEWS = {
    "all": lambda t: t,
    "rows": lambda t: t[len(t) // 2 :],
    "columns": lambda t: t[..., t.shape[-1] // 2 :],
    "within blocks": lambda t: t[len(t) // 3 :, ..., t.shape[-1] // 3 :] if t.dim() > 1 else t[3:-3],
    "a ragged run": lambda t: t.flatten()[t.numel() // 7 : t.numel() // 2],
    "some rows of each head": lambda t: t.unflatten(0, (2, -1))[:, :5] if len(t) % 2 == 0 else t[::2],
    "turned": lambda t: t.transpose(0, -1)[::2],
    "bytes": lambda t: t.view(torch.uint8)[..., 1:],
    "joined": lambda t: torch.cat([t[-1:], t[:1]]),
    "cast": lambda t: t[1:].float(),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    write_llama(folder, hidden_size=256, intermediate_size=384, head_dim=32, num_hidden_layers=1)
    return folder


@pytest.mark.parametrize("batch", [True, False])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_views_equal_those_of_the_whole_result(scheme, batch, backend, folder):
    keywords = {"quant": scheme, "device": backend.tensors}
    whole = {key: tensor for key, tensor in fastconv.load(folder, **keywords).items() if "down_proj" in key}
    for name, view in VIEWS.items():
        want = {key: view(tensor).contiguous() for key, tensor in whole.items()}
        got = {key: torch.zeros_like(tensor) for key, tensor in want.items()}
        with fastconv.lazy(folder, batch=batch, **keywords) as weights:
            for key, target in got.items():
                target.copy_(view(weights[key]))
        for key in want:
            assert_same_bits(got[key], want[key], f"{name} of {key}")


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's counters")
@pytest.mark.parametrize("batch", [True, False])
@pytest.mark.parametrize(
    ("scheme", "axis", "share"),
    [("int8", 0, 1 / 4), ("int8", 1, 1), ("int4", 0, 1 / 4), ("int4", 1, 1 / 4), ("fp8-block", 1, 1 / 4)],
)
def test_a_rank_reads_only_the_weights_that_share_a_scale_with_its_own_and_those_once(
    scheme, axis, share, batch, tmp_path
):
    write_sparse_llama(tmp_path / "hf", hidden_size=128, intermediate_size=16384, head_dim=32, num_hidden_layers=1)
    module = "down_proj" if axis else "up_proj"

    def bytes_for_a_rank():
        with fastconv.lazy(tmp_path / "hf", quant=scheme, batch=batch) as weights:
            before = bytes_read()
            tensors = [weights[key] for key in sorted(weights) if module in key and "shape" not in key]
            shares = [tensor.chunk(4, axis)[-1] for tensor in tensors]
            targets = [torch.empty(own.shape, dtype=own.dtype).copy_(own) for own in shares]
        assert len(targets) == 2
        return bytes_read() - before

    bytes_for_a_rank()  # Imports read files too.
    assert bytes_for_a_rank() == pytest.approx(share * 128 * 16384 * 2, rel=0.02)
