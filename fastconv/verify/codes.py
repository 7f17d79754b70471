"""The ways in which quantized values are stored, in plain torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastconv.errors import FastconvError
from fastconv.io.gguf import TYPES, TensorType
from fastconv.quant.ggml import kernel_of
from fastconv.verify.ggml import DECODERS

# Looking up is faster than casting.
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
_E8M0 = torch.tensor([*(2.0 ** (exponent - 127) for exponent in range(255)), torch.nan])
_E2M1 = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_INTEGERS = torch.arange(256.0)
_SIGNED = torch.arange(256, dtype=torch.uint8).view(torch.int8).float()


class Code(NamedTuple):
    """A cell of `size` bytes holds `rows` by `columns` weights.

    decode: From the bytes of whole cells, and the table that the matrix brings if any, to their values.
    """

    rows: int
    columns: int
    size: int
    decode: Callable[[Tensor, Tensor | None], Tensor]


def _fields(bits: int, places: Sequence[int], values: Tensor | None, *, down: bool = False, added: int = 0) -> Code:
    """Each weight of a cell has the field at its place, counted from the lowest, and that is looked up in `values`."""
    size = bits * len(places) // 8

    def decode(stored: Tensor, table: Tensor | None) -> Tensor:
        cells = stored if size == 1 else stored.view(torch.int32) + added
        fields = [cells >> bits * place & (1 << bits) - 1 for place in places]
        codes = torch.stack(fields, 1).flatten(0, 1) if down else torch.stack(fields, 2).flatten(1)
        meanings = table if values is None else values
        assert meanings is not None
        return meanings.index_select(0, codes.flatten().int()).view(codes.shape)

    return Code(len(places), 1, size, decode) if down else Code(1, len(places), size, decode)


def _blocks(kind: TensorType) -> Code:
    def decode(stored: Tensor, _: Tensor | None) -> Tensor:
        if kind.name not in DECODERS:
            raise FastconvError(f"fastconv cannot dequantize ggml's {kind.name}, so it cannot compare such weights.")
        return DECODERS[kind.name](stored.view(-1, kind.size)).view(len(stored), -1)

    return Code(1, kind.weights, kind.size, decode)


CODES = {
    "uint8": _fields(8, [0], _INTEGERS),
    "int8": _fields(8, [0], _SIGNED),
    "e4m3": _fields(8, [0], _E4M3),
    "e8m0": _fields(8, [0], _E8M0),
    "table8": _fields(8, [0], None),
    "uint4": _fields(4, [0, 1], _INTEGERS),
    "e2m1": _fields(4, [0, 1], _E2M1),
    "e2m1-one-zero": _fields(4, [0, 1], _E2M1 + 0.0),
    "table4": _fields(4, [1, 0], None),
    "uint4-down": _fields(4, range(8), _INTEGERS, down=True),
    "uint8-down": _fields(8, range(4), _INTEGERS, down=True),
    "uint4-less-one": _fields(4, range(8), _INTEGERS, added=0x11111111),
    "uint8-less-one": _fields(8, range(4), _INTEGERS, added=0x01010101),
    "uint4-even-first": _fields(4, [0, 4, 1, 5, 2, 6, 3, 7], _INTEGERS),
    **{kernel_of(kind): _blocks(kind) for kind in TYPES if kind.dtype is None},
}
