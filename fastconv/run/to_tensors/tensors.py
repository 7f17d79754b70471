"""A torch tensor as plain numbers. Rearranging those takes a fraction of the time of torch's own views."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fastconv import _native
from fastconv.descriptors import AddressRange
from fastconv.errors import FastconvError
from fastconv.io.dtypes import BY_TORCH, DType
from fastconv.planning.slicing import Window

DTYPES = {getattr(torch, name): dtype for name, dtype in BY_TORCH.items() if hasattr(torch, name)}
_HUGE_PAGE = 2 << 20


def dtype_of(tensor: torch.Tensor, name: str) -> DType:
    dtype = DTYPES.get(tensor.dtype)
    if dtype is None or tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise FastconvError(f"{name}: a plain dense tensor is needed, not a {tensor.layout} one of {tensor.dtype}.")
    return dtype


def check_device(device: torch.device, name: str) -> None:
    if device.type not in ("cpu", "cuda"):
        raise FastconvError(f"{name}: tensors must be on the CPU or a CUDA device, not on {device}.")


class GpuStream(NamedTuple):
    gpu: int
    handle: int


def gpu_stream(device: torch.device, name: str) -> GpuStream | None:
    """The caller's current stream on a GPU, or None for the CPU."""
    check_device(device, name)
    return GpuStream(device.index, torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else None


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch)
    return found


def region(tensor: torch.Tensor) -> AddressRange:
    """The whole storage behind a tensor."""
    storage = tensor.untyped_storage()
    return AddressRange(storage.data_ptr(), storage.nbytes())


def reach(tensor: torch.Tensor, name: str) -> AddressRange:
    """From a tensor's first element to its last. Raises unless all of that is really there."""
    width, size = tensor.element_size(), tensor.numel()
    if size == 0:
        return AddressRange(0, 0)
    if not tensor.is_contiguous():
        size = 1 + sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))
    try:
        address, stored = region(tensor)
    except RuntimeError:  # A fake tensor, or one that only wraps others.
        address = stored = 0
    offset = int(tensor.storage_offset()) * width
    if address == 0 and type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise FastconvError(
            f"{name}: this {type(tensor).__name__} is a wrapper with no memory of its own. Pass a plain tensor: "
            "of a sharded DTensor, its full_tensor() or to_local()."
        )
    if address == 0 or offset + size * width > stored:
        raise FastconvError(
            f"{name}: this tensor of {tensor.numel() * width:,} bytes has no memory behind all of it. "
            "If it was freed or offloaded, give it its storage back first."
        )
    return AddressRange(address + offset, size * width)


def check_fillable(tensor: torch.Tensor, name: str) -> None:
    """Each element must have memory, and memory of its own. In an expanded tensor, several share an address."""
    reach(tensor, name)
    if not (tensor.is_contiguous() or Window(0, tensor.shape, tensor.stride()).is_nested):
        raise FastconvError(f"{name}: its elements overlap in memory, so it cannot be filled. Pass a clone of it.")


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """A new tensor has no pages yet, and getting them one at a time takes as long as filling them."""
    if tensor.nbytes >= _HUGE_PAGE and tensor.is_cpu and tensor.is_contiguous():
        _native.prefer_huge_pages(AddressRange(tensor.data_ptr(), tensor.nbytes))


def mark_changed(tensor: torch.Tensor) -> None:
    """As `copy_` does, so that a pending backward pass refuses to use the new values."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


class Elements(NamedTuple):
    """Some elements of a tensor. The offset, from the start of `region`, and the strides are in bytes."""

    device: torch.device
    region: AddressRange
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, name: str) -> Elements:
        dtype, device = dtype_of(tensor, name), tensor.device
        check_device(device, name)
        strides = tuple([stride * dtype.size for stride in tensor.stride()])
        return cls(device, reach(tensor, name), dtype, 0, tuple(tensor.shape), strides)

    def swapped(self, axis: int) -> Elements:
        """With this axis and the next exchanged."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], shape[axis + 1] = shape[axis + 1], shape[axis]
        strides[axis], strides[axis + 1] = strides[axis + 1], strides[axis]
        return Elements(self.device, self.region, self.dtype, self.offset, tuple(shape), tuple(strides))

    def rows(self, start: int, *axes: tuple[int, int]) -> Elements:
        """With the first axis replaced by others, from row `start`. Each has a count and a stride in rows."""
        pitch = self.strides[0]
        shape = (*[count for count, _ in axes], *self.shape[1:])
        strides = (*[step * pitch for _, step in axes], *self.strides[1:])
        return Elements(self.device, self.region, self.dtype, self.offset + start * pitch, shape, strides)
