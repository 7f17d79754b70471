"""llama.cpp's block types in plain torch. Each function turns blocks, as rows of bytes, into rows of fp32 weights."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

_IQ4 = torch.tensor([-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_TWICE_E2M1 = torch.tensor([0.0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
_HALF_E8M0 = torch.tensor([2.0 ** (exponent - 128) for exponent in range(256)])


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16).float()


def _fields(packed: Tensor, bits: int, stretch: int) -> Tensor:
    """Each `stretch` bytes give their lowest fields, then their next ones, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (packed.reshape(len(packed), -1, 1, stretch) >> shifts & (1 << bits) - 1).flatten(1)


def _five_bits(packed: Tensor) -> Tensor:
    return (_fields(packed[:, 4:], 4, 16) | _fields(packed[:, :4], 1, 1) << 4).float()


def _scaled_and_shifted(blocks: Tensor, codes: Tensor) -> Tensor:
    """Eight runs, with a 6-bit scale and a 6-bit offset each."""
    scales, offsets, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=1) * _half(blocks, 0)
    offsets = torch.cat([offsets & 63, rest >> 4 | offsets >> 6 << 4], dim=1) * _half(blocks, 2)
    return (scales[..., None] * codes.view(-1, 8, 32) - offsets[..., None]).flatten(1)


def _q2_k(blocks: Tensor) -> Tensor:
    scales, offsets = (blocks[:, :16] & 15) * _half(blocks, 80), (blocks[:, :16] >> 4) * _half(blocks, 82)
    return (scales[..., None] * _fields(blocks[:, 16:80], 2, 32).view(-1, 16, 16) - offsets[..., None]).flatten(1)


def _q3_k(blocks: Tensor) -> Tensor:
    codes = (_fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2).float() - 4
    units = (_fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4).float() - 32
    return ((units * _half(blocks, 108))[..., None] * codes.view(-1, 16, 16)).flatten(1)


def _iq4_xs(blocks: Tensor) -> Tensor:
    units = (_fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4).float() - 32
    values = _IQ4[_fields(blocks[:, 8:], 4, 16).long()]
    return ((units * _half(blocks, 0))[..., None] * values.view(-1, 8, 32)).flatten(1)


def _q5_k(blocks: Tensor) -> Tensor:
    return _scaled_and_shifted(blocks, _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4)


def _q6_k(blocks: Tensor) -> Tensor:
    codes = (_fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4).float() - 32
    scales = blocks[:, 192:208].view(torch.int8) * _half(blocks, 208)
    return (scales[..., None] * codes.view(-1, 16, 16)).flatten(1)


DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "q8_0": lambda blocks: blocks[:, 2:].view(torch.int8) * _half(blocks, 0),
    "q4_0": lambda blocks: (_fields(blocks[:, 2:], 4, 16).float() - 8) * _half(blocks, 0),
    "q4_1": lambda blocks: _fields(blocks[:, 4:], 4, 16) * _half(blocks, 0) + _half(blocks, 2),
    "q5_0": lambda blocks: (_five_bits(blocks[:, 2:]) - 16) * _half(blocks, 0),
    "q5_1": lambda blocks: _five_bits(blocks[:, 4:]) * _half(blocks, 0) + _half(blocks, 2),
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": lambda blocks: _scaled_and_shifted(blocks, _fields(blocks[:, 16:], 4, 32)),
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "iq4_nl": lambda blocks: _IQ4[_fields(blocks[:, 2:], 4, 16).long()] * _half(blocks, 0),
    "iq4_xs": _iq4_xs,
    "mxfp4": lambda blocks: _TWICE_E2M1[_fields(blocks[:, 1:], 4, 16).long()] * _HALF_E8M0[blocks[:, :1].long()],
}
