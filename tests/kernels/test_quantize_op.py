import random

import pytest
import torch

from fastconv import FastconvError, ops
from fastconv.quant.schemes import SCHEMES
from tests.support import quantizers
from tests.support.checkpoints import assert_same_tensors
from tests.support.tensors import FLOATS, awkward, every_16_bit_value, random_values


def test_the_codebooks_are_bitsandbytes_own():
    from bitsandbytes.functional import create_dynamic_map, get_4bit_type  # A GPU machine may lack it.

    assert torch.equal(quantizers.NF4, get_4bit_type("nf4", device="cpu"))
    assert torch.equal(quantizers.NESTED, create_dynamic_map())


@pytest.mark.parametrize("scheme", quantizers.SCHEMES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_matches_the_reference_arithmetic(backend, scheme, dtype):
    rng = random.Random(f"{scheme}{dtype}")
    for _ in range(3):
        rows = rng.choice([128, 130, 7]) if scheme == "fp8-block" else rng.choice([1, 7, 50])
        unit = SCHEMES[scheme].columns if scheme != "fp8-block" else 0
        columns = unit * rng.choice([1, 3, 9, 21]) or rng.choice([1, 13, 256, 264, 2100])
        w = random_values(rng, (rows, columns), dtype)
        w[rng.randrange(rows)] *= 0
        w[rng.randrange(rows)] *= 2.0**-12
        w[:, 128:256] = 0
        got = ops.quantize(awkward(rng, w, backend.tensors)[0], scheme, threads=2)
        assert_same_tensors(got, quantizers.quantize(w, scheme))


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_every_finite_bf16_value(backend, scheme):
    values = every_16_bit_value(torch.bfloat16)
    values = values[values.isfinite()]
    values = values[values.float().abs().argsort()]
    # Under a scale of exactly one, each value in range meets the rounding as it is.
    limit = 448.0 if scheme == "fp8" else 127.5
    as_quotients = values[values.abs() <= limit][None]
    # And each is the largest of a row, beside smaller ones. The emulator spends a whole block on a row.
    step = 61 if backend.name.startswith("emulated") else 1
    as_scales = (values[::step, None].float() * torch.tensor([1, 0.7, -0.31, 0.013, 1e-3, -1e-4, 2e-6, 0])).bfloat16()
    for w in (as_quotients, values.view(-1, 256), as_scales):
        assert_same_tensors(ops.quantize(w.to(backend.tensors), scheme), quantizers.quantize(w, scheme))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", ["nvfp4", "nvfp4-search", "mxfp4", "mxfp8"])
def test_every_16_bit_value_in_a_block_of_its_neighbours_and_of_strangers(backend, scheme, dtype):
    values = every_16_bit_value(dtype)
    values = values[values.isfinite()]
    shuffled = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
    # NVFP4's scales span only a few powers of two below the largest weight.
    parts = [values, shuffled, *(shuffled[shuffled.abs() < limit] for limit in (1e-37, 3e-5, 0.07, 5))]
    for part in parts:
        w = torch.nn.functional.pad(part, (0, -len(part) % 32))[None]
        if w.numel():
            assert_same_tensors(ops.quantize(w.to(backend.tensors), scheme), quantizers.quantize(w, scheme))


@pytest.mark.parametrize("scheme", quantizers.SCHEMES)
@pytest.mark.parametrize("bad", [float("nan"), float("-inf")])
def test_nan_and_infinity_are_refused(backend, scheme, bad):
    w = torch.ones(128, 128, dtype=torch.bfloat16, device=backend.tensors)
    w[127, 77] = bad
    with pytest.raises(FastconvError, match="NaN or an infinity"):
        ops.quantize(w, scheme)


def test_a_block_too_tiny_for_its_scale_becomes_zeros_instead_of_nan(backend):
    w = torch.zeros(128, 128, device=backend.tensors)
    w[0, 0] = 1e-38
    got = ops.quantize(w, "fp8-block")
    assert not got["weight"].view(torch.uint8).any()
    assert got["weight_scale_inv"].item() == 1


@pytest.mark.parametrize("scheme", quantizers.SCHEMES)
def test_many_threads_and_reused_outputs(scheme):
    w = random_values(random.Random(1), (1280, 1664), torch.bfloat16)
    earlier = ops.quantize(torch.ones_like(w), scheme)
    got = ops.quantize(w, scheme, out=earlier, threads=3)
    assert_same_tensors(got, quantizers.quantize(w, scheme))
    assert next(iter(got.values())).data_ptr() == next(iter(earlier.values())).data_ptr()


def test_the_hosts_flushing_of_subnormals_changes_nothing():
    w = (torch.randn(4, 64, generator=torch.Generator().manual_seed(0)) * 1e-38).bfloat16()
    want = quantizers.quantize(w, "fp8")
    torch.set_flush_denormal(True)
    try:
        got = ops.quantize(w, "fp8")
    finally:
        torch.set_flush_denormal(False)
    assert_same_tensors(got, want)


@pytest.mark.parametrize(
    ("w", "scheme", "message"),
    [
        (torch.zeros(4, 576), "int4", "These would fit it: fp8, fp8-block, int8, nf4"),
        (torch.zeros(4), "fp8", "matrix"),
        (torch.zeros(4, 4, dtype=torch.int8), "fp8", "int8"),
        (torch.zeros(4, 4), "fp3", "no such scheme"),
    ],
)
def test_bad_arguments_are_refused(w, scheme, message):
    with pytest.raises(FastconvError, match=message):
        ops.quantize(w, scheme)


@pytest.mark.parametrize("scheme", ["fp8", "int8", "int4", "nf4", "nvfp4", "mxfp4", "mxfp8"])
def test_every_bf16_significand_over_every_other(backend, scheme):
    significands = 1 + torch.arange(128) / 128
    weights = torch.cat([significands * -(2.0**-exponent) for exponent in (1, 2, 4, 7, 15, 17)]).view(-1, 32)
    largest = significands.view(128, 1, 1).expand(128, len(weights), 32)
    w = torch.cat([largest, weights.expand(128, -1, -1)], 2).view(128, -1).bfloat16()
    assert_same_tensors(ops.quantize(w.to(backend.tensors), scheme), quantizers.quantize(w, scheme))
