"""Every kernel, on every back end, against plain torch indexing."""

import mmap
import random

import pytest
import torch

from fastconv import FastconvError, _native, ops
from tests.support.checkpoints import assert_same_bits
from tests.support.tensors import FLOATS, awkward, cast, every_16_bit_value, random_values

CASES = 40


def random_dtypes(rng):
    if rng.random() < 0.5:
        return rng.choice(FLOATS), rng.choice(FLOATS)
    return (rng.choice([torch.uint8, torch.bfloat16, torch.int32, torch.int64]),) * 2


def random_length(rng):
    return rng.choice([0, 1, 3, 8, 16, 33, 64, 72, 128, 131, 272, 528])


def check(rng, backend, operation, inputs, expected, dtype):
    """Runs on awkward views, and checks that nothing beside the outputs is written."""
    sources = [awkward(rng, values, backend.tensors)[0] for values in inputs]
    outs = [awkward(rng, torch.zeros(want.shape, dtype=dtype), backend.tensors) for want in expected]
    views = [view for view, _ in outs]
    operation(*sources, out=views if len(views) > 1 else views[0], threads=rng.randint(1, 3))
    for (view, storage), want in zip(outs, expected, strict=True):
        assert_same_bits(view, cast(want, dtype))
        view.fill_(99)
        assert (storage == 99).all()


@pytest.mark.parametrize("seed", range(2))
def test_transpose(backend, seed):
    rng = random.Random(seed)
    for _ in range(CASES):
        old, new = random_dtypes(rng)
        x = random_values(rng, (*rng.choice([(), (), (2,)]), random_length(rng), random_length(rng) % 300), old)
        check(rng, backend, ops.transpose, [x], [x.mT], new)


def test_rotary_permute(backend):
    rng = random.Random(2)
    for _ in range(CASES):
        (old, new), heads, half = random_dtypes(rng), rng.randint(1, 5), rng.choice([1, 3, 4, 16, 32])
        x = random_values(rng, (heads * 2 * half, *rng.choice([(), (random_length(rng),), (64,), (3, 5)])), old)
        inverse, transposed = rng.random() < 0.5, x.dim() == 2 and rng.random() < 0.5
        rows = torch.tensor([(2 * h + s) * half + j for h in range(heads) for j in range(half) for s in (0, 1)])
        want = x[rows.argsort() if inverse else rows]

        def permute(x, heads=heads, inverse=inverse, transposed=transposed, **keywords):
            ops.rotary_permute(x, heads, inverse=inverse, transposed=transposed, **keywords)

        check(rng, backend, permute, [x], [want.T if transposed else want], new)


def qkv_cases(seed):
    """A fused tensor, the rows of q, k and v in it, and the keywords that say so."""
    rng = random.Random(seed)
    for _ in range(CASES):
        (old, new), kv, group, d = random_dtypes(rng), rng.randint(1, 3), rng.randint(1, 4), rng.choice([1, 6, 32])
        fused = random_values(rng, (kv * (group + 2) * d, *rng.choice([(), (random_length(rng),), (64,)])), old)
        order = rng.choice(["grouped", "stacked"])
        kinds = ("q" * group + "kv") * kv if order == "grouped" else "q" * group * kv + "k" * kv + "v" * kv
        rows = [[row for row in range(len(fused)) if kinds[row // d] == kind] for kind in "qkv"]
        transposed = fused.dim() == 2 and rng.random() < 0.5
        yield rng, fused, rows, new, {"heads": kv * group, "kv_heads": kv, "order": order, "transposed": transposed}


def test_qkv_split(backend):
    for rng, fused, rows, dtype, keywords in qkv_cases(3):
        want = [fused[part].T if keywords["transposed"] else fused[part] for part in rows]
        check(rng, backend, lambda x, k=keywords, **more: ops.qkv_split(x, **k, **more), [fused], want, dtype)


def test_qkv_interleave(backend):
    for rng, fused, rows, dtype, keywords in qkv_cases(4):
        parts, want = [fused[part] for part in rows], fused.T if keywords["transposed"] else fused
        check(rng, backend, lambda *x, k=keywords, **more: ops.qkv_interleave(*x, **k, **more), parts, [want], dtype)


def test_results_are_allocated_dense_on_the_inputs_device(backend):
    x = torch.arange(8.0, device=backend.tensors, requires_grad=True)
    interleaved = ops.rotary_permute(x, 1, dtype=torch.bfloat16)
    assert (interleaved.dtype, interleaved.device) == (torch.bfloat16, x.device)
    assert interleaved.tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    assert ops.rotary_permute(x, 1, inverse=True).tolist() == [0, 2, 4, 6, 1, 3, 5, 7]
    assert [part.tolist() for part in ops.qkv_split(x, 4, 2)] == [[0, 1, 4, 5], [2, 6], [3, 7]]


def hard_fp32_values():
    """Every bf16 and fp16 value, the ties between neighbours, and one step to either side of each."""
    halves = every_16_bit_value(torch.float16).float()
    subnormal_ties = (torch.arange(2048) + 0.5) * 2.0**-24
    exact = torch.cat([every_16_bit_value(torch.bfloat16).float(), halves, subnormal_ties]).view(torch.int32)
    ties = torch.cat([exact[:65536] + 0x8000, exact[65536:131072] + 0x1000, exact[131072:]])
    return torch.cat([exact, ties - 1, ties, ties + 1]).view(torch.float32)


@pytest.mark.parametrize(("old", "new"), [(a, b) for a in FLOATS for b in FLOATS if a != b], ids=str)
def test_casts_round_as_torch_does(backend, old, new):
    values = hard_fp32_values() if old == torch.float32 else every_16_bit_value(old)
    values = values[~(values.isfinite() & values.to(new).isinf())]
    values = values[: len(values) // 8 * 8]
    got = ops.transpose(values[None].to(backend.tensors), dtype=new)
    assert_same_bits(got[:, 0], cast(values, new))


@pytest.mark.parametrize(
    ("old", "new", "largest", "too_large"),
    [
        (torch.float32, torch.float16, 65519.996, 65520.0),
        (torch.bfloat16, torch.float16, 65280.0, -65536.0),
        (torch.float32, torch.bfloat16, 3.396e38, 3.3962e38),
    ],
)
@pytest.mark.parametrize("shape", [(64, 64), (1, 1001), (7, 9)])
def test_a_finite_value_that_would_overflow_is_an_error(backend, old, new, largest, too_large, shape):
    x = torch.full(shape, largest, dtype=old, device=backend.tensors)
    assert ops.transpose(x, dtype=new).isfinite().all()
    x[-1, -2] = too_large
    with pytest.raises(FastconvError, match="too large"):
        ops.transpose(x, dtype=new)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_results_large_enough_for_threads_and_streaming_stores(backend, dtype):
    if backend.name.startswith("emulated"):
        pytest.skip("these paths are the CPU's")
    x = random_values(random.Random(5), (1542, 2731), torch.bfloat16)
    rows = torch.arange(1542).view(3, 2, 257).transpose(1, 2).flatten()
    on_device = x.to(backend.tensors)
    assert_same_bits(ops.transpose(on_device, dtype=dtype, threads=3), x.T.to(dtype))
    assert_same_bits(ops.rotary_permute(on_device, 3, dtype=dtype, threads=3), x[rows].to(dtype))


def test_addresses_need_no_alignment_at_all(backend):
    if backend.tensors == "cuda":
        pytest.skip("torch cannot make such a CUDA tensor")
    values = random_values(random.Random(6), (40, 72), torch.float32)
    x, out = (torch.frombuffer(bytearray(values.nbytes + 1), dtype=values.dtype, offset=1) for _ in range(2))
    x.view(torch.uint8).copy_(values.flatten().view(torch.uint8))
    ops.transpose(x.view(40, 72), out=out.view(72, 40))
    assert_same_bits(out.view(torch.uint8).clone().view(torch.float32).view(72, 40), values.T)


def test_offsets_beyond_32_bits(backend):
    def far_apart():  # Rows 2^27 elements apart, in memory that is never touched between them.
        if backend.tensors == "cuda":
            return torch.empty(40 << 27, dtype=torch.uint8, device="cuda").view(40, -1)[:, :40]
        return torch.frombuffer(mmap.mmap(-1, 40 << 27), dtype=torch.uint8).view(40, -1)[:, :40]

    values = random_values(random.Random(7), (40, 40), torch.uint8)
    x = far_apart().copy_(values)
    assert_same_bits(ops.transpose(x, out=far_apart()), values.T)
    assert_same_bits(ops.rotary_permute(x, 1, out=far_apart()), values[torch.arange(40).view(2, 20).T.flatten()])


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(backend):
    rows, columns = 2**15 + 128, 2**16 + 16
    down, across = (
        (torch.arange(n, device=backend.tensors) % m).to(torch.uint8) for n, m in ((rows, 251), (columns, 241))
    )
    x = down[:, None] * 7 + across
    assert x.numel() > 2**31
    out = torch.empty_like(x)

    def assert_outer_sum(got, first, second):
        for start in range(0, len(got), 2048):
            want = first[start : start + 2048, None] + second
            assert torch.equal(got[start : start + 2048].view(torch.int64), want.view(torch.int64))

    assert_outer_sum(ops.transpose(x, out=out.view(columns, rows)), across, down * 7)
    assert_outer_sum(ops.rotary_permute(x, 1, out=out), down.view(2, -1).T.flatten() * 7, across)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.transpose(x[0]), "two axes"),
        (lambda x: ops.transpose(x, out=x.view(6, 12)), "overlaps the input"),
        (lambda x: ops.transpose(x, out=torch.empty(12, 6)), "out is"),
        (lambda x: ops.transpose(x, out=torch.empty(12).expand(6, 12)), "overlaps itself"),
        (lambda x: ops.transpose(x, dtype=torch.int32), "cannot cast"),
        (lambda x: ops.transpose(x.to("meta")), "CPU or a CUDA device"),
        (lambda x: ops.transpose(x, threads=0), "threads"),
        (lambda x: ops.rotary_permute(x, 5), "5 heads"),
        (lambda x: ops.rotary_permute(x, 4), "rotary pairs"),
        (lambda x: ops.qkv_split(x, 3, 2), "cannot share"),
        (lambda x: ops.qkv_split(x, 4, 1, order="other"), "order"),
        (lambda x: ops.qkv_interleave(x, x[:6], x[:3], 4), "do not fit"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(FastconvError, match=message):
        call(torch.zeros(12, 6))


@pytest.mark.parametrize(
    ("src", "dst", "axes"),
    [
        (1, 0, [(8, 1, 1)]),
        (0, 1, [(8, 1, 1)]),
        (-1, 0, []),
        (0, 0, [(2, -1, 1)]),
        (0, 0, [(5, 2**62, 1)]),
        (0, 0, [(0, 1, 1)]),
    ],
)
def test_native_code_checks_bounds_itself(src, dst, axes):
    a, b = torch.zeros(2, 8, dtype=torch.uint8)
    with pytest.raises(ValueError, match="a copy"):
        _native.copy_cpu([(((a.data_ptr(), 8), src, 0), ((b.data_ptr(), 8), dst, 0), axes)], "portable", 1)


def test_an_instruction_set_that_is_not_there_is_an_error(monkeypatch):
    monkeypatch.setenv("FASTCONV_ISA", "avx1024")
    with pytest.raises(FastconvError, match="portable"):
        ops.transpose(torch.zeros(2, 2))


@pytest.mark.gpu
def test_cuda_ops_follow_the_current_stream_and_can_be_captured():
    x, out = torch.zeros(512, 256, device="cuda"), torch.zeros(256, 512, device="cuda")
    ops.transpose(x, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Capture sees only work on its own stream.
        ops.transpose(x, out=out)
    x.normal_()
    graph.replay()
    assert_same_bits(out, x.T)
