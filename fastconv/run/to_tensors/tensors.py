"""Runs copies between torch tensors, on whichever device holds them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from fastconv import _native
from fastconv.errors import FastconvError
from fastconv.io.dtypes import BY_TORCH, CASTABLE, FP16, FP32, DType
from fastconv.planning.plan import Quantization
from fastconv.run.codes import element, fault_message
from fastconv.run.machine import gpu_names, instruction_set, thread_count, translated_cuda_errors
from fastconv.run.schemes import native_quantization


def dtype_of(tensor: torch.Tensor, name: str) -> DType:
    dtype = BY_TORCH.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None or tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise FastconvError(f"{name}: a plain dense tensor is needed, not a {tensor.layout} one of {tensor.dtype}.")
    return dtype


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch)
    return found


def region(tensor: torch.Tensor) -> tuple[int, int]:
    """The address and length of the storage behind a tensor, which is what native code checks bounds against."""
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def gpu_stream(device: torch.device, name: str) -> tuple[int, int] | None:
    """The GPU's index and the caller's current stream on it, or None for the CPU."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        raise FastconvError(f"{name}: tensors must be on the CPU or a CUDA device, not on {device}.")
    if _native.cuda_architectures is None:
        gpu_names()  # Raises, with the remedy.
    return device.index, torch.cuda.current_stream(device).cuda_stream


def _span(tensor: torch.Tensor) -> range:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.element_size())


def copy_views(name: str, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], threads: int | None) -> None:
    """Copies each (source, target) pair of equally shaped views, casting where their dtypes differ."""
    devices = {tensor.device for pair in pairs for tensor in pair}
    if len(devices) > 1:
        raise FastconvError(f"{name}: the tensors are on different devices: {', '.join(sorted(map(str, devices)))}.")
    device = devices.pop()
    gpu_stream(device, name)  # Refuses a device whose tensors have no address.
    pairs = [pair for pair in pairs if pair[0].numel()]
    read, written = ([_span(pair[side]) for pair in pairs] for side in (0, 1))
    if any(a.start < b.stop and b.start < a.stop for a in read for b in written):
        raise FastconvError(f"{name}: the output overlaps the input. Pass a separate tensor as out.")
    copies, narrows = [], False
    for source, target in pairs:
        old, new = dtype_of(source, name), dtype_of(target, name)
        if old != new and not (old in CASTABLE and new in CASTABLE):
            raise FastconvError(f"{name}: cannot cast {old} to {new}; casts are among bf16, fp16 and fp32.")
        narrows |= old != new and new != FP32 and old != FP16
        strides = zip(source.shape, source.stride(), target.stride(), strict=True)
        axes = [(count, src * old.size, dst * new.size) for count, src, dst in strides]
        start, at = int(source.storage_offset()) * old.size, int(target.storage_offset()) * new.size
        copies.append((region(source), start, element(old), region(target), at, element(new), axes))
    try:
        faults = _run(
            name,
            device,
            threads,
            narrows,
            lambda level, count: _native.copy_cpu(copies, level, count),
            lambda *where: _native.copy_cuda(copies, *where),
        )
    except ValueError as error:
        raise FastconvError(f"{name}: {error}. Pass contiguous tensors.") from None
    if faults:
        raise FastconvError(fault_message(f"{name}: the input", faults, dtype_of(pairs[0][1], name)))


def quantize_into(
    quantization: Quantization, weights: torch.Tensor, results: Sequence[torch.Tensor], threads: int | None
) -> None:
    """The weights and results must be contiguous, aligned and on one device."""
    first_scales = results[1].numel() if quantization.second else 0
    between = weights.new_empty(first_scales, dtype=torch.float32)
    dtype = quantization.weights.dtype
    steps = _native.QuantizeSteps(
        native_quantization(quantization),
        element=element(dtype),
        row=weights.shape[-1],
        weights=(weights.data_ptr(), weights.nbytes),
        results=[(result.data_ptr(), result.nbytes) for result in results],
        between=region(between),
    )
    faults = _run(
        "quantize",
        weights.device,
        threads,
        True,
        lambda level, count: _native.quantize_cpu(steps, level, count),
        lambda *where: _native.quantize_cuda(steps, *where),
    )
    if faults:
        raise FastconvError(fault_message("quantize: the input", faults, dtype))


def _run(
    name: str,
    device: torch.device,
    threads: int | None,
    can_fail: bool,
    on_cpu: Callable[[str, int], int],
    on_gpu: Callable[[int, int, int], None],
) -> int:
    """Returns the kernels' fault bits. A GPU is waited for only if there can be any."""
    gpu = gpu_stream(device, name)
    if gpu is None:
        return on_cpu(instruction_set(), thread_count(torch.get_num_threads() if threads is None else threads))
    faults = torch.zeros(1, dtype=torch.int32, device=device) if can_fail else None
    # torch switches devices without making a context on the one that it leaves.
    with translated_cuda_errors(), torch.cuda.device(device.index if device.type == "cuda" else -1):
        on_gpu(*gpu, 0 if faults is None else faults.data_ptr())
    return 0 if faults is None else int(faults.item())
