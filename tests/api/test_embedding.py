"""What a program that embeds fastconv may do to it: free storage, raise from callbacks, change folder, swap files."""

import logging
import os
import resource

import pytest
import torch

import fastconv
from fastconv import FastconvError, ops
from fastconv.run.to_tensors import transfers
from fastconv.run.to_tensors.tensors import GpuStream
from tests.support.checkpoints import assert_same_bits, assert_same_tensors, read_json
from tests.support.command import run
from tests.support.models import write_adapter, write_llama
from tests.support.sources import as_bin, rezip

KEY = "model.layers.0.self_attn.o_proj.weight"


def zeros_like(tensors):
    return {key: torch.zeros_like(tensor) for key, tensor in tensors.items()}


def shrunk(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize("size", [0, 100])
def test_a_tensor_without_all_its_storage_is_refused_by_name_before_anything_is_written(size, tmp_path):
    tensors = write_llama(tmp_path)
    target = zeros_like(tensors) | {KEY: shrunk(torch.zeros(48, 48), size)}
    with pytest.raises(FastconvError, match=f"{KEY}.*no memory"):
        fastconv.load_into(target, tmp_path)
    assert not target["lm_head.weight"].any()
    with pytest.raises(FastconvError, match=f"{KEY}.*no memory"):
        fastconv.convert_state_dict(target, read_json(tmp_path / "config.json"))
    for call in (ops.transpose, lambda x: ops.transpose(tensors[KEY], out=x), lambda x: ops.quantize(x, "fp8")):
        with pytest.raises(FastconvError, match="no memory"):
            call(target[KEY])


def test_an_expanded_target_is_refused_by_name(tmp_path):
    target = zeros_like(write_llama(tmp_path)) | {KEY: torch.zeros(48).expand(48, 48)}
    with pytest.raises(FastconvError, match=f"{KEY}.*overlap"):
        fastconv.load_into(target, tmp_path)


@pytest.mark.parametrize(("quant", "merges"), [(None, True), ("fp8", False), ("int8", True)])
@pytest.mark.parametrize(("usual", "own"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)])
def test_a_computed_weight_is_rounded_to_its_own_parameters_dtype_alone(usual, own, quant, merges, tmp_path):
    tensors, source = write_llama(tmp_path / "hf"), tmp_path / "source"
    fastconv.convert(tmp_path / "hf", source, "hf", quant=quant, sync=False)
    lora = write_adapter(tmp_path / "adapter") if merges else None
    target = {key: torch.zeros_like(tensor, dtype=own if key == KEY else usual) for key, tensor in tensors.items()}
    fastconv.load_into(target, source, lora=lora)
    wanted = fastconv.load(source, dtype=usual, lora=lora) | {KEY: fastconv.load(source, dtype=own, lora=lora)[KEY]}
    assert_same_tensors(target, wanted)


@pytest.mark.parametrize("through", ["load_into", "ops"])
def test_a_pending_backward_pass_refuses_weights_that_were_overwritten(through, tmp_path):
    target = {key: torch.nn.Parameter(tensor) for key, tensor in write_llama(tmp_path, torch.float32).items()}
    loss = (target[KEY] @ torch.ones(48, requires_grad=True)).sum()
    if through == "ops":
        ops.transpose(torch.ones(48, 48), out=target[KEY])
    else:
        fastconv.load_into(target, tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_made_in_inference_mode_are_filled(tmp_path):
    tensors = write_llama(tmp_path)
    with torch.inference_mode():
        target = zeros_like(tensors)
    fastconv.load_into(target, tmp_path)
    assert_same_tensors(target, tensors)


@pytest.mark.parametrize("kind", [TimeoutError, FileNotFoundError, EOFError, ArithmeticError, MemoryError])
def test_what_progress_raises_comes_out_unchanged(kind, tmp_path):
    source, error = tmp_path / "hf", kind("mine")
    target = zeros_like(write_llama(source))

    def progress(done, total):
        raise error

    for call in (
        lambda: fastconv.convert(source, tmp_path / "out", "rtp-llm", max_memory="16K", progress=progress),
        lambda: fastconv.load(source, progress=progress),
        lambda: list(fastconv.stream(source, progress=progress)),
        lambda: fastconv.load_into(target, source, progress=progress),
    ):
        with pytest.raises(kind) as raised:
            call()
        assert raised.value is error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("compressed", [False, True])
def test_a_stream_outlives_a_change_of_folder(compressed, tmp_path, monkeypatch):
    write_llama(tmp_path / "hf")
    write_adapter(tmp_path / "adapter")
    monkeypatch.chdir(tmp_path)
    if compressed:
        as_bin(tmp_path / "hf")
        rezip(tmp_path / "hf/pytorch_model.bin", method=8)
    wanted, pairs = fastconv.load("hf", lora="adapter"), fastconv.stream("hf", lora="adapter")
    monkeypatch.chdir("/")
    assert_same_tensors(dict(pairs), wanted)


@pytest.mark.parametrize("how", ["renamed over", "rewritten", "linked elsewhere"])
def test_a_source_that_is_swapped_for_one_of_the_same_size_and_time_is_an_error(how, tmp_path):
    first, second = (tmp_path / name / "model.safetensors" for name in "ab")
    for seed, file in enumerate((first, second)):
        write_llama(file.parent, seed=seed)
        os.utime(file, (1, 1))
    (tmp_path / "latest").symlink_to("a")
    pairs = fastconv.stream(tmp_path / "latest", max_memory="16K")
    next(pairs)
    if how == "renamed over":
        second.rename(first)
    elif how == "rewritten":
        first.write_bytes(second.read_bytes())
        os.utime(first, (1, 1))
    else:
        (tmp_path / "latest").unlink()
        (tmp_path / "latest").symlink_to("b")
    with pytest.raises(FastconvError, match=r"model\.safetensors: it changed while it was being read"):
        list(pairs)


def test_a_thread_that_cannot_start_is_a_failure_of_the_system(tmp_path):
    write_llama(tmp_path / "hf", hidden_size=512, intermediate_size=1024)

    def limit():  # Each thread's stack is as large as the first one's may be, and there is no room for that.
        resource.setrlimit(resource.RLIMIT_STACK, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    result = run("convert", tmp_path / "hf", tmp_path / "out", "--to", "hf", preexec_fn=limit)
    assert result.returncode == 3
    assert result.stderr.startswith("error: no further thread could be started")


@pytest.fixture
def gpu_without_kernels(monkeypatch):
    """CPU tensors stand in for those of a GPU that the extension cannot use."""

    def refuse(index):
        raise FastconvError("the cause, and the remedy.")

    monkeypatch.setattr("fastconv.run.to_tensors.tensors.gpu_stream", lambda device, name: GpuStream(0, 0))
    monkeypatch.setattr(transfers, "check_gpu", refuse)
    transfers._warn_once.cache_clear()


def test_a_gpu_without_kernels_is_loaded_through_the_cpu_with_one_warning(tmp_path, request, caplog):
    tensors = write_llama(tmp_path, hidden_size=128, intermediate_size=256)
    transposed, quantized = fastconv.load(tmp_path, "rtp-llm", dtype="fp16"), fastconv.load(tmp_path, quant="int4")
    request.getfixturevalue("gpu_without_kernels")

    assert_same_tensors(fastconv.load(tmp_path, "rtp-llm", dtype="fp16", max_memory="64K"), transposed)
    assert_same_tensors(dict(fastconv.stream(tmp_path, quant="int4", max_memory="64K")), quantized)
    state = {key: tensor.t().contiguous().t() for key, tensor in tensors.items()}
    converted = fastconv.convert_state_dict(state, read_json(tmp_path / "config.json"), to="rtp-llm", dtype="fp16")
    assert_same_tensors(converted, transposed)
    padded = {key: torch.zeros(*tensor.shape, 2, dtype=torch.float32) for key, tensor in tensors.items()}
    with torch.inference_mode():
        target = {key: torch.zeros(tensor.shape[::-1]).t() for key, tensor in tensors.items()}
    fastconv.load_into(target | {KEY: padded[KEY][..., 0]}, tmp_path, max_memory="64K")
    assert_same_bits(padded[KEY], torch.stack([tensors[KEY].float(), torch.zeros(128, 128)], -1))
    assert_same_bits(target["lm_head.weight"].contiguous(), tensors["lm_head.weight"].float())

    [warning] = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "CPU kernels" in warning
    assert warning.endswith("the cause, and the remedy.")
