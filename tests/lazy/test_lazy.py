"""What stays lazy, what is batched, and the ways to a tensor's memory that random programs do not take."""

import copy
import io
import warnings
from pathlib import Path

import numpy
import pytest
import torch

import fastconv
from tests.support.checkpoints import assert_same_bits, assert_same_tensors, read_json
from tests.support.models import save_hf, write_llama, write_sparse_llama

Q, O, NORM = (f"model.{name}.weight" for name in ("layers.0.self_attn.q_proj", "layers.0.self_attn.o_proj", "norm"))  # noqa: E741


LAZY_STEPS = {
    "columns": lambda w: w.narrow(1, 24, 24),
    "heads": lambda w: w.view(8, 2, 3, 48).transpose(1, 2).reshape(48, 48)[7:31],
    "a ragged run": lambda w: w.flatten()[50:1000],
    "clone": lambda w: w.t().clone()[:5].contiguous(),
    "cast": lambda w: w.bfloat16()[3:9],
    "widened": lambda w: w.float().to(torch.float32, copy=True)[:, ::2],
    "bytes": lambda w: w.view(torch.uint8)[4:8, 6:90],
    "joined": lambda w: torch.cat([w[24:], w[:24]]).chunk(2, 1)[1],
    "stacked": lambda w: torch.stack(w.chunk(4))[:, 2:5],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("source", ["hf", "meta"])
def test_views_casts_and_joins_are_copied_in_one_job_that_makes_nothing_else(source, mode, stored, tmp_path, jobs):
    fastconv.convert(tmp_path / "hf", tmp_path / "meta", "meta", tp=2, sync=False)
    want = {name: step(stored[Q]) for name, step in LAZY_STEPS.items()}
    got = {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in want.items()}
    with fastconv.lazy(tmp_path / source, batch=True) as weights, mode():
        for name, step in LAZY_STEPS.items():
            got[name].copy_(step(weights[Q]))
    assert_same_tensors(got, want)
    assert jobs == [sum(tensor.numel() for tensor in want.values())]


def test_copies_into_parts_of_one_tensor_share_a_job_even_if_they_interleave(block, stored, jobs):
    target = torch.ones(50, 96)
    with block as weights:
        target[:48, :48], target[:48, 48:] = weights[Q], weights[O]
        target[48:].data.fill_(0)
        assert not jobs
    assert_same_bits(target, torch.cat([torch.cat([stored[Q], stored[O]], 1), torch.zeros(2, 96)]))
    assert len(jobs) == 1


def test_other_operations_read_only_their_elements_and_unused_ones_nothing(block, stored, jobs):
    with block as weights:
        assert len(weights) == len(stored) and repr(weights[Q]).startswith("LazyTensor")
        assert torch.empty(48, 48, device="meta").copy_(weights[Q]).is_meta and weights[Q].to("meta").is_meta
        assert_same_bits(weights[Q][2:4, 8:13] + 1, stored[Q][2:4, 8:13] + 1)
        assert_same_bits(weights[O][5].mul_(2)[:7].neg(), stored[O][5, :7] * -2)
    assert jobs == [10, 48]


def test_casts_round_as_often_as_they_are_made(block, stored):
    targets = torch.zeros(2, 48, 48)
    with block as weights:
        targets[0] = weights[Q].bfloat16()
        targets[1] = weights[Q].half().bfloat16().to(torch.float8_e4m3fn)
    assert_same_bits(targets[0], stored[Q].bfloat16().float())
    assert_same_bits(targets[1], stored[Q].half().bfloat16().to(torch.float8_e4m3fn).float())


def test_a_cast_that_overflows_gives_infinity_as_torch_does_and_warns(stored, tmp_path, caplog):
    stored[Q][3, 4] = -1e6
    save_hf(tmp_path / "hf", read_json(tmp_path / "hf/config.json"), stored)
    targets = torch.zeros(2, 48, 48, dtype=torch.float16)
    with fastconv.lazy(tmp_path / "hf") as weights:
        targets[0], targets[1] = weights[Q], weights[O]
    assert_same_bits(targets, torch.stack([stored[Q], stored[O]]).half())
    assert [message.split()[0] for message in caplog.messages] == [Q]
    with pytest.raises(fastconv.FastconvError, match=Q), fastconv.lazy(tmp_path / "hf", dtype="fp16") as weights:
        targets[0] = weights[Q]


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def scripted(tensor):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.CompilationUnit("def f(x):\n  return x + 0\n").f(tensor)


WAYS_TO_MEMORY = {
    "tolist": lambda t: torch.tensor(t.tolist()),
    "numpy": lambda t: torch.tensor(t.numpy()),
    "asarray": lambda t: torch.tensor(numpy.asarray(t)),
    "scalars": lambda t: torch.tensor(list(t)),
    "text": lambda t: torch.tensor([float(f"{value:.9e}") for value in t]),
    "storage": lambda t: torch.frombuffer(bytearray(t.untyped_storage().tolist()), dtype=t.dtype),
    "dlpack": lambda t: torch.from_dlpack(t).clone(),
    "new": lambda t: t.new(t.tolist()),
    "deepcopy": copy.deepcopy,
    "save": saved_and_loaded,
    "native code": scripted,
    "sparse": lambda t: t.to_sparse().to_dense(),
}


@pytest.mark.parametrize("way", WAYS_TO_MEMORY)
def test_every_way_to_memory_finds_the_values(way, block, stored):
    with block as weights:
        of_target = WAYS_TO_MEMORY[way](torch.zeros(48).copy_(weights[NORM]))
        of_lazy = WAYS_TO_MEMORY[way](weights[NORM])
    assert_same_bits(of_target, stored[NORM])
    assert_same_bits(of_lazy, stored[NORM])


def test_native_code_that_takes_a_lazy_tensors_address_raises(block):
    with block as weights, pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(weights[NORM])


def test_memory_that_others_can_see_is_filled_at_once(block, stored, jobs):
    before, during = torch.zeros(48), torch.zeros(48)
    array = before.numpy()
    with block as weights:
        before.copy_(weights[NORM])
        assert array.tolist() == stored[NORM].tolist()
        during.data_ptr()
        during.copy_(weights[NORM])
        assert len(jobs) == 2


def test_a_target_may_be_freed_shrunk_grown_or_reshaped(block, stored, jobs):
    freed, shrunk, grown, turned = (torch.zeros(48, 48) for _ in range(4))
    storages = freed.untyped_storage(), shrunk.untyped_storage()
    with block as weights:
        for target in (freed, shrunk, grown, turned):
            target.copy_(weights[Q])
        storages[0].resize_(0)
        storages[1].resize_(4 * 48)
        turned.t_()
        grown.resize_(4800, 48)
    assert [storage.nbytes() for storage in storages] == [0, 4 * 48]
    assert_same_bits(shrunk.as_strided((48,), (1,)), stored[Q][0])
    assert_same_bits(grown[:48], stored[Q])
    assert_same_bits(turned, stored[Q].T)


def test_temporaries_are_not_kept_alive(block, jobs):
    with block as weights:
        for tensor in weights.values():
            torch.empty(tensor.shape).copy_(tensor)
    assert not jobs


def test_a_model_that_takes_the_tensors_themselves_gets_real_parameters(block, stored):
    first, second = (torch.nn.Linear(48, 48, bias=False, device=device) for device in ("meta", "cpu"))
    with block as weights:
        first.load_state_dict({"weight": weights[Q]}, assign=True)
        second.weight.data = weights[O]
        weights[O].data = weights[Q]
        weights[O].add_(1)
    assert type(first.weight) is type(second.weight) is torch.nn.Parameter and first.weight.requires_grad
    assert_same_bits(first.weight, stored[Q] + 1)
    assert_same_bits(second.weight, stored[O])


def test_after_the_block_a_tensor_is_right_or_an_error(block, stored, tmp_path):
    with block as weights:
        rows = weights[Q][8:]
    assert_same_bits(torch.zeros(40, 48).copy_(rows), stored[Q][8:])
    parameter = torch.nn.Parameter(torch.zeros(40, 48))
    with pytest.raises(RuntimeError, match="set_data"):
        parameter.data = rows
    write_llama(tmp_path / "hf", torch.float32, seed=1, vocab_size=200)
    with pytest.raises(fastconv.FastconvError, match="changed"):
        rows.sum()


def test_copies_made_before_an_exception_are_complete(block, stored):
    target = torch.zeros(48)
    with pytest.raises(KeyError), block as weights:
        target.copy_(weights[NORM])
        weights["absent"]
    assert_same_bits(target, stored[NORM])


def test_a_failure_that_the_loader_swallows_is_raised_at_the_end(block, tmp_path):
    target = torch.zeros(48)
    with pytest.raises(fastconv.FastconvError, match=r"model\.safetensors"), block as weights:
        target.copy_(weights[NORM])
        (tmp_path / "hf/model.safetensors").write_bytes(b"")
        with pytest.raises(fastconv.FastconvError):
            target.sum()


def test_nested_blocks_keep_the_order_of_their_copies(block, stored, tmp_path):
    other, target = write_llama(tmp_path / "other", torch.float32, seed=1), torch.zeros(48)
    with block as outer, fastconv.lazy(tmp_path / "other", batch=True) as inner:
        target[:] = inner[NORM]
        target[16:] = outer[NORM][16:]
        target[32:] = inner[NORM][32:]
    assert_same_bits(target, torch.cat([other[NORM][:16], stored[NORM][16:32], other[NORM][32:]]))


def test_the_keywords_are_those_of_load_without_the_layout(stored, tmp_path):
    reports = []
    with fastconv.lazy(tmp_path / "hf", dtype="bf16", progress=lambda *report: reports.append(report)) as weights:
        assert_same_bits(weights[Q] + 0, stored[Q].bfloat16())
    total = sum(tensor.numel() * 2 for tensor in stored.values())
    assert reports[-2:] == [(2 * 48 * 48, total), (total, total)]
    with pytest.raises(TypeError, match="'tp'"), fastconv.lazy(tmp_path / "hf", tp=2):
        pass


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's counters")
@pytest.mark.parametrize("tp", [2, 4])
def test_a_rank_reads_little_more_than_its_share_of_long_rows(tp, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 8192, "head_dim": 1024, "num_key_value_heads": 4}
    write_sparse_llama(tmp_path / "hf", **sizes, num_hidden_layers=1)  # The rows that ranks divide have 16 kB.

    def load():
        with fastconv.lazy(tmp_path / "hf") as weights:
            shares = [w.chunk(tp, int("o_proj" in key or "down_proj" in key))[1] for key, w in weights.items()]
            return [torch.empty(share.shape, dtype=share.dtype).copy_(share) for share in shares]

    load()  # Imports read files too.
    before = bytes_read()
    share = sum(tensor.nbytes for tensor in load())
    assert share <= bytes_read() - before <= 1.15 * share


def test_autocast_applies_to_an_operation_whose_every_argument_is_lazy(block, stored):
    def product(weights):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.nn.functional.linear(weights[Q][:8], weights[O].clone())

    with block as weights:
        inside = product(weights)
    assert inside.dtype == torch.bfloat16
    assert_same_bits(inside, product(stored))
    assert_same_bits(product(weights), inside)


def test_collectives_read_and_write_lazy_tensors(block, stored, tmp_path, monkeypatch):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        with block as weights:
            sharded = distribute_tensor(weights[Q], init_device_mesh("cpu", (1,)), [Shard(0)])
            torch.distributed.all_gather([weights[O]], weights[Q])
            assert_same_bits(weights[O] + 0, stored[Q])
        assert_same_bits(sharded.full_tensor(), stored[Q])
    finally:
        torch.distributed.destroy_process_group()


def test_a_generator_that_holds_the_block_may_be_closed_early(block, stored):
    def weights():
        with block as tensors:
            yield from (tensors[Q], tensors[O])

    targets, generator = torch.zeros(2, 48, 48), weights()
    targets[0], targets[1] = next(generator), next(generator)
    generator.close()
    assert_same_bits(targets, torch.stack([stored[Q], stored[O]]))
