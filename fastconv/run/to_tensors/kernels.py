"""Runs single kernels on torch tensors, on whichever device holds them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from fastconv import _native
from fastconv.descriptors import AddressRange, MemoryCopy, Side
from fastconv.errors import FastconvError
from fastconv.io.dtypes import CASTABLE, FP16, FP32
from fastconv.planning.plan import Quantization
from fastconv.run.machine import gpu_names, instruction_set, thread_count, translated_native_errors
from fastconv.run.native import element, fault_message, native_quantization
from fastconv.run.to_tensors import tensors
from fastconv.run.to_tensors.tensors import Elements, reach, region


def _overlap(a: AddressRange, b: AddressRange) -> bool:
    return a.address < b.address + b.size and b.address < a.address + a.size


def copy_boxes(name: str, pairs: Sequence[tuple[Elements, Elements]], threads: int | None) -> None:
    """Copies each (source, target) pair of equally shaped boxes, casting where their dtypes differ."""
    devices = {box.device for pair in pairs for box in pair}
    if len(devices) > 1:
        raise FastconvError(f"{name}: the tensors are on different devices: {', '.join(sorted(map(str, devices)))}.")
    read, written = {source.region for source, _ in pairs}, {target.region for _, target in pairs}
    if any(_overlap(a, b) for a in read for b in written):
        raise FastconvError(f"{name}: the output overlaps the input. Pass a separate tensor as out.")
    copies, narrows = [], False
    for source, target in pairs:
        old, new = source.dtype, target.dtype
        if old is not new:
            if old not in CASTABLE or new not in CASTABLE:
                raise FastconvError(f"{name}: cannot cast {old} to {new}; casts are among bf16, fp16 and fp32.")
            narrows |= new != FP32 and old != FP16
        if 0 not in source.shape:
            axes = list(zip(source.shape, source.strides, target.strides, strict=True))
            from_side = Side(source.region, source.offset, element(old))
            copies.append(MemoryCopy(from_side, Side(target.region, target.offset, element(new)), axes))
    try:
        faults = _run(
            name,
            devices.pop(),
            threads,
            narrows,
            lambda level, count: _native.copy_cpu(copies, level, count),
            lambda *where: _native.copy_cuda(copies, *where),
        )
    except ValueError as error:
        raise FastconvError(f"{name}: {error}. Pass contiguous tensors.") from None
    if faults:
        raise FastconvError(fault_message(f"{name}: the input", faults, pairs[0][1].dtype))


def quantize_into(
    quantization: Quantization,
    weights: torch.Tensor,
    results: Sequence[torch.Tensor],
    threads: int | None,
    checked: bool = True,
) -> None:
    """The weights and results must be contiguous, aligned and on one device.

    checked: Whether to wait for a GPU, and so to learn of weights that are not finite.
    """
    first_scales = results[1].numel() if quantization.second else 0
    between = weights.new_empty(first_scales, dtype=torch.float32)
    dtype = quantization.weights.dtype
    steps = _native.QuantizeSteps(
        native_quantization(quantization),
        element=element(dtype),
        row=weights.shape[-1],
        weights=reach(weights, "quantize"),
        results=[reach(result, "quantize") for result in results],
        between=region(between),
    )
    faults = _run(
        "quantize",
        weights.device,
        threads,
        checked,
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
    stream = tensors.gpu_stream(device, name)
    if stream is None:
        with translated_native_errors():
            return on_cpu(instruction_set(), thread_count(torch.get_num_threads() if threads is None else threads))
    if _native.cuda_architectures is None:
        gpu_names()  # Raises, with the remedy.
    faults = torch.zeros(1, dtype=torch.int32, device=device) if can_fail else None
    # torch switches devices without making a context on the one that it leaves.
    with translated_native_errors(), torch.cuda.device(device.index if device.type == "cuda" else -1):
        on_gpu(stream.gpu, stream.handle, 0 if faults is None else faults.data_ptr())
    return 0 if faults is None else int(faults.item())
